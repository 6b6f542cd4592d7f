"""A sparse-attention model in integers, so that a sequence has one right set of selections.

A layer's queries and keys come from its hidden state, to which attention adds the states of the
selected tokens. So a row depends on its whole context, and a wrong selection changes the text.
"""

import functools
import json
from pathlib import Path

import torch

from dsa_runtime.reference import reference_topk
from tests.selection_checks import seeded

K, HEADS, LAYERS, SOURCES, VOCABULARY, CONTEXT = 16, 32, 3, (0, 0, 2), 64, 512
FP8, LIKELIEST, _STATES = torch.float8_e4m3fn, 2, 251
CONFIG = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_size": 64,
    "num_hidden_layers": LAYERS,
    "first_k_dense_replace": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": CONTEXT,
    "index_n_heads": HEADS,
    "index_head_dim": 128,
    "index_topk": K,
    "index_topk_pattern": "FSF",
}
RATIO = 4
# What turns `CONFIG` into a model with a key for every `RATIO` tokens, and no indexer in layer 1.
POOLING = {
    "deepseek_v4": {
        "model_type": "deepseek_v4",
        "index_topk_pattern": None,
        "compress_ratios": [RATIO, 0, RATIO],
    },
    "glm5_next": {
        "model_type": "glm5_next_text",
        "index_topk_pattern": None,
        "layer_types": ["full_attention", "linear_attention", "full_attention"],
        "linear_num_heads": 2,
        "qk_rope_head_dim": 0,
        "index_topk": K * RATIO,
        "index_kpool": RATIO,
        "index_kpool_compress": True,
        "index_kpool_always_select_tail": True,
    },
}
_KEYS = torch.randint(-1, 2, (_STATES, 128), generator=seeded(1)).float()
_QUERIES = torch.randint(-1, 2, (_STATES, HEADS, 128), generator=seeded(2)).float()
_WEIGHTS = torch.randint(-1, 2, (_STATES, HEADS), generator=seeded(3)).float()


def write_config(folder, **changes):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(CONFIG | changes))
    return str(folder)


def prompt(seed, tokens):
    return torch.randint(2, VOCABULARY, (tokens,), generator=seeded(seed)).tolist()


@functools.cache
def _tables(device):
    """An engine runs a step before it captures one, so this copy is in no graph."""
    return _QUERIES.to(device), _WEIGHTS.to(device), _KEYS.to(device)


def run_layers(token_ids, positions, select, attend):
    """The last hidden states.

    Args:
        select: takes a layer's number, queries, weights and keys; returns its selection.
        attend: takes a layer's number, its states and a selection; returns the selected states.
    """
    hidden = (token_ids.long() * 31 + positions.long() * 7) % _STATES
    for layer, source in enumerate(SOURCES):
        if source == layer:
            queries, weights, keys = (table[hidden] for table in _tables(hidden.device))
            selected = select(layer, queries.to(FP8), weights, keys)
        attended = attend(layer, hidden, selected) * (selected >= 0)
        hidden = (17 * hidden + attended.sum(1)) % _STATES
    return hidden


def logits(hidden):
    """Mostly the same token, so that drafts are often right."""
    following = torch.where(hidden % 4 > 0, LIKELIEST, hidden % (VOCABULARY - 2) + 2)
    return torch.nn.functional.one_hot(following, VOCABULARY).float() * 100


def expected(token_ids, tokens_per_key=1):
    """Without a cache: `[tokens, layers, k]` selections, and the token that follows each.

    A pooled key is the key of its last token, whose state attention then takes.
    """
    last_tokens = slice(tokens_per_key - 1, None, tokens_per_key)
    ids, found = torch.tensor(token_ids), []

    def select(layer, queries, weights, keys):
        scores = ((queries.float() @ keys[last_tokens].T).relu() * weights[:, :, None]).sum(1)
        return reference_topk(scores, torch.arange(1, len(ids) + 1) // tokens_per_key, K)

    def attend(layer, hidden, selected):
        found.append(selected)
        return hidden[last_tokens][selected]

    following = logits(run_layers(ids, torch.arange(len(ids)), select, attend)).argmax(1)
    return torch.stack(found, 1), following.tolist()
