"""A whole SGLang under `--enable-deterministic-inference`, with no attention flags.

The model runs in the scheduler's process, which reads its orders from a file before each step.
"""

import asyncio
import contextlib
import functools
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import sglang

from bench.engines.invariance import cases, refused
from bench.engines.invariance.cases import AS_IN_DECODE, NEW_TOKENS, Answer, Other, Setup
from bench.engines.launching import Settings
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.sglang import invariance, patches, plugin

_TARGETS = {
    "sparse prefill": ("_mha_one_shot",),
    "fixed splits": ("_with_kvcache", "_get_mla_metadata"),
    "head weights": ("_head_gates_fp32", "_head_gate_fp32"),
}
# Seconds added to each step, so that a request is still running when it is to be disturbed.
_PAUSE_IN_A_CROWD, _PAUSE_TO_PREEMPT = 0.003, 0.02


def prepare_process(setup: Setup, folder: Path) -> None:
    """In each of the engine's processes, before it loads its plug-ins."""
    if setup.undone_at_start == "bf16 kernel":
        mock.patch.object(invariance, "choose_one_kernel").start()
    elif setup.undone_at_start:
        raise ValueError(f"SGLang cannot start with {setup.undone_at_start!r} undone")
    if setup.model in refused.REFUSED:
        refused.lift_refusal(setup.model)
    os.environ.pop("SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD", None)
    _Scheduler(folder).install()


