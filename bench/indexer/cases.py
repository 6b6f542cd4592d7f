"""The shapes that are timed, and their inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_runtime import PagedKeyCache, Windows
from dsa_runtime.cache.fp8 import FP8_KEYS, quantise
from dsa_runtime.cache.key_format import PAGE_TOKENS

K = 1024
TOP_K = 2048
_PAGES_AT_ONCE = 2048


@dataclass(frozen=True)
class Case:
    phase: str
    """"decode": a row for each of `rows` sequences. "prefill": one sequence's last rows."""
    heads: int
    rows: int
    length: int

    @property
    def name(self) -> str:
        return f"{self.phase} {self.rows:,} x {self.length // K}K, {self.heads} heads"


@dataclass(frozen=True)
class Inputs:
    queries: Tensor
    weights: Tensor
    fp8_queries: Tensor
    fp8_weights: Tensor
    """`weights` times the scales of `fp8_queries`."""
    cache: PagedKeyCache
    windows: Windows
    out: Tensor


def all_cases() -> list[Case]:
    shapes = [("decode", rows, size * K) for rows in (1, 16, 64) for size in (32, 128)]
    shapes += [("prefill", 4096, size * K) for size in (8, 32, 128)]
    return [Case(phase, heads, rows, size) for heads in (64, 32) for phase, rows, size in shapes]


def make_inputs(case: Case) -> list[Inputs]:
    """The inputs that one graph rotates over, each with its own cache, as layers have."""
    torch.manual_seed(0)
    small = case.phase == "decode" and case.rows * case.length <= 2048 * K
    return [_inputs(case) for _ in range(8 if small else 2)]


def _inputs(case: Case) -> Inputs:
    sequences = case.rows if case.phase == "decode" else 1
    pages = sequences * case.length // PAGE_TOKENS
    table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(sequences, -1)
    cache = PagedKeyCache.wrap(
        torch.empty(pages, FP8_KEYS.page_bytes, dtype=torch.uint8, device="cuda")
    )
    tokens = torch.arange(pages * PAGE_TOKENS, device="cuda")
    for slots in tokens.split(_PAGES_AT_ONCE * PAGE_TOKENS):
        cache.store(torch.randn(len(slots), FP8_KEYS.head_size, device="cuda"), slots)
    lengths = torch.full((sequences,), case.length, dtype=torch.int32, device="cuda")
    windows = Windows(table, lengths)
    if case.phase == "prefill":
        windows = Windows.speculative(table, lengths, case.rows)
    queries = torch.randn(
        case.rows, case.heads, FP8_KEYS.head_size, dtype=torch.bfloat16, device="cuda"
    )
    weights = (
        torch.randn(case.rows, case.heads, device="cuda")
        * (case.heads * FP8_KEYS.head_size) ** -0.5
    )
    values, scales = quantise(queries, cache.quantisation)
    out = torch.empty(case.rows, TOP_K, dtype=torch.int32, device="cuda")
    return Inputs(queries, weights, values, weights * scales, cache, windows, out)
