"""Whole engines on a GPU in their deterministic modes: a request gets one answer in every batch.

Each test starts an engine with no attention flags, around a random model, and takes minutes.
"""

import contextlib
import importlib.util

import pytest

from bench.engines.invariance.cases import Setup
from bench.engines.invariance.models import write_model
from bench.engines.invariance.refused import REFUSED, write_config
from bench.engines.invariance.running import running_cases
from dsa_runtime.config.settings import SYNC_MODES

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]
# For each model and cache, the fixed choices that its answers must be seen to depend on.
UNDONE = {
    ("sglang", "v3.2", "bf16"): ("head weights", "indexer", "sparse prefill"),
    ("sglang", "v3.2", "fp8"): ("fixed splits",),
    ("sglang", "glm-5", "bf16"): (),
    ("sglang", "glm-5", "fp8"): ("fixed splits",),
    ("sglang", "glm-5-narrow", "bf16"): ("projection",),
    ("sglang", "v3.2-fp8-experts", "fp8"): (),
    ("vllm", "v3.2", "bf16"): ("projection", "sparse prefill", "indexer"),
    ("vllm", "v3.2", "fp8"): ("fixed splits",),
    ("vllm", "glm-5", "bf16"): ("bf16 kernel",),
    ("vllm", "glm-5", "fp8"): ("fixed splits",),
    ("vllm", "v3.2-fp8-experts", "fp8"): (),
}
# An engine makes these choices once, as it starts.
UNDONE_AT_START = {
    ("sglang", "bf16 kernel"): Setup("glm-5-narrow", "bf16"),
    ("vllm", "fp8 kernel"): Setup("v3.2", "fp8"),
    ("vllm", "ShardQ"): Setup("glm-5-narrow", "fp8", ranks=2, sync="replicated"),
}
REFUSED_MODELS = ("v4", "fp8"), ("glm-5.3-flash", "bf16")
ENGINES = sorted({engine for engine, *_ in UNDONE})


@pytest.fixture
def run(tmp_path_factory):
    """Starts an engine for each set-up, side by side, and returns the findings of each."""

    def model(name):
        folder = tmp_path_factory.getbasetemp() / name
        if name in REFUSED:
            return write_config(name, folder)
        return folder if (folder / "config.json").exists() else write_model(name, folder)

    def findings(engine, *setups):
        if importlib.util.find_spec(engine) is None:
            pytest.skip(f"needs {engine}, with its kernels")
        with contextlib.ExitStack() as stack:
            starting = (running_cases(engine, model(each.model), each) for each in setups)
            found = [list(each) for each in [*map(stack.enter_context, starting)]]
        print(*(finding for each in found for finding in each), sep="\n")
        return found

    return findings


def causes(found):
    """What was undone wherever an answer differed. The empty string stands for nothing."""
    assert all(each.compared for each in found)
    return {each.undone for each in found if each.differing}


def digests(found):
    return {finding.detail for each in found for finding in each if finding.case == "alone"}


@pytest.mark.parametrize(("engine", "model", "cache"), UNDONE)
def test_a_request_gets_one_answer_until_a_fixed_choice_is_undone(run, engine, model, cache):
    undone = UNDONE[engine, model, cache]
    (found,) = run(engine, Setup(model, cache, undone_later=undone))
    assert causes(found) == set(undone)


@pytest.mark.parametrize("cache", ["bf16", "fp8"])
@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_give_one_answer_in_every_sync_mode(run, engine, cache):
    two = Setup("glm-5-narrow", cache, ranks=2, crowds=4, brief=True)
    found = run(engine, *(two._replace(sync=sync) for sync in SYNC_MODES))
    assert not any(map(causes, found))
    assert len(digests(found)) == 1


@pytest.mark.parametrize(("engine", "choice"), UNDONE_AT_START)
def test_the_cases_fail_in_an_engine_that_starts_without_a_fixed_choice(run, engine, choice):
    setup = UNDONE_AT_START[engine, choice]._replace(crowds=4, brief=True, undone_at_start=choice)
    (found,) = run(engine, setup)
    assert causes(found) == {choice}


@pytest.mark.parametrize(("model", "cache"), REFUSED_MODELS)
def test_a_refused_model_does_not_hold(run, model, cache):
    """If this fails in a later SGLang, the model may be ready to be admitted."""
    (found,) = run("sglang", Setup(model, cache, crowds=0, brief=True))
    assert "scored by a prefill" in {each.case for each in found if each.differing}
