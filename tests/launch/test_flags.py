"""From the launcher's flags to torchrun's, and from outcomes to a report."""

import shlex
import subprocess
import sys

import pytest
import torch
from torch.distributed.run import get_args_parser

from dsa_launch.__main__ import main
from dsa_launch.check.flags import make_parser, plan_of, splits_of
from dsa_launch.check.plan import IndexerLoad, Plan
from dsa_launch.check.report import FAIL, INDEXER, PASS, SKIP, Outcome, Report, worst
from dsa_launch.check.score_batch import Guarantee, ScoreBatch, ShuffledPages
from dsa_runtime.reference import reference_topk


def dry_run(line, capsys):
    """Each printed line, as torchrun's own parser reads it."""
    assert main([*line.split(), "--dry-run"]) == 0
    commands = [shlex.split(text) for text in capsys.readouterr().out.splitlines()]
    assert all(words[:3] == [sys.executable, "-m", "torch.distributed.run"] for words in commands)
    return [get_args_parser().parse_args(words[3:]) for words in commands]


def as_a_rank_reads(job):
    """The plan and the splits that the ranks of a check's job run."""
    flags = make_parser().parse_args(job.training_script_args)
    return plan_of(flags), list(splits_of(flags)[int(job.nproc_per_node)])


def test_serve_starts_tp_ranks_and_passes_other_flags_on(capsys):
    (job,) = dry_run("serve --tp 4 --dp 2 --port 0 --sync sharded --max-restarts 2", capsys)
    assert (job.standalone, job.nproc_per_node, job.max_restarts) == (True, "4", 2)
    assert job.training_script == "dsa_runtime.serve"
    assert " ".join(job.training_script_args) == "--tp 4 --dp 2 --port 0 --sync sharded"


@pytest.mark.parametrize(
    ("address", "host", "port"),
    [("node0:1234", "node0", 1234), ("node0", "node0", 29500), ("[::1]:77", "[::1]", 77)],
)
def test_replicas_are_shared_among_the_nodes(address, host, port, capsys):
    flags = f"--tp 4 --dp 2 --replicas --nnodes 2 --node-rank 1 --rendezvous {address}"
    (job,) = dry_run(f"serve {flags}", capsys)
    assert (job.nnodes, job.node_rank, job.nproc_per_node) == ("2", 1, "4")
    assert (job.master_addr, job.master_port, job.standalone) == (host, port, False)


def test_a_sweep_makes_one_job_for_each_world_size(capsys):
    jobs = dry_run("check --sweep 4,1 2x1 4,2 4,2 --rendezvous here:5000 --sync SHARDED", capsys)
    assert [(job.nproc_per_node, job.master_port) for job in jobs] == [("4", 5000), ("2", 5001)]
    assert as_a_rank_reads(jobs[0]) == (Plan(syncs=("sharded",)), ["tp=4 dp=1", "tp=4 dp=2"])
    (job,) = dry_run("check --tp 6 --sweep", capsys)
    assert as_a_rank_reads(job)[1] == [f"tp=6 dp={dp}" for dp in (1, 2, 3, 6)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --tp 4 --dp 3", "--dp 3 does not divide --tp 4"),
        ("serve --tp 0", "tp must be an int of at least 1, got 0"),
        ("serve --tp 4 --nnodes 2", "needs --rendezvous"),
        ("serve --tp 4 --nnodes 3 --rendezvous a:1", "4 ranks cannot be shared equally by 3"),
        ("serve --node-rank 1", "--node-rank must be from 0 to 0"),
        ("serve --rendezvous a:99999", "expected HOST:PORT"),
        ("serve --rendezvous ::1", "expected HOST:PORT"),
        ("check --sweep 4", "a split is TP,DP"),
        ("check --sweep", "use either --sweep"),
        ("check --tp 2 --sweep 4,2", "use either --sweep"),
        ("check --cols 100", "proves nothing"),
        ("check --batch 4", "pass both --batch and --context"),
        ("check --batch 4 --context 1.5M", "expected a number such as 131072 or 128K"),
        ("check --batch 0 --context 8K", "batch must be an int of at least 1"),
        ("check --batch 4096 --context 1M", "batch x context must be at most"),
        ("check --batch 1 --context 4 --query-rows 5", "is more than context=4"),
        ("check --batch 1 --context 8K --heads 48", "heads must be one of"),
        ("check --batch 1 --context 2K", "selected without scoring"),
        ("check --batch 1 --context 8K --sync context-parallel", "is not a sync mode"),
        ("check --timeout 0", "--timeout must be a positive"),
        ("check --json /no/such/folder/report.json", "folder that exists"),
        ("launch", "invalid choice"),
    ],
)
def test_a_wrong_line_starts_nothing(line, message, capsys):
    with pytest.raises(SystemExit) as caught:
        main(line.split())
    assert caught.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("context", ["131072", "128K", "128k", "131,072", "131_072"])
def test_a_context_is_read_as_people_write_it(context, capsys):
    (job,) = dry_run(f"check --tp 2 --batch 3 --context {context} --query-rows 2", capsys)
    assert as_a_rank_reads(job)[0].indexer == IndexerLoad(3, 131072, 2)


def test_the_advice_names_the_fastest_mode_that_passed_in_each_split():
    times = {"tp=2": (90.0, 70.0, 50.0), "tp=8": (95.0, 30.0, 50.0), "tp=4": (90.0, None, None)}
    report = Report(
        [
            Outcome(split, INDEXER, sync, status=PASS if time else FAIL, microseconds=time)
            for split, row in times.items()
            for sync, time in zip(("broadcast", "sharded", "replicated"), row, strict=True)
        ]
    )
    assert report.as_json()["fastest_syncs"] == {"tp=2": "replicated", "tp=8": "sharded"}
    assert "pick --sync sharded (30.0 us a call; replicated 50.0, broadcast 95.0)" in report.table()
    assert report.table().count("or sharded, if the ranks'") == 1


def test_the_launcher_does_not_load_torch():
    probe = (
        f"import sys; sys.path[:0] = {sys.path!r}; "
        "import dsa_launch.serve, dsa_launch.check.command; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0


def test_a_report_passes_only_if_something_ran_and_nothing_failed():
    good, bad, skipped = (Outcome("tp=2", status=status) for status in (PASS, FAIL, SKIP))
    assert Report([good, skipped]).passed
    assert not any(Report(outcomes).passed for outcomes in ([], [skipped], [good, bad]))
    assert worst([good, bad, skipped]).status == FAIL


def test_each_guarantee_refuses_the_results_that_break_it():
    plan = Plan(rows=4, cols=512, k=64)
    batch = ScoreBatch(plan, seed=1, tied=True)

    def kept(positions):
        return [each for each in Guarantee if batch.find_error(each, positions) is None]

    def with_entry(value):
        return batch.expected.index_put((torch.tensor(0), torch.tensor(0)), value.int())

    other_ties = reference_topk(batch.scores, batch.lengths, 64, tie_break="large")
    assert kept(batch.expected) == list(Guarantee)
    assert kept(other_ties) == [Guarantee.SCORES, Guarantee.WINDOW]
    assert kept(with_entry(batch.scores[0].argmin())) == [Guarantee.WINDOW]
    assert kept(with_entry(batch.expected[0, 1])) == kept(with_entry(torch.tensor(512))) == []
    mine, theirs = ShuffledPages(4, 512, 0), ShuffledPages(4, 512, 1)
    slots = reference_topk(batch.scores, batch.lengths, 64, page_table=mine.table)
    assert kept(mine.positions_of(slots)) == list(Guarantee)
    assert kept(theirs.positions_of(slots)) == []
