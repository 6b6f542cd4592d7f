"""`Reservations`: the slots that `reserve` has handed out and `store` has not written yet.

Such a slot holds whatever key was there before, perhaps another sequence's. The cache therefore
refuses to read or score it, and delays a copy of its page where it can, or else refuses the copy.
It also refuses a late store into a slot that has since gone to another token.
"""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.cache.page_allocator import Int32Array, PageAllocator
from dsa_runtime.cache.windows import Windows
from dsa_runtime.errors import ArgumentError


class Reservations:
    """Exact on the CPU. On a GPU it forgets a slot as soon as a store may have written it."""

    def __init__(self) -> None:
        self.in_use = False
        """Whether `reserve` was ever called."""
        self._unwritten: set[int] = set()
        self._reassigned: set[int] = set()
        self._graph_stores = False  # a graph's replay stores keys without running any Python

    def add(self, slots: Int32Array) -> None:
        self.in_use = True
        if not self._graph_stores:
            self._unwritten.update(listed := slots.tolist())
            self._reassigned.difference_update(listed)

    def before_store(self, slots: Tensor) -> None:
        if not slots.is_cpu:  # reading them would wait for the GPU
            self._graph_stores = self._graph_stores or torch.cuda.is_current_stream_capturing()
            self._unwritten = set()
        elif self._unwritten or self._reassigned:
            listed = slots.tolist()
            if stale := self._reassigned.intersection(listed):
                raise ArgumentError(
                    f"slot {min(stale)} was reserved for tokens that were then freed or truncated, "
                    "and now holds another key; pass -1 as the slot of such a token"
                )
            self._unwritten.difference_update(listed)

    def after_append(self, slots: Int32Array) -> None:
        """`append`'s own store is not the one that a reservation waits for."""
        if self._unwritten:
            self.reassign(slots.tolist())

    def reassign(self, slots: Iterable[int]) -> None:
        """Other keys now lie in `slots`, which voids what a sequence had reserved and given up."""
        taken = self._unwritten.intersection(slots)
        self._unwritten -= taken
        self._reassigned |= taken

    def check_slots(self, slots: Tensor) -> None:
        """Refuse to read a slot that is not written yet."""
        if self._unwritten and (found := self._unwritten.intersection(slots.tolist())):
            raise ArgumentError(
                f"slot {min(found)} is reserved, but its key is not stored yet; call store() first"
            )

    def check_windows(self, windows: Windows) -> None:
        """`check_slots` for the slots inside `windows`. On a GPU, reading those would wait."""
        if self._unwritten and windows.lengths.is_cpu:
            lengths, table = windows.lengths.numpy(), windows.page_table.numpy()
            longest, live = np.zeros(len(table), np.int64), lengths > 0
            np.maximum.at(longest, windows.owners().numpy()[live], lengths[live])
            for row in longest.nonzero()[0]:
                pages, places = np.divmod(np.arange(longest[row]), PAGE_TOKENS)
                self.check_slots(torch.from_numpy(table[row, pages] * PAGE_TOKENS + places))

    def check_copies(self, allocator: PageAllocator, counts: Mapping[Hashable, int]) -> None:
        """Refuse to grow a sequence if it needs a copy of a slot that is not written yet."""
        for name, slots in allocator.slots_to_copy(counts).items() if self._unwritten else ():
            if not self._unwritten.isdisjoint(slots):
                raise ArgumentError(
                    f"sequence {name!r} shares its last page with a fork, and keys that were "
                    "reserved there are not stored yet; call store() before the sequence grows"
                )
