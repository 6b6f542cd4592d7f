"""The `topk` model: selection from scores that the client sends."""
