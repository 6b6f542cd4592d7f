"""The layout of a key cache's pages, which the kernels receive as macros (pages.cuh)."""

import enum
from dataclasses import dataclass


class Encoding(enum.IntEnum):
    """What a key's bytes mean. The order is that of pages.cuh."""

    FP8 = 0
    FP8_BYTE_SCALES = 1
    MXFP4 = 2
    BF16 = 3


@dataclass(frozen=True, eq=False)
class PageLayout:
    """A page holds all of its keys' values, and then all of their scales."""

    encoding: Encoding
    head_size: int
    """The number of values in a key."""
    page_tokens: int
    key_bytes: int
    """The size of one key's values."""
    scale_bytes: int
    """The size of one key's scales."""

    @property
    def scales_start(self) -> int:
        return self.page_tokens * self.key_bytes

    @property
    def token_bytes(self) -> int:
        return self.key_bytes + self.scale_bytes

    @property
    def page_bytes(self) -> int:
        return self.page_tokens * self.token_bytes

    def defines(self) -> dict[str, int]:
        return {
            "DSA_ENCODING": self.encoding,
            "DSA_HEAD_SIZE": self.head_size,
            "DSA_PAGE_TOKENS": self.page_tokens,
            "DSA_SCALES_START": self.scales_start,
            "DSA_PAGE_BYTES": self.page_bytes,
        }
