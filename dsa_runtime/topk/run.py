"""Checks a request and has a backend select. Every selection in the project comes through here.

On a GPU the native backend remembers each layout that has passed the checks, with its launch. That
saves about half of the host's time.
"""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.jit.launch import Tensors, layout_of
from dsa_runtime.topk.base import Backend, CheckedLaunch
from dsa_runtime.topk.host_checks import check_host_values
from dsa_runtime.topk.overlap import overlaps, span
from dsa_runtime.topk.request import Selection, check_selection, prepare_output

_OUT = 3  # its place in `Selection.tensors`


def run_selection(backend: Backend, request: Selection, out: Tensor | None = None) -> Tensor:
    """Select into `out`, which may overlap an input, or into a new tensor."""
    if (done := repeat_selection(backend, request.tensors(out), request.numbers())) is not None:
        return done
    given, request = out, check_selection(request)
    scores, inputs = request.scores, request.tensors(None)
    out = prepare_output(given, scores.shape[0], request.k, scores.device)
    if out.shape[0] == 0:
        return out
    if given is not None and overlaps(out, inputs):
        return out.copy_(run_selection(backend, request))
    if scores.is_cpu:
        check_host_values(request)
    if backend.launches is None or not scores.is_cuda:
        backend.select(request, out)
        return out
    key, addresses = layout_of(request.tensors(out), request.numbers())
    if (checked := backend.launches.get(key)) is None:  # it is there if NumPy's integers were given
        sizes = [(place, span(each)) for place, each in enumerate(inputs) if each is not None]
        launch = backend.prepare_launch(request, out)
        checked = CheckedLaunch(launch, tuple(out.shape), out.device, span(out), sizes)
        backend.launches.remember(key, checked)
    if out.is_contiguous():  # then it also serves a call that leaves `out` to us
        backend.launches.remember(layout_of(inputs, request.numbers())[0], checked)
    checked.launch(addresses)
    return out


def repeat_selection(backend: Backend, tensors: Tensors, numbers: list[Any]) -> Tensor | None:
    """Select, if a request with these `Selection.tensors` and `numbers` has been checked before."""
    if not (known := backend.launches):
        return None
    try:
        key, addresses = layout_of(tensors, numbers)
        launch, shape, device, out_bytes, input_bytes = known[key]
    except (KeyError, AttributeError, TypeError, RuntimeError):
        return None  # the checks will name a wrong argument
    if (out := tensors[_OUT]) is None:
        out = torch.empty(*shape, dtype=torch.int32, device=device)
        addresses[_OUT] = out.data_ptr()
    else:
        start = addresses[_OUT]
        for place, size in input_bytes:
            if -size < addresses[place] - start < out_bytes:
                return None
    launch(addresses)
    return out
