"""Counting steps through graph replays, comparing selections, and fitting patches. No engine."""

import sys
from types import SimpleNamespace

import pytest
import torch

from bench.engines.tiny_model import CONFIG
from dsa_runtime import DSAError
from dsa_runtime.adapters.engines.coverage import LayerCoverage, OurRole, report
from dsa_runtime.adapters.engines.metrics import metric
from dsa_runtime.adapters.engines.monitor import StepMonitor
from dsa_runtime.adapters.engines.patches import adapted, release_of
from dsa_runtime.adapters.engines.plugin import Plugin
from dsa_runtime.adapters.engines.verifier import Verifier
from dsa_runtime.config.plugin import PluginConfig
from tests.adapters.engines.installed import restoring_patches

COVERAGE = [("Indexer", LayerCoverage(OurRole.SCORES, number=number)) for number in range(3)]
ALONE = SimpleNamespace(world_size=1)


def nothing(*_):
    pass


def test_a_replay_counts_the_calls_of_its_capture(request):
    monitor, labels = StepMonitor(True, Verifier(0)), {"rank": request.node.name}
    monitor.expect(COVERAGE, CONFIG, labels)
    whole, first, rest = (SimpleNamespace() for _ in range(3))
    for graph, layers in ((whole, [0, 1, 2]), (first, [0]), (rest, [2])):
        monitor.capture_begin(nothing, graph)
        for layer in layers:
            monitor.scored(layer)
        monitor.capture_end(nothing, graph)

    def step(graphs, eager=()):
        def run():
            for graph in graphs:
                monitor.replay(nothing, graph)
            for layer in eager:
                monitor.scored(layer)

        monitor.step(run, 4, int, 5000)

    step([whole])
    step([first, SimpleNamespace(), rest], eager=[1])
    with pytest.raises(DSAError, match=r"layers \[1\] selected without calling"):
        step([first, rest])
    assert metric("rows", outcome="scored", **labels).value == 8


@pytest.mark.gpu
def test_a_real_graphs_replays_are_counted():
    with restoring_patches():
        plugin, device = Plugin("torch", PluginConfig(strict=True)), torch.device("cuda", 0)
        plugin.group, coverage = ALONE, [("Indexer", LayerCoverage(OurRole.SELECTS))]
        plugin.model_started(torch.nn.Module(), coverage, device, target_config=CONFIG, replica=9)
        scores, graph = torch.randn(2, 5000, device=device), torch.cuda.CUDAGraph()
        expected = plugin.indexers.topk(scores, None, 2048)
        with torch.cuda.graph(graph):
            found = plugin.indexers.topk(scores, None, 2048)
        for _ in range(3):
            plugin.monitor.step(graph.replay, 2, int, 5000)
    assert torch.equal(found, expected)
    assert metric("steps", outcome="selected", **plugin.verifier.labels).value == 3


@pytest.mark.parametrize(("capability", "named"), [((9, 0), False), ((10, 0), True)])
def test_a_gpu_that_we_have_not_run_on_is_named(monkeypatch, caplog, capability, named):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    report("torch", torch.nn.Module(), COVERAGE, "replicated", torch.device("cuda"), strict=True)
    assert ("has never run on an sm_100 GPU" in caplog.text) == named


@pytest.mark.parametrize(
    ("theirs", "differs"),
    [
        ([2, 1, 0], False),
        ([0, 1, 3], False),  # keys 2 and 3 differ by rounding
        ([0, 4, 5], True),
        ([0, 1, -1], True),
    ],
)
def test_only_rounding_may_separate_two_selections(theirs, differs):
    indexers = Plugin("torch", PluginConfig()).indexers
    scores = torch.tensor([[9, 8, 7, 7 - 1e-5, 3, 2]])

    def step():
        ours = lambda: indexers.topk(scores, None, 3)  # noqa: E731
        indexers.verifier.against_engine("a row", ours, lambda: torch.tensor([theirs]).int())
        yield "only"

    assert (indexers.verifier.trial(step) is not None) == differs


def test_a_trial_that_never_reaches_us_fails():
    verifier = Plugin("torch", PluginConfig()).verifier
    assert "did not call our hook" in verifier.trial(lambda: ["decode"])


@pytest.mark.parametrize(
    ("engines", "call", "expected"),
    [
        ("a, b=2, c=3", (1, 5), ("ours", (1, 5, 3))),
        ("a, b=2", (1,), ("ours", (1, 2))),
        ("a, new=None, b=2, c=3", (1, None, 5), ("ours", (1, None, 5, 3))),
        ("a, b=2, c=3, new=False", (1, 2, 3, True), (1, 2, 3, True)),
        ("a, b=2, c=3, new=None", (1, 2, 3, torch.ones(2)), None),
        ("a, c=3, b=2", (), DSAError),
        ("new, a, b=2, c=3", (), DSAError),
    ],
)
def test_a_hook_gets_only_calls_that_it_understands(monkeypatch, engines, call, expected):
    names = ", ".join(each.partition("=")[0] for each in engines.split(", "))
    monkeypatch.setitem(
        sys.modules, "engine", SimpleNamespace(f=eval(f"lambda {engines}: ({names})"))
    )
    told = []

    def hook(theirs, a, b=2, c=3):
        return "ours", theirs(a, b, c)

    if expected is DSAError:
        with pytest.raises(DSAError, match=r"takes \(.*\), but we know it as \(a, b, c\)"):
            adapted("engine:f", hook, None, told.append)
        return
    found = adapted("engine:f", hook, None, told.append)(*call)
    assert told == ([] if found[0] == "ours" else ["new"])
    assert found[-1] is call[-1] if expected is None else found == expected


@pytest.mark.parametrize(
    ("version", "release"),
    [("0.36.0+cu129", "0.36.0"), ("0.36.0+fork", "0.36.0+fork"), ("0.36.0.post1", "0.36.0.post1")],
)
def test_only_a_cuda_suffix_leaves_a_release_the_same(monkeypatch, version, release):
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    assert release_of("vllm") == release


@pytest.mark.parametrize(("text", "every"), [("", 0), (" 100\n", 100), ("0", 0)])
def test_verify_is_a_number_of_steps(monkeypatch, text, every):
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", "1")
    monkeypatch.setenv("DSA_RUNTIME_VERIFY", text)
    assert PluginConfig.from_environment().verify == every
    for wrong in ("-1", "1.5", "often"):
        monkeypatch.setenv("DSA_RUNTIME_VERIFY", wrong)
        with pytest.raises(DSAError, match=f"DSA_RUNTIME_VERIFY must be a number.*'{wrong}'"):
            PluginConfig.from_environment()
