"""Whatever the entry point: NumPy stands for Python and torch, and `out` may overlap an input."""

import numpy as np
import pytest
import torch

from dsa_runtime import (
    DSAError,
    DSATopKBackend,
    Indexer,
    LayerReuse,
    PagedKeyCache,
    RuntimeConfig,
    TopKRuntime,
    Windows,
    select_topk,
)
from dsa_runtime.config import KernelConfig
from dsa_runtime.reference import reference_topk
from tests.indexer.cases import filled_cache, make_indexer, normal, queries_and_weights
from tests.ranks import run_ranks
from tests.selection_checks import ints, noise, seeded

SCORES, LENGTHS = noise(4, 256), ints(256, 100, 3, 0)
TABLE = torch.randperm(32, generator=seeded(0)).int().view(4, 8)
OPTIONS = {"keep_first": 1, "keep_last": 2, "page_table": TABLE, "page_size": 32}


def in_numpy(value, integer=np.int64):
    if isinstance(value, dict):
        return {name: in_numpy(each, integer) for name, each in value.items()}
    return value.numpy() if torch.is_tensor(value) else integer(value)


@pytest.mark.parametrize("integer", [np.int64, np.uint8, np.array, torch.tensor])
def test_every_selection_takes_numpy(integer):
    expected = reference_topk(SCORES, LENGTHS, 6, **OPTIONS)
    given, options = (SCORES.numpy(), LENGTHS.numpy(), integer(6)), in_numpy(OPTIONS, integer)
    with TopKRuntime(RuntimeConfig(tp=integer(1), device="cpu")) as runtime:
        out = np.zeros((4, 6), np.int32)
        results = [
            select_topk(*given, **options),
            select_topk(*given, **options, out=out),
            torch.from_numpy(out),
            runtime.select(*given, rows=integer(4), **options),
            runtime.select_context_parallel(*given, interleave=integer(200), **options),
            runtime.broadcast(out),
        ]
        assert runtime.own_rows(integer(4)) == slice(0, 4, 1)
    assert all(torch.equal(result, expected) for result in results)
    assert torch.equal(DSATopKBackend.NATIVE.topk_func(*given), reference_topk(SCORES, LENGTHS, 6))


def test_a_numpy_k_on_any_device_and_compiled(device):
    scores, expected = SCORES.to(device), reference_topk(SCORES.numpy(), None, np.int64(6))
    compiled = torch.compile(select_topk, backend="eager")
    for select in (select_topk, select_topk, compiled):
        assert torch.equal(select(scores, None, np.int64(6)).cpu(), expected)


def test_arrays_that_torch_cannot_share_are_read_but_not_written():
    expected, frozen = reference_topk(SCORES, None, 6), SCORES.numpy().copy()
    frozen.flags.writeable = False
    for scores in (frozen, frozen.astype(">f4"), frozen[::-1].copy()[::-1]):
        assert torch.equal(select_topk(scores, None, 6), expected)
    with pytest.raises(DSAError, match="out is an array that torch cannot write"):
        select_topk(SCORES, None, 6, out=np.zeros((4, 6), np.int32)[::-1])
    for k in (np.True_, np.float32(6), torch.tensor(True)):
        with pytest.raises(DSAError, match="k must be an int"):
            select_topk(SCORES, None, k)
    with pytest.raises(DSAError, match="scores has dtype object"):
        select_topk(frozen.astype(object), None, 6)
    with pytest.raises(DSAError, match="scores must be a tensor, got MaskedArray"):
        select_topk(np.ma.masked_less(frozen, 0), None, 6)


def test_the_indexer_and_its_cache_take_numpy():
    keys = normal(0, 200, 128, dtype=torch.float32)
    queries, weights = queries_and_weights(0, 2, 16, "cpu", torch.float32)

    def run(given):
        cache = PagedKeyCache(given(4), hadamard=np.True_, page_size=given(64))
        table = cache.append({"a": given(200)}, given(keys)).page_table
        cache.truncate("a", given(190))
        windows = Windows.speculative(given(table), given(ints(190)), given(2), given(190))
        indexer = make_indexer("cpu", given(8), keep_last=given(1), memory_budget=given(10**6))
        wrapped = PagedKeyCache.wrap(given(cache.data), hadamard=True)
        wrapped.store(given(keys[:1]), given(ints(5)))
        batch = given(queries), given(weights), wrapped, windows
        return indexer.select(*batch, slots=True), indexer.scores(*batch), cache.sequences

    torch.testing.assert_close(run(in_numpy), run(lambda value: value), rtol=0, atol=0)


def test_settings_become_plain_values():
    given = RuntimeConfig(tp=np.int32(2), timeout=np.float32(5), audit=np.True_, topk=np.int64(8))
    assert repr(given) == repr(RuntimeConfig(tp=2, timeout=5.0, audit=True, topk=8))
    with pytest.raises(DSAError, match="cache_dir must be a path, got 7"):
        KernelConfig(cache_dir=7)


def _selects_into_its_inputs(select, device):
    expected = reference_topk(SCORES, LENGTHS, 8, **OPTIONS)
    for name in ("page_table", "lengths", "scores") * 2:  # the second time, the layout is known
        call = {"scores": SCORES, "lengths": LENGTHS, "k": 8, **OPTIONS}
        call = {n: v.to(device, copy=True) if torch.is_tensor(v) else v for n, v in call.items()}
        if name == "lengths":
            call["lengths"] = (out := call["lengths"][:, None].repeat(1, 8)).view(-1)[::8]
        else:
            out = call[name].view(torch.int32)[:, :8]
        assert torch.equal(select(**call, out=out).cpu(), expected), name


@pytest.mark.parametrize("fuse", [False, True])
def test_out_may_overlap_an_input(device, fuse):
    _selects_into_its_inputs(select_topk, device)
    with TopKRuntime(RuntimeConfig(device=device, fuse_topk=fuse)) as runtime:
        _selects_into_its_inputs(runtime.select, device)
        _selects_into_its_inputs(
            lambda **call: runtime.select_context_parallel(**call, first_column=0), device
        )


def _overlap_in_a_group(rank):
    with TopKRuntime(RuntimeConfig(tp=2, device="cpu")) as runtime:
        _selects_into_its_inputs(runtime.select, "cpu")
        with TopKRuntime(RuntimeConfig(sync="sharded"), runtime.group) as sharded:
            _selects_into_its_inputs(sharded.select, "cpu")


def test_out_may_overlap_an_input_on_every_rank():
    run_ranks(2, _overlap_in_a_group)


@pytest.mark.parametrize("layers", [(None,), (0,), (0, 1)])
@pytest.mark.parametrize("fuse", [False, True])
def test_the_indexers_out_may_overlap_its_windows(device, fuse, layers):
    runtime, cache = (
        TopKRuntime(RuntimeConfig(device=device, fuse_topk=fuse)),
        filled_cache([500], device),
    )
    reuse = None if layers == (None,) else LayerReuse(pattern="FS")
    indexer = Indexer(runtime, 8, memory_budget=5000, reuse=reuse)  # a row at a time
    windows, batch = cache.windows({0: 4}), (*queries_and_weights(0, 4, 16, device), cache)
    expected = make_indexer(device, 8).select(*batch, windows, slots=True)
    for layer in layers:
        out = windows.page_table.repeat(4, 1)
        indexer.select(*batch, windows._replace(page_table=out), layer=layer, slots=True, out=out)
        assert torch.equal(out, expected)
