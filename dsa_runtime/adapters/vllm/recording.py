"""The hooks by which vLLM's scheduler and worker drive an `EngineRecorder`.

Only the scheduler knows a request's last token and its cache blocks, and the scheduler may be in
another process. It adds them to its next output, which the worker reads before any step can use
those blocks again.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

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
from dsa_runtime.adapters.recording.requests import Destinations, RecordedRequest
from dsa_runtime.adapters.recording.responses import NOT_CACHED
from dsa_runtime.adapters.vllm.recording_front_end import FRONT_END_PATCHES, TICKET
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.recordings.rice import Integers

_CLIENT = "vllm.v1.engine.core_client:InprocClient"
_CORE = "vllm.v1.engine.core:EngineCore"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_ENDED = "dsa_runtime_ended"  # a list on the scheduler and on its output; a method of the worker
_DESTINATIONS = "dsa_runtime_destinations"  # a method of the worker
# With an external launcher, every rank has a scheduler and a front end of its own.
_ANOTHER_RANK = Destinations(None, None, "only the first rank of the TP group records")
_RANDOM_SUFFIX = 9  # what vLLM adds to the caller's id: a dash and 8 characters
_log = logging.getLogger(__name__)


class EndedRequest(NamedTuple):
    request: RecordedRequest
    token_ids: Integers
    """The tokens that the model was given, from `request.first_token` on."""
    blocks: Sequence[Sequence[int]]
    """Its cache blocks, for each KV-cache group. Empty: its tokens are not all in the cache."""


class VllmRecording:
    """The owner of the hooks in `PATCHES`. The recorder becomes `indexer`'s observer."""

    def __init__(self, config: PluginConfig, indexer: Any) -> None:
        self._config, self._indexer = config, indexer
        self._keeps_ids = find("vllm.envs").VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
        self._recorders: dict[Any, EngineRecorder] = {}  # by runner: engines can share a process
        setattr(find(_WORKER), _ENDED, lambda worker, ended: self._finish(worker, ended))
        setattr(find(_WORKER), _DESTINATIONS, lambda worker: self._destinations(worker))

    def _admit(self, theirs: Function, core: Any, request: Any) -> Any:
        """vLLM calls this in its input thread, so a slow folder does not hold up the scheduler."""
        own, wave = theirs(core, request)
        destinations, name = core.dsa_runtime_destinations, own.request_id
        if not self._keeps_ids and name[-_RANDOM_SUFFIX:].startswith("-"):
            name = name[:-_RANDOM_SUFFIX]
        parameters = own.sampling_params and own.sampling_params.extra_args
        recorded, ticket = destinations.admit(name, parameters, own.num_prompt_tokens)
        own.dsa_runtime_request = recorded
        if ticket is not None:  # the scheduler copies these headers into each of its outputs
            own.trace_headers = {**(own.trace_headers or {}), TICKET: ticket.to_text()}
        # With streamed input, each later chunk arrives as a request of the same internal id.
        is_new = own.request_id not in core.scheduler.requests
        if recorded is not None and destinations.folder is not None and is_new:
            claim_id(destinations.folder, recorded)
        return own, wave

    def _load_model(
        self, theirs: Function, worker: Any, *, load_dummy_weights: bool = False
    ) -> None:
        config, ranks = worker.vllm_config, find("vllm.distributed")
        model = describe_recordable(
            self._config, config.model_config.hf_text_config, _unsupported(config)
        )
        records, attention = not isinstance(model, Unrecordable), config.attention_config
        if records and attention.sparse_mla_shard_q and ranks.get_tp_group().world_size > 1:
            attention.sparse_mla_shard_q = False  # a rank would select only its own rows
            _log.warning("dsa-runtime: recording switches sparse_mla_shard_q off")
        theirs(worker, load_dummy_weights=load_dummy_weights)
        groups = ranks.get_tp_group(), ranks.get_pp_group(), ranks.get_pcp_group()
        if not any(group.rank_in_group for group in groups):
            rows = config.scheduler_config.max_num_batched_tokens
            context, host = config.model_config.max_model_len, _own_address(config.parallel_config)
            arithmetic = (
                None
                if isinstance(model, Unrecordable)
                else arithmetic_in_use("vllm", worker.get_model(), model)
            )
            recorder = EngineRecorder(
                self._config, model, rows, context, worker.device, host, arithmetic
            )
            self._recorders[worker.model_runner] = recorder
            self._indexer.observer = recorder.observe

    def _destinations(self, worker: Any) -> Destinations | None:
        recorder = self._recorders.get(worker.model_runner)
        return None if recorder is None else recorder.destinations

    def _shutdown(self, theirs: Function, worker: Any) -> None:
        if recorder := self._recorders.pop(getattr(worker, "model_runner", None), None):
            recorder.close()
        theirs(worker)

    def _execute_model(self, theirs: Function, worker: Any, scheduler_output: Any) -> Any:
        if (recorder := self._recorders.get(worker.model_runner)) is None:
            return theirs(worker, scheduler_output)
        self._indexer.observer = recorder.observe
        self._finish(worker, getattr(scheduler_output, _ENDED, ()))
        if copies := scheduler_output.kv_cache_block_copies:  # of prefixes that end inside a block
            with recorder.guard:
                _, size = _indexer_group(worker.model_runner)
                recorder.copy_slots(*(_slots(blocks, size) for blocks in zip(*copies, strict=True)))
        try:
            return theirs(worker, scheduler_output)
        finally:
            recorder.end_step()

    def _prepare_attn(self, theirs: Function, runner: Any, input_batch: Any) -> Any:
        """vLLM calls this once before each real step, and not for its dummy runs."""
        tables, slots = theirs(runner, input_batch)
        if (recorder := self._recorders.get(runner)) is not None:
            with recorder.guard:
                own = slots[_indexer_group(runner)[0], : input_batch.num_tokens]
                recorder.begin_step(own, input_batch.input_ids, input_batch.positions)
        return tables, slots

    def _finish(self, worker: Any, ended: Sequence[EndedRequest]) -> None:
        if (recorder := self._recorders.get(worker.model_runner)) is None:
            return
        for request, token_ids, blocks in ended:
            with recorder.guarding(request):
                group, size = _indexer_group(worker.model_runner)
                block, offset = divmod(request.first_token, size)
                slots = _slots(blocks[group][block:] if blocks else (), size)[offset:]
                if not blocks or len(slots) < len(token_ids):
                    recorder.fail(request, NOT_CACHED)
                else:
                    recorder.finish(request, token_ids, torch.from_numpy(slots[: len(token_ids)]))


