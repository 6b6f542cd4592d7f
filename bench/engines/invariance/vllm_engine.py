"""A whole vLLM under `VLLM_BATCH_INVARIANT=1`, in its caller's process, with no attention flags."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import vllm

from bench.engines import protocol, vllm_engine
from bench.engines.invariance import cases
from bench.engines.invariance.cases import AS_IN_DECODE, NEW_TOKENS, Answer, Other, Setup
from bench.engines.launching import Settings
from bench.engines.tiny_model import LAYER_TOKEN_BYTES
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.vllm import invariance, patches, plugin

_BUILDER = (
    "vllm.model_executor.layers.attention.sparse_mla_attention:SparseMLACommonMetadataBuilder"
)
_METHODS = {
    "bf16 kernel": "_should_use_bf16_small_head_kernel",
    "fixed splits": "_fp8_flash_mla_kernel",
}
_TOKEN_BYTES = 3 * LAYER_TOKEN_BYTES


def prepare_process(setup: Setup, folder: Path) -> None:
    """Before the engine loads its plug-ins. vLLM makes two choices as it builds the model."""
    vllm_engine.prepare_process(protocol.Setup())
    if setup.undone_at_start == "fp8 kernel":
        fixed = invariance.FIXED_CHOICES
        kept = [each for each in fixed.patches if not each.target.endswith("_mixed_batch")]
        invariance.FIXED_CHOICES = fixed._replace(patches=tuple(kept))
    elif setup.undone_at_start == "ShardQ":
        _allow_shard_q()
    elif setup.undone_at_start:
        raise ValueError(f"vLLM cannot start with {setup.undone_at_start!r} undone")


def _allow_shard_q() -> None:
    """vLLM then uses it for an FP8 cache with fewer than 32 heads on a rank."""
    # Ranks on one GPU exchange their rows through NCCL, and not through symmetric memory.
    find("vllm.v1.attention.ops.shardq").direct_cp_enabled = lambda *_: False
    load = (worker := find("vllm.v1.worker.gpu_worker:Worker")).load_model

    @functools.wraps(load)
    def loading(own: Any, *args: Any, **kwargs: Any) -> None:
        own.vllm_config.attention_config.sparse_mla_shard_q = True
        load(own, *args, **kwargs)

    worker.load_model = loading


class Engine:
    """Every rank takes the same requests."""

    def __init__(self, model: str, setup: Setup, folder: Path, settings: Settings) -> None:
        self._llm = vllm.LLM(
            model,
            skip_tokenizer_init=True,
            max_model_len=cases.CONTEXT,
            kv_cache_dtype="fp8" if setup.cache == "fp8" else "auto",
            kv_cache_memory_bytes=cases.CACHE_TOKENS * _TOKEN_BYTES,
            gpu_memory_utilization=0.05,
            max_num_seqs=max(cases.GRAPH_SIZES),
            max_num_batched_tokens=cases.CHUNK,
            compilation_config={"cudagraph_capture_sizes": cases.GRAPH_SIZES},
            disable_custom_all_reduce=True,
            seed=0,
            **settings,
        )
        self._engine, self._names = self._llm.llm_engine, map(str, itertools.count())
        self._paths: list[str] = []
        choose = (builder := find(_BUILDER))._prefill_route

        def noting(*args: Any, **kwargs: Any) -> Any:
            route = choose(*args, **kwargs)
            sparse = "ShardQ" if kwargs["use_shardq"] else AS_IN_DECODE
            self._paths.append(sparse if route is type(route).SPARSE_MQA else "dense")
            return type(route).SPARSE_MQA

        builder._prefill_route = noting

    def answer(
        self, tokens: list[int], others: Sequence[Other] = (), preempt: bool = False
    ) -> Answer:
        waiting = self._add_due(others, -1)
        if len(waiting) < len(others):
            self._engine.step()
        name, so_far, preemptions = self._add(tokens, NEW_TOKENS, logprobs=0), 0, 0
        while self._engine.has_unfinished_requests():
            waiting = self._add_due(waiting, so_far)
            for output in self._engine.step():
                if output.request_id == name:
                    last, so_far = output, len(output.outputs[0].token_ids)
            if preempt and not preemptions and NEW_TOKENS // 2 <= so_far < NEW_TOKENS:
                preemptions += self._engine.reset_prefix_cache(reset_running_requests=True)
        new = list(last.outputs[0].token_ids)
        logprobs = _logprobs(new, last.outputs[0].logprobs)
        return Answer(new, logprobs, last.num_cached_tokens, preemptions)

    def score(self, tokens: list[int]) -> list[float]:
        self._add(tokens, 1, prompt_logprobs=0)
        outputs = []
        while self._engine.has_unfinished_requests():
            outputs += self._engine.step()
        return _logprobs(tokens[-NEW_TOKENS:], outputs[-1].prompt_logprobs[-NEW_TOKENS:])

    def forget_prefixes(self) -> None:
        while not self._engine.reset_prefix_cache():  # a step may still be in flight
            self._engine.step()

    def prefill_paths(self) -> list[str]:
        paths, self._paths = self._paths, []
        return paths

    @contextlib.contextmanager
    def eagerly(self, undone: str = "") -> Iterator[None]:
        (worker,) = self._llm.collective_rpc(lambda worker: worker)
        changes = [(worker.model_runner.cudagraph_manager, "_graphs_captured", False)]
        with contextlib.ExitStack() as stack:
            for change in [*changes, *(_undoing(undone, worker) if undone else ())]:
                stack.enter_context(mock.patch.object(*change))
            yield

    def _add(self, tokens: list[int], new: int, **options: int) -> str:
        name = next(self._names)
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **options
        )
        self._engine.add_request(name, {"prompt_token_ids": tokens}, sampling)
        return name

    def _add_due(self, others: Sequence[Other], so_far: int) -> list[Other]:
        """Returns the requests that arrive later."""
        for other in others:
            if other.arrives <= so_far:
                self._add(other.prompt, other.new)
        return [other for other in others if other.arrives > so_far]


def _undoing(choice: str, worker: Any) -> list[tuple[Any, str, Any]]:
    """The attributes to set, each with its owner and its value."""
    if choice == "indexer":
        (ours,) = plugin._attached
        features = {each.name for each in (patches.TOPK, patches.SCORER, patches.NO_SCHEDULE)}
        return [(ours, "_switched_on", ours._switched_on - features)]
    if choice == "sparse prefill":
        return [(worker.vllm_config.attention_config, "sparse_mla_force_mqa", False)]
    if choice == "projection":
        flag, modules = "_use_min_latency_gemm", worker.get_model().modules()
        return [(each, flag, True) for each in modules if hasattr(each, flag)]
    attention, method = find(invariance.ATTENTION), _METHODS[choice]
    return [(attention, method, getattr(attention, method).__wrapped__)]


def _logprobs(tokens: list[int], candidates: Any) -> list[float]:
    return [each[token].logprob for token, each in zip(tokens, candidates, strict=True)]
