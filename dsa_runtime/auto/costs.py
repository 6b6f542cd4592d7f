"""What a call costs when it is replicated and when it is divided, and so which mode it gets.

This is only arithmetic, so ranks that hold the same `Costs` and the same `Load` choose alike.
"""

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple

from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.indexer.division.modes import DividedKeys, ShardedByRows
from dsa_runtime.indexer.plan import choose_mode
from dsa_runtime.kernels.division.shapes import MAX_DIVIDED_ROWS
from dsa_runtime.sync.gathered_rows import GatheredRows, Sharded, coded_if_large
from dsa_runtime.sync.modes import Replicated, SyncMode

TIMED_HEADS = 64
# On an H200, what a prefill spends on a key apart from its heads is worth this many heads.
_HEADS_OF_OVERHEAD = 12
# A graph is replayed with any lengths. It divides a call only if that loses at most this many
# microseconds on short rows, and gains this many times the loss when the cache is full.
_MOST_LOSS, _GAIN_FOR_A_LOSS = 20.0, 3.0
_WORD_BYTES = 4


class Load(NamedTuple):
    """The size of one call."""

    rows: int
    k: int
    length: float = 0.0
    """The mean number of keys in a row. A row of at most k keys is not scored, and counts as 0."""
    sequences: int = 0
    """The rows of one sequence share the reading of its keys."""
    heads: int = TIMED_HEADS
    """0 if the caller has computed the scores."""
    key_bytes: int = FP8_KEYS.token_bytes


class Costs(NamedTuple):
    """Times in microseconds."""

    call: float
    """An undivided call that has next to nothing to score."""
    read_byte: float
    """Scoring in decode, which waits for memory, for each byte of keys."""
    score_pair: float
    """Scoring in prefill, for each key of each row, with `TIMED_HEADS` heads."""
    select_score: float
    divide_keys: float
    divide_rows: float
    """What the kernels of those two kinds of division add to a call."""
    code_index: float
    """Encoding and decoding, for each index of a result that is sent compressed."""
    latency: float
    send_byte: float
    """A collective, and each byte that a rank receives in it."""
    host: float = 0.0
    divided_host: float = 0.0
    """The host's time to launch a call on a GPU. An eager call takes at least that long."""

    def work(self, load: Load) -> float:
        """The part of a call that the ranks can share."""
        rows, _, length, sequences, heads, key_bytes = load
        reading = self.read_byte * key_bytes * min(sequences, rows)
        weight = (heads + _HEADS_OF_OVERHEAD) / (TIMED_HEADS + _HEADS_OF_OVERHEAD)
        scoring = max(reading, self.score_pair * weight * rows) if heads else 0.0
        return (scoring + self.select_score * rows) * length


class CostModel(NamedTuple):
    """Chooses this rank's mode. `position_bound` is as in `StepContext`."""

    costs: Costs
    ranks: int
    rank: int
    position_bound: int | None

    def for_known_lengths(self, load: Load) -> SyncMode:
        """Return the cheaper mode for an eager call."""
        costs, sharded = self.costs, Sharded(self.ranks, self.rank)
        whole = costs.call + costs.work(load)
        divided = whole + self._loss(sharded, load) - self._saving(sharded, load)
        pays = max(divided, costs.divided_host) < max(whole, costs.host)
        return sharded if pays else Replicated(self.ranks, self.rank)

    def for_graph(self, most: Load) -> SyncMode:
        """Return the mode for a captured call, whose lengths may be anything up to `most`."""
        for mode, loss in self.cheap_divisions(most):
            if self._saving(mode, most) - loss >= _GAIN_FOR_A_LOSS * loss:
                return mode
        return Replicated(self.ranks, self.rank)

    def cheap_divisions(self, load: Load) -> Iterator[tuple[Sharded, float]]:
        """Yield each way to divide a call that can lose little, and the most that it can lose.

        Divided keys come first, because they balance any lengths. Whole rows send fewer bytes.
        """
        for kind in (Sharded, ShardedByRows) if load.heads else (Sharded,):
            if (loss := self._loss(mode := kind(self.ranks, self.rank), load)) <= _MOST_LOSS:
                yield mode, loss

    def describe(self, k: int, longest: int, captures: bool) -> str:
        """Give the costs, and the lengths up to `longest` from which two usual calls divide."""
        costs, examples = self.costs, []
        for phase, load in (("decode", Load(64, k, 0, 64)), ("prefill", Load(8192, k, 0, 1))):
            length = self._shortest_divided(load, range(k + 1, longest + 1))
            where = f"from {length:,} keys a row" if length else "never (the link is too slow)"
            examples.append(f"{load.rows:,} {phase} rows {where}")
        if captures:
            counts = range(MAX_DIVIDED_ROWS, 0, -1)
            most = next((rows for rows in counts if any(self.cheap_divisions(Load(rows, k)))), 0)
            calls = f"up to {most} rows if the cache is large" if most else "nothing"
            examples.append(f"in a CUDA graph {calls}")
        return (
            f"a collective takes {costs.latency:,.1f} us and {costs.send_byte * 1e6:,.1f} us a MB; "
            f"a million keys take {costs.work(Load(1, k, 1e6, 1)):,.1f} us in decode and "
            f"{costs.work(Load(1, k, 1e6, 0)):,.1f} us a row in prefill; with k = {k} the group "
            f"divides {', '.join(examples)}"
        )

    def _shortest_divided(self, load: Load, lengths: range) -> int | None:
        def divides(length: int) -> bool:
            return self.for_known_lengths(load._replace(length=length)).communicates

        index = bisect.bisect_left(lengths, True, key=divides)
        return lengths[index] if index < len(lengths) else None

    def _refined(self, mode: Sharded, load: Load) -> SyncMode:
        if load.heads:
            return choose_mode(mode, load.rows, load.k, True, self.position_bound)
        return coded_if_large(mode, load.rows, load.k, self.position_bound)

    def _loss(self, sharded: Sharded, load: Load) -> float:
        """What dividing adds to a call, whatever its lengths."""
        costs, mode = self.costs, self._refined(sharded, load)
        received = _WORD_BYTES * math.prod(mode.part_shape(load.rows, load.k)) * (self.ranks - 1.0)
        if isinstance(mode, GatheredRows):
            kernels = costs.divide_rows + costs.code_index * load.rows * load.k * bool(mode.code)
        else:
            assert isinstance(mode, DividedKeys)
            kernels = costs.divide_keys
            if not mode.shape.gathers:  # an all-reduce passes an n-th of the buffer round twice
                received *= 2 / self.ranks
        return kernels + costs.latency + costs.send_byte * received

    def _saving(self, sharded: Sharded, load: Load) -> float:
        mode, share = self._refined(sharded, load), 1 / self.ranks
        if isinstance(mode, GatheredRows) and load.rows:
            share = min(mode.rows_each(load.rows) / load.rows, 1.0)
        return self.costs.work(load) * (1 - share)
