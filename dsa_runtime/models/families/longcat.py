"""LongCat-Flash: a key for each token, forced tokens, and two attentions in each layer.

Attention i of the checkpoint's layer l counts as layer `2 * l + i`, as in SGLang.
"""

from torch import nn

from dsa_runtime.config.config_json import without_nulls
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.layers import RmsNorm
from dsa_runtime.models.token_keys import TokenArchitecture


class LongcatArchitecture(TokenArchitecture):
    supported = (
        *TokenArchitecture.supported,
        *("index_k_norm_type", "index_init_tokens", "index_local_tokens"),
    )

    def tensor_prefixes(self, layer: int) -> list[str]:
        return [f"layers.{layer // 2}.self_attn.{layer % 2}.indexer."]

    def _key_norm(self) -> nn.Module:
        kind = without_nulls(self.config).get("index_k_norm_type", "layer")
        if kind not in ("rms", "layer", "layernorm"):
            raise ConfigError(f"index_k_norm_type must be 'rms' or 'layer', got {kind!r}")
        if kind == "rms":
            return RmsNorm(self.model.head_size, self._epsilon())
        return super()._key_norm()
