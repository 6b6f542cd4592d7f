"""Our selection inside other projects: SGLang, vLLM, transformers, Megatron-Core and miles."""
