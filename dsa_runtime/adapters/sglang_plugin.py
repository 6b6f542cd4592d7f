"""The entry point that SGLang loads."""

from dsa_runtime.adapters.sglang.plugin import register

__all__ = ["register"]
