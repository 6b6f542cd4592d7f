"""Which backend serves a call, and whether the way it is called can rely on it."""

from dsa_runtime.errors import ArgumentError
from dsa_runtime.settings.config import PHASES, RuntimeConfig
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.registry import backend_class


class Backends:
    """`by_phase` passed the start-up rules; a backend that a call names is judged here."""

    def __init__(
        self, config: RuntimeConfig, by_phase: dict[str | None, Backend], group_size: int
    ) -> None:
        self._config, self._by_phase = config, by_phase
        self._named: dict[type[Backend], Backend] = {}
        self._must_repeat = (
            config.sync == "replicated" and group_size > 1 and not config.allow_drift
        )

    def pick(self, phase: str | None, named: str | Backend | None) -> Backend:
        if phase is not None and phase not in PHASES:
            raise ArgumentError(f"phase must be one of {', '.join(PHASES)} or None, got {phase!r}")
        if named is None:
            return self._by_phase[phase]
        if not isinstance(named, Backend):
            kind = backend_class(named)
            if kind not in self._named:
                self._named[kind] = kind(self._config)
            named = self._named[kind]
        if self._must_repeat and not named.capabilities.repeats:
            raise ArgumentError(
                f"backend {named.name!r} does not repeat its bytes, so under sync 'replicated' "
                "the ranks would drift; use 'native', or sync 'broadcast' or 'sharded'"
            )
        return named

    def pick_exact(self, phase: str | None) -> Backend:
        backend = self.pick(phase, None)
        if not backend.capabilities.exact:
            raise ArgumentError(
                f"backend {backend.name!r} is not exact, so its candidates may miss the best keys "
                "of the whole row; use 'native' for context parallelism"
            )
        return backend
