"""For the miles trainer: our top-k in place of its own, and replay from an engine's recordings."""

from dsa_runtime.adapters.miles.arrays import replay_array
from dsa_runtime.adapters.miles.rollout import generate, load_recording, store_recording
from dsa_runtime.adapters.miles.trainer import (
    dsa_topk,
    install,
    install_replay,
    install_replay_with_overlap,
)

__all__ = [
    "dsa_topk",
    "generate",
    "install",
    "install_replay",
    "install_replay_with_overlap",
    "load_recording",
    "replay_array",
    "store_recording",
]
