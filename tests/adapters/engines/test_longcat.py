"""LongCat's front end beside SGLang's own indexer, on its plain PyTorch path."""

import pytest
import torch

from dsa_runtime import select_topk
from tests.adapters.engines.installed import skip_without
from tests.models.configs import HIDDEN, RANK, config_of, plain_scores, random_front_end, tokens


@pytest.mark.parametrize(
    "changes", [{}, {"indexer_rope_interleave": True}, {"index_k_norm_type": "layer"}]
)
def test_scores_and_forced_tokens_agree_with_sglang(installed, changes):
    skip_without("sglang")
    from sglang.srt.configs.longcat_flash import LongcatFlashConfig
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
    from sglang.srt.runtime_context import get_context

    front, inputs = random_front_end("longcat_flash", **changes), tokens("longcat_flash", 60)
    hidden, q_lora, positions = inputs
    # The rotation keeps scores as they are, and has no plain path.
    config = LongcatFlashConfig(**config_of("longcat_flash", **changes), index_apply_hadamard=False)
    # The device only chooses the class of RoPE. Every tensor is on the CPU.
    with get_context().override_server_args(device="cuda"), torch.no_grad():
        theirs = Indexer(
            *(HIDDEN, config.index_n_heads, 128, config.qk_rope_head_dim, config.index_topk, RANK),
            max_position_embeddings=64,
            rope_theta=config.rope_theta,
            layer_id=0,
            scale_fmt="ue8m0",
            is_neox_style=not getattr(config, "indexer_rope_interleave", False),
            config=config,
        ).float()
        theirs.load_state_dict(front.state_dict())
        queries, keys, _ = theirs._get_q_k_bf16(q_lora, hidden, positions, False, None)
        with torch.compiler.set_stance("force_eager"):
            weights = theirs._get_logits_head_gate(hidden, torch.ones(()))
    expected = (weights * (queries @ keys.T).relu()).sum(1)

    scores, model = plain_scores(front, inputs), front.description
    seen = scores.isfinite()
    torch.testing.assert_close(scores[seen], expected[seen], rtol=0, atol=1e-5)
    assert scores[seen].std() > 0.01
    forced = theirs._mask_init_and_local_tokens(scores.clone(), lengths := positions + 1)
    options = {"keep_first": model.keep_first, "keep_last": model.keep_last}
    ours = select_topk(scores, lengths, model.k, **options)
    assert torch.equal(ours, select_topk(forced, lengths, model.k))
    assert not torch.equal(ours, select_topk(scores, lengths, model.k))
