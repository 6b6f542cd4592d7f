"""Our selection, recording and replay inside Megatron-Core's DSA layers."""

from dsa_runtime.adapters.megatron.attachment import MegatronAttachment, attach

__all__ = ["MegatronAttachment", "attach"]
