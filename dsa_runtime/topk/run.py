"""Checks a request and has a backend select. Every selection in the project comes through here."""

from collections.abc import Hashable

import torch
from torch import Tensor

from dsa_runtime.jit.launch import layout_of
from dsa_runtime.topk.base import Backend, CheckedLaunch
from dsa_runtime.topk.host_checks import check_host_values
from dsa_runtime.topk.overlap import overlaps, span
from dsa_runtime.topk.request import Selection, check_selection, prepare_output

_OUT = 3  # its place in `Selection.tensors`


def run_selection(backend: Backend, request: Selection, out: Tensor | None = None) -> Tensor:
    """Select into `out`, which may overlap an input, or into a new tensor.

    On a GPU the native backend remembers each layout that has passed the checks, with its launch.
    That saves about half of the host's time.
    """
    known, key = backend.launches, None
    try:
        if known is not None and isinstance(request.scores, Tensor) and request.scores.is_cuda:
            layout, addresses = layout_of(request.tensors(out))
            key = layout, request.numbers()
            checked = known.get(key)
    except (AttributeError, TypeError, RuntimeError):
        key = None  # the checks will name the argument
    if key is None or checked is None:
        return _check_and_select(backend, request, out, key)
    launch, shape, device, out_bytes, input_bytes = checked
    if out is None:
        out = torch.empty(shape, dtype=torch.int32, device=device)
        addresses[_OUT] = out.data_ptr()
    else:
        start = addresses[_OUT]
        for place, size in input_bytes:
            if -size < addresses[place] - start < out_bytes:
                return out.copy_(run_selection(backend, request))
    launch(addresses)
    return out


def _check_and_select(
    backend: Backend, request: Selection, given: Tensor | None, key: Hashable
) -> Tensor:
    request = check_selection(request)
    scores, inputs = request.scores, request.tensors(None)
    out = prepare_output(given, scores.shape[0], request.k, scores.device)
    if out.shape[0] == 0:
        return out
    if given is not None and overlaps(out, inputs):
        return out.copy_(run_selection(backend, request))
    if scores.is_cpu:
        check_host_values(request)
    if key is None or backend.launches is None:
        backend.select(request, out)
        return out
    launch = backend.prepare_launch(request, out)
    sizes = [(place, span(each)) for place, each in enumerate(inputs) if each is not None]
    backend.launches.remember(key, CheckedLaunch(launch, out.shape, out.device, span(out), sizes))
    launch(layout_of(request.tensors(out))[1])
    return out
