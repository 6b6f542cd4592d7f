"""Our selection inside a transformers model, with record and replay."""

from dsa_runtime.adapters.transformers.attachment import Attachment, attach

__all__ = ["Attachment", "attach"]
