"""What the plug-ins would do in the installed engines, found without loading a model."""

import importlib.util

from dsa_runtime.adapters.engines.patches import Feature, release_of
from dsa_runtime.adapters.sglang import patches as sglang
from dsa_runtime.adapters.vllm import patches as vllm
from dsa_runtime.errors import UnavailableError

FEATURES = {"sglang": sglang.FEATURES, "vllm": vllm.FEATURES}


def installed_engines() -> list[str]:
    return [engine for engine in FEATURES if importlib.util.find_spec(engine) is not None]


def survey(engine: str) -> dict[str, str]:
    """For each of a plug-in's features, whether its patches fit. This imports the engine."""
    release = release_of(engine)
    return {feature.name: _state(feature, release) for feature in FEATURES[engine]}


def _state(feature: Feature, release: str | None) -> str:
    try:
        feature.check()
    except UnavailableError as error:
        return f"does not fit, so {feature.without}: {error}"
    if release in feature.tested:
        return "fits, and is tested on this release"
    return f"fits, but is not tested on this release: {feature.untested.value}"
