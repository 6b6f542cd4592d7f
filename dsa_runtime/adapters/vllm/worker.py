"""Hooks on vLLM's `Worker`: its start-up, and each of its steps."""

from functools import partial
from typing import Any

from dsa_runtime.adapters.engines.coverage import Covering
from dsa_runtime.adapters.engines.patches import Function
from dsa_runtime.adapters.engines.plugin import Plugin
from dsa_runtime.adapters.engines.schedule import Sequences
from dsa_runtime.adapters.engines.warming import warm_up
from dsa_runtime.adapters.finding import find
from dsa_runtime.config.plugin import plugin_variables


class WorkerHooks:
    def __init__(self, plugin: Plugin, coverage: Covering) -> None:
        self._plugin, self._coverage = plugin, coverage

    def load_model(self, theirs: Function, worker: Any, *args: Any, **kwargs: Any) -> None:
        """vLLM profiles its memory next, and may capture graphs for that."""
        theirs(worker, *args, **kwargs)
        plugin, config, device = self._plugin, worker.vllm_config, worker.device
        plugin.group = find("vllm.distributed:get_tp_group")()
        if getattr(config.parallel_config, "use_ubatching", False):
            self._allow_two_threads()
        target = worker.get_model()
        for model in (target, worker.get_draft_model()):
            if model is not None:
                with find("vllm.config:set_current_vllm_config")(config):
                    coverage = self._coverage(model, config, device)
                plugin.model_started(
                    model,
                    coverage,
                    device,
                    target_config=config.model_config.hf_text_config if model is target else None,
                    replica=getattr(config.parallel_config, "data_parallel_index", 0),
                )
                longest = config.model_config.max_model_len
                warm_up(coverage, plugin.indexers, plugin.group, device, longest)

    def _allow_two_threads(self) -> None:
        plugin, why = self._plugin, "because microbatches run on two threads"
        if plugin.indexers.sync != "replicated" and plugin.group.world_size > 1:
            plugin.warn(f"sync is 'replicated' and not {plugin.indexers.sync!r}, {why}")
        plugin.indexers.sync = "replicated"
        if plugin.verifier.every:
            plugin.warn(f"DSA_RUNTIME_VERIFY is off, {why}")
            plugin.verifier.every = 0

    def execute_model(
        self, theirs: Function, worker: Any, scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        run = partial(theirs, worker, scheduler_output, *args, **kwargs)
        if (schedule := self._plugin.indexers.schedule) is not None:
            run = partial(schedule.during, run, _sequences, scheduler_output)
        rows = scheduler_output.total_num_scheduled_tokens
        return self._plugin.monitor.step(run, rows, _longest, scheduler_output)

    def variables_for_ray(self, theirs: Function, *args: Any, **kwargs: Any) -> set[str]:
        return {*theirs(*args, **kwargs), *plugin_variables()}


def _sequences(step: Any) -> Sequences:
    cached, new = step.scheduled_cached_reqs, step.scheduled_new_reqs
    computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    computed |= {each.req_id: each.num_computed_tokens for each in new}
    return [(computed.get(name, 0) + n, n) for name, n in step.num_scheduled_tokens.items()]


def _longest(step: Any) -> int:
    return max(end for end, _ in _sequences(step))
