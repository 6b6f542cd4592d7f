"""The hooks by which vLLM's front end puts recordings into its outputs and HTTP responses.

The scheduler's ticket arrives with a request's first output, because the front end may end the
request itself, at a stop string or an abort. The recording goes where vLLM puts routed experts:
on the last `CompletionOutput` of each sample, and as base64 into each choice of a response.
"""

import contextlib
import contextvars
import json
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from dsa_runtime.adapters.engines.patches import Function, Patch
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.recording.delivery import Ticket
from dsa_runtime.adapters.recording.responses import (
    START_FIELD,
    RecordingOutcome,
    asks_for_recording,
)

TICKET = "dsa_runtime_ticket"  # a trace header, and an attribute of the request's state
_DUE = "dsa_runtime_due"  # on a `CompletionOutput`: its ticket, and where its recording stops
_OUTPUTS = "vllm.v1.engine.output_processor"
_OPENAI = "vllm.entrypoints.openai"
_TOKENS_API = "vllm.entrypoints.scale_out.token_in_token_out"
_STREAMED_INPUT = Ticket(error="its input was streamed")

_http_outcomes: contextvars.ContextVar[list[dict[int, RecordingOutcome]]] = contextvars.ContextVar(
    "outcomes"
)
"""While an HTTP request is served: for each of its prompts, the outcome of each sample."""


def _add_request(theirs: Function, processor: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    theirs(processor, request, *args, **kwargs)
    if request.sampling_params and asks_for_recording(request.sampling_params.extra_args):
        state = processor.request_states[request.request_id]
        setattr(state, TICKET, _STREAMED_INPUT if request.resumable else Ticket())


def _keep_ticket(theirs: Function, state: Any, output: Any) -> None:
    """vLLM calls this with a request's first output."""
    theirs(state, output)
    text = (output.trace_headers or {}).get(TICKET)
    if text and getattr(state, TICKET, None) == Ticket():
        setattr(state, TICKET, Ticket.from_text(text))


def _new_completion_output(
    theirs: Function, state: Any, token_ids: Any, finish_reason: Any, stop_reason: Any
) -> Any:
    completion = theirs(state, token_ids, finish_reason, stop_reason)
    if finish_reason is not None and (ticket := getattr(state, TICKET, None)) is not None:
        # After a stop string or an abort, the scheduler may have run tokens that are not returned.
        stop = state.prompt_len + max(state.detokenizer.num_output_tokens() - 1, 0)
        setattr(completion, _DUE, (ticket, stop))
    return completion


def _merge_outputs(theirs: Function, output: Any, next_output: Any, aggregate: bool) -> None:
    """vLLM merges a stream's outputs when their reader is slow, and copies only its own fields."""
    theirs(output, next_output, aggregate)
    for later in next_output.outputs:
        if due := getattr(later, _DUE, None):
            setattr(next(each for each in output.outputs if each.index == later.index), _DUE, due)


def _due(output: Any) -> Iterator[tuple[Any, Ticket, int]]:
    """The completions of a `RequestOutput` that wait for a recording. Pooling outputs have none."""
    for completion in output.outputs if isinstance(output.outputs, list) else ():
        if due := getattr(completion, _DUE, None):
            delattr(completion, _DUE)
            yield completion, *due


def _step(theirs: Function, engine: Any) -> Any:
    outputs = theirs(engine)
    for output in outputs:
        for completion, ticket, stop in _due(output):
            completion.dsa_recording, completion.dsa_recording_error = ticket.redeem(stop)
    return outputs


def _generate(theirs: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
    outcomes: dict[int, RecordingOutcome] = {}
    _http_outcomes.get([]).append(outcomes)  # now, since prompts finish in any order
    return _with_recordings(theirs(engine, *args, **kwargs), outcomes)


async def _with_recordings(
    outputs: AsyncGenerator[Any, None], outcomes: dict[int, RecordingOutcome]
) -> AsyncGenerator[Any, None]:
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            for completion, ticket, stop in _due(output):
                outcomes[completion.index] = outcome = await ticket.redeem_async(stop)
                completion.dsa_recording, completion.dsa_recording_error = outcome
            yield output


async def _serve(theirs: Function, serving: Any, request: Any, raw_request: Any = None) -> Any:
    """Wraps the handlers of completions, chats and `/inference/v1/generate`."""
    sampling = getattr(request, "sampling_params", None)
    if not asks_for_recording(sampling.extra_args if sampling else request.vllm_xargs):
        return await theirs(serving, request, raw_request)
    if request.stream or getattr(request, "use_beam_search", False):
        return serving.create_error_response(
            f"{START_FIELD} does not work with stream or beam search"
        )
    by_prompt: list[dict[int, RecordingOutcome]] = []
    before = _http_outcomes.set(by_prompt)
    try:
        response = await theirs(serving, request, raw_request)
    finally:
        _http_outcomes.reset(before)
    if not (hasattr(response, "choices") or hasattr(response, "parts")):
        return response  # an error
    fields = [own[index].as_json() for own in by_prompt for index in sorted(own)]
    if sampling is None:
        for choice, own in zip(response.choices, fields, strict=True):
            choice.model_extra.update(own)
        return response
    # The classes of the tokens API take no new fields, but its handler may return rendered JSON.
    rendered = find(f"{_TOKENS_API}.protocol:RenderedGenerateResponse")
    is_rendered = isinstance(response, rendered)
    document = json.loads(b"".join(response.parts)) if is_rendered else response.model_dump()
    for choice, own in zip(document["choices"], fields, strict=True):
        choice.update(own)
    return rendered([json.dumps(document).encode()])


FRONT_END_PATCHES = (
    Patch(
        f"{_OUTPUTS}:OutputProcessor.add_request",
        _add_request,
        "note a request that cannot be recorded",
    ),
    Patch(f"{_OUTPUTS}:RequestState.observe_prefill", _keep_ticket, "keep the ticket"),
    Patch(
        f"{_OUTPUTS}:RequestState._new_completion_output",
        _new_completion_output,
        "mark a sample's last output",
    ),
    Patch("vllm.outputs:RequestOutput.add", _merge_outputs, "keep that mark"),
    Patch("vllm.v1.engine.llm_engine:LLMEngine.step", _step, "add the recording"),
    Patch("vllm.v1.engine.async_llm:AsyncLLM.generate", _generate, "add the recording"),
    Patch(
        f"{_OPENAI}.completion.serving:OpenAIServingCompletion.create_completion",
        _serve,
        "add it to each choice",
    ),
    Patch(
        f"{_OPENAI}.chat_completion.serving:OpenAIServingChat.create_chat_completion",
        _serve,
        "add it to each choice",
    ),
    Patch(f"{_TOKENS_API}.serving:ServingTokens.serve_tokens", _serve, "add it to each choice"),
)
