"""A small GPT model of Megatron-Core's own layers, without Transformer Engine, on either device."""

import contextlib
import importlib.util
import typing
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import typing_extensions

from dsa_runtime import Recording

K, LAYERS, VOCABULARY = 4, 4, 64
needs_megatron = pytest.mark.skipif(
    importlib.util.find_spec("megatron") is None, reason="needs megatron-core: make test-trainers"
)


def import_dsa():
    """Megatron asks for Python 3.12. In older ones, it lacks `typing.override` and a warning."""
    override = mock.patch.object(typing, "override", typing_extensions.override, create=True)
    with override, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module(
            "megatron.core.models.gpt.experimental_attention_variant_module_specs"
        )
    groups = importlib.import_module("megatron.core.process_groups_config")
    groups.warn_process_group_deprecation = lambda *_, **__: None
    return importlib.import_module("megatron.core.transformer.experimental_attention_variant.dsa")


@contextlib.contextmanager
def on_device(device):
    """Megatron names the current GPU and saves its random state, so the CPU poses as one."""
    import_dsa()
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.tensor_parallel import random

    def rotations(rotary, tokens, offset, packed, group):
        assert packed or rotary.cp_group.size() == 1
        return rotary.get_emb(tokens, offset), 1.0

    with contextlib.ExitStack() as stack:
        if device == "cpu":
            for owner, name, stand_in in [
                (torch.cuda, "current_device", lambda: "cpu"),
                (torch.cuda, "synchronize", lambda: None),
                (torch.cuda, "get_rng_state", torch.get_rng_state),
                (torch.cuda, "set_rng_state", lambda _: None),
                (RotaryEmbedding, "_get_cached_emb", rotations),
                (random, "_get_cuda_rng_state", lambda *_, **__: torch.get_rng_state()),
                (random, "_set_cuda_rng_state", lambda *_, **__: None),
            ]:
                stack.enter_context(mock.patch.object(owner, name, stand_in))
        random.model_parallel_cuda_manual_seed(0)
        yield


@contextlib.contextmanager
def split_as(**sizes):
    import_dsa()
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()


@contextlib.contextmanager
def alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with split_as():
            yield
    finally:
        dist.destroy_process_group()


def small_config(**changes):
    from megatron.core.transformer.transformer_config import MLATransformerConfig

    settings = {
        **{"num_layers": LAYERS, "hidden_size": 32, "num_attention_heads": 4},
        **{"ffn_hidden_size": 32, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8},
        **{"qk_head_dim": 8, "qk_pos_emb_head_dim": 8, "rope_type": "rope"},
        **{"experimental_attention_variant": "dsa", "dsa_kernel_backend": "none"},
        **{"dsa_indexer_n_heads": 16, "dsa_indexer_head_dim": 128, "dsa_indexer_topk": K},
        **{"dsa_indexer_rotate_activation": False, "dsa_indexer_loss_coeff": 0.5},
        **{"dsa_indexer_use_sparse_loss": True, "add_bias_linear": False},
        **{"hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.2},
        **{"use_cpu_initialization": True, "pipeline_dtype": torch.float32},
    }
    return MLATransformerConfig(**settings | changes)


def layer_spec(config):
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs
    from megatron.core.post_training.modelopt.layers import Linear

    class Backend(LocalSpecProvider):
        def linear(self):
            return Linear

    backend = Backend()
    spec = specs.get_transformer_layer_with_experimental_attention_variant_spec(config, backend)[0]
    attention = spec.submodules.self_attention.submodules
    attention.linear_q_down_proj = attention.linear_kv_down_proj = backend.column_parallel_linear()
    return spec


def small_hybrid(device, **changes):
    """Attention and the MLP are a layer each here."""
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.transformer.spec_utils import ModuleSpec

    config = small_config(num_layers=2 * LAYERS, **changes)
    whole = layer_spec(config)

    def part(*names):
        parts = {name: getattr(whole.submodules, name) for name in names}
        return ModuleSpec(whole.module, submodules=type(whole.submodules)(**parts))

    layers = HybridStackSubmodules(
        dsa_layer=part("input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=part("pre_mlp_layernorm", "mlp", "mlp_bda"),
        final_norm=whole.submodules.input_layernorm,
    )
    torch.manual_seed(0)
    stack = ModuleSpec(HybridStack, submodules=layers)
    return HybridModel(config, stack, VOCABULARY, 64, "D-" * LAYERS).to(device)


def small_gpt(device, **changes):
    """Each rank's part of the same weights, however the model is split."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec

    config = small_config(**changes)
    spec = layer_spec(config)
    mtp = get_gpt_mtp_block_spec(config, spec, False) if config.mtp_num_layers else None
    model = GPTModel(
        *(config, spec, VOCABULARY, 64),
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="none",
        parallel_output=False,
        mtp_block_spec=mtp,
    )
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            _fill(weight, name, model)
    return model.to(device)


def _fill(weight, name, model):
    from megatron.core import parallel_state

    parts = name.split(".")
    if parts[:2] == ["decoder", "layers"]:
        parts[2] = str(model.decoder.layers[int(parts[2])].layer_number)
    seeded = torch.Generator().manual_seed(sum(i * ord(c) for i, c in enumerate(".".join(parts))))
    split = getattr(weight, "tensor_model_parallel", False) and "indexer" not in name
    ranks = parallel_state.get_tensor_model_parallel_world_size() if split else 1
    shape, axis = list(weight.shape), weight.partition_dim if split else 0
    shape[axis] *= ranks
    whole = torch.randn(shape, generator=seeded) * 0.2
    weight.data.copy_(
        whole.chunk(ranks, axis)[parallel_state.get_tensor_model_parallel_rank() % ranks]
    )


def packing(lengths, device):
    from megatron.core.packed_seq_params import PackedSeqParams

    edges = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    return PackedSeqParams(
        "thd", edges, edges, max_seqlen_q=max(lengths), max_seqlen_kv=max(lengths)
    )


def token_ids(*shape, seed=0, device="cpu"):
    """No id repeats within 64 tokens, so that no two keys are the same."""
    seeded = torch.Generator().manual_seed(seed)
    rows = [torch.randperm(VOCABULARY, generator=seeded)[: shape[-1]] for _ in range(shape[0])]
    return torch.stack(rows).to(device)


def random_recording(tokens, seed, *, sources=range(LAYERS), k=K, per_key=1, ids=None):
    """Possible selections that no indexer would make."""
    scores = torch.rand(tokens, LAYERS, tokens + k, generator=torch.Generator().manual_seed(seed))
    lengths = (torch.arange(1, tokens + 1) // per_key)[:, None, None]
    best = scores.masked_fill(torch.arange(tokens + k) >= lengths, -1).topk(k).indices.sort().values
    rows = best.masked_fill(best >= lengths, -1).int()[:, list(sources)]
    return Recording(rows, token_ids=None if ids is None else ids[:tokens]).packed()


@contextlib.contextmanager
def attended():
    """The indices that reach Megatron's sparse attention, call by call."""
    dsa, seen = import_dsa(), []
    attend = dsa._run_sparse_attention

    def watch(**given):
        seen.append(given["topk_indices"].cpu())
        return attend(**given)

    with mock.patch.object(dsa, "_run_sparse_attention", watch):
        yield seen


def gradients(model):
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    model.zero_grad()
    return found
