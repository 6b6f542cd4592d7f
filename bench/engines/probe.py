"""`Probe`: inside an engine's process, it counts our calls and compares our selections."""

import functools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.engines.protocol import Call, Comparison
from dsa_runtime import Indexer, Windows
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import UNMAPPED, IndexMap

_STEPS = "prefill", "decode", "mixed", "verify", "draft"


class Probe:
    """It appends pickles to `log`. A replay's comparison follows with the next eager layer's."""

    def __init__(self, log: Path, compares: bool) -> None:
        self._log, self._compares = log.open("ab", buffering=0), compares
        self._calls: list[tuple[Indexer, tuple[Any, ...]]] = []
        self._tallies: Tensor | None = None  # [step, replayed, (rows, differing, gap)]
        select = Indexer.select

        @functools.wraps(select)
        def noting(indexer: Indexer, *batch: Any, **options: Any) -> Tensor:
            self._calls.append((indexer, batch))
            return select(indexer, *batch, **options)

        Indexer.select = noting

    def watch(
        self,
        step: str,
        ours: Callable[[], Tensor],
        stock: Callable[[], Tensor],
        mapping: Callable[[int], IndexMap] = lambda rows: UNMAPPED,
    ) -> Tensor:
        """Run a layer's selection. `mapping` is what the engine wants done to that many rows."""
        result = ours()
        calls, self._calls = self._calls, []
        captured = torch.cuda.is_current_stream_capturing()
        for indexer, _ in calls:
            runtime = indexer.runtime
            self._write(Call(step, captured, runtime.config.sync, runtime.group.size))
        if self._compares and calls:
            mine = result.clone()
            theirs = stock().clone()
            result.copy_(mine)  # both may write to one buffer
            scores = _joined([indexer.scores(*batch) for indexer, batch in calls])
            lengths = torch.cat([_windows(batch).lengths for _, batch in calls])
            rows = len(scores)
            found = _compare(scores, lengths, mine[:rows], theirs[:rows], mapping(rows))
            self._tally(step, captured, found)
        return result

    def _tally(self, step: str, captured: bool, found: Tensor) -> None:
        if self._tallies is None:  # an engine runs a step before it captures one
            with torch.inference_mode(False):
                self._tallies = torch.zeros(len(_STEPS), 2, 3, device=found.device)
        tally = self._tallies[_STEPS.index(step), int(captured)]
        tally[:2] += found[:2]
        tally[2:] = torch.maximum(tally[2:], found[2:])
        if not captured:
            for name, both in zip(_STEPS, self._tallies.tolist(), strict=True):
                for replayed, (rows, differing, gap) in enumerate(both):
                    if rows:
                        self._write(Comparison(name, replayed == 1, int(rows), int(differing), gap))
            self._tallies.zero_()

    def _write(self, entry: Call | Comparison) -> None:
        self._log.write(pickle.dumps(entry))


def _windows(batch: tuple[Any, ...]) -> Windows:
    return batch[3]


def _joined(parts: list[Tensor]) -> Tensor:
    width = max(part.shape[1] for part in parts)
    pad = torch.nn.functional.pad
    return torch.cat([pad(part, (0, width - part.shape[1]), value=-torch.inf) for part in parts])


def _compare(
    scores: Tensor, lengths: Tensor, mine: Tensor, theirs: Tensor, mapping: IndexMap
) -> Tensor:
    """A `Comparison`'s three numbers. It never waits for the device."""
    (rows, width), k = scores.shape, mine.shape[1]
    keys = torch.arange(width, dtype=torch.int32, device=scores.device).repeat(rows, 1)
    inside, long = keys < lengths[:, None], lengths > k
    map_positions(keys.masked_fill_(~inside, -1), mapping, KernelConfig())
    in_mine, in_theirs = (_among(keys, each) & inside for each in (mine, theirs))
    differs = in_mine ^ in_theirs
    kth = scores.masked_fill(~in_mine, torch.inf).amin(1, keepdim=True)
    largest = scores.masked_fill(~inside, 0).abs().amax(1).clamp(min=1e-30)
    gaps = (scores - kth).abs().masked_fill(~differs, 0).amax(1) / largest
    gaps = gaps.masked_fill(in_mine.sum(1) != in_theirs.sum(1), torch.inf).masked_fill(~long, 0)
    return torch.stack([long.sum(), (differs.any(1) & long).sum(), gaps.amax()]).float()


def _among(keys: Tensor, selected: Tensor) -> Tensor:
    ordered = selected.sort(1).values
    places = torch.searchsorted(ordered, keys).clamp_(max=ordered.shape[1] - 1)
    return ordered.gather(1, places) == keys
