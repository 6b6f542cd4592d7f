"""What the plug-ins share for the engines' deterministic modes: which models are admitted.

In these modes a request's answer must not depend on the batch. Our selection never does. What
remains is the engine's own sparse attention, which picks its kernels by the size of the step.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from dsa_runtime.adapters.engines.coverage import HOPPER, ModelCoverage, OurRole
from dsa_runtime.adapters.engines.patches import Feature
from dsa_runtime.adapters.engines.plugin import Plugin
from dsa_runtime.adapters.finding import engine_version
from dsa_runtime.errors import UnavailableError

ARCHITECTURES = "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"
"""The models that tests/adapters/engines/test_whole_invariance.py has shown to hold."""

_HYPER_CONNECTIONS = (
    ", in whose hyper-connections the kernel tf32_hc_prenorm_gemm sums in an order "
    "that follows the batch"
)
_LINEAR_ATTENTION = ", and whose linear attention has one kernel for prefill and another for decode"


class Unproven(NamedTuple):
    """A setting with which answers have not been shown to be independent of the batch."""

    setting: str
    instead: str
    """The nearest setting that works, as an instruction."""


class Admission:
    """Decides whether a model may start in an engine's deterministic mode, and says so."""

    def __init__(self, plugin: Plugin, switch: str) -> None:
        """`switch` is how users turn the mode on."""
        self._plugin, self._switch = plugin, switch

    def knows(self, architecture: str, text_config: object) -> bool:
        """Whether the model is ours to admit. If not, the engine accepts or refuses it."""
        if architecture not in ARCHITECTURES and hasattr(text_config, "index_topk"):
            cause = _HYPER_CONNECTIONS if getattr(text_config, "hc_mult", None) else ""
            cause += _LINEAR_ATTENTION if architecture.startswith("Glm5Next") else ""
            self._plugin.warn(
                f"we make {self._switch} work only for DeepSeek V3.2 and GLM-5, and not for "
                f"{architecture}{cause}. If the engine refuses it, start without {self._switch}"
            )
        return architecture in ARCHITECTURES

    def check_settings(
        self, fixes: Feature, capability: tuple[int, int] | None, found: Iterable[Unproven]
    ) -> None:
        """Before the weights are loaded. `found` is read only on a release that was tested."""
        if not self._plugin.is_tested(fixes):
            name = self._plugin.distribution
            self.refuse([Unproven(engine_version(name), f"install {name} {fixes.tested[-1]}")])
        self.refuse([*self._unproven_anywhere(capability), *found])

    def check_coverage(self, coverage: ModelCoverage) -> None:
        """Once the model is loaded: every selection must come from our scorer."""
        reasons = [] if coverage else ["we find no indexer in the model"]
        for _, layer in coverage:
            reasons += [layer.why] if layer.role is not OurRole.SCORES else []
            reasons += [f"it selects in {each}" for each in layer.exceptions]
        self.refuse(
            Unproven(f"the engine's own indexer ({why})", "use the engine's default indexer flags")
            for why in dict.fromkeys(reasons)
        )

    def refuse(self, found: Iterable[Unproven]) -> None:
        """Raise `UnavailableError`, unless `found` is empty."""
        if listed := "".join(f"\n  {each.setting}: {each.instead}" for each in found):
            raise UnavailableError(
                f"{self._switch} has not been shown to give sparse attention one answer in every "
                f"batch with the following. Change them, or start without {self._switch}:{listed}"
            )

    def report(self, fixed: Iterable[str]) -> None:
        listed = "".join(f"\n  {each}" for each in fixed)
        self._plugin.warn(f"for {self._switch}, these choices no longer follow the batch:{listed}")

    def _unproven_anywhere(self, capability: tuple[int, int] | None) -> Iterator[Unproven]:
        if capability != HOPPER:
            name = f"an sm_{capability[0]}{capability[1]} GPU" if capability else "this device"
            yield Unproven(name, "use a Hopper GPU, such as an H100 or H200")
        if self._plugin.config.scorer == "engine":
            yield Unproven("DSA_RUNTIME_SCORER=engine", "unset it")


def capability_of(device: torch.device) -> tuple[int, int] | None:
    """The compute capability of an NVIDIA GPU, or None for any other device."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return torch.cuda.get_device_capability(device) if is_nvidia else None
