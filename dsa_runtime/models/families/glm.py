"""GLM-5, with a key for each token, and GLM-5.3-Flash, which pools them between linear layers."""

import dataclasses

from dsa_runtime.models.description import Expansion, ModelDescription
from dsa_runtime.models.families.reading import (
    INDEXED,
    Settings,
    layers_other_than,
    read_flag,
    read_groups,
    read_token_model,
)


def _read_flash(config: Settings) -> ModelDescription:
    k, group = read_groups(config, "index_topk", "index_kpool")
    tail = read_flag(config, "index_kpool_always_select_tail", True)
    return dataclasses.replace(
        read_token_model(config),
        k=k,
        tokens_per_key=group,
        expansion=Expansion.GROUPS_AND_TAIL if tail else Expansion.GROUPS,
        unindexed=layers_other_than(config, "layer_types", INDEXED),
    )


READERS = {"glm_moe_dsa": read_token_model, "glm5_next": _read_flash}
