import contextlib
import importlib.util
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples import decode_loop, tied_scores
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[1]


def printed(rank, main, *commands):
    outputs = []
    for command in commands:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(command.split())
        outputs.append(output.getvalue().splitlines())
    return outputs


def lines_of_job(ranks, main, command):
    return sorted(line for (lines,) in run_ranks(ranks, printed, main, command) for line in lines)


@pytest.mark.parametrize("sync", ["broadcast", "sharded", "replicated"])
def test_every_sync_mode_generates_what_one_rank_does(device, sync):
    alone, dense = printed(
        0, decode_loop.main, f"--device {device}", f"--device {device} --topk 200"
    )
    assert len(alone) == 4
    assert alone[0] != dense[0]  # the selection matters
    command = f"--tp 4 --dp 2 --sync {sync} --device {device}"
    assert lines_of_job(4, decode_loop.main, command) == alone


def test_the_decode_loop_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "-m", "examples.decode_loop", "--tp", "2", "--device", "cpu"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == printed(0, decode_loop.main, "--device cpu")[0]


def differing_tokens(command):
    """Between ranks and between runs: for our selection, the other kernel, and it broadcast."""
    return (
        [int(count) for count in re.search(r"(\d+) of 2048.* (\d+) between runs", line).groups()]
        for line in lines_of_job(2, tied_scores.main, command)
    )


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("sgl_kernel") is None, reason="needs sgl-kernel")
def test_ranks_agree_beside_a_real_kernel_that_need_not_repeat():
    native, _, broadcast = differing_tokens("--tp 2 --device cuda --kernel sgl-kernel")
    assert native == [0, 0]
    assert broadcast[0] == 0


def test_ranks_drift_on_ties_except_with_our_selection():
    native, racing, broadcast = differing_tokens("--tp 2 --device cpu")
    assert native == [0, 0]
    assert min(racing) > 1000
    assert broadcast[0] == 0 < broadcast[1]


@pytest.mark.xdist_group("transformers")
def test_replay_removes_most_of_a_rollouts_mismatch(device):
    pytest.importorskip("transformers", minversion="5.17")
    from examples import replay_step

    (lines,) = printed(0, replay_step.main, f"--device {device}")
    without, (overlap,), replayed, objective = (
        [float(each) for each in re.findall(r"-?\d+\.\d+", line)] for line in lines
    )
    assert replayed[0] < without[0] / 3
    assert overlap < 1
    assert objective[1] > objective[0]


@pytest.mark.xdist_group("transformers")
def test_the_agent_loop_replays_every_token_but_the_last():
    pytest.importorskip("transformers", minversion="5.27")
    from examples import agent_loop

    ((samples, *steps),) = printed(0, agent_loop.main, "")
    assert samples == "samples of [52, 70, 52, 70] tokens"
    assert all(step.startswith("replayed 960 rows and selected 16;") for step in steps)
    on_policy, off_policy = (float(step.split()[-1]) for step in steps)
    assert on_policy > 0.99 > off_policy
