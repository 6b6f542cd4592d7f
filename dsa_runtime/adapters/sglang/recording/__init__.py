"""Recordings from SGLang: those that the plug-in makes, and SGLang's own capture."""

from dsa_runtime.adapters.sglang.recording.capture import read_indexer_topk

__all__ = ["read_indexer_topk"]
