"""`select_packed`: the indexer's selection for a trainer, which has plain tensors and no cache.

The keys go into a temporary cache, in order, and are scored by the indexer's own code. A window
may start anywhere, so a row is scored from the start of its first page and selected from the rest.
"""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_device,
    check_integer,
    check_tensor,
)
from dsa_runtime.cache.arithmetic import check_arithmetic
from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import ArgumentError
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.planner import score_in_chunks
from dsa_runtime.indexer.scorers.registry import create_scorer
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.topk.request import check_rules
from dsa_runtime.topk.select import select_topk
from dsa_runtime.tracing import between_graphs

_CPU_KEYS_AT_ONCE = 4096  # quantising them takes a few float32 copies
_CPU_BUDGET = 68_000_000  # bytes; the widest row fits, and more is no faster


@between_graphs
def select_packed(
    queries: Tensor,
    keys: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    k: int,
    *,
    max_length: int | None = None,
    memory_budget: int = 512_000_000,
    scorer: str = "native",
    tie_break: str | None = None,
    keep_first: int = 0,
    keep_last: int = 0,
    arithmetic: str | Recording | None = None,
    **cache_options: Any,
) -> Tensor:
    """Select what `Indexer.select` would, for rows that see `keys[starts[row] : ends[row]]`.

    No other rank takes part. On a GPU this never waits for the device, and cuts a window to fit
    `keys` and `max_length`; the CPU refuses such a window.

    Args:
        queries: `[rows, heads, 128]`, as in `Indexer.select`.
        keys: `[keys, 128]` floats, of any number of sequences.
        weights: `[rows, heads]`.
        starts, ends: `[rows]`. A row whose end is not after its start is all -1.
        k: from 1 to 8,192.
        max_length: no window is longer. On a GPU, it lets more rows share the scratch.
        memory_budget, scorer, tie_break, keep_first, keep_last: as in `Indexer`.
        arithmetic: how the rollout rotated and quantised: its recording, or a name such as
            `ModelDescription.arithmetic` returns.
        cache_options: further options of the rollout's `PagedKeyCache`. Pass `hadamard=False` if
            the queries and keys are already rotated.

    Returns:
        int32 `[rows, k]`: indices into `keys` in ascending order, then -1.
    """
    k, first, last = check_rules(k, tie_break, keep_first, keep_last)
    budget = check_integer("memory_budget", memory_budget, 1, 2**62)
    keys = check_tensor("keys", keys, FLOAT_DTYPES, ["keys", "head size"], None)
    device = check_device(keys.device)
    name = arithmetic_of(arithmetic)
    cache = PagedKeyCache(max(pages_for(len(keys)), 1), device, arithmetic=name, **cache_options)
    size, dtypes = cache.key_format.head_size, (*FLOAT_DTYPES, cache.key_format.query_dtype)
    check_tensor("keys", keys, FLOAT_DTYPES, ["keys", size], device)
    queries = check_tensor("queries", queries, dtypes, ["rows", "heads", size], device)
    rows, heads, _ = queries.shape
    cache.key_format.check_heads(heads)
    weights = check_tensor("weights", weights, FLOAT_DTYPES, [rows, heads], device)
    starts = check_tensor("starts", starts, INDEX_DTYPES, [rows], device)
    ends = check_tensor("ends", ends, INDEX_DTYPES, [rows], device)
    kernels = cache_options.get("kernels") or KernelConfig()
    budget = min(budget, _CPU_BUDGET) if keys.is_cpu else budget
    chosen_scorer = create_scorer(scorer, device, kernels)

    starts, lengths, longest = _fit(starts.long(), ends.long(), len(keys), max_length)
    if not (rows and longest):
        return torch.full((rows, k), -1, dtype=torch.int32, device=device)
    windows = _page_windows(starts, lengths, longest, len(keys))
    _fill(cache, keys)
    out, lead = starts.new_empty(rows, k), starts % PAGE_TOKENS
    options: dict[str, Any] = {"tie_break": tie_break, "keep_first": first, "keep_last": last}
    batch = Batch(queries.detach(), weights.detach().float(), cache, windows)
    for own, scores in score_in_chunks(batch, chosen_scorer, budget, k):
        select_topk(
            scores, lengths[own], k, lead[own], out=out[own], offsets=starts[own], **options
        )
    return out


def arithmetic_of(rollout: str | Recording | None) -> str | None:
    """The name of an arithmetic, given that name or a recording that holds it."""
    if not isinstance(rollout, Recording):
        return None if rollout is None else check_arithmetic(rollout)
    if (name := (rollout.model or {}).get("arithmetic")) is None:
        raise ArgumentError(
            "the recording names no arithmetic; for the checkpoint's, "
            "pass arithmetic=describe(config).arithmetic(recording)"
        )
    return check_arithmetic(name)


def _fit(starts: Tensor, ends: Tensor, keys: int, limit: int | None) -> tuple[Tensor, Tensor, int]:
    """The windows as int32 starts and lengths inside the keys, and a bound on their length."""
    longest = keys
    if limit is not None:
        longest = min(keys, check_integer("max_length", limit, 0, MAX_COLUMNS))
    if starts.is_cpu and len(starts):
        outside = (ends > starts) & ((starts < 0) | (ends > keys))
        lengths = (ends - starts).where(ends > starts, 0)
        for wrong, cause in [
            (outside, f"outside the {keys} keys"),
            (lengths > longest, f"longer than max_length={limit}"),
        ]:
            if wrong.any():
                row = int(wrong.nonzero()[0])
                raise ArgumentError(
                    f"starts[{row}] = {int(starts[row])} and ends[{row}] = {int(ends[row])} "
                    f"give a window {cause}"
                )
        longest = int(lengths.max())
    starts = starts.clamp(0, keys)
    lengths = (ends.clamp(0, keys) - starts).clamp_(0, longest)
    return starts.where(lengths > 0, 0).int(), lengths.int(), longest


def _page_windows(starts: Tensor, lengths: Tensor, longest: int, keys: int) -> Windows:
    """Row p of the page table lists the pages from p on, so the table is a view of one list."""
    pages, width = pages_for(keys), min(longest + PAGE_TOKENS - 1, keys)
    if width > MAX_COLUMNS:
        raise ArgumentError(
            f"among more than {MAX_COLUMNS} keys, windows and max_length may be at most "
            f"{MAX_COLUMNS - PAGE_TOKENS + 1} long, but a window could have {longest}"
        )
    numbers = torch.arange(pages + pages_for(width) - 1, dtype=torch.int32, device=starts.device)
    table = numbers.clamp_(max=pages - 1).unfold(0, pages_for(width), 1)
    return Windows(table, lengths + starts % PAGE_TOKENS, starts // PAGE_TOKENS, width)


def _fill(cache: PagedKeyCache, keys: Tensor) -> None:
    step = _CPU_KEYS_AT_ONCE if keys.is_cpu else len(keys)
    slots = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
    for part, places in zip(keys.split(step), slots.split(step), strict=True):
        cache.store(part, places)
