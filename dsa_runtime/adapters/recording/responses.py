"""The field by which a request asks for its recording, and those that its response gets."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple

from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.recording import Recording

START_FIELD = "dsa_recording_start"
RECORDING_FIELD, ERROR_FIELD = "dsa_recording", "dsa_recording_error"
NOT_CACHED = "it ended while its tokens were not all in the cache"


class RecordingOutcome(NamedTuple):
    """What a request that asked for its recording gets. Exactly one of the two is set."""

    data: bytes | None = None
    error: str | None = None

    def as_json(self) -> dict[str, str]:
        if self.data is None:
            return {ERROR_FIELD: str(self.error)}
        return {RECORDING_FIELD: base64.b64encode(self.data).decode()}


def asks_for_recording(parameters: object) -> bool:
    """`parameters` is SGLang's `custom_params` or vLLM's `extra_args`."""
    return isinstance(parameters, Mapping) and parameters.get(START_FIELD) is not None


def read_recording(response: Any) -> Recording:
    """The recording that a request asked for with `dsa_recording_start`.

    Args:
        response: SGLang's result or its `meta_info`, vLLM's `RequestOutput` or `CompletionOutput`,
            or an OpenAI-style response or choice, as parsed JSON or as the client's object.

    Raises:
        RecordingError: with the engine's reason, if the response has no recording.
    """
    for name in ("choices", "outputs"):
        if (samples := _field(response, name)) is not None:
            if len(samples) != 1:
                raise RecordingError(
                    f"the response has {len(samples)} {name}; pass each of them to read_recording"
                )
            response = samples[0]
    response = _field(response, "meta_info") or response
    if (reason := _field(response, ERROR_FIELD)) is not None:
        raise RecordingError(f"the request has no recording: {reason}")
    if (data := _field(response, RECORDING_FIELD)) is None:
        raise RecordingError(
            f"this {type(response).__name__} has no {RECORDING_FIELD}; pass one request's final "
            f"response, put {START_FIELD} into the request's custom_params (SGLang), extra_args or "
            "vllm_xargs (vLLM), and start the engine with DSA_RUNTIME_PLUGIN=1 DSA_RUNTIME_RECORD=1"
        )
    try:
        if isinstance(data, str):  # text that has been through a file may have line ends
            data = base64.b64decode("".join(data.split()), validate=True)
    except ValueError as error:
        raise RecordingError(f"{RECORDING_FIELD} is no base64: {error}") from None
    return Recording.from_bytes(data)


def _field(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
