"""`RecordedModel`: what recording and replaying need to know about a model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dsa_runtime.errors import ArgumentError


class RecordedModel(NamedTuple):
    k: int
    sources: Sequence[int | None]
    """For each layer, the layer that selects for it. None if its attention takes no selection."""
    facts: Mapping[str, Any]
    """What `Recording.model` holds. It may lack what is not known."""

    @classmethod
    def of(cls, description: Any) -> "RecordedModel":
        """From a `ModelDescription`, which this package may not import."""
        if not hasattr(description, "facts"):
            raise ArgumentError(
                f"model must be a ModelDescription, got {type(description).__name__}; "
                "describe(config) makes one"
            )
        return cls(description.k, description.sources, description.facts())

    @property
    def selecting(self) -> list[int]:
        """The layers that make their own selection."""
        return [layer for layer, source in enumerate(self.sources) if source == layer]