class _Scheduler:
    """Carries out the orders, and notes the prefills' paths."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._changes = folder, contextlib.ExitStack()
        self._undone: str | None = None  # a string while steps are eager
        self._sparse_path = AS_IN_DECODE

    def install(self) -> None:
        runner = find("sglang.srt.model_executor.model_runner:ModelRunner")
        backend, make = find(invariance.BACKEND), plugin.Plugin
        forward, build, choose = runner.forward, backend.__init__, backend.set_dsa_prefill_impl

        @functools.wraps(forward)
        def obeying(own: Any, *args: Any, **kwargs: Any) -> Any:
            self._obey(own)
            return forward(own, *args, **kwargs)

        def building(own: Any, *args: Any, **kwargs: Any) -> None:
            build(own, *args, **kwargs)
            if (chosen := own.dsa_decode_impl) != own.dsa_prefill_impl:
                self._sparse_path = f"{own.dsa_prefill_impl}, though decode steps use {chosen}"
                own.dsa_decode_impl = own.dsa_prefill_impl

        def noting(own: Any, forward_batch: Any = None) -> None:
            choose(own, forward_batch)
            if forward_batch and forward_batch.forward_mode.is_extend():
                with (self._folder / "paths").open("a") as file:
                    print("dense" if own.use_mha else self._sparse_path, file=file)
            own.use_mha = False

        def keeping(*args: Any) -> Any:
            self._plugin = make(*args)
            return self._plugin

        runner.forward, plugin.Plugin = obeying, keeping
        backend.__init__, backend.set_dsa_prefill_impl = building, noting

    def _obey(self, runner: Any) -> None:
        orders = self._folder / "orders"
        undone, pause = json.loads(orders.read_text()) if orders.exists() else (None, 0)
        time.sleep(pause)
        if undone != self._undone:
            self._changes.close()
            self._undone = undone
            for change in () if undone is None else self._undoing(undone, runner):
                self._changes.enter_context(mock.patch.object(*change))

    def _undoing(self, choice: str, runner: Any) -> Iterator[tuple[Any, str, Any]]:
        """The attributes to set, each with its owner and its value."""
        for graphs in (runner.decode_cuda_graph_runner, runner.prefill_cuda_graph_runner):
            if graphs is not None:
                yield graphs, "can_run_graph", lambda batch: False
        if choice == "indexer":
            ours = {each.name for each in (patches.TOPK, patches.SCORER, patches.NO_PLAN)}
            yield self._plugin, "_switched_on", self._plugin._switched_on - ours
        elif choice == "projection":
            for module in runner.model.modules():
                if isinstance(module, find(invariance.ATTENTION)):
                    yield module, "_use_min_latency_q_b_gemm", None  # SGLang then decides
        elif choice:
            for target, *_ in invariance.FIXED_CHOICES.patches:
                if target.endswith(_TARGETS[choice]):
                    module, _, path = target.partition(":")
                    owner, _, name = path.rpartition(".")
                    yield find(f"{module}:{owner}"), name, find(target).__wrapped__


class Engine:
    """On a later rank, making one never returns."""

    def __init__(self, model: str, setup: Setup, folder: Path, settings: Settings) -> None:
        self._folder = folder
        self._undone: str | None = None
        self._engine = sglang.Engine(
            model_path=model,
            enable_deterministic_inference=True,
            kv_cache_dtype="fp8_e4m3" if setup.cache == "fp8" else "auto",
            skip_tokenizer_init=True,
            context_length=cases.CONTEXT,
            max_total_tokens=cases.CACHE_TOKENS,
            mem_fraction_static=0.85,
            max_running_requests=max(cases.GRAPH_SIZES),
            chunked_prefill_size=cases.CHUNK,
            cuda_graph_bs_decode=cases.GRAPH_SIZES,
            cuda_graph_bs_prefill=[32, 512],
            grammar_backend="none",
            random_seed=0,
            host="127.0.0.1",
            log_level="info",
            **(refused.FLAGS if setup.model in refused.REFUSED else {}),
            **settings,
        )

    def answer(
        self, tokens: list[int], others: Sequence[Other] = (), preempt: bool = False
    ) -> Answer:
        self._order(_PAUSE_TO_PREEMPT if preempt else _PAUSE_IN_A_CROWD if others else 0)
        output = self._engine.loop.run_until_complete(self._serve(tokens, others, preempt))
        facts = output["meta_info"]
        logprobs = [each[0] for each in facts["output_token_logprobs"]]
        counts = facts["cached_tokens"], facts["num_retractions"]
        return Answer(list(output["output_ids"]), logprobs, *counts)

    def score(self, tokens: list[int]) -> list[float]:
        self._order(0)
        first = len(tokens) - NEW_TOKENS - 1
        scoring = self._request(tokens, 1, return_logprob=True, logprob_start_len=first)
        facts = self._engine.loop.run_until_complete(scoring)["meta_info"]
        return [each[0] for each in facts["input_token_logprobs"][-NEW_TOKENS:]]

    def forget_prefixes(self) -> None:
        while not self._engine.flush_cache().success:  # a step may still be in flight
            time.sleep(0.01)

    def prefill_paths(self) -> list[str]:
        (noted := self._folder / "paths").touch()
        paths = noted.read_text().splitlines()
        noted.unlink()
        return paths

    @contextlib.contextmanager
    def eagerly(self, undone: str = "") -> Iterator[None]:
        with mock.patch.object(self, "_undone", undone):
            yield

    def _order(self, pause: float) -> None:
        (draft := self._folder / "next-orders").write_text(json.dumps([self._undone, pause]))
        draft.replace(self._folder / "orders")

    async def _serve(self, tokens: list[int], others: Sequence[Other], preempt: bool) -> Any:
        waiting, running = sorted(others, key=lambda other: other.arrives), []

        def add_due(so_far: int) -> None:
            while waiting and waiting[0].arrives <= so_far:
                other = waiting.pop(0)
                running.append(asyncio.ensure_future(self._request(other.prompt, other.new)))

        add_due(-1)
        await asyncio.sleep(_PAUSE_IN_A_CROWD)
        chunks = await self._request(tokens, NEW_TOKENS, return_logprob=True, stream=True)
        add_due(0)
        async for last in chunks:
            add_due(so_far := last["meta_info"]["completion_tokens"])
            if preempt and so_far >= NEW_TOKENS // 3:
                preempt = False
                await self._retract()
        await asyncio.gather(*running)
        return last

    async def _retract(self) -> None:
        manager, messages = self._engine.tokenizer_manager, find("sglang.srt.managers.io_struct")
        await manager.pause_generation(messages.PauseGenerationReqInput(mode="retract"))
        await manager.continue_generation(messages.ContinueGenerationReqInput())

    def _request(self, tokens: list[int], new: int, **options: Any) -> Any:
        sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
        return self._engine.async_generate(input_ids=tokens, sampling_params=sampling, **options)
