"""HY4 and HY4-VL: a key for each token, and most layers reuse a selection."""

from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.families.reading import Settings, read_token_model

# A config without a schedule means that layers 0, 1, 5, 9 and so on select.
_SCHEDULE = {"index_topk_freq": 4, "index_skip_topk_offset": 2}


def _read(config: Settings) -> ModelDescription:
    return read_token_model({**_SCHEDULE, **config})


READERS = {"hy_v4": _read, "hy_v4_vl": _read}
