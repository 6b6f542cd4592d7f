"""`PagedKeyCache`: one layer's quantised keys, in the engines' page layout."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_device,
    check_integer,
    check_tensor,
)
from dsa_runtime.cache.arithmetic import check_arithmetic, choose_arithmetic
from dsa_runtime.cache.formats import MAX_PAGES, as_pages, choose_format
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.cache.page_allocator import Int32Array, PageAllocator, PageCopy, slots_of
from dsa_runtime.cache.reservations import Reservations
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import ArgumentError
from dsa_runtime.tracing import between_graphs, mark_written

Counts = Mapping[Any, int]
"""Sequences, named by any hashable values, and a number of tokens for each."""


class PagedKeyCache:
    """Quantised keys in pages of 64 tokens. A slot is `page * 64 + token`.

    Either let the cache allocate pages (`append`, `fork`, `truncate`, `free`), or allocate them
    yourself and use `store` and your own `Windows`.

    Args:
        pages: how many to allocate.
        device: "cpu", "cuda" or "cuda:N".
        arithmetic: the name of an engine's way to quantise, such as "sglang-fused". It implies
            `key_format`, `hadamard` and `scale_format`. docs/key-formats.md lists the names.
        key_format: "fp8" (132 bytes a key; the default), "mxfp4" (68) or "bf16".
        head_size: 128, or for "bf16" also 256.
        hadamard: rotate keys, and the queries scored against them, before quantising. Beside an
            `arithmetic` that rotates, False says that the caller has already rotated them.
        scale_format: for FP8, "float32" (the default), "ue8m0" for powers of two, or
            "ue8m0-bytes" to store those as exponents, as vLLM does on SM100.
        page_size: only 64 is supported.
        kernels: how the CUDA kernel is built. None: the defaults.
    """

    tokens_per_key: int | None = None
    """The tokens per key, in a cache that pools them itself. Otherwise None."""
    arithmetic: str | None = None
    """The name of the arithmetic that the cache was given. None if it was described by hand."""

    def __init__(
        self,
        pages: int,
        device: torch.device | str = "cpu",
        *,
        arithmetic: str | None = None,
        key_format: str | None = None,
        head_size: int = 128,
        hadamard: bool | None = None,
        scale_format: str | None = None,
        page_size: int = PAGE_TOKENS,
        kernels: KernelConfig | None = None,
    ) -> None:
        pages = check_integer("pages", pages, 1, MAX_PAGES)
        self._configure(page_size, kernels)
        self._choose_arithmetic(arithmetic, key_format, hadamard, scale_format)
        self.key_format = choose_format(self.quantisation, head_size)
        device = check_device(device)
        self.data = _allocate(pages, self.key_format.page_bytes, device)
        """uint8 `[pages, bytes in a page]`. Bytes that no key was stored in hold anything."""
        self._own_allocator: PageAllocator | None = PageAllocator(pages)

    @classmethod
    def wrap(
        cls,
        tensor: Tensor,
        *,
        arithmetic: str | None = None,
        key_format: str | None = None,
        head_size: int | None = None,
        hadamard: bool | None = None,
        scale_format: str | None = None,
        page_size: int = PAGE_TOKENS,
        kernels: KernelConfig | None = None,
    ) -> "PagedKeyCache":
        """Use an engine's tensor without a copy. The engine allocates the pages.

        `tensor` is uint8, or has the keys' dtype. For FP8 its shape is `[pages, 8448]`,
        `[pages, 64, 132]` or `[pages, 64, 1, 132]`, and likewise for the other formats. The shape
        gives the head size.
        """
        cache = cls.__new__(cls)
        cache._configure(page_size, kernels)
        cache._choose_arithmetic(arithmetic, key_format, hadamard, scale_format)
        cache.data, cache.key_format = as_pages(tensor, cache.quantisation, head_size)
        cache._own_allocator = None
        return cache

    def with_pages(self, pages: Tensor) -> "PagedKeyCache":
        """`wrap` for uint8 `[pages, bytes in a page]` in this cache's format, without checks."""
        cache = PagedKeyCache.__new__(PagedKeyCache)
        cache.key_format, cache.quantisation = self.key_format, self.quantisation
        cache.data, cache._kernels, cache._own_allocator = pages, self._kernels, None
        cache._reservations = Reservations()
        return cache

    @property
    def device(self) -> torch.device:
        """Where the pages are."""
        return self.data.device

    @property
    def pages(self) -> int:
        """How many pages the cache has, used or free."""
        return self.data.shape[0]

    @property
    def free_pages(self) -> int:
        """How many pages no sequence holds."""
        return self._allocator.free_pages

    @property
    def sequences(self) -> dict[Hashable, int]:
        """Each open sequence's length in tokens."""
        return dict(self._allocator.lengths)

    @between_graphs
    def store(self, keys: Tensor, slots: Tensor) -> None:
        """Quantise `[tokens, head_size]` keys into distinct `[tokens]` slots; skip negative slots.

        On a GPU this is one kernel, which can be captured and also skips slots past the end.
        """
        keys = self._check_keys(keys)
        slots = check_tensor("slots", slots, INDEX_DTYPES, [len(keys)], self.device)
        if len(keys):
            if slots.is_cpu:
                self._check_slots(slots[slots >= 0])
            if self._own_allocator is not None:
                self._reservations.before_store(slots)
            self._write(keys, slots)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The `[tokens, head_size]` keys in `slots`, and their float32 scales. Waits for a GPU.

        FP8 and bfloat16 keys come as they are, with `[tokens]` scales, which are 1 for bfloat16.
        MXFP4's values come as FP8, which holds them exactly, with `[tokens, 4]` scales.
        """
        slots = check_tensor("slots", slots, INDEX_DTYPES, ["tokens"], self.device)
        self._check_slots(slots)
        self._reservations.check_slots(slots)
        return self.key_format.read(self.data, slots)

    def check_stored(self, windows: Windows) -> None:
        """On the CPU, refuse valid windows that hold a key which is reserved but not stored."""
        self._reservations.check_windows(windows)

    @between_graphs
    def append(self, sequence: Hashable | Counts, keys: Tensor) -> Windows:
        """Add keys to a sequence, which is opened if it is new, and return their causal windows.

        With `{sequence: count}`, the rows of `keys` go to several sequences in that order.

        Raises:
            CacheFullError: too few pages are free. The cache is as it was.
        """
        keys = self._check_keys(keys)
        counts = counts_for_append(sequence, len(keys))
        with self._growing(counts):
            table, owners, positions = self._allocator.last_tokens(counts)
            slots = slots_of(table, owners, positions)
            windows, (uploaded_slots,) = self._windows(table, owners, positions, slots)
            if len(slots):
                self._write(keys, uploaded_slots)
        self._reservations.after_append(slots)
        return windows

    @between_graphs
    def reserve(self, counts: Counts) -> Tensor:
        """`append` without the keys: return the new tokens' slots, for a captured `store`."""
        counts = check_counts(counts)
        with self._growing(counts):
            slots = slots_of(*self._allocator.last_tokens(counts))
            self._reservations.add(slots)
            return self._upload(slots)[0]

    @between_graphs
    def windows(self, counts: Counts) -> Windows:
        """The causal windows of the last `count` tokens of each sequence."""
        counts = check_counts(counts)
        return self._windows(*self._allocator.last_tokens(counts))[0]

    @between_graphs
    def fork(self, source: Hashable, sequence: Hashable) -> None:
        """Open `sequence` with the keys of `source`. They share their whole pages.

        What is then appended to one, also after `truncate`, never reaches the other. Keys that are
        reserved for `source` and stored after the fork reach both.

        Raises:
            CacheFullError: no page is free for the last, unfinished one. The cache is as it was.
        """
        self._refuse_capture()
        allocator = self._allocator
        # After a `reserve`, keys may still be on their way into the source's last page.
        copy_now = not self._reservations.in_use
        self._copy(allocator.fork(check_name(source), check_name(sequence), copy_now))

    @between_graphs
    def truncate(self, sequence: Hashable, length: int) -> None:
        """Keep only the first `length` tokens, as after a rejected draft."""
        length = check_integer("length", length, 0, self._allocator.length(check_name(sequence)))
        self._allocator.resize(sequence, length)

    @between_graphs
    def free(self, sequence: Hashable) -> None:
        """Close a sequence and give its pages back."""
        self._allocator.length(check_name(sequence))
        self._allocator.drop(sequence)

    def _configure(self, page_size: int, kernels: KernelConfig | None) -> None:
        if page_size != PAGE_TOKENS:
            raise ArgumentError(f"page_size must be {PAGE_TOKENS}, got {page_size!r}")
        self._kernels, self._reservations = kernels or KernelConfig(), Reservations()

    def _choose_arithmetic(
        self, name: str | None, key_format: str | None, hadamard: bool | None, scales: str | None
    ) -> None:
        self.quantisation = choose_arithmetic(name, key_format, hadamard, scales)
        # The name still holds if the caller rotates, but not if a rotation is added to it.
        if name is not None and choose_arithmetic(name).rotates >= self.quantisation.rotates:
            self.arithmetic = check_arithmetic(name)

    @property
    def _allocator(self) -> PageAllocator:
        if self._own_allocator is None:
            raise ArgumentError(
                "this cache wraps an engine's tensor, so the engine allocates its pages; "
                "use store(keys, slots) and Windows(page_table, lengths)"
            )
        return self._own_allocator

    @contextmanager
    def _growing(self, counts: Counts) -> Iterator[None]:
        """Lengthen the sequences, and undo that if the body raises."""
        allocator = self._allocator
        self._refuse_capture()
        self._reservations.check_copies(allocator, counts)
        before = {name: allocator.lengths.get(name) for name in counts}
        self._copy(allocator.grow(counts))
        try:
            yield
        except BaseException:
            for name, length in reversed(before.items()):
                allocator.drop(name) if length is None else allocator.resize(name, length)
            raise

    def _refuse_capture(self) -> None:
        if self.data.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ArgumentError(
                "pages are allocated on the host, which a graph cannot replay; "
                "call reserve() and fork() outside the capture, and store() inside it"
            )

    def _copy(self, copies: list[PageCopy]) -> None:
        for source, target in copies:
            self.data[target] = self.data[source]
            self._reservations.reassign(range(target * PAGE_TOKENS, (target + 1) * PAGE_TOKENS))

    def _write(self, keys: Tensor, slots: Tensor) -> None:
        self.key_format.store(keys, slots, self.data, self.quantisation, self._kernels)
        mark_written(self.data)

    def _windows(
        self, table: Int32Array, owners: Int32Array, positions: Int32Array, *others: Int32Array
    ) -> tuple[Windows, Sequence[Tensor]]:
        """Return the tokens' `Windows` and `others`, all uploaded in one copy."""
        longest = int(positions.max(initial=-1)) + 1
        pages, lengths, rows, *rest = self._upload(table.ravel(), positions + 1, owners, *others)
        return Windows(pages.view(*table.shape), lengths, rows, longest), rest

    def _upload(self, *arrays: Int32Array) -> Sequence[Tensor]:
        """Move flat arrays to the device together: a copy costs far more than its bytes do."""
        if self.data.is_cpu:
            return [torch.from_numpy(each) for each in arrays]
        sizes = [len(each) for each in arrays]
        pinned = torch.empty(sum(sizes), dtype=torch.int32, device="cpu", pin_memory=True)
        np.concatenate(arrays, out=pinned.numpy())
        return pinned.to(self.device, non_blocking=True).split_with_sizes(sizes)

    def _check_keys(self, keys: Tensor) -> Tensor:
        shape = "tokens", self.key_format.head_size
        return check_tensor("keys", keys, FLOAT_DTYPES, shape, self.device)

    def _check_slots(self, slots: Tensor) -> None:
        outside = slots[(slots < 0) | (slots // PAGE_TOKENS >= self.pages)]
        if len(outside):
            raise ArgumentError(
                f"slots holds {int(outside[0])}, outside the cache's "
                f"{self.pages * PAGE_TOKENS} slots"
            )


def _allocate(pages: int, page_bytes: int, device: torch.device) -> Tensor:
    try:
        with torch.inference_mode(False):  # so that the cache can be written in any mode
            return torch.empty(pages, page_bytes, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        if device.type == "cuda":  # callers handle torch.OutOfMemoryError, which says all this
            raise
        raise ArgumentError(
            f"pages={pages} needs {pages * page_bytes:,} bytes, which the host cannot allocate"
        ) from error


def check_name(sequence: object) -> Hashable:
    if not isinstance(sequence, Hashable) or isinstance(sequence, Tensor):
        raise ArgumentError(
            f"a sequence is named by a hashable value, such as an int or a str, "
            f"got {type(sequence).__name__}"
        )
    return sequence


def check_counts(counts: object) -> Counts:
    if not isinstance(counts, Mapping):
        raise ArgumentError(f"counts must map sequences to tokens, got {type(counts).__name__}")
    return {
        name: check_integer(f"the count of sequence {check_name(name)!r}", count, 0, MAX_COLUMNS)
        for name, count in counts.items()
    }


def counts_for_append(sequence: Hashable | Counts, rows: int) -> Counts:
    """Turn `append`'s first argument into counts, which must add up to `rows`."""
    several = isinstance(sequence, Mapping)
    counts = check_counts(sequence if several else {check_name(sequence): rows})
    if (total := sum(counts.values())) != rows:
        raise ArgumentError(f"the counts add up to {total}, but keys has {rows} rows")
    return counts
