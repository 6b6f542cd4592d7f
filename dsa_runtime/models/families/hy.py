"""HY4 and HY4-VL: a key for each token, and most layers reuse a selection."""

from typing import Any

from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.families.reading import read_token_model
from dsa_runtime.models.rope import rope_parameters
from dsa_runtime.models.token_design import TokenDesign
from dsa_runtime.settings.config_json import Settings

# A config without a schedule means that layers 0, 1, 5, 9 and so on select.
_SCHEDULE = {"index_topk_freq": 4, "index_skip_topk_offset": 2}


def _read(config: Settings) -> ModelDescription:
    return read_token_model({**_SCHEDULE, **config})


class HyDesign(TokenDesign):
    interleaved = rotates_last = True
    epsilons = (*TokenDesign.epsilons, "rms_norm_eps")


class HyVisionDesign(HyDesign):
    position_axes = 3

    def _rope_parameters(self) -> dict[str, Any]:
        return rope_parameters(self.config, sections=[12, 10, 10])


READERS = {"hy_v4": _read, "hy_v4_vl": _read}
