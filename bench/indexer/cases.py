"""The shapes that are timed, and their inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bench.batches import CONTEXT, K, M, Sequences, prefill_chunks, size_name, traffic
from dsa_runtime import Grouping, PagedKeyCache, Windows
from dsa_runtime.cache.fp8 import FP8_KEYS, quantise
from dsa_runtime.cache.key_format import PAGE_TOKENS

TOP_K = 2048
_PAGES_AT_ONCE = 2048


@dataclass(frozen=True)
class Case:
    group: str
    heads: int
    batch: Sequences
    table: int | None = None
    """The tokens that a row of the page table covers. By default, the longest sequence's."""
    shared: int = 0
    """The length of a prefix whose pages all the sequences share."""
    k: int = TOP_K
    tokens_per_key: int = 1
    slots: bool = False
    """Whether the selected positions are mapped to cache slots."""

    @property
    def keys(self) -> int:
        """The number of keys in the longest sequence."""
        return self.batch.length // self.tokens_per_key

    @property
    def width(self) -> int:
        return (self.table or self.batch.length) // self.tokens_per_key

    @property
    def name(self) -> str:
        table = f", table {size_name(self.table)} wide" if self.table else ""
        shared = f", {size_name(self.shared)} shared" if self.shared else ""
        phase = "prefill" if self.batch.is_prefill else "decode"
        return f"{phase} {self.batch.name}{table}{shared}, {self.heads} heads"


@dataclass(frozen=True)
class Inputs:
    queries: Tensor
    weights: Tensor
    fp8_queries: Tensor
    fp8_weights: Tensor
    """`weights` times the scales of `fp8_queries`."""
    cache: PagedKeyCache
    windows: Windows
    """Their lengths count keys, not tokens."""
    out: Tensor
    slots: bool


def all_cases(seed: int = 0) -> list[Case]:
    even = [Sequences(rows, size * K) for rows in (1, 16, 64) for size in (32, 128)]
    even += [Sequences(1, size * K, 4096) for size in (8, 32, 128)]
    engine = [
        Sequences(1, 8 * K, 4096),
        Sequences(1, 128 * K, 4096),
        Sequences(256, 8 * K),
        Sequences(2, 512 * K, among=(62, 6 * K)),
        Sequences(64, 128 * K, mixed=True),
        *(Sequences(1, 128 * K, drafts) for drafts in (2, 4, 6)),
        Sequences(16, 32 * K, 4),
    ]
    return [
        *(
            Case("traffic", h, batch, CONTEXT, slots=True)
            for h in (64, 32)
            for batch in traffic(seed)
        ),
        *(Case("prefill", h, batch, CONTEXT) for h in (64, 32) for batch in prefill_chunks()),
        *(Case("even", heads, batch) for heads in (64, 32) for batch in even),
        *(Case("engine", heads, batch, table=M) for heads in (64, 32) for batch in engine),
    ]


def make_inputs(case: Case) -> list[Inputs]:
    """Return the inputs of one graph's calls. Each has its own cache, as a model's layers do."""
    torch.manual_seed(0)
    ends = case.batch.ends().cuda()
    small = not case.batch.is_prefill and int(ends.sum()) <= 2048 * K * case.tokens_per_key
    return [_inputs(case, ends) for _ in range(8 if small else 2)]


def _page_table(case: Case, ends: Tensor) -> tuple[Tensor, int]:
    """Return a table of shuffled pages, and the number of pages."""
    starts = torch.arange(0, case.width, PAGE_TOKENS, device="cuda")
    own = (starts < ends[:, None]) & (starts >= case.shared)
    shared = case.shared // PAGE_TOKENS
    pages = torch.randperm(shared + int(own.sum()), dtype=torch.int32, device="cuda")
    table = torch.zeros_like(own, dtype=torch.int32).masked_scatter_(own, pages[shared:])
    table[:, :shared] = pages[:shared]
    return table, len(pages)


def _inputs(case: Case, ends: Tensor) -> Inputs:
    table, pages = _page_table(case, ends // case.tokens_per_key)
    cache = PagedKeyCache.wrap(
        torch.empty(pages, FP8_KEYS.page_bytes, dtype=torch.uint8, device="cuda")
    )
    tokens = torch.arange(pages * PAGE_TOKENS, device="cuda")
    for slots in tokens.split(_PAGES_AT_ONCE * PAGE_TOKENS):
        cache.store(torch.randn(len(slots), FP8_KEYS.head_size, device="cuda"), slots)
    windows = Windows(table, ends)
    if case.batch.rows_each > 1:
        windows = Windows.speculative(table, ends, case.batch.rows_each)
    if case.table is None:
        windows = windows._replace(max_length=case.batch.length)
    windows = Grouping(case.tokens_per_key).key_windows(windows)
    queries = torch.randn(
        case.batch.rows, case.heads, FP8_KEYS.head_size, dtype=torch.bfloat16, device="cuda"
    )
    weights = (
        torch.randn(case.batch.rows, case.heads, device="cuda")
        * (case.heads * FP8_KEYS.head_size) ** -0.5
    )
    values, scales = quantise(queries, cache.quantisation.queries)
    out = torch.empty(case.batch.rows, case.k, dtype=torch.int32, device="cuda")
    return Inputs(queries, weights, values, weights * scales, cache, windows, out, case.slots)
