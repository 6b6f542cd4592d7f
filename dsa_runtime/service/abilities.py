"""What the configured backends allow, as rank 0 needs to know it before it dispatches."""

import dataclasses

from dsa_runtime.errors import ArgumentError
from dsa_runtime.settings.config import PHASES, RuntimeConfig
from dsa_runtime.topk.registry import backend_class
from dsa_runtime.topk.request import Selection


class Abilities:
    """Answers for each phase, which may have a backend of its own."""

    def __init__(self, config: RuntimeConfig, device_type: str) -> None:
        self.config = config
        self.device_type = device_type
        # Requests are checked on the host; the runtime has checked the device at start-up.
        self._capabilities = {
            phase: dataclasses.replace(
                backend_class(config.backend_for(phase)).capabilities_with(config), devices=("cpu",)
            )
            for phase in (None, *PHASES)
        }

    def check(self, phase: str | None, selection: Selection) -> None:
        self._capabilities[phase].check(self.config.backend_for(phase), selection)

    def check_k(self, phase: str | None, k: int) -> None:
        if k not in (capabilities := self._capabilities[phase]).k:
            name = self.config.backend_for(phase)
            raise ArgumentError(f"backend {name!r} {capabilities.lacks_k(k)}")

    def can_batch(self, phase: str | None) -> bool:
        return self._capabilities[phase].batch_invariant

    def can_capture(self, phase: str | None, k: int) -> bool:
        return (
            self.device_type == "cuda"
            and self.can_batch(phase)
            and k in self._capabilities[phase].k
        )

    def usual_k(self) -> int:
        """A k that the main backend takes."""
        allowed = self._capabilities[None].k
        return 2048 if 2048 in allowed else allowed[-1]
