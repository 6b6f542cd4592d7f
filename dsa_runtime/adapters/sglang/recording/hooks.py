"""The hooks by which SGLang's scheduler process drives an `EngineRecorder`."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from dsa_runtime.adapters.engines.arithmetic import arithmetic_in_use
from dsa_runtime.adapters.engines.patches import Function, Patch
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.recording.engine_recorder import (
    LOOPBACK,
    EngineRecorder,
    Unrecordable,
    describe_recordable,
)
from dsa_runtime.adapters.recording.folder import claim_id
from dsa_runtime.adapters.recording.requests import RecordedRequest
from dsa_runtime.adapters.recording.responses import NOT_CACHED
from dsa_runtime.adapters.sglang.recording.front_end import FRONT_END_PATCHES, TICKET
from dsa_runtime.adapters.sglang.runner import device_of, prefill_rows
from dsa_runtime.config.plugin import PluginConfig

_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_RETIRER = "sglang.srt.managers.scheduler_components.request_retirer:RequestRetirer"
_STREAMER = "sglang.srt.managers.scheduler_components.output_streamer:SchedulerOutputStreamer"
_BACKEND = "sglang.srt.layers.attention.dsa_backend:DeepseekSparseAttnBackend"
_DENSE_UP_TO = "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD"


class SGLangRecording:
    """The owner of the hooks in `PATCHES`. The recorder becomes `indexer`'s observer."""

    def __init__(self, config: PluginConfig, indexer: Any) -> None:
        self._config, self._indexer = config, indexer
        self._context = find("sglang.srt.runtime_context")
        self._dense_up_to = find(f"sglang.srt.environ:envs.{_DENSE_UP_TO}")
        self._health_check = find("sglang.srt.constants:HEALTH_CHECK_RID_PREFIX")
        self._own_address = find("sglang.srt.utils.network:get_local_ip_auto")
        self.recorder: EngineRecorder | None = None
        # Claiming an id touches the folder, which may be a slow network file system. It therefore
        # runs beside the request's first step, and is awaited before that step has any output.
        self._claiming = ThreadPoolExecutor(1, "dsa-recorder")
        self._last_claim: Future[None] | None = None

    def _start(self, theirs: Function, runner: Any) -> None:
        """The KV cache has its size by now, and no graph has been captured."""
        theirs(runner)
        if runner.is_draft_worker or self.recorder is not None:
            return
        context, config = self._context, runner.model_config
        described = config.hf_text_config
        # Up to this length a prefill attends densely. V4's attention backend never does.
        dense_up_to = 0 if described.model_type == "deepseek_v4" else self._dense_up_to.get()
        attends_densely = dense_up_to > getattr(described, "index_topk", np.inf)
        unsupported = _unsupported(context) | {f"a {_DENSE_UP_TO} above k": attends_densely}
        model = describe_recordable(self._config, described, unsupported)
        parallel = context.get_parallel()
        if not (parallel.attn_tp_rank or parallel.attn_cp_rank or parallel.pp_rank):
            drafts = context.get_spec().speculative_num_draft_tokens or 1
            rows, device = prefill_rows() + runner.max_running_requests * drafts, device_of(runner)
            host = self._own_address() if parallel.node_rank else LOOPBACK  # node 0 answers clients
            arithmetic = (
                None
                if isinstance(model, Unrecordable)
                else arithmetic_in_use("sglang", runner.model, model)
            )
            self.recorder = EngineRecorder(
                self._config, model, rows, config.context_len, device, host, arithmetic
            )
        if not isinstance(model, Unrecordable):
            # An observer makes a layer select positions, not slots, and the ranks must agree.
            self._indexer.observer = self.recorder.observe if self.recorder else lambda *_: None

    def _enqueue(
        self, theirs: Function, scheduler: Any, req: Any, is_retracted: bool = False
    ) -> Any:
        # The Rust front end has none of our hooks, and would show the ticket to the client.
        self._admit(req, can_respond=scheduler.output_streamer.output_sink.name != "RUST")
        return theirs(scheduler, req, is_retracted)

    def _admit(self, req: Any, can_respond: bool) -> None:
        """Decide, once, what is recorded for `req`."""
        if self.recorder is None or hasattr(req, "dsa_runtime_request"):
            return
        req.dsa_runtime_request = None
        if req.rid.startswith(self._health_check):
            return
        destinations = self.recorder.destinations
        parameters = req.sampling_params.custom_params if can_respond else None
        request, ticket = destinations.admit(req.rid, parameters, len(req.origin_input_ids))
        req.dsa_runtime_request = request
        if ticket is not None:
            req.customized_info = (req.customized_info or {}) | {TICKET: [ticket.to_text()]}
        if request is not None and destinations.folder is not None:
            self._last_claim = self._claiming.submit(claim_id, destinations.folder, request)

    def _await_claims(self) -> None:
        claim, self._last_claim = self._last_claim, None
        if claim is not None:
            claim.result()

    def _forward(
        self, theirs: Function, runner: Any, forward_batch: Any, pp_proxy_tensors: Any
    ) -> Any:
        recorder, batch = self.recorder, forward_batch
        if recorder is None or runner.is_draft_worker or batch.forward_mode.is_idle():
            return theirs(runner, batch, pp_proxy_tensors)
        with recorder.guard:
            virtual = batch.out_cache_loc_virtual  # what `req_to_token` holds, where they differ
            slots = batch.out_cache_loc if virtual is None else virtual
            recorder.begin_step(slots, batch.input_ids, batch.positions)
        try:
            return theirs(runner, batch, pp_proxy_tensors)
        finally:
            recorder.end_step()
            self._await_claims()

    def _divide_rows(
        self, theirs: Function, backend: Any, forward_batch: Any, extend_lens: Any
    ) -> Any:
        """With SGLang's ShardQ a rank would select only its own rows. Attention stays divided."""
        return {} if self._indexer.observer else theirs(backend, forward_batch, extend_lens)

    def _release(self, theirs: Function, retirer: Any, req: Any, *, checkpoint: bool) -> None:
        """A request that ends passes here, aborted or not, while it still has its cache slots."""
        if (request := self._take_request(req)) and self.recorder:
            with self.recorder.guarding(request):
                slots = retirer.tree_cache.req_to_token_pool.req_to_token
                _finish(self.recorder, request, req, slots)
        theirs(retirer, req, checkpoint=checkpoint)

    def _abort_retracted(self, theirs: Function, retirer: Any, req: Any, *, reason: Any) -> None:
        if (request := self._take_request(req)) and self.recorder:
            self.recorder.fail(request, NOT_CACHED)
        theirs(retirer, req, reason=reason)

    def _take_request(self, req: Any) -> RecordedRequest | None:
        """Returns None the second time, since a step that was in flight may end a request again."""
        if not hasattr(req, "dsa_runtime_request"):  # it was refused before it was queued
            self._admit(req, can_respond=False)
        request: RecordedRequest | None = getattr(req, "dsa_runtime_request", None)
        req.dsa_runtime_request = None
        if not req.output_ids:  # no step has awaited its claim
            self._await_claims()
        return request


