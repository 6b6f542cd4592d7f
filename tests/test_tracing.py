"""Every entry point under autograd, `torch.compile` and torch's tracers."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from dsa_runtime import DSAError, Indexer, PagedKeyCache, RuntimeConfig, TopKRuntime
from dsa_runtime.tracing import between_graphs
from tests.entry_points import ALL, COLS, ROWS, WITH_OUT, K, entry_point
from tests.ranks import run_ranks
from tests.selection_checks import noise

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


TRACERS = {
    "torch.jit.trace": lambda f, x: torch.jit.trace(f, x, check_trace=False),
    "make_fx": lambda f, x: make_fx(f)(x),
    "tracer": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "torch.export": lambda f, x: torch.export.export(Wrapped(f), (x,), strict=False).module(),
    "torch.func": lambda f, _: lambda x: torch.vmap(f)(x[None])[0],
}


def inputs(device):
    return [noise(ROWS, COLS, seed).to(device) for seed in range(2)]


def buffer(device):
    return torch.zeros(ROWS, K, dtype=torch.int32, device=device)


@pytest.mark.parametrize("name", WITH_OUT)
def test_autograd_notices_that_out_was_written_again(name, device):
    select, (first, second) = entry_point(name, device), inputs(device)
    values, out = torch.ones(COLS, device=device, requires_grad=True), buffer(device)
    select(first, out)
    loss = values.index_select(0, select(first, out).view(-1)).sum()
    select(second, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def _follower_backward(rank):
    with TopKRuntime(RuntimeConfig(tp=2, device="cpu")) as runtime:
        values, out = torch.ones(COLS, requires_grad=True), buffer("cpu")
        for write in (lambda: runtime.select(noise(ROWS, COLS), None, K, out=out), None):
            loss = values.index_select(0, out.view(-1)).sum()
            write() if write else runtime.broadcast(out)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def test_autograd_notices_what_a_collective_wrote():
    run_ranks(2, _follower_backward)


@pytest.mark.parametrize("name", ALL)
def test_scores_that_need_a_gradient_and_modes_that_only_watch(name, device):
    select, (x, _) = entry_point(name, device), inputs(device)
    expected = select(x)
    assert torch.equal(select(x.clone().requires_grad_()), expected)
    with FlopCounterMode(display=False):
        assert torch.equal(select(x), expected)
    with torch.autocast(device, torch.bfloat16), torch.inference_mode():
        assert torch.equal(select(x, buffer(device)), expected)


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_of_select_topk_selects_from_new_scores(tracer, with_out, device):
    select, (first, second) = entry_point("select_topk", device), inputs(device)

    def step(x):
        if not with_out or tracer == "torch.func":  # vmap cannot batch an operator that writes
            return select(x)
        select(x, out := x.new_zeros(ROWS, K, dtype=torch.int32))
        return out + 0

    assert torch.equal(TRACERS[tracer](step, first)(second), select(second))


@pytest.mark.parametrize("name", ALL[1:])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_call_with_state_names_the_tracer_that_it_refuses(tracer, name):
    select, (first, second) = entry_point(name, "cpu"), inputs("cpu")
    with pytest.raises(DSAError, match=f"cannot run under .*{tracer}"):
        TRACERS[tracer](lambda x: select(x), first)(second)


def test_symbolic_tracing_is_named():
    with pytest.raises(DSAError, match=r"torch\.fx"):
        torch.fx.symbolic_trace(Wrapped(entry_point("select_topk", "cpu")))


def test_every_entry_point_gives_the_eager_bytes_in_one_compiled_function(device):
    selects, out = [entry_point(name, device) for name in ALL], buffer(device)

    def step(x):
        return [select(x * 2) + 1 for select in selects], selects[2](x, out) + 1

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager")
    for x in inputs(device):
        torch.testing.assert_close(compiled(x), step(x), rtol=0, atol=0)


def test_a_compiled_decode_loop_appends_and_selects(device):
    indexer = Indexer(TopKRuntime(RuntimeConfig(device=device)), K)

    def step(cache, x):
        windows = cache.append("sequence", x[:, :128] * 2)
        return indexer.select(x.view(-1, 16, 128), x[:, :16].abs(), cache, windows) + 1

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager")
    caches = [PagedKeyCache(4, device) for _ in range(2)]
    for seed in range(12):
        x = noise(1 + seed % 3, COLS, seed).to(device)
        assert torch.equal(compiled(caches[0], x), step(caches[1], x))


def test_no_call_between_graphs_is_traced_whatever_its_arguments():
    compiling = []

    def probe(number):
        def function(value):
            compiling.append(torch.compiler.is_compiling())
            return torch.ones(1) * number

        return between_graphs(function)

    torch.compiler.reset()
    for call in map(probe, range(12)):  # more than dynamo recompiles one function
        for value in ("no tensor", torch.ones(1)):
            torch.compile(functools.partial(call, value), backend="eager")()
    assert compiling == [False] * 24
