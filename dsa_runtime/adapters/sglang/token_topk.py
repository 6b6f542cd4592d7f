"""Our top-k and broadcast in place of SGLang's, for models with a key for each token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dsa_runtime.adapters.engines.indexers import EngineIndexers
from dsa_runtime.adapters.engines.patches import Function
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.sglang.topk import TopkTransformMethod, transform_mapping
from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.topk.request import UNMAPPED
from dsa_runtime.tracing import between_graphs


def uses_megakernel() -> bool:
    """Whether SGLang runs some steps in one kernel, which selects for itself."""
    return bool(setting("kernel.enable_nvidia_megakernel"))


def setting(path: str) -> Any:
    """One of SGLang's execution settings, or None in a release that does not have it."""
    namespace, name = path.split(".")
    settings = find("sglang.srt.runtime_context:get_exec")()
    return getattr(getattr(settings, namespace, None), name, None)


class TokenTopk:
    """SGLang's settings still decide whether indices are mapped to cache slots and broadcast.

    That is because its attention reads the same settings.
    """

    def __init__(self, indexers: EngineIndexers) -> None:
        self._indexers = indexers
        self._variables = find("sglang.srt.environ:envs")
        self._parallel = find("sglang.srt.runtime_context:get_parallel")
        self.flashinfer_tie_break = RuntimeConfig.from_environment().flashinfer_tie_break

    def tie_break(self, backend: Any) -> str | None:
        """The tie-break that goes with one of SGLang's top-k backends."""
        return self.flashinfer_tie_break if backend.is_flashinfer() else None

    @between_graphs
    def topk_func(
        self,
        backend: Any,
        score: Tensor,
        lengths: Tensor,
        topk: int,
        row_starts: Tensor | None = None,
    ) -> Tensor:
        return self._indexers.topk(score, lengths, topk, row_starts, self.tie_break(backend))

    @between_graphs
    def topk_transform(
        self,
        backend: Any,
        logits: Tensor,
        lengths: Tensor,
        topk: int,
        topk_transform_method: TopkTransformMethod,
        attn_metadata: Any,
        cu_seqlens_q_topk: Tensor | None = None,
        topk_indices_offset: Tensor | None = None,
        row_starts: Tensor | None = None,
        batch_idx_list: Sequence[int] | Tensor | None = None,
        force_unfused_topk: bool = False,
        packed_extend_topk: bool = False,
    ) -> Tensor:
        mapping = UNMAPPED
        if self._variables.SGLANG_DSA_FUSE_TOPK.get() and not force_unfused_topk:
            tables = attn_metadata, cu_seqlens_q_topk, topk_indices_offset
            rows = row_starts, batch_idx_list, packed_extend_topk
            mapping = transform_mapping(logits, topk_transform_method, *tables, *rows)
        tie_break = self.tie_break(backend)
        return self._indexers.topk(
            logits, lengths, topk, row_starts, tie_break, **mapping._asdict()
        )

    def broadcast(self, topk_indices: Tensor) -> None:
        group = self._parallel().attn_tp_group
        if group.world_size > 1:
            self._indexers.broadcaster(group, topk_indices.device).broadcast(topk_indices)

    def plan(self, theirs: Function, backend: Any, seqlens_expanded: Tensor) -> Any:
        """Plan for SGLang's own top-k only where that top-k may still run."""
        keeps_its_own = self._parallel().attn_dcp_size > 1 or uses_megakernel()
        return theirs(backend, seqlens_expanded) if keeps_its_own else None
