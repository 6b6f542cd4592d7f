"""`RowSelector`: selects for some rows of a batch, with the rollout's arithmetic or Megatron's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.megatron.patches import DSA
from dsa_runtime.adapters.megatron.rows import BatchRows
from dsa_runtime.adapters.trainers.batch_replay import BatchReplay
from dsa_runtime.cache.arithmetic import check_arithmetic
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.topk.request import check_rules
from dsa_runtime.topk.select import select_topk
from dsa_runtime.training.packed_sequences import arithmetic_of, select_packed

_Inputs = tuple[Tensor, Tensor, Tensor]
_SCORES_AT_ONCE = 2**26  # with Megatron's scorer; more takes more memory, fewer more launches


@dataclass(frozen=True)
class RowSelector:
    """The options of `attach`."""

    scorer: str
    tie_break: str | None
    scale_format: str | None
    arithmetic: str | None
    """None: Megatron rotates as its config says, and we quantise with `scale_format`."""
    follows_recordings: bool
    """Whether a replayed recording's arithmetic comes before `arithmetic`."""

    @classmethod
    def of(
        cls,
        scorer: str,
        tie_break: str | None,
        scale_format: str | None,
        rollout: str | Recording | None,
        description: ModelDescription | None,
    ) -> "RowSelector":
        is_chosen = rollout is not None or scale_format is not None
        if scorer == "megatron" and rollout is not None:
            raise ConfigError("scorer='megatron' does not quantise, so it takes no arithmetic")
        if (
            description is not None
            and scorer == "native"
            and (rollout is not None or not is_chosen)
        ):
            name: str | None = description.arithmetic(rollout)
        elif rollout in ("sglang", "vllm"):
            raise ArgumentError(f"{rollout}'s arithmetic depends on the model; pass hf_config too")
        else:
            name = arithmetic_of(rollout)
        return cls(scorer, tie_break, scale_format, name, scorer == "native" and not is_chosen)

    def for_replay(self, replay: BatchReplay | None) -> "RowSelector":
        """The selector for the rows that `replay` lacks."""
        if replay is None or not self.follows_recordings:
            return self
        return replace(self, arithmetic=_recorded_arithmetic(replay.recordings) or self.arithmetic)

    @property
    def _cache_options(self) -> dict[str, Any]:
        return {"arithmetic": self.arithmetic, "scale_format": self.scale_format}

    def check(self, config: Any, k: int) -> None:
        """Refuse a layer, given its `TransformerConfig`, that these options cannot select for."""
        if self.scorer not in ("native", "megatron"):
            raise ConfigError(f"scorer must be 'native' or 'megatron', got {self.scorer!r}")
        check_rules(k, self.tie_break, 0, 0)
        key_format = PagedKeyCache(1, **self._cache_options).key_format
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
        self, inputs: _Inputs, rows: BatchRows, k: int, relu: bool, wanted: Tensor | None
    ) -> Tensor:
        """int32 `[n, k]` indices into the keys, for the rows of the batch that `wanted` marks.

        `inputs` are Megatron's queries, keys and weights, each laid out `[tokens, batch, ...]`.
        """
        queries, keys, weights = (each.detach() for each in inputs)
        found = []
        for entry, (starts, ends) in enumerate(zip(rows.starts, rows.ends, strict=True)):
            own = slice(None) if wanted is None else wanted.view(rows.starts.shape)[entry]
            chosen = queries[:, entry][own], keys[:, entry], weights[:, entry][own]
            found.append(self._select_entry(chosen, starts[own], ends[own], k, relu))
        return found[0] if len(found) == 1 else torch.cat(found)

    def _select_entry(
        self, inputs: _Inputs, starts: Tensor, ends: Tensor, k: int, relu: bool
    ) -> Tensor:
        queries, keys, weights = inputs
        if self.scorer == "native":
            return select_packed(
                *inputs, starts, ends, k, tie_break=self.tie_break, **self._cache_options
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


def _recorded_arithmetic(recordings: Iterable[Recording | None]) -> str | None:
    """The arithmetic of the first recording that names one."""
    names = (each.model.get("arithmetic") for each in recordings if each is not None and each.model)
    return next((check_arithmetic(name) for name in names if name is not None), None)
