"""Whole engines on a GPU, around a random model with V3.2's attention. Each takes minutes."""

import contextlib
import importlib.util

import pytest

from bench.engines.protocol import Call, Setup
from bench.engines.tiny_model import prompt, write_model
from bench.engines.whole import ENGINES, whole_engine
from dsa_runtime.config.settings import SYNC_MODES

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]
OURS = {"DSA_RUNTIME_PLUGIN": "strict", "DSA_RUNTIME_SCORER": "native"}
ROUNDING = 1e-5  # of a row's largest score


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
        calls, _ = engine.observed()
    assert len(answers) == 1
    assert {("prefill", False), ("decode", True)} <= {call[:2] for call in calls}


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
def test_each_layer_selects_the_engines_own_set_but_for_rounding(name, model, drafts):
    first, second = prompt(1, 5000), prompt(2, 2100)
    with whole_engine(name, model, Setup(drafts=drafts, compares=True), OURS) as engine:
        engine.generate([second], 1)
        engine.observed()  # the engine's dummy steps
        engine.generate([first], 8)
        crowd = [first + prompt(3, 700), prompt(4, 30), prompt(5, 12000), first[:3000] + second]
        answers = engine.generate([*crowd, prompt(6, 2040)], 24)
        engine.generate([prompt(7, 2100)], 1)  # an eager step reports the replays before it
        _, comparisons = engine.observed()
    print(*comparisons, sep="\n")
    assert answers[0].cached > 4000
    in_graphs = {"verify", "draft"} if drafts else {"decode"}
    assert in_graphs <= {each.step for each in comparisons if each.replayed}
    assert {"prefill", "mixed"} <= {each.step for each in comparisons}
    assert [each for each in comparisons if not each.gap <= ROUNDING] == []


def test_two_ranks_give_one_answer_in_every_sync_mode(name, model):
    with contextlib.ExitStack() as stack:
        engines = {
            sync: stack.enter_context(
                whole_engine(name, model, Setup(), OURS | {"DSA_RUNTIME_SYNC": sync}, ranks=2)
            )
            for sync in SYNC_MODES
        }
        answers = {sync: answer_to(engine, prompt(0, 4000)) for sync, engine in engines.items()}
        calls = {sync: engine.observed()[0] for sync, engine in engines.items()}
    assert answers["sharded"] == answers["broadcast"] == answers["replicated"]
    # Under broadcast SGLang sends what rank 0's layer returns, so that rank selects alone.
    together = {"sharded"} | ({"broadcast"} if name == "vllm" else set())
    for sync in SYNC_MODES:
        assert Call("decode", True, sync, 2 if sync in together else 1) in calls[sync]
