"""`RowSelector`: selects for some rows of a batch, with the rollout's arithmetic or Megatron's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.megatron.seams import DSA
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.topk.request import check_rules
from dsa_runtime.topk.select import select_topk
from dsa_runtime.training.packed_sequences import select_packed

_SCORES_AT_ONCE = 2**26  # of Megatron's; more takes more memory, fewer more launches


@dataclass(frozen=True)
class RowSelector:
    """The options of `attach`."""

    scorer: str
    scale_format: str
    tie_break: str | None

    def check(self, config: Any, k: int) -> None:
        """Refuse a layer, given its `TransformerConfig`, that these options cannot select for."""
        if self.scorer not in ("native", "megatron"):
            raise ConfigError(f"scorer must be 'native' or 'megatron', got {self.scorer!r}")
        check_rules(k, self.tie_break, 0, 0)
        key_format = PagedKeyCache(1, scale_format=self.scale_format).key_format
        heads, size = config.dsa_indexer_n_heads, config.dsa_indexer_head_dim
        fits = heads in key_format.head_counts and size == key_format.head_size
        if self.scorer == "native" and not (fits and config.dsa_indexer_scoring_relu):
            raise ArgumentError(
                f"our scorer takes {list(key_format.head_counts)} heads of size "
                f"{key_format.head_size} and a ReLU, but this indexer has {heads} of size {size} "
                f"and dsa_indexer_scoring_relu={config.dsa_indexer_scoring_relu}; "
                "pass scorer='megatron'"
            )

    def select(
        self,
        inputs: tuple[Tensor, Tensor, Tensor],
        starts: Tensor,
        ends: Tensor,
        k: int,
        relu: bool,
    ) -> Tensor:
        """int32 `[rows, k]` into the keys. `inputs` are one batch entry's, as for `select_packed`.

        Megatron has already applied the Hadamard rotation, if the model has one.
        """
        queries, keys, weights = inputs
        if self.scorer == "native":
            return select_packed(
                *inputs, starts, ends, k, tie_break=self.tie_break, scale_format=self.scale_format
            )
        out = torch.full((len(queries), k), -1, dtype=torch.int32, device=queries.device)
        if len(keys):
            score, step = find(f"{DSA}:_compute_index_scores"), -(-_SCORES_AT_ONCE // len(keys))
            for first in range(0, len(queries), step):
                own = slice(first, first + step)
                scores = score(queries[own, None], weights[own, None], keys[:, None], relu)[0]
                window = (ends - starts)[own], k, starts[own]
                select_topk(scores, *window, self.tie_break, out=out[own], offsets=starts[own])
        return out
