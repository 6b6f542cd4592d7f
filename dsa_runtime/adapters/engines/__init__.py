"""What the SGLang and vLLM plug-ins share."""
