"""The entry point that vLLM loads."""

from dsa_runtime.adapters.vllm.plugin import register

__all__ = ["register"]
