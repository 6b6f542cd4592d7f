"""The structs of header.cuh, by which the ranks of a sharded call compare their calls."""

from torch import Tensor

from dsa_runtime.jit.structs import Struct
from dsa_runtime.kernels.common.candidates import VECTOR_WORDS
from dsa_runtime.kernels.common.mapping import describe_indices
from dsa_runtime.kernels.common.sources import cuda_struct

DigestInputs = cuda_struct("common/header.cuh", "DigestInputs")
ReceivedHeaders = cuda_struct("common/header.cuh", "ReceivedHeaders")
ReceivedRows = cuda_struct("common/header.cuh", "ReceivedRows")
RECEIVED_ADDRESSES = "received.source", "received.places"

MismatchTarget = tuple[int, int]
"""The address to which a kernel reports that the ranks differ, and the number of ranks."""


def describe_digest(tokens: Tensor | None, settings: int) -> Struct:
    """Return a `DigestInputs` without the address of `tokens`."""
    return DigestInputs(tokens=describe_indices(tokens), settings=settings)


def header_step(received: Tensor) -> int:
    """Return the vectors from one rank's header to the next, in `[parts, words]`.

    An all-gather delivers one part for each rank. An all-reduce delivers a single part, which
    starts with every rank's header.
    """
    return received.shape[1] // VECTOR_WORDS if len(received) > 1 else 1


def describe_headers(received: Tensor, target: MismatchTarget) -> Struct:
    return ReceivedHeaders(mismatch=target[0], ranks=target[1], step=header_step(received))


def describe_rows(source: Tensor, target: MismatchTarget | None) -> Struct:
    """Return a `ReceivedRows` without its addresses. With no `target`, there are no headers."""
    return ReceivedRows(headers=describe_headers(source, target)) if target else ReceivedRows()