def _learn_destinations(theirs: Function, core: Any, vllm_config: Any) -> Any:
    """The workers have loaded the model by now, and one of them has started a recorder."""
    answers = core.model_executor.collective_rpc(_DESTINATIONS)
    core.dsa_runtime_destinations = next(filter(None, answers), _ANOTHER_RANK)
    return theirs(core, vllm_config)


def _free_request(
    theirs: Function, scheduler: Any, request: Any, delay_free_blocks: bool = False
) -> Any:
    """A request that ends passes here, aborted or not, while it still has its cache blocks."""
    if (recorded := getattr(request, "dsa_runtime_request", None)) is not None:
        # The last output token was never given to the model, so it has no row.
        stop, blocks = request.num_tokens - bool(request.num_output_tokens), ()
        if request.num_computed_tokens >= stop:
            blocks = scheduler.kv_cache_manager.get_block_ids(request.request_id)
        token_ids = np.array(request.all_token_ids[recorded.first_token : stop], np.int64)
        vars(scheduler).setdefault(_ENDED, []).append(EndedRequest(recorded, token_ids, blocks))
    return theirs(scheduler, request, delay_free_blocks)


def _schedule(theirs: Function, scheduler: Any, throttle_prefills: bool = False) -> Any:
    output = theirs(scheduler, throttle_prefills)
    if ended := vars(scheduler).pop(_ENDED, None):
        setattr(output, _ENDED, ended)
    return output


