"""Prefill and decode with tensor- and data-parallel sparse attention.

    torchrun --nproc-per-node 4 -m examples.decode_loop --tp 4 --dp 2 --sync sharded

The data-parallel groups share out the requests. On a GPU a decode step, with its scoring,
selecting and collectives, is one CUDA graph.
"""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime import DSAError, Indexer, RuntimeConfig, TopKRuntime, Windows
from examples.sparse_model import PAGE_TOKENS, REUSE, VOCABULARY, Model, Step

PROMPT_LENGTHS = (150, 20, 95, 127)


def prompt(request: int) -> Tensor:
    generator = torch.Generator().manual_seed(request)
    return torch.randint(VOCABULARY, (PROMPT_LENGTHS[request],), generator=generator)


def make_step(page_table: Tensor, owners: Tensor, positions: Tensor) -> Step:
    slots = page_table[owners, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    return Step(positions, slots, Windows(page_table, positions + 1, owners))


@torch.inference_mode()
def generate(indexer: Indexer, prompts: Sequence[Tensor], count: int) -> list[list[int]]:
    """`count` more tokens for each prompt. Every rank of the group runs this."""
    runtime, device = indexer.runtime, indexer.runtime.device
    lengths = torch.tensor([len(tokens) for tokens in prompts], device=device)
    sequences = torch.arange(len(prompts), device=device)
    pages = len(prompts) * -(-(max(map(len, prompts)) + count) // PAGE_TOKENS)
    # Each rank has its own allocator, as in an engine, so no two need have the same table.
    page_table = torch.arange(pages, device=device).roll(runtime.rank).view(len(prompts), -1)
    model = Model(indexer, pages)

    # Prefill: all the prompts, as one ragged batch.
    positions = torch.cat([torch.arange(len(tokens), device=device) for tokens in prompts])
    step = make_step(page_table, sequences.repeat_interleave(lengths), positions)
    tokens = model(torch.cat(list(prompts)).to(device), step)[lengths.cumsum(0) - 1]

    # Decode: a step reads and updates the same tensors each time, so a graph can replay it.
    def decode() -> None:
        tokens.copy_(model(tokens, make_step(page_table, sequences, lengths)))
        lengths.add_(1)

    generated, graph = [tokens.clone()], None
    while len(generated) < count:
        if device.type == "cuda" and len(generated) == 2:  # the first step loaded the kernels
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                decode()
        if graph is None:
            decode()
        else:
            graph.replay()
            runtime.watch()
        generated.append(tokens.clone())
    runtime.synchronize()
    return torch.stack(generated, 1).tolist()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--dp", type=int, default=1)
    parser.add_argument("--sync", default="broadcast", help="broadcast, sharded or replicated")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--topk", type=int, default=32, help="tokens that a token attends to")
    parser.add_argument("--tokens", type=int, default=16, help="tokens to generate")
    given = parser.parse_args(argv)
    if given.tokens < 1:
        parser.error(f"--tokens must be at least 1, got {given.tokens}")
    try:
        config = RuntimeConfig(tp=given.tp, dp=given.dp, sync=given.sync, device=given.device)
        with TopKRuntime(config) as runtime:
            indexer = Indexer(runtime, given.topk, reuse=REUSE)
            requests = range(len(PROMPT_LENGTHS))[runtime.group_index :: given.dp]
            prompts = [prompt(request) for request in requests]
            answers = generate(indexer, prompts, given.tokens) if prompts else []
            if runtime.is_leader:
                for request, tokens in zip(requests, answers, strict=True):
                    print(f"request {request}: {tokens}\n", end="", flush=True)
    except DSAError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
