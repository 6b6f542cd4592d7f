"""SGLang's top-k interface, and our selection inside SGLang, vLLM and transformers."""
