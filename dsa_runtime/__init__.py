"""Exact, repeatable top-k for DeepSeek Sparse Attention, on every rank of a group."""

from dsa_runtime.config import RuntimeConfig
from dsa_runtime.errors import DSAError
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.sync.errors import DivergenceError, PeerError
from dsa_runtime.topk.select import select_topk
from dsa_runtime.version import __version__

__all__ = [
    "DSAError",
    "DivergenceError",
    "PeerError",
    "RuntimeConfig",
    "TopKRuntime",
    "__version__",
    "select_topk",
]
