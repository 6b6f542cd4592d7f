"""The hooks by which SGLang's scheduler process drives an `EngineRecorder`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dsa_runtime.adapters.engines.attaching import check_replaceable
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.recording.engine_recorder import (
    NOT_CACHED,
    EngineRecorder,
    Unrecordable,
    recorded_model,
)
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.errors import UnavailableError

_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_RETIRER = "sglang.srt.managers.scheduler_components.request_retirer:RequestRetirer"
_BACKEND = "sglang.srt.layers.attention.dsa_backend:DeepseekSparseAttnBackend"
_DENSE_UP_TO = "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD"
_Theirs = Callable[..., Any]


class SGLangRecording:
    """Each of `hooks` wraps a method. `indexer` is the one whose observer we become."""

    def __init__(self, config: PluginConfig, indexer: Any) -> None:
        if indexer is None:
            raise UnavailableError("DSA_RUNTIME_RECORD_DIR needs the indexer that we know")
        self._config, self._indexer = config, indexer
        self._context = find("sglang.srt.runtime_context")
        self._dense_up_to = find(f"sglang.srt.environ:envs.{_DENSE_UP_TO}")
        self._health_check = find("sglang.srt.constants:HEALTH_CHECK_RID_PREFIX")
        self.recorder: EngineRecorder | None = None
        self.hooks: dict[str, Callable[..., Any]] = {
            f"{_RUNNER}.init_indexer_capturer": self._start,
            f"{_RUNNER}._forward_raw": self._forward,
            f"{_BACKEND}._prefill_shard_q_bounds": self._divide_rows,
            f"{_RETIRER}.release": self._release,
            f"{_RETIRER}.abort_retracted": self._abort_retracted,
        }
        for target, hook in self.hooks.items():
            check_replaceable(target, hook, wraps=True)

    def _start(self, theirs: _Theirs, runner: Any) -> None:
        """The cache has its size by now, and no graph is captured."""
        theirs(runner)
        if runner.is_draft_worker or self.recorder is not None:
            return
        context, config = self._context, runner.model_config
        described = config.hf_text_config.to_dict()
        attends_densely = self._dense_up_to.get() > described.get("index_topk", np.inf)
        obstacles = _obstacles(context) | {f"a {_DENSE_UP_TO} above k": attends_densely}
        model, parallel = recorded_model(self._config, described, obstacles), context.get_parallel()
        if not (parallel.attn_tp_rank or parallel.attn_cp_rank or parallel.pp_rank):
            schedule, spec = context.get_schedule(), context.get_spec()
            chunk = max(schedule.chunked_prefill_size or 0, 0) or schedule.max_prefill_tokens
            rows = chunk + runner.max_running_requests * (spec.speculative_num_draft_tokens or 1)
            on_gpu = runner.device == "cuda"
            device = torch.device("cuda", runner.gpu_id) if on_gpu else torch.device(runner.device)
            self.recorder = EngineRecorder(self._config, model, rows, config.context_len, device)
        if not isinstance(model, Unrecordable):
            # An observer makes a layer select positions, not slots, and the ranks must agree.
            self._indexer.observer = self.recorder.observe if self.recorder else lambda *_: None

    def _forward(
        self, theirs: _Theirs, runner: Any, forward_batch: Any, pp_proxy_tensors: Any
    ) -> Any:
        recorder, batch = self.recorder, forward_batch
        if recorder is None or runner.is_draft_worker or batch.forward_mode.is_idle():
            return theirs(runner, batch, pp_proxy_tensors)
        with recorder.guarded():
            virtual = batch.out_cache_loc_virtual  # what `req_to_token` holds, where they differ
            slots = batch.out_cache_loc if virtual is None else virtual
            recorder.begin_step(slots, batch.input_ids, batch.positions)
        try:
            return theirs(runner, batch, pp_proxy_tensors)
        finally:
            recorder.end_step()

    def _divide_rows(
        self, theirs: _Theirs, backend: Any, forward_batch: Any, extend_lens: Any
    ) -> Any:
        """Under ShardQ a rank would select only its own rows. Attention is still divided."""
        return {} if self._indexer.observer else theirs(backend, forward_batch, extend_lens)

    def _release(self, theirs: _Theirs, retirer: Any, req: Any, *, checkpoint: bool) -> None:
        """A request that ends passes here, aborted or not, while it still has its slots."""
        if recorder := self._recorder_for(req):
            with recorder.guarded(req.rid):
                _finish(recorder, req, retirer.tree_cache.req_to_token_pool.req_to_token)
        theirs(retirer, req, checkpoint=checkpoint)

    def _abort_retracted(self, theirs: _Theirs, retirer: Any, req: Any, *, reason: Any) -> None:
        if recorder := self._recorder_for(req):
            recorder.fail(req.rid, NOT_CACHED)
        theirs(retirer, req, reason=reason)

    def _recorder_for(self, req: Any) -> EngineRecorder | None:
        """Only once: a step that was in flight may end a request again."""
        if req.rid.startswith(self._health_check) or hasattr(req, "dsa_runtime_ended"):
            return None
        req.dsa_runtime_ended = True
        return self.recorder


def _finish(recorder: EngineRecorder, req: Any, slots: Any) -> None:
    parts = req.origin_input_ids, req.output_ids_through_stop
    tokens = np.concatenate([np.array(each, np.int64) for each in parts])
    fed = tokens[:-1] if len(parts[1]) else tokens
    if req.beam_group is not None:
        recorder.fail(req.rid, "beam search moves sequences between rows")
    elif not req.kv.holds_kv or req.kv.kv_allocated_len < len(fed):
        recorder.fail(req.rid, NOT_CACHED)
    else:
        recorder.finish(req.rid, fed, slots[req.kv.req_pool_idx, : len(fed)])


def _obstacles(context: Any) -> dict[str, object]:
    """What fills or moves cache slots outside a step, or gives this rank only part of one."""
    parallel, memory, spec = context.get_parallel(), context.get_memory(), context.get_spec()
    caches = "hierarchical_cache lmcache flexkv unified_cache_external_linker hisparse"
    searches = spec.speculative_algorithm == "NGRAM" and spec.speculative_ngram_max_bfs_breadth > 1
    return {
        "pipeline parallelism": parallel.pp_size > 1,
        "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
        "--enable-two-batch-overlap": context.get_exec().overlap.enable_two_batch_overlap,
        "--disaggregation-mode": context.get_disagg().disaggregation_mode != "null",
        "a tree of draft tokens": searches or (spec.speculative_eagle_topk or 1) > 1,
        **{
            f"--enable-{name.replace('_', '-')}": getattr(memory, f"enable_{name}")
            for name in caches.split()
        },
    }
