"""The plug-in that puts our selection inside vLLM."""
