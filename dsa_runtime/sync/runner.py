"""Runs a step across a group: its collective, the audit, and errors on only some of the ranks."""

from torch import Tensor

from dsa_comm import Broadcaster
from dsa_comm.agreement import Audit, compare_calls
from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.errors import ArgumentError
from dsa_runtime.sync.errors import describe_error
from dsa_runtime.sync.header import MismatchFlag
from dsa_runtime.sync.step import Result, Step


class StepRunner:
    """Keeps the ranks' collectives matched, whether or not this rank's own work succeeds."""

    def __init__(
        self, config: RuntimeConfig, group: Broadcaster, mismatch: MismatchFlag, relay_errors: bool
    ) -> None:
        self._group, self._mismatch, self._relay_errors = group, mismatch, relay_errors
        self._check_calls = config.check_calls and group.size > 1
        self.audit = Audit(group) if config.audit or config.audit_every else None
        self._audit_every, self._eager_calls = config.audit_every, 0

    def run(self, step: Step[Result]) -> Result:
        group = self._group
        try:
            pending = step.compute()
            details = step.describe() if self._check_calls and self.compares_calls() else None
        except Exception as error:
            self._join_after_error(step, error)
            raise
        if details is not None:
            rows, k = step.result_shape()
            compare_calls(group, f"{step.mode.call}(rows={rows}, k={k})", None, details)
        try:
            selection = pending.assemble(pending.mode.exchange(group, pending.part))
        except ArgumentError:
            self._audit_call(None)
            raise
        if self.audit is not None:
            self._audit_call(selection)
        result = pending.finish(selection)
        self._mismatch.raise_if_set()
        group.raise_reports()
        return result

    def compares_calls(self) -> bool:
        """Whether the ranks compare their calls now. A CUDA graph capture cannot."""
        return self._check_calls and not self._group.capturing()

    def report_absence(self, call: str, error: Exception) -> None:
        """Tell the other ranks that this one failed, and will not join the next collective."""
        if self.compares_calls():
            compare_calls(self._group, call, describe_error(error))
        elif self._relay_errors:
            self._group.report(describe_error(error), joining=False)

    def _join_after_error(self, step: Step[Result], error: Exception) -> None:
        """Send empty rows in place of this rank's part, so that the other ranks do not wait."""
        if self.compares_calls():  # then every rank raises, and none goes on to the collective
            self.report_absence(step.mode.call, error)
            return
        if step.mode.communicates:
            try:
                rows, k = step.result_shape()
                mode = step.mode_for(rows, k)
                part = mode.blank(rows, k, self._group.device)
            except Exception:  # the shape is unknown, or there is no memory even for that
                self.report_absence(step.mode.call, error)
                return
            if rows and self._relay_errors:
                # The others' results are spoilt only if this rank was to compute some of them.
                text = describe_error(error) if mode.needs_scores else None
                self._group.report(text, joining=True)
            mode.exchange(self._group, part)
        self._audit_call(None)

    def _audit_call(self, selection: Tensor | None) -> None:
        """A call that failed here (None) counts too, so that all ranks audit in the same call."""
        if self.audit is None:
            return
        self.audit.record(selection)
        if self._audit_every and not self._group.capturing():
            self._eager_calls += 1
            if self._eager_calls % self._audit_every == 0:
                self.audit.compare()
