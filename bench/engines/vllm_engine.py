"""A whole vLLM around the tiny model, in its caller's process."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import torch
import vllm

from bench.engines.launching import Settings
from bench.engines.protocol import DRAFT_TOKENS, MOST_SEQUENCES, TOKENS_A_TICK, Answer, Setup
from bench.engines.tiny_model import LAYER_TOKEN_BYTES, LAYERS
from dsa_runtime.adapters.recording.responses import START_FIELD, read_recording

_TOKEN_BYTES = (LAYERS + 1) * LAYER_TOKEN_BYTES  # with the draft layer


def prepare_process(setup: Setup) -> None:
    """Before the engine loads its plug-ins."""
    if not hasattr(torch.accelerator, "empty_host_cache"):  # vLLM expects a newer torch than we do
        torch.accelerator.empty_host_cache = lambda: None


class Engine:
    """Every rank takes the same requests."""

    def __init__(self, model: str, setup: Setup, settings: Settings) -> None:
        drafts = {"method": "mtp", "num_speculative_tokens": DRAFT_TOKENS}
        self._engine = vllm.LLM(
            model,
            skip_tokenizer_init=True,
            max_model_len=setup.context,
            kv_cache_memory_bytes=setup.cache_tokens * _TOKEN_BYTES,
            gpu_memory_utilization=0.05,
            max_num_seqs=MOST_SEQUENCES,
            max_num_batched_tokens=setup.chunk,
            enable_prefix_caching=True,
            speculative_config=drafts if setup.drafts else None,
            enforce_eager=not setup.graphs,
            attention_config={"backend": "FLASHMLA_SPARSE", "sparse_mla_force_mqa": True},
            disable_custom_all_reduce=True,
            seed=0,
            **settings,
        ).llm_engine
        self._names = map(str, itertools.count())

    def generate(
        self, prompts: Sequence[list[int]], new: int, logprobs: bool, record: bool
    ) -> list[Answer]:
        options = {"max_tokens": new, "logprobs": 0 if logprobs else None, "detokenize": False}
        asking = {START_FIELD: -1} if record else None
        ticks: dict[str, list[tuple[int, float]]] = {}
        for prompt, name in zip(prompts, self._names, strict=False):
            sampling = vllm.SamplingParams(
                temperature=0, ignore_eos=True, extra_args=asking, **options
            )
            self._engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
            ticks[name] = []
        last: dict[str, Any] = {}
        while self._engine.has_unfinished_requests():
            for output in self._engine.step():
                last[output.request_id] = output
                so_far, own = len(output.outputs[0].token_ids), ticks[output.request_id]
                if not own or so_far >= own[-1][0] + TOKENS_A_TICK:
                    own.append((so_far, time.perf_counter()))
        return [_answer(last[name], own, record) for name, own in ticks.items()]

    def forget_prefixes(self) -> None:
        while not self._engine.reset_prefix_cache():  # a step may still be in flight
            self._engine.step()


def _answer(output: Any, ticks: list[tuple[int, float]], record: bool) -> Answer:
    tokens, candidates = list(output.outputs[0].token_ids), output.outputs[0].logprobs or ()
    logprobs = [each[token].logprob for token, each in zip(tokens, candidates, strict=False)]
    recorded = read_recording(output).shape[0] if record else 0
    return Answer(tokens, logprobs, output.num_cached_tokens, ticks, recorded)