def _get_output(theirs: Function, client: Any) -> Any:
    outputs = theirs(client)
    _report_ended(client.engine_core)
    return outputs


def _abort_requests(theirs: Function, client: Any, request_ids: list[str]) -> None:
    theirs(client, request_ids)
    _report_ended(client.engine_core)


def _report_ended(core: Any) -> None:
    """For an engine in its caller's process, which steps only while the caller asks it to.

    There is no next step after the last request, or while the caller waits for a recording.
    """
    ended = vars(core.scheduler).get(_ENDED, ())
    is_awaited = any(each.request.start is not None for each in ended)
    if is_awaited or (ended and not core.scheduler.has_unfinished_requests()):
        core.collective_rpc(_ENDED, args=(vars(core.scheduler).pop(_ENDED),))


def _own_address(parallel: Any) -> str:
    """This worker's address for the front end: the loopback one, unless they may be apart."""
    uses_ray = parallel.use_ray or parallel.data_parallel_backend == "ray"
    if uses_ray or parallel.nnodes > 1 or parallel.data_parallel_master_ip != LOOPBACK:
        return str(find("vllm.utils.network_utils:get_ip")())
    return LOOPBACK


def _slots(blocks: Sequence[int], size: int) -> Integers:
    return (np.array(blocks, np.int64)[:, None] * size + np.arange(size)).ravel()


def _indexer_group(runner: Any) -> tuple[int, int]:
    """The number of the index keys' KV-cache group, and the tokens in one of its blocks.

    That group has a slot for every token, even where keys are pooled. A pooling indexer's other
    caches hold only its last few tokens.
    """
    tables = runner.block_tables
    if not hasattr(tables, "dsa_runtime_group"):  # the search is too slow for every step
        groups = runner.kv_cache_config.kv_cache_groups
        names = ((n, name) for n, group in enumerate(groups) for name in group.layer_names)
        numbers = (n for n, name in names if "indexer" in name and name.endswith("k_cache"))
        tables.dsa_runtime_group = next(numbers, 0)
    return tables.dsa_runtime_group, tables.block_sizes[tables.dsa_runtime_group]


def _unsupported(config: Any) -> dict[str, object]:
    """The features that fill cache slots outside a step, or give a rank only part of a step."""
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    divided = parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size
    return {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": max(divided) > 1,
        "microbatches": parallel.use_ubatching,
        "a KV connector or offloading": transfer is not None and transfer.kv_connector,
        "HiSparse": config.attention_config.hisparse_config is not None,
    }


PATCHES = (
    Patch(f"{_CLIENT}.get_output", _get_output, "report ended requests"),
    Patch(f"{_CLIENT}.abort_requests", _abort_requests, "report aborted requests"),
    Patch(f"{_CORE}._initialize_kv_caches", _learn_destinations, "ask where recordings go"),
    Patch(f"{_CORE}.preprocess_add_request", VllmRecording._admit, "decide what a request records"),
    Patch(f"{_SCHEDULER}._free_request", _free_request, "note an ended request's blocks"),
    Patch(f"{_SCHEDULER}.schedule", _schedule, "pass those to the worker"),
    Patch(f"{_WORKER}.load_model", VllmRecording._load_model, "start the recorder"),
    Patch(
        f"{_WORKER}.execute_model",
        VllmRecording._execute_model,
        "finish recordings, and end the step",
    ),
    Patch(f"{_WORKER}.shutdown", VllmRecording._shutdown, "wait for the files"),
    Patch(f"{_RUNNER}.prepare_attn", VllmRecording._prepare_attn, "note each step's cache slots"),
    *FRONT_END_PATCHES,
)
