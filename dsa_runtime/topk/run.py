"""Checks a selection and has a backend run it. Every top-k from scores comes through here."""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.jit.launch import BoundLaunch, Tensors
from dsa_runtime.topk.base import Backend, PreparedSelection
from dsa_runtime.topk.host_checks import check_host_values
from dsa_runtime.topk.overlap import overlaps
from dsa_runtime.topk.request import OUT_PLACE, Selection, check_selection, prepare_output


def run_selection(backend: Backend, request: Selection, out: Tensor | None = None) -> Tensor:
    """Select into `out`, which may overlap an input, or into a new tensor."""
    if (done := repeat_selection(backend, request.tensors(out), request.numbers())) is not None:
        return done
    request = check_selection(request)
    scores = request.scores
    result = prepare_output(out, scores.shape[0], request.k, scores.device)
    if result.shape[0] == 0:
        return result
    if out is not None and overlaps(result, request.tensors(None)):
        return result.copy_(run_selection(backend, request))
    if scores.is_cpu:
        check_host_values(request)
    if backend.memo is None or scores.is_cpu:
        backend.select(request, result)
        return result
    launch = backend.prepare_launch(request, result)
    prepared = PreparedSelection(launch, tuple(result.shape), result.device)
    backend.memo.add(request.tensors(result), request.numbers(), prepared)
    if result.is_contiguous():  # then the launch also serves a call that passes no `out`
        backend.memo.add(request.tensors(None), request.numbers(), prepared)
    BoundLaunch(launch, request.tensors(result)).run()
    return result


def repeat_selection(backend: Backend, tensors: Tensors, numbers: list[Any]) -> Tensor | None:
    """Run a selection whose layout has been checked before. Return None for any other.

    It takes a `Selection` as its `tensors` and `numbers`, so that a caller need not build one.
    Skipping the checks and the planning saves about half of a call's host time.
    """
    if backend.memo is None or (found := backend.memo.find(tensors, numbers)) is None:
        return None
    (launch, shape, device), addresses = found
    if (out := tensors[OUT_PLACE]) is None:
        out = torch.empty(*shape, dtype=torch.int32, device=device)
        addresses[OUT_PLACE] = out.data_ptr()
    launch(addresses)
    return out
