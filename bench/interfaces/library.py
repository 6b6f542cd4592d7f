"""Cases for selecting from scores, for the indexer, and for `torch.compile` around them."""

import itertools
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from bench.interfaces.case import HEADS, TOP_K, Call, Case, Setting
from dsa_runtime import (
    DSATopKBackend,
    Grouping,
    Indexer,
    KeyBlocks,
    LayerReuse,
    PagedKeyCache,
    TopkTransformMethod,
    Windows,
    select_topk,
)
from dsa_runtime.cache.key_format import pages_for
from dsa_runtime.training import select_packed

_PACKED_LENGTH = 3000


def filled_cache(setting: Setting) -> PagedKeyCache:
    batch = setting.batch
    pages = 2 * batch.count * pages_for(batch.length + batch.rows_each)
    cache = PagedKeyCache(pages, setting.runtime.device)
    for name in setting.counts:
        cache.append(name, setting.normal(batch.length, 128))
    return cache


def _indexer_inputs(setting: Setting) -> tuple[Tensor, Tensor, PagedKeyCache, Windows]:
    rows, cache = setting.batch.rows, filled_cache(setting)
    queries, weights = setting.normal(rows, HEADS, 128), setting.normal(rows, HEADS).float()
    return queries, weights, cache, cache.windows(setting.counts)


def _graph_replay(call: Call) -> Call:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def from_scores(setting: Setting) -> Iterator[Case]:
    table, lengths, owners, width = filled_cache(setting).windows(setting.counts)
    scores = setting.normal(len(lengths), width or 0, dtype=torch.float32)
    plain = partial(select_topk, scores, lengths, TOP_K)
    yield Case("`select_topk`", plain, "`torch.topk`", partial(scores.topk, TOP_K, sorted=False))
    in_runtime = partial(setting.runtime.select, scores, lengths, TOP_K)
    yield Case("`TopKRuntime.select`", in_runtime, "`select_topk`", plain)
    metadata = SimpleNamespace(real_page_table=table, page_size=64)
    paged = scores, lengths, TOP_K, TopkTransformMethod.PAGED, metadata
    yield Case(
        "SGLang's `topk_transform`",
        partial(DSATopKBackend.NATIVE.topk_transform, *paged, batch_idx_list=owners),
        "`select_topk` to slots",
        partial(plain, page_table=table, table_rows=owners),
    )


def indexer(setting: Setting) -> Iterator[Case]:
    runtime, batch = setting.runtime, setting.batch
    inputs = _indexer_inputs(setting)
    rest, windows = inputs[:3], inputs[3]
    select = Indexer(runtime, TOP_K).select
    plain = partial(select, *inputs)
    yield Case("`Indexer.select`", plain, "its graph", _graph_replay(plain))
    beside = "`Indexer.select`", plain

    # Like the first layer of an eager decode loop, each call has a `max_length` of its own.
    ends = itertools.count(batch.length)
    table = torch.nn.functional.pad(windows.page_table, (0, pages_for(batch.length)))
    growing = (windows._replace(page_table=table, max_length=end) for end in ends)
    yield Case("at a new length", lambda: select(*rest, next(growing)), *beside)

    reusing = Indexer(runtime, TOP_K, reuse=LayerReuse(pattern="FS"))
    selected = reusing.select(*inputs, layer=0)
    reuse = partial(reusing.select, *inputs, layer=1)
    yield Case("in a layer that reuses", reuse, "a copy", selected.clone)

    pooled = Indexer(runtime, TOP_K // 4, grouping=Grouping(4, "groups and tail"))
    in_tokens = windows._replace(lengths=4 * windows.lengths + 1, max_length=None)
    yield Case("from pooled keys", partial(pooled.select, *rest, in_tokens), *beside)
    blocks = KeyBlocks.empty(batch.rows, 512, 8, runtime.device)
    yield Case("publishing blocks", partial(plain, publish=blocks), *beside)
    yield Case("within blocks", partial(plain, within=blocks), *beside)
    yield Case("`Indexer.scores`", partial(Indexer(runtime).scores, *inputs), *beside)
    yield _packed(setting)


def _packed(setting: Setting) -> Case:
    """Whole sequences in one row, as a trainer has them. The reference starts from a cache."""
    count = max(setting.batch.length // _PACKED_LENGTH, 1)
    rows, device = count * _PACKED_LENGTH, setting.runtime.device
    queries, keys = setting.normal(rows, HEADS, 128), setting.normal(rows, 128)
    weights, ends = setting.normal(rows, HEADS).float(), torch.arange(1, rows + 1, device=device)
    starts = (ends - 1) // _PACKED_LENGTH * _PACKED_LENGTH
    cache = PagedKeyCache(count * pages_for(_PACKED_LENGTH), device)
    windows = cache.append(dict.fromkeys(range(count), _PACKED_LENGTH), keys)
    return Case(
        "`select_packed`",
        partial(select_packed, queries, keys, weights, starts, ends, TOP_K),
        "`Indexer.select`",
        partial(Indexer(setting.runtime, TOP_K).select, queries, weights, cache, windows),
    )


def compiled(setting: Setting) -> Iterator[Case]:
    queries, weights, cache, windows = _indexer_inputs(setting)
    scores = setting.normal(len(queries), windows.width, dtype=torch.float32)
    select = Indexer(setting.runtime, TOP_K).select

    def from_scores() -> Tensor:
        return select_topk(scores, windows.lengths, TOP_K)

    def from_queries() -> Tensor:
        return select(queries, weights, cache, windows)

    for name, call in ("`select_topk`", from_scores), ("`Indexer.select`", from_queries):
        yield Case(f"{name}, compiled", torch.compile(call, dynamic=False), "eager", call)
