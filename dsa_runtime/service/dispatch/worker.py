"""Runs rank 0's commands on one rank: allocate, agree with the group, launch, and reply."""

import hashlib
import logging
from typing import Any

import torch
from torch import Tensor

from dsa_comm import CommError
from dsa_runtime.errors import GroupError
from dsa_runtime.protocol.messages import OUTPUT
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.service.dispatch.channel import Channel, Kind, Message
from dsa_runtime.service.dispatch.executor import Executor
from dsa_runtime.service.dispatch.staging import Staging
from dsa_runtime.service.failures import refusal_or_raise
from dsa_runtime.service.lifetime import Lifetime
from dsa_runtime.sync.errors import PeerError, describe_error

_log = logging.getLogger(__name__)


class Worker:
    """Runs commands on this rank, in step with the other ranks of its group."""

    def __init__(
        self,
        runtime: TopKRuntime,
        executors: dict[str, Executor],
        staging: Staging,
        lifetime: Lifetime,
    ) -> None:
        self._runtime, self._executors = runtime, executors
        self._staging, self._lifetime = staging, lifetime

    def follow(self, channel: Channel) -> None:
        """The loop of every rank but 0. Returns when told to; raises `GroupError` on a fault."""
        while True:
            command = channel.receive(0)
            reply = self.handle(command)
            channel.send(0, reply)
            if reply.kind == Kind.BROKEN:
                raise GroupError(reply.fields["error"])
            if command.kind == Kind.STOP:
                return

    def handle(self, command: Message) -> Message:
        self._lifetime.extend()
        try:
            if self._runtime.device.type == "cuda":  # on rank 0, commands come on two threads
                torch.cuda.set_device(self._runtime.device)
            reply = self._run(command) if command.kind == Kind.RUN else Message(Kind.DONE)
            self._runtime.check()
        except Exception as error:
            expected = isinstance(error, GroupError | CommError)
            if not expected:
                _log.exception("this rank failed, and cannot continue")
            reply = Message(
                Kind.BROKEN, {"error": str(error) if expected else describe_error(error)}
            )
        if self._lifetime.signalled:
            reply.fields["signalled"] = True
        return reply

    def _run(self, command: Message) -> Message:
        fields = command.fields
        # A rank that runs out of memory must not leave the others waiting in a collective. Every
        # rank therefore allocates first, and the selection runs only if all of them succeeded.
        try:
            if command.memory_error:
                raise command.memory_error
            launch = self._executors[fields["model"]].prepare(fields, command.arrays)
        except Exception as error:
            reply = self._refusal(error)
            self._all_ready(False)
            return reply
        if not self._all_ready(True):
            return Message(Kind.SKIPPED)
        try:
            return self._reply(fields, launch())
        except PeerError:
            return Message(Kind.SKIPPED)
        except Exception as error:  # the runtime joins its collective even when a call fails
            return self._refusal(error)

    def _reply(self, fields: dict[str, Any], indices: Tensor) -> Message:
        reply, group = Message(Kind.DONE), self._runtime.group
        if group.size > 1 and self._runtime.config.sync != "replicated" and len(indices):
            reply.fields["transport"] = group.transport(capturing=bool(fields["graph"]))
        verify, leader = fields["verify"], self._runtime.is_leader
        if not (leader or verify):
            self._staging.wait()
            return reply
        answer = self._staging.download(indices)
        if verify:
            reply.fields["digest"] = hashlib.sha256(answer.ravel().data).hexdigest()
        if leader:
            reply.arrays[OUTPUT] = answer
        return reply

    def _all_ready(self, ready: bool) -> bool:
        group = self._runtime.group
        return ready if group.size == 1 else all(group.exchange(ready))

    def _refusal(self, error: Exception) -> Message:
        """The reply to an error that concerns only this batch. Any other error is raised again."""
        refusal = refusal_or_raise(error, self._runtime.rank, self._runtime.device)
        return Message(Kind.REFUSED, {"refusal": {"message": str(refusal), **vars(refusal)}})
