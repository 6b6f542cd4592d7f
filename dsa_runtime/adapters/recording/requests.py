"""What is recorded for a request, decided by the engine's scheduler when the request arrives."""

import secrets
from pathlib import Path
from typing import Any, NamedTuple

from dsa_runtime.adapters.recording.delivery import Address, Ticket
from dsa_runtime.adapters.recording.responses import START_FIELD, asks_for_recording


class RecordedRequest(NamedTuple):
    request_id: str
    """The caller's id, which may be used again."""
    key: str
    """Random, so it tells requests with one id apart, and no other client can guess it."""
    wants_file: bool
    start: int | None
    """The first token of the recording in the response. None: the response gets none."""

    @property
    def first_token(self) -> int:
        """The first token whose row is needed. A file holds the whole sequence."""
        return 0 if self.wants_file or self.start is None else self.start


class Destinations(NamedTuple):
    """Where a recorder's recordings go. vLLM's worker sends this to the scheduler's process."""

    folder: Path | None
    writer: Address | None
    """Where the writer process serves recordings for responses."""
    failure: str | None = None
    """Why nothing is recorded."""

    def admit(
        self, request_id: str, parameters: Any, prompt_tokens: int
    ) -> tuple[RecordedRequest | None, Ticket | None]:
        """What to record, if anything, and the ticket for a request that asks for its recording.

        Args:
            parameters: SGLang's `custom_params` or vLLM's `extra_args`.
        """
        start, ticket = None, None
        key = secrets.token_hex(16)
        if asks_for_recording(parameters):
            asked = parameters[START_FIELD]
            if reason := self.failure or _start_fault(asked, prompt_tokens):
                ticket = Ticket(error=reason)
            else:
                start = max(prompt_tokens - 1, 0) if asked == -1 else asked
                ticket = Ticket(self.writer, key)
        if self.folder is None and start is None:
            return None, ticket
        return RecordedRequest(request_id, key, self.folder is not None, start), ticket


def _start_fault(start: object, prompt_tokens: int) -> str | None:
    if type(start) is int and -1 <= start <= prompt_tokens:
        return None
    return (
        f"{START_FIELD} must be an integer from 0 to the prompt's length, {prompt_tokens}, "
        f"or -1 for the prompt's last token; got {start!r:.80}"
    )
