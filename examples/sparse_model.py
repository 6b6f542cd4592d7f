"""A small language model with DeepSeek Sparse Attention, whose heads are sharded across a group.

Its weights are random, and the same on every rank. All heads share one latent key and value for
each token, so every rank holds the whole latent cache and must read the same slots of it.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from dsa_runtime import Indexer, IndexerFrontEnd, LayerReuse, PagedKeyCache, Windows

VOCABULARY, HIDDEN, LATENT, HEADS, PAGE_TOKENS = 512, 128, 32, 8, 64
CONFIG = {  # the entries of a config.json that the indexer reads
    "model_type": "deepseek_v32",
    "hidden_size": HIDDEN,
    "q_lora_rank": LATENT,
    "qk_rope_head_dim": 64,
    "rope_theta": 10_000,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 32,
    "index_topk_pattern": "FSF",
}
REUSE = LayerReuse.from_config(CONFIG)
LAYERS = 3


class Step(NamedTuple):
    """Where a batch of new tokens stands, as an engine's scheduler would say."""

    positions: Tensor
    slots: Tensor
    windows: Windows


class Layer(nn.Module):
    def __init__(self, number: int, indexer: Indexer, pages: int) -> None:
        super().__init__()
        runtime = indexer.runtime
        self.number, self.indexer, self.group = number, indexer, runtime.group
        self.q_down, self.kv_down = nn.Linear(HIDDEN, LATENT), nn.Linear(HIDDEN, LATENT)
        self.front_end = IndexerFrontEnd(CONFIG)
        self.mlp = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, HIDDEN))
        own = self.group.rank_in_group  # this rank's share of the heads
        self.q_up, self.out = (
            nn.Parameter(torch.randn(HEADS, LATENT, size).tensor_split(self.group.size)[own] / 4)
            for size in (LATENT, HIDDEN)
        )
        self.latents = torch.zeros(pages * PAGE_TOKENS, LATENT, device=runtime.device)
        # Under `broadcast` only the leader scores, and a reusing layer never does.
        scores_here = runtime.needs_scores and not REUSE.reuses(number)
        self.keys = PagedKeyCache(pages, runtime.device, hadamard=True) if scores_here else None

    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        normed = rms_norm(hidden, [HIDDEN])
        q_lora = rms_norm(self.q_down(normed), [LATENT])
        self.latents[step.slots] = self.kv_down(normed)
        partial = self.attend(q_lora, self.select(normed, q_lora, step))
        hidden = hidden + self.group.all_gather(partial).sum(0)  # an all-reduce, in a fixed order
        return torch.add(hidden, self.mlp(rms_norm(hidden, [HIDDEN])))

    def select(self, normed: Tensor, q_lora: Tensor, step: Step) -> Tensor:
        """The slots that each new token attends to. Every rank calls this, in every sync mode."""
        queries = weights = None
        if self.keys is not None:
            queries, keys, weights = self.front_end(normed, q_lora, step.positions)
            self.keys.store(keys, step.slots)
        return self.indexer.select(
            queries, weights, self.keys, step.windows, layer=self.number, slots=True
        )

    def attend(self, q_lora: Tensor, slots: Tensor) -> Tensor:
        """This rank's heads' share of the attention output. A slot of -1 is padding."""
        chosen = self.latents[slots.clamp(min=0)]
        queries = torch.einsum("tr,hrc->thc", q_lora, self.q_up)
        logits = torch.einsum("thc,tkc->thk", queries, chosen) * LATENT**-0.5
        attention = logits.masked_fill(slots[:, None] < 0, -torch.inf).softmax(-1)
        return torch.einsum("thc,hcd->td", attention @ chosen, self.out)


class Model(nn.Module):
    def __init__(self, indexer: Indexer, pages: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, HIDDEN), nn.Linear(HIDDEN, VOCABULARY)
        self.layers = nn.ModuleList(Layer(number, indexer, pages) for number in range(LAYERS))
        self.to(indexer.runtime.device)

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        """The most likely token to follow each of `tokens`."""
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden, step)
        return torch.argmax(self.head(rms_norm(hidden, [HIDDEN])), -1)
