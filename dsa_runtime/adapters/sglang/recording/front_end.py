"""The hooks by which SGLang's front end, the tokenizer manager, puts recordings into responses.

The scheduler's ticket arrives as `customized_info`. The recording goes where SGLang puts routed
experts: into the `meta_info` of a request's last output, as base64.
"""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from dsa_runtime.adapters.engines.patches import Function, Patch
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.recording.delivery import Ticket
from dsa_runtime.adapters.recording.responses import (
    ERROR_FIELD,
    RECORDING_FIELD,
    START_FIELD,
    asks_for_recording,
)

TICKET = "dsa_runtime_ticket"
_MANAGER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
_OPENAI = "sglang.srt.entrypoints.openai"
_COMPLETIONS = f"{_OPENAI}.serving_completions:OpenAIServingCompletion"


def _keep_ticket(
    theirs: Function,
    manager: Any,
    meta_info: dict[str, Any],
    state: Any,
    customized_info: dict[str, Any],
    index: int,
    finish_reason: Any,
) -> None:
    """SGLang would list the key in the `meta_info` of every request in the batch."""
    others = dict(customized_info)
    if (tickets := others.pop(TICKET, None)) and tickets[index]:
        state.dsa_runtime_ticket = Ticket.from_text(tickets[index][0])
    theirs(manager, meta_info, state, others, index, finish_reason)


def _stream_one_response(
    theirs: Function, manager: Any, obj: Any, state: Any, request: Any = None
) -> Any:
    outputs = theirs(manager, obj, state, request)
    sampling = (manager.preferred_sampling_params or {}) | (obj.sampling_params or {})
    if not asks_for_recording(sampling.get("custom_params")):
        return outputs
    return _with_recording(outputs, state, wants_tokens=sampling.get("max_new_tokens") != 0)


async def _with_recording(
    outputs: AsyncGenerator[Any, None], state: Any, wants_tokens: bool
) -> AsyncGenerator[Any, None]:
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            info = output["meta_info"]
            reason = info.get("finish_reason")
            # Before it samples n times, SGLang runs a copy of the request for no tokens, to cache
            # the prompt, and throws the answer away.
            if reason is not None and not (wants_tokens and reason.get("length") == 0):
                outcome = await getattr(state, "dsa_runtime_ticket", Ticket()).redeem_async()
                output = output | {"meta_info": info | outcome.as_json()}  # logs keep the original
            yield output


async def _refuse_streaming(theirs: Function, serving: Any, request: Any, raw_request: Any) -> Any:
    if getattr(request, "stream", False) and asks_for_recording(
        getattr(request, "custom_params", None)
    ):
        return serving.create_error_response(
            f"{START_FIELD} does not work with stream on this route; unset stream, or use /generate"
        )
    return await theirs(serving, request, raw_request)


def _add_to_choices(
    theirs: Function, serving: Any, request: Any, ret: list[Any], *args: Any, **kwargs: Any
) -> Any:
    """SGLang's OpenAI response classes take no new fields, so the response becomes plain JSON."""
    response = theirs(serving, request, ret, *args, **kwargs)
    if not (asks_for_recording(request.custom_params) and hasattr(response, "choices")):
        return response
    document = response.model_dump(mode="json", by_alias=True)
    for choice, output in zip(document["choices"], ret, strict=True):
        info = output["meta_info"]
        ours = {name: info[name] for name in (RECORDING_FIELD, ERROR_FIELD) if name in info}
        choice["meta_info"] = (choice.get("meta_info") or {}) | ours
    body = find("orjson:dumps")(document)  # the standard library takes 2 ms for a MB of base64
    return find("fastapi.responses:Response")(body, media_type="application/json")


FRONT_END_PATCHES = (
    Patch(f"{_MANAGER}.update_request_meta_info", _keep_ticket, "keep the ticket"),
    Patch(f"{_MANAGER}._stream_one_response", _stream_one_response, "add the recording"),
    Patch(
        f"{_OPENAI}.serving_base:OpenAIServingBase.handle_request",
        _refuse_streaming,
        "refuse a stream that asks for one",
    ),
    Patch(
        f"{_OPENAI}.serving_chat:OpenAIServingChat._build_chat_response",
        _add_to_choices,
        "add it to each choice",
    ),
    Patch(f"{_COMPLETIONS}._build_completion_response", _add_to_choices, "add it to each choice"),
)
