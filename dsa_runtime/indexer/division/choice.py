"""Chooses how a call is divided, from what a rank knows even if its tensors are wrong."""

from dsa_comm import Broadcaster
from dsa_runtime.config.settings import PHASES, RuntimeConfig
from dsa_runtime.indexer.chunks import Chunks
from dsa_runtime.indexer.division.keys import DividedKeys
from dsa_runtime.indexer.division.launches import PieceLaunches
from dsa_runtime.indexer.division.rows import DealtRows
from dsa_runtime.indexer.step import IndexerStep
from dsa_runtime.kernels.division.shapes import MOST_DIVIDED_ROWS, DealingShape, division_shape
from dsa_runtime.sync.modes import Sharded, SyncMode
from dsa_runtime.sync.step import check_phase
from dsa_runtime.topk.backends.native import NativeBackend
from dsa_runtime.topk.registry import backend_class


class ShardedIndexer(Sharded):
    """`sharded` for an indexer. With a backend other than `native`, ranks take rows in turn."""

    def __init__(self, group: Broadcaster, config: RuntimeConfig, chunks: Chunks) -> None:
        super().__init__(group)
        self._launches = PieceLaunches(chunks)
        self._is_native = {
            phase: backend_class(config.backend_for(phase)) is NativeBackend
            for phase in (None, *PHASES)
        }
        self._phase_matters = len(set(self._is_native.values())) > 1

    def for_call(self, phase: str | None, rows: int, k: int) -> SyncMode[IndexerStep]:
        if not (self._is_native[check_phase(phase) if self._phase_matters else None] and rows):
            return self
        if rows > MOST_DIVIDED_ROWS:
            return DealtRows(self.group, DealingShape(rows, k, self.group.size))
        return DividedKeys(self.group, division_shape(rows, k, self.group.size), self._launches)
