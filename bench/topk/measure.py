"""Times one case for each contender, and checks the answers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from bench.graph_timing import replay_microseconds
from bench.topk.cases import PAGE_SIZE, Case, Inputs, make_inputs
from bench.topk.contenders import CONTENDERS, FLOOR, Call, UnsupportedError

_CHECKED_ROWS = 64
_REPEATS = 10


def measure_case(case: Case, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return each contender's results, or a `status` that says why it could not run.

    `us` is the time in microseconds. `exact` says that no score left out beats a selected one,
    `repeats` that further calls gave the same bytes, and `contract` that those are the reference's.
    """
    rotation = make_inputs(case)
    rows = torch.arange(case.rows - 1, -1, -max(1, case.rows // _CHECKED_ROWS), device="cuda")
    expected = _expected(case, rotation[0], rows)
    pristine = rotation[0].scores.clone()
    results: dict[str, dict[str, Any]] = {}
    for name in names:
        rotation[0].scores.copy_(pristine)  # a peer may write outside the windows
        try:
            calls = [CONTENDERS[name](case, inputs) for inputs in rotation]
            results[name] = {"us": round(replay_microseconds(calls), 2)}
            if name != FLOOR:
                results[name] |= _check_answer(calls[0], rotation[0], rows, expected)
        except UnsupportedError:
            results[name] = {"status": "unsupported"}
        except ImportError as error:
            results[name] = {"status": "missing", "cause": str(error)}
        except Exception as error:  # a peer's failure is a result; the others still run
            results[name] = {"status": "failed", "cause": f"{error!r:.300}"}
    return results


def time_again(case: Case, results: dict[str, dict[str, Any]]) -> None:
    """Keep each contender's better time: on a shared host, whole seconds can run slow."""
    rotation = make_inputs(case)
    for name, result in reversed(results.items()):
        if "us" in result:
            calls = [CONTENDERS[name](case, inputs) for inputs in rotation]
            result["us"] = min(result["us"], round(replay_microseconds(calls), 2))


def _expected(case: Case, inputs: Inputs, rows: Tensor) -> Tensor:
    """Compute the reference on the GPU. A window shorter than k is followed by -1s."""
    scores = inputs.scores[rows, : case.length].float() + 0.0
    best = scores.sort(descending=True, stable=True).indices[:, : case.k].sort().values
    return best.masked_fill(best >= inputs.lengths[rows, None], -1)


def _check_answer(call: Call, inputs: Inputs, rows: Tensor, expected: Tensor) -> dict[str, bool]:
    inputs.out.fill_(-2)
    first = call().clone()
    repeats = all(torch.equal(call(), first) for _ in range(_REPEATS))
    got = first[rows].long()
    if inputs.page_table is not None:
        page_indices = inputs.page_table.flatten().argsort() % inputs.page_table.shape[1]
        pages = page_indices[(got // PAGE_SIZE).clamp(0, len(page_indices) - 1)]
        got = (pages * PAGE_SIZE + got % PAGE_SIZE).where(got >= 0, got)
    scores, ordered = inputs.scores[rows].float(), got.sort().values

    def sorted_scores(positions: Tensor) -> Tensor:
        found = scores.gather(1, positions.clamp(min=0))
        return found.masked_fill(positions < 0, torch.inf).sort().values

    exact = (
        bool(((got >= -1) & (got < inputs.lengths[rows, None])).all())
        and bool(((ordered.diff() > 0) | (ordered[:, 1:] < 0)).all())
        and torch.equal(sorted_scores(got), sorted_scores(expected))
    )
    return {"exact": exact, "repeats": repeats, "contract": torch.equal(got, expected)}