def _is_sent_once(theirs: Function, streamer: Any, key: str) -> bool:
    return key == TICKET or bool(theirs(streamer, key))


def _finish(recorder: EngineRecorder, request: RecordedRequest, req: Any, slots: Any) -> None:
    """The last output token was never given to the model, so it has no row."""
    prompt, output, first = (
        req.origin_input_ids,
        req.output_ids_through_stop[:-1],
        request.first_token,
    )
    stop = len(prompt) + len(output)
    if req.beam_group is not None:
        recorder.fail(request, "beam search moves sequences between rows")
    elif not req.kv.holds_kv or req.kv.kv_allocated_len < stop:
        recorder.fail(request, NOT_CACHED)
    else:
        token_ids = np.concatenate([np.array(each, np.int64) for each in (prompt[first:], output)])
        recorder.finish(request, token_ids, slots[req.kv.req_pool_idx, first:stop])


def _unsupported(context: Any) -> dict[str, object]:
    """The features that fill or move cache slots outside a step, or give a rank part of a step."""
    parallel, memory, spec = context.get_parallel(), context.get_memory(), context.get_spec()
    caches = "hierarchical_cache lmcache flexkv unified_cache_external_linker hisparse"
    searches = spec.speculative_algorithm == "NGRAM" and spec.speculative_ngram_max_bfs_breadth > 1
    return {
        "pipeline parallelism": parallel.pp_size > 1,
        "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
        "--enable-two-batch-overlap": context.get_exec().overlap.enable_two_batch_overlap,
        "--disaggregation-mode": context.get_disagg().disaggregation_mode != "null",
        # A restored graph would write to the ring of the process that captured it.
        "--cuda-graph-persistence": context.get_exec().graph.cuda_graph_persistence,
        "a tree of draft tokens": searches or (spec.speculative_eagle_topk or 1) > 1,
        **{
            f"--enable-{name.replace('_', '-')}": getattr(memory, f"enable_{name}")
            for name in caches.split()
        },
    }


PATCHES = (
    Patch(f"{_RUNNER}.init_indexer_capturer", SGLangRecording._start, "start the recorder"),
    Patch(
        f"{_SCHEDULER}._add_request_to_queue",
        SGLangRecording._enqueue,
        "decide what a request records",
    ),
    Patch(f"{_RUNNER}._forward_raw", SGLangRecording._forward, "note each step's cache slots"),
    Patch(
        f"{_BACKEND}._prefill_shard_q_bounds",
        SGLangRecording._divide_rows,
        "keep all rows on each rank",
    ),
    Patch(f"{_RETIRER}.release", SGLangRecording._release, "finish a request's recording"),
    Patch(f"{_RETIRER}.abort_retracted", SGLangRecording._abort_retracted, "fail it"),
    Patch(
        f"{_STREAMER}.is_request_level_customized_info_key", _is_sent_once, "send the ticket once"
    ),
    *FRONT_END_PATCHES,
)
