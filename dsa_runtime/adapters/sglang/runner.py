"""Hooks on SGLang's `ModelRunner`: its start-up, and each of its forward passes."""

import math
from functools import partial
from typing import Any

import torch

from dsa_runtime.adapters.engines.coverage import Covering, OurRole
from dsa_runtime.adapters.engines.patches import Function
from dsa_runtime.adapters.engines.plugin import Plugin
from dsa_runtime.adapters.engines.schedule import Sequences
from dsa_runtime.adapters.engines.warming import warm_up
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.sglang.token_topk import setting


class RunnerHooks:
    """The target model and a draft model each have a runner."""

    def __init__(self, plugin: Plugin, coverage: Covering) -> None:
        self._plugin, self._coverage = plugin, coverage
        self._context = find("sglang.srt.runtime_context")

    def allocate(self, theirs: Function, runner: Any, *args: Any, **kwargs: Any) -> Any:
        """SGLang gives its cache what is free now, so all that we need must be taken by then."""
        plugin, device, held = self._plugin, device_of(runner), None
        plugin.group = self._context.get_parallel().attn_tp_group
        if setting("deterministic.enable_deterministic_inference"):
            plugin.needed_by = plugin.needed_by or "--enable-deterministic-inference"
        with plugin.before_trials():
            expected = self._coverage(runner.model, None, device)
        warm_up(expected, plugin.indexers, plugin.group, device, runner.model_config.context_len)
        sizes = [(each.k, each.heads) for _, each in expected if each.role is OurRole.SCORES]
        if sizes and not runner.is_draft_worker:
            held = plugin.indexers.reserve(prefill_rows(), *max(sizes), device)
        result = theirs(runner, *args, **kwargs)
        del held
        return result

    def start(self, theirs: Function, runner: Any, *args: Any, **kwargs: Any) -> Any:
        """The attention backend exists after this call, and no graph has been captured yet."""
        result = theirs(runner, *args, **kwargs)
        device, parallel = device_of(runner), self._context.get_parallel()
        self._plugin.group = parallel.attn_tp_group
        self._plugin.model_started(
            runner.model,
            self._coverage(runner.model, runner.attn_backend, device),
            device,
            target_config=None if runner.is_draft_worker else runner.model_config.hf_text_config,
            replica=_dp_rank(parallel),
        )
        return result

    def forward(
        self, theirs: Function, runner: Any, forward_batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if runner.is_draft_worker or forward_batch.forward_mode.is_idle():
            return theirs(runner, forward_batch, *args, **kwargs)
        ids = forward_batch.input_ids  # before SGLang pads it
        run = partial(theirs, runner, forward_batch, *args, **kwargs)
        if (schedule := self._plugin.indexers.schedule) is not None:
            run = partial(schedule.during, run, _sequences, forward_batch)
        rows = 0 if ids is None else ids.shape[0]
        return self._plugin.monitor.step(run, rows, _longest, forward_batch)


def _dp_rank(parallel: Any) -> int:
    try:
        return int(parallel.dp_rank or 0)
    except (AttributeError, RuntimeError):  # only a process that SGLang has spawned has one
        return 0


def _longest(batch: Any) -> float:
    """Without lengths on the host, SGLang cannot skip an indexer either, so any row may be long."""
    return math.inf if batch.seq_lens_cpu is None else int(batch.seq_lens_cpu.max())


def _sequences(batch: Any) -> Sequences:
    if batch.seq_lens_cpu is None or batch.input_ids is None:
        return ()
    ends = batch.seq_lens_cpu.tolist()
    counts = batch.extend_seq_lens_cpu or [len(batch.input_ids) // max(len(ends), 1)] * len(ends)
    return zip(ends, counts, strict=False)  # SGLang may have padded one of the two


def prefill_rows() -> int:
    """The most prefill tokens that SGLang puts into one step."""
    schedule = find("sglang.srt.runtime_context:get_schedule")()
    return int(max(schedule.chunked_prefill_size or 0, 0) or schedule.max_prefill_tokens)


def device_of(runner: Any) -> torch.device:
    on_gpu = runner.device == "cuda"
    return torch.device("cuda", runner.gpu_id) if on_gpu else torch.device(runner.device)
