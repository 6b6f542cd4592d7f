"""DeepSeek V3.2's indexer, which most models adopted: a normalised key for each token."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dsa_runtime.config.config_json import read_flag, read_positive, read_size
from dsa_runtime.models.architecture import (
    USUAL_SIZES,
    Architecture,
    IndexerInputs,
    Parts,
    apply_linear,
)
from dsa_runtime.models.rope import Rope, check_rotated, rope_parameters


class TokenArchitecture(Architecture):
    epsilons: ClassVar[tuple[str, ...]] = ("index_k_norm_eps", "indexer_norm_eps")
    """The key norm's epsilon is the first of these settings that the config has."""
    supported: ClassVar[tuple[str, ...]] = (
        *USUAL_SIZES,
        *epsilons,
        *("indexer_rope_interleave", "index_apply_hadamard"),
    )
    projections: ClassVar[tuple[str, ...]] = ("wq_b.weight", "wk.weight")
    interleaved: ClassVar[bool] = False
    """Whether RoPE pairs neighbouring channels, if the config does not say."""
    rotates_last: ClassVar[bool] = False
    """Whether RoPE applies to a head's last channels instead of its first."""

    def parts(self) -> Parts:
        queries = self._query_parts()
        return {  # an optimizer's saved state depends on this order
            "wq_b": queries["wq_b"],
            "wk": nn.Linear(self.hidden_size, self.model.head_size, bias=False),
            "k_norm": self._key_norm(),
            "weights_proj": queries["weights_proj"],
            **self._position_parts(),
        }

    def project(self, front: Any, hidden: Tensor, q_lora: Any, positions: Tensor) -> IndexerInputs:
        queries, weights = self._queries_and_weights(front, hidden, q_lora)
        keys = front.rope(self._normed_keys(front, hidden)[:, None], positions)[:, 0]
        return IndexerInputs(front.rope(queries, positions), keys, weights)

    def _normed_keys(self, front: Any, hidden: Tensor) -> Tensor:
        keys = apply_linear(front.wk, hidden)
        normed: Tensor = front.k_norm(keys.to(front.k_norm.weight.dtype))
        return normed.to(keys.dtype)

    def _key_norm(self) -> nn.Module:
        return nn.LayerNorm(self.model.head_size, self._epsilon(), dtype=torch.float32)

    def _epsilon(self) -> float:
        given = (key for key in self.epsilons if self.config.get(key) is not None)
        return next((read_positive(self.config, key) for key in given), 1e-6)

    def _position_parts(self) -> Parts:
        size = read_size(self.config, "qk_rope_head_dim")
        check_rotated("qk_rope_head_dim", size, self.model.head_size)
        interleaved = read_flag(self.config, "indexer_rope_interleave", self.interleaved)
        return {"rope": Rope(self._rope_parameters(), size, interleaved, self.rotates_last)}

    def _rope_parameters(self) -> dict[str, Any]:
        return rope_parameters(self.config)
