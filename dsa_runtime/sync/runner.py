"""Runs a step across a group: the sync mode, errors, the audit and mapping, for every step."""

from torch import Tensor

from dsa_comm import Broadcaster
from dsa_comm.agreement import Audit
from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.errors import ArgumentError
from dsa_runtime.sync.lockstep import Lockstep
from dsa_runtime.sync.modes import AnyStep, SyncMode
from dsa_runtime.sync.step import Step, check_phase
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.registry import Backends
from dsa_runtime.topk.request import UNMAPPED, prepare_output
from dsa_runtime.tracing import mark_written


class StepRunner:
    """The config's own backends have passed the start-up rules."""

    def __init__(
        self, config: RuntimeConfig, group: Broadcaster, backends: Backends, lockstep: Lockstep
    ) -> None:
        self._config, self._group = config, group
        self._backends, self._lockstep = backends, lockstep
        self.audit = Audit(group) if config.audit or config.audit_every else None
        self._eager_calls = 0
        replicated = config.sync == "replicated"
        self._must_repeat = replicated and group.size > 1 and not config.allow_drift
        # Indices that leave this rank, by the wire or in a digest, must mean the same on all.
        stay_here = group.size == 1 or (replicated and self.audit is None)
        self._maps_while_selecting = config.fuse_topk and (config.shared_page_table or stay_here)
        unobserved = self.audit is None and not lockstep.check_calls
        self._only_selects = self._maps_while_selecting and unobserved

    def run(self, step: AnyStep, mode: SyncMode[AnyStep], given: Tensor | None) -> Tensor:
        """The whole result, mapped for this rank, in `given` or in a new tensor."""
        group, lockstep, shape = self._group, self._lockstep, None
        # A rank that owes the others nothing, even if it fails, need not know the shape first.
        alone = self._only_selects and not mode.has_traffic
        if alone and (done := step.repeat(self._backend_for(step, False))) is not None:
            if given is not None:
                mark_written(done)
            group.raise_reports()
            return done
        later = UNMAPPED
        try:
            rows, k = step.result_shape(given)
            mode, shape = mode.for_call(step.phase, rows, k), (rows, k)
            mapped = self._maps_while_selecting and not mode.merges
            whole = mapped and mode.fills_all and not alone
            if whole and (done := step.repeat(self._backend_for(step, False))) is not None:
                part = out = done
            else:
                part = out = prepare_output(given, rows, k, group.device)
                if not (mapped and mode.needs_scores):
                    mapping = step.check_mapping(rows, group.device)
                    if not mapped and mapping is not UNMAPPED:
                        later = mapping if given is None else mapping.apart_from(out)
                if mode.needs_scores:
                    part = mode.compute(step, self._backend_for(step, mode.merges), mapped, out)
        except Exception as error:
            if not lockstep.compare(mode.call, error):
                if mode.has_traffic:
                    lockstep.recover(error, mode, shape)
                if shape is not None or not mode.has_traffic:  # the others count this call
                    self._audit_call(None)
            raise
        if lockstep.check_calls and not group.capturing():
            lockstep.compare(mode.describe_call(rows, k))
        audit, kernels = self.audit, self._config.kernels
        try:
            mode.assemble(mode.exchange(part), out, later if audit is None else UNMAPPED, kernels)
        except ArgumentError:
            self._audit_call(None)
            raise
        if given is not None:
            mark_written(out)
        if audit is not None:  # it digests positions, so the mapping has waited
            self._audit_call(out)
            map_positions(out, later, kernels)
        group.raise_reports()
        return out

    def _backend_for(self, step: Step, merges: bool) -> Backend:
        phase, named = step.phase, step.backend
        if phase is not None:
            check_phase(phase)
        if named is None:
            backend = self._backends[phase]
        else:
            backend = named if isinstance(named, Backend) else self._backends.named(named)
            if self._must_repeat and not backend.capabilities.repeats:
                raise ArgumentError(
                    f"backend {backend.name!r} does not repeat its bytes, so under sync "
                    "'replicated' the ranks would drift; use 'native', or sync 'broadcast' or "
                    "'sharded'"
                )
        if merges and not backend.capabilities.exact:
            raise ArgumentError(
                f"backend {backend.name!r} is not exact, so its candidates may miss the best keys "
                "of the whole row; use 'native' for context parallelism"
            )
        return backend

    def _audit_call(self, result: Tensor | None) -> None:
        """A call that failed here (None) counts too, so that all ranks audit in the same call."""
        if self.audit is None:
            return
        self.audit.record(result)
        if self._config.audit_every and not self._group.capturing():
            self._eager_calls += 1
            if self._eager_calls % self._config.audit_every == 0:
                self.audit.compare()
