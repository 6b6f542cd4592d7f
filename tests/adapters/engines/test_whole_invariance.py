"""Whole engines on a GPU in their deterministic modes: a request gets one answer in every batch.

Each test starts an engine with no attention flags, around a random model, and takes minutes.
"""

import contextlib
import importlib.util

import pytest

from bench.engines.invariance.cases import Setup
from bench.engines.invariance.models import write_model
from bench.engines.invariance.running import running_cases
from dsa_runtime.config.settings import SYNC_MODES

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]
# For each model and cache, the fixed choices that its answers must be seen to depend on.
UNDONE = {
    ("sglang", "v3.2", "bf16"): ("head weights", "indexer", "sparse prefill"),
    ("sglang", "v3.2", "fp8"): ("uncut rows",),
    ("sglang", "glm-5", "bf16"): (),
    ("sglang", "glm-5", "fp8"): ("uncut rows",),
    ("vllm", "v3.2", "bf16"): ("projection", "sparse prefill", "indexer"),
    ("vllm", "v3.2", "fp8"): ("uncut rows",),
    ("vllm", "glm-5", "bf16"): ("bf16 kernel",),
    ("vllm", "glm-5", "fp8"): ("uncut rows",),
}
ENGINES = sorted({engine for engine, *_ in UNDONE})


@pytest.fixture
def run(tmp_path_factory):
    """Starts an engine for each set-up, side by side, and returns the findings of each."""

    def model(name):
        folder = tmp_path_factory.getbasetemp() / name
        return folder if (folder / "config.json").exists() else write_model(name, folder)

    def findings(engine, *setups):
        if importlib.util.find_spec(engine) is None:
            pytest.skip(f"needs {engine}, with its kernels")
        with contextlib.ExitStack() as stack:
            starting = (running_cases(engine, model(each.model), each) for each in setups)
            found = [list(each) for each in [*map(stack.enter_context, starting)]]
        print(*(finding for each in found for finding in each), sep="\n")
        assert all(finding.compared for each in found for finding in each)
        return found

    return findings


def causes(found):
    """What was undone wherever an answer differed. The empty string stands for nothing."""
    return {each.undone for each in found if each.differing}


def digests(found):
    return {finding.detail for each in found for finding in each if finding.case == "alone"}


@pytest.mark.parametrize(("engine", "model", "cache"), UNDONE)
def test_a_request_gets_one_answer_until_a_fixed_choice_is_undone(run, engine, model, cache):
    undone = UNDONE[engine, model, cache]
    (found,) = run(engine, Setup(model, cache, undone_later=undone))
    assert causes(found) == set(undone)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_give_one_answer_in_every_sync_mode(run, engine):
    found = run(engine, *(Setup("glm-5", "fp8", 2, sync, crowds=4) for sync in SYNC_MODES))
    assert not any(map(causes, found))
    assert len(digests(found)) == 1


def test_vllm_needs_one_kernel_for_an_fp8_cache(run):
    (found,) = run("vllm", Setup("v3.2", "fp8", crowds=4, undone_at_start="fp8 kernel"))
    assert causes(found) == {"fp8 kernel"}
