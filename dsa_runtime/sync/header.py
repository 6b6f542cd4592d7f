"""The header by which ranks that divide a call notice that they were not given the same call.

Each rank's part of the collective starts with four int32 words: whether its call failed, the first
and the end column of its slice under context parallelism, and a digest of the windows and the
settings. Whatever puts the parts together compares the digests, and leaves every row empty if they
differ. Every rank receives the same headers, so every rank comes to the same conclusion.

On a GPU, kernels do both (kernels/common/header.cuh), in CUDA graphs too. They report a mismatch
through pinned host memory, so that the host learns of it without waiting for the GPU.
"""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.kernels.common.candidates import VECTOR_WORDS
from dsa_runtime.kernels.common.header import header_step
from dsa_runtime.sync.errors import PeerError

HEADER_WORDS = VECTOR_WORDS
_FAILED, _DIGEST = 0, 3
_INT31 = 2**31 - 1


class MismatchFlag:
    """One word of host memory. It holds a rank whose call differed from the leader's, or else 0.

    A negative value means that the slices of a context-parallel call did not cover the row.
    """

    def __init__(self, ranks: tuple[int, ...], device: torch.device) -> None:
        pinned = device.type == "cuda" and len(ranks) > 1
        self._memory = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pinned)
        self._word, self._ranks = self._memory.numpy(), ranks
        self.target = self._memory.data_ptr() if pinned else 0, len(ranks)

    def check_on_cpu(self, received: Tensor) -> tuple[bool, bool]:
        """Return whether a call failed, and whether the calls differ. If so, set the flag."""
        vectors = received.view(-1, VECTOR_WORDS)
        headers = vectors[:: header_step(received)][: len(self._ranks)].tolist()
        if any(each[_FAILED] for each in headers):
            return True, False
        expected = 0, headers[0][_DIGEST]
        others = [rank for rank, each in enumerate(headers) if each[_DIGEST] not in expected]
        if others:
            self._word[0] = others[-1]
        return False, bool(others)

    def raise_if_set(self) -> None:
        if not (rank := self._word[0]):
            return
        self._word[0] = 0
        if rank < 0:
            raise PeerError(
                "in a context-parallel call, first_column and the width of scores did not cover "
                "each column once, so every row of its result is empty"
            )
        raise PeerError(
            f"ranks {self._ranks[0]} and {self._ranks[rank]} passed different lengths, row_starts, "
            "table_rows or settings (such as keep_first or tie_break) to a call that they divide, "
            "so every row of its result is empty; check_calls=True names the difference"
        )


class CallDigest(NamedTuple):
    """What a header's digest covers besides the windows."""

    settings: int
    """The result of `digest_settings`."""
    tokens: Tensor | None = None
    """Each row's length in tokens, if the tokens after a row's last pooled key are appended."""

    def write_on_cpu(self, header: Tensor, lengths: Tensor, others: Tensor | None = None) -> None:
        """Fill a header. `others` has one more number for each row that the ranks must agree on."""
        lengths = lengths.long().clamp(min=0)
        columns = [lengths, torch.zeros_like(lengths) if others is None else others.long()]
        if self.tokens is not None:
            columns.append(self.tokens.long().clamp(min=0))
        header[:_DIGEST] = 0
        header[_DIGEST] = max(
            zlib.crc32(torch.cat(columns).numpy().data, self.settings) & _INT31, 1
        )


def digest_settings(*settings: object) -> int:
    """Return an int32 digest of values whose `repr` is the same in every process."""
    return zlib.crc32(repr(settings).encode()) & _INT31
