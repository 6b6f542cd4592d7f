"""A user's own selection function, as a backend."""

from collections.abc import Callable

import torch
from torch import Tensor

from dsa_runtime.errors import ArgumentError
from dsa_runtime.topk.base import Backend, Capabilities
from dsa_runtime.topk.library import LibraryBackend, Windows

SelectFunction = Callable[..., Tensor]


def backend_around(label: str, select: SelectFunction, declared: Capabilities) -> type[Backend]:
    """A backend class that has `select` choose the positions, as `register_backend` describes."""

    class CustomBackend(LibraryBackend):
        name = label
        capabilities = declared

        def positions(self, windows: Windows) -> Tensor:
            scores, lengths, k, _, tie_break = windows
            options = {"tie_break": tie_break} if declared.tie_breaks else {}
            found = select(scores, lengths, k, windows.starts_or_zeros(), **options)
            is_tensor, shape = isinstance(found, Tensor), [len(scores), k]
            if is_tensor and list(found.shape) == shape and found.dtype in (torch.int, torch.long):
                return found
            got = f"{found.dtype} {list(found.shape)}" if is_tensor else type(found).__name__
            raise ArgumentError(f"backend {label!r} must return int32 or int64 {shape}, got {got}")

    return CustomBackend
