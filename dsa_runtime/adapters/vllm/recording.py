"""The hooks by which vLLM's scheduler and worker drive an `EngineRecorder`.

Only the scheduler knows a request's last token and blocks, and it may be another process. It adds
them to its next output, which the worker reads before any step can use those blocks again.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dsa_runtime.adapters.engines.attaching import check_replaceable, wrap_methods
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.recording.engine_recorder import (
    NOT_CACHED,
    EngineRecorder,
    Unrecordable,
    recorded_model,
)
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.errors import UnavailableError
from dsa_runtime.recordings.rice import Integers

_CLIENT = "vllm.v1.engine.core_client:InprocClient"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_ENDED = "dsa_runtime_ended"  # a list on the scheduler and on its output; the worker's method
_RANDOM_SUFFIX = 9  # what vLLM adds to the caller's id: a dash and 8 characters
_Theirs = Callable[..., Any]
_log = logging.getLogger(__name__)


class EndedRequest(NamedTuple):
    request_id: str
    token_ids: Integers
    """Those that the model was given."""
    blocks: Sequence[Sequence[int]]
    """For each group of layers. Empty: the tokens are not all in the cache."""


class VllmRecording:
    """`indexer` is the one whose observer we become. Nothing is replaced until `install`."""

    def __init__(self, config: PluginConfig, indexer: Any) -> None:
        if indexer is None:
            raise UnavailableError("DSA_RUNTIME_RECORD_DIR needs the indexer that we know")
        self._config, self._indexer = config, indexer
        self._keeps_ids = find("vllm.envs").VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
        self._recorders: dict[Any, EngineRecorder] = {}  # by runner: engines can share a process
        self.hooks: dict[str, Callable[..., Any]] = {
            f"{_CLIENT}.get_output": _get_output,
            f"{_CLIENT}.abort_requests": _abort_requests,
            f"{_SCHEDULER}._free_request": self._free_request,
            f"{_SCHEDULER}.schedule": _schedule,
            f"{_WORKER}.load_model": self._load_model,
            f"{_WORKER}.execute_model": self._execute_model,
            f"{_WORKER}.shutdown": self._shutdown,
            f"{_RUNNER}.prepare_attn": self._prepare_attn,
        }
        for target, hook in self.hooks.items():
            check_replaceable(target, hook, wraps=True)

    def install(self) -> None:
        wrap_methods(self.hooks)
        setattr(find(_WORKER), _ENDED, lambda worker, ended: self._finish(worker, ended))

    def _free_request(
        self, theirs: _Theirs, scheduler: Any, request: Any, delay_free_blocks: bool = False
    ) -> Any:
        """A request that ends passes here, aborted or not, while it still has its blocks."""
        name, tokens = request.request_id, np.array(request.all_token_ids[:], np.int64)
        fed, blocks = tokens[:-1] if request.num_output_tokens else tokens, ()
        if request.num_computed_tokens >= len(fed):
            blocks = scheduler.kv_cache_manager.get_block_ids(name)
        if not self._keeps_ids and name[-_RANDOM_SUFFIX:].startswith("-"):
            name = name[:-_RANDOM_SUFFIX]
        vars(scheduler).setdefault(_ENDED, []).append(EndedRequest(name, fed, blocks))
        return theirs(scheduler, request, delay_free_blocks)

    def _load_model(
        self, theirs: _Theirs, worker: Any, *, load_dummy_weights: bool = False
    ) -> None:
        config, ranks = worker.vllm_config, find("vllm.distributed")
        described = config.model_config.hf_text_config.to_dict()
        model = recorded_model(self._config, described, _obstacles(config))
        records, attention = not isinstance(model, Unrecordable), config.attention_config
        if records and attention.sparse_mla_shard_q and ranks.get_tp_group().world_size > 1:
            attention.sparse_mla_shard_q = False  # a rank would select only its own rows
            _log.warning("dsa-runtime: recording switches sparse_mla_shard_q off")
        theirs(worker, load_dummy_weights=load_dummy_weights)
        groups = ranks.get_tp_group(), ranks.get_pp_group(), ranks.get_pcp_group()
        if not any(group.rank_in_group for group in groups):
            rows = config.scheduler_config.max_num_batched_tokens
            context = config.model_config.max_model_len
            recorder = EngineRecorder(self._config, model, rows, context, worker.device)
            self._recorders[worker.model_runner] = recorder
            self._indexer.observer = recorder.observe

    def _shutdown(self, theirs: _Theirs, worker: Any) -> None:
        if recorder := self._recorders.pop(getattr(worker, "model_runner", None), None):
            recorder.close()
        theirs(worker)

    def _execute_model(self, theirs: _Theirs, worker: Any, scheduler_output: Any) -> Any:
        if (recorder := self._recorders.get(worker.model_runner)) is None:
            return theirs(worker, scheduler_output)
        self._indexer.observer = recorder.observe
        self._finish(worker, getattr(scheduler_output, _ENDED, ()))
        if copies := scheduler_output.kv_cache_block_copies:  # of prefixes that end inside a block
            with recorder.guarded():
                _, size = _indexer_group(worker.model_runner)
                recorder.copy_slots(*(_slots(blocks, size) for blocks in zip(*copies, strict=True)))
        try:
            return theirs(worker, scheduler_output)
        finally:
            recorder.end_step()

    def _prepare_attn(self, theirs: _Theirs, runner: Any, input_batch: Any) -> Any:
        """vLLM calls this once before each real step, and not for its dummy runs."""
        tables, slots = theirs(runner, input_batch)
        if (recorder := self._recorders.get(runner)) is not None:
            with recorder.guarded():
                own = slots[_indexer_group(runner)[0], : input_batch.num_tokens]
                recorder.begin_step(own, input_batch.input_ids, input_batch.positions)
        return tables, slots

    def _finish(self, worker: Any, ended: Sequence[EndedRequest]) -> None:
        if (recorder := self._recorders.get(worker.model_runner)) is None:
            return
        for name, fed, blocks in ended:
            with recorder.guarded(name):
                group, size = _indexer_group(worker.model_runner)
                if len(slots := _slots(blocks[group] if blocks else (), size)) < len(fed):
                    recorder.fail(name, NOT_CACHED)
                else:
                    recorder.finish(name, fed, torch.from_numpy(slots[: len(fed)]))


def _schedule(theirs: _Theirs, scheduler: Any, throttle_prefills: bool = False) -> Any:
    output = theirs(scheduler, throttle_prefills)
    if ended := vars(scheduler).pop(_ENDED, None):
        setattr(output, _ENDED, ended)
    return output


def _get_output(theirs: _Theirs, client: Any) -> Any:
    outputs = theirs(client)
    _tell_idle_workers(client.engine_core)
    return outputs


def _abort_requests(theirs: _Theirs, client: Any, request_ids: list[str]) -> None:
    theirs(client, request_ids)
    _tell_idle_workers(client.engine_core)


def _tell_idle_workers(core: Any) -> None:
    """An engine in its caller's process takes no step after its last request's."""
    if _ENDED in vars(core.scheduler) and not core.scheduler.has_unfinished_requests():
        core.collective_rpc(_ENDED, args=(vars(core.scheduler).pop(_ENDED),))


def _slots(blocks: Sequence[int], size: int) -> Integers:
    return (np.array(blocks, np.int64)[:, None] * size + np.arange(size)).ravel()


def _indexer_group(runner: Any) -> tuple[int, int]:
    """The number and block size of the index keys' group, which keeps a slot for every token."""
    groups = runner.kv_cache_config.kv_cache_groups
    numbers = (
        n for n, group in enumerate(groups) if any("indexer" in x for x in group.layer_names)
    )
    number = next(numbers, 0)
    return number, runner.block_tables.block_sizes[number]


def _obstacles(config: Any) -> dict[str, object]:
    """What fills cache slots outside a step, or gives this rank only part of one."""
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    divided = parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size
    return {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": max(divided) > 1,
        "microbatches": parallel.use_ubatching,
        "a KV connector or offloading": transfer is not None and transfer.kv_connector,
        "HiSparse": config.attention_config.hisparse_config is not None,
    }
