"""Whole SGLang and vLLM on a small random model, stock and with the plug-in."""
