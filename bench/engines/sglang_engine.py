"""A whole SGLang around the tiny model."""

import time
from collections.abc import Sequence
from typing import Any

import sglang

from bench.engines.launching import Settings
from bench.engines.protocol import DRAFT_TOKENS, MOST_SEQUENCES, TOKENS_A_TICK, Answer, Setup
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.recording.responses import START_FIELD, read_recording


def prepare_process(setup: Setup) -> None:
    """In each of the engine's processes, before it loads its plug-ins."""
    if setup.drafts:  # SGLang gives a draft layer experts, whatever the model's config says
        layer = find("sglang.srt.models.deepseek_v2:DeepseekV2DecoderLayer")
        layer._is_layer_sparse = staticmethod(lambda *_, **__: False)


class Engine:
    """On a later rank, making one never returns."""

    def __init__(self, model: str, setup: Setup, settings: Settings) -> None:
        drafts = {
            "speculative_algorithm": "EAGLE",
            "speculative_num_steps": DRAFT_TOKENS,
            "speculative_eagle_topk": 1,
            "speculative_num_draft_tokens": DRAFT_TOKENS + 1,
        }
        self._engine = sglang.Engine(
            model_path=model,
            skip_tokenizer_init=True,
            context_length=setup.context,
            max_total_tokens=setup.cache_tokens,
            mem_fraction_static=0.85,
            max_running_requests=MOST_SEQUENCES,
            chunked_prefill_size=setup.chunk,
            enable_mixed_chunk=True,
            stream_interval=TOKENS_A_TICK,
            dsa_prefill_backend="flashmla_sparse",
            dsa_decode_backend="flashmla_sparse",
            sampling_backend="pytorch",
            grammar_backend="none",
            disable_custom_all_reduce=True,
            random_seed=0,
            host="127.0.0.1",
            log_level="info",
            **(drafts if setup.drafts else {}),
            **({} if setup.graphs else {"disable_cuda_graph": True}),
            **settings,
        )

    def generate(
        self, prompts: Sequence[list[int]], new: int, logprobs: bool, record: bool
    ) -> list[Answer]:
        sampling: dict[str, Any] = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
        if record:
            sampling["custom_params"] = {START_FIELD: -1}
        last: dict[int, Any] = {}
        ticks: list[list[tuple[int, float]]] = [[] for _ in prompts]
        for chunk in self._engine.generate(
            input_ids=list(prompts), sampling_params=sampling, return_logprob=logprobs, stream=True
        ):
            last[chunk["index"]] = chunk
            so_far = chunk["meta_info"]["completion_tokens"]
            ticks[chunk["index"]].append((so_far, time.perf_counter()))
        return [_answer(last[number], own, record) for number, own in enumerate(ticks)]

    def forget_prefixes(self) -> None:
        while not self._engine.flush_cache().success:  # a step may still be in flight
            time.sleep(0.05)


def _answer(output: Any, ticks: list[tuple[int, float]], record: bool) -> Answer:
    facts = output["meta_info"]
    logprobs = [each[0] for each in facts.get("output_token_logprobs", ())]
    recorded = read_recording(output).shape[0] if record else 0
    return Answer(list(output["output_ids"]), logprobs, facts["cached_tokens"], ticks, recorded)
