"""Whole engines on a GPU, around a random model with V3.2's attention. Each takes minutes."""

import contextlib
import importlib.util

import pytest

from bench.engines.protocol import Setup
from bench.engines.tiny_model import LAYERS, prompt, write_model
from bench.engines.whole import ENGINES, whole_engine
from dsa_runtime.config.settings import SYNC_MODES
from tests.auto.test_costs import NVLINK

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]
OURS = {"DSA_RUNTIME_PLUGIN": "strict"}


@pytest.fixture(params=ENGINES)
def name(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"needs {request.param}, with its kernels")
    return request.param


@pytest.fixture
def model(name, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "tiny-model"
    return folder if (folder / "config.json").exists() else write_model(folder)


def answer_to(engine, tokens):
    engine.forget_prefixes()
    (answer,) = engine.generate([tokens], 48, logprobs=True)
    assert len(answer.tokens) == len(answer.logprobs) == 48
    return (*answer.tokens,), (*answer.logprobs,)


def test_equal_requests_get_one_text_and_equal_logprobs(name, model):
    with whole_engine(name, model, Setup(), OURS) as engine:
        answers = {answer_to(engine, prompt(0, 12000)) for _ in range(5)}
        steps = engine.counted("steps")
    assert len(answers) == 1
    assert steps["scored"] >= 5 * 48, "replayed decode steps count too"


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
def test_each_layer_selects_the_engines_own_set_but_for_rounding(name, model, drafts):
    first, second = prompt(1, 5000), prompt(2, 2100)
    setup = Setup(drafts=drafts, graphs=False, untested=True)
    with whole_engine(name, model, setup, OURS | {"DSA_RUNTIME_VERIFY": "1"}) as engine:
        engine.generate([first], 8)
        crowd = [first + prompt(3, 700), prompt(4, 30), prompt(5, 12000), first[:3000] + second]
        answers = engine.generate([*crowd, prompt(6, 2040)], 24)
        steps, verified, differing = map(
            engine.counted, ("steps", "verified_rows", "differing_rows")
        )
    assert answers[0].cached > 4000
    assert steps["scored"], "the start-up trials passed"
    assert verified["engine"] > LAYERS * 15000
    assert not differing


def test_two_ranks_give_one_answer_in_every_sync_mode(name, model):
    variables = OURS | {"DSA_RUNTIME_VERIFY": "1"}
    with contextlib.ExitStack() as stack:
        engines = {
            sync: stack.enter_context(
                whole_engine(name, model, Setup(), variables | {"DSA_RUNTIME_SYNC": sync}, ranks=2)
            )
            for sync in SYNC_MODES
        }
        answers = {sync: answer_to(engine, prompt(0, 4000)) for sync, engine in engines.items()}
        verified = {sync: engine.counted("verified_rows") for sync, engine in engines.items()}
        differing = [engine.counted("differing_rows") for engine in engines.values()]
    assert len(set(answers.values())) == 1
    assert verified["sharded"]["engine"]
    assert not any(differing)


def test_by_default_two_ranks_divide_some_steps_and_give_the_replicated_answer(name, model):
    """Ranks that share a GPU have a slow link, so the measured costs are replaced.

    vLLM divides a step of 1,024 tokens or more by itself, so the chunks are smaller.
    """
    with whole_engine(name, model, Setup(chunk=960), OURS, ranks=2) as engine:
        engine.assume_costs(NVLINK._replace(latency=1e9))
        replicated, before = answer_to(engine, prompt(0, 12000)), engine.counted("auto_calls")
        engine.assume_costs(NVLINK)
        divided, calls = answer_to(engine, prompt(0, 12000)), engine.counted("auto_calls") - before
    print(f"calls under a link that never pays: {dict(before)}; under NVLink's: {dict(calls)}")
    assert divided == replicated
    assert set(before) == {"replicated"}
    assert set(calls) == {"replicated", "divided"}
