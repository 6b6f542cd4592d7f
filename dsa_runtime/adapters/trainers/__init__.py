"""What the adapters for transformers, Megatron-Core and miles share."""
