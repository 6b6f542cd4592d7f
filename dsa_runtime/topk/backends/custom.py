"""A user's own selection function, as a backend."""

from collections.abc import Callable

from torch import Tensor

from dsa_runtime.arguments import INDEX_DTYPES
from dsa_runtime.config.capabilities import Capabilities
from dsa_runtime.config.limits import MAX_K, SCORE_DTYPES, TIE_BREAKS
from dsa_runtime.errors import ArgumentError
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.host_checks import check_inside
from dsa_runtime.topk.library import LibraryBackend, LibraryCall

SelectFunction = Callable[..., Tensor]


def check_declaration(declared: Capabilities) -> None:
    """Refuse capabilities that would later give a puzzling error, or that cannot be true."""
    if not isinstance(declared, Capabilities):
        raise ArgumentError(f"capabilities must be a Capabilities, got {declared!r}")
    choices = {"devices": ("cpu", "cuda"), "dtypes": SCORE_DTYPES, "tie_breaks": TIE_BREAKS}
    for field, known in choices.items():
        given = getattr(declared, field)
        listed = isinstance(given, tuple | list) and (given or field == "tie_breaks")
        if not listed or any(each not in known for each in given):
            raise ArgumentError(f"{field} must be a tuple of some of {known}, got {given!r}")
    k = declared.k
    if not (isinstance(k, range) and k.step == 1 and 1 <= k.start < k.stop <= MAX_K + 1):
        raise ArgumentError(f"k must be a range within range(1, {MAX_K + 1}), got {k!r}")
    if declared.fused:
        raise ArgumentError("a registered function is never fused, since mapping is done for it")


def backend_around(label: str, select: SelectFunction, declared: Capabilities) -> type[Backend]:
    """Return a backend class around the function `select`, as `register_backend` describes."""

    class CustomBackend(LibraryBackend):
        name = label
        capabilities = declared

        def positions(self, windows: LibraryCall) -> Tensor:
            scores, lengths, k, _, tie_break = windows
            options = {"tie_break": tie_break} if declared.tie_breaks else {}
            found = select(scores, lengths, k, windows.starts_or_zeros(), **options)
            is_tensor, shape = isinstance(found, Tensor), [len(scores), k]
            if is_tensor and list(found.shape) == shape and found.dtype in INDEX_DTYPES:
                if found.is_cpu and lengths.is_cpu:  # on a GPU, looking would stall the stream
                    check_inside(f"backend {label!r} returned", found, lengths)
                return found
            got = f"{found.dtype} {list(found.shape)}" if is_tensor else type(found).__name__
            raise ArgumentError(f"backend {label!r} must return int32 or int64 {shape}, got {got}")

    return CustomBackend
