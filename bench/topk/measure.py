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
    """Compute the reference on the GPU. This assumes that every window has at least k scores."""
    scores = inputs.scores[rows, : case.length].float() + 0.0
    return scores.sort(descending=True, stable=True).indices[:, : case.k].sort().values


def _check_answer(call: Call, inputs: Inputs, rows: Tensor, expected: Tensor) -> dict[str, bool]:
    inputs.out.fill_(-2)
    first = call().clone()
    repeats = all(torch.equal(call(), first) for _ in range(_REPEATS))
    got = first[rows].long()
    if inputs.page_table is not None:
        page_indices = inputs.page_table.flatten().argsort() % inputs.page_table.shape[1]
        got = (
            page_indices[(got // PAGE_SIZE).clamp(0, len(page_indices) - 1)] * PAGE_SIZE
            + got % PAGE_SIZE
        )
    scores = inputs.scores[rows]
    inside = bool(((got >= 0) & (got < inputs.lengths[rows, None])).all())
    exact = (
        inside
        and bool((got.sort().values.diff() > 0).all())
        and torch.equal(
            scores.gather(1, got).sort().values, scores.gather(1, expected).sort().values
        )
    )
    return {"exact": exact, "repeats": repeats, "contract": torch.equal(got, expected)}
