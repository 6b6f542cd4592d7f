"""Exact, repeatable top-k for DeepSeek Sparse Attention, on every rank of a group."""

from dsa_runtime.config import RuntimeConfig
from dsa_runtime.errors import DSAError
from dsa_runtime.topk.select import select_topk
from dsa_runtime.version import __version__

__all__ = [
    "DSAError",
    "RuntimeConfig",
    "__version__",
    "select_topk",
]
