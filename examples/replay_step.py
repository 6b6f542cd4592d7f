"""Generate in bfloat16, record, and train a step in float32, with and without replay.

    python -m examples.replay_step

RL takes the trainer's log-probabilities to be the rollout's. Where rounding makes the trainer's
indexer select another token, they are far apart. Replay leaves only the rounding itself.
"""

import argparse
import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from dsa_runtime import Recording
from dsa_runtime.adapters.transformers import attach

SAMPLES, PROMPT, RESPONSE = 4, 96, 16
SIZES = {
    **{"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1},
    **{"num_hidden_layers": 4, "first_k_dense_replace": 4, "eos_token_id": None},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    **{"index_n_heads": 16, "index_head_dim": 32, "index_topk": 16},
}


def roll_out(model: nn.Module, prompts: Tensor, folder: Path) -> tuple[Tensor, Tensor]:
    """The sequences and their responses' log-probabilities. The recordings go into `folder`."""
    engine = copy.deepcopy(model).bfloat16().eval()
    with attach(engine) as ours, ours.record() as recordings:
        output = engine.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=RESPONSE,
            do_sample=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
    for sample, recording in enumerate(recordings):
        recording.save(folder / f"{sample}.safetensors")
    return output.sequences, of_responses(torch.stack(output.logits, 1), output.sequences)


def of_responses(logits: Tensor, sequences: Tensor) -> Tensor:
    return logits.float().log_softmax(2).gather(2, sequences[:, PROMPT:, None])[..., 0]


def log_probabilities(model: nn.Module, sequences: Tensor) -> Tensor:
    logits = model(sequences[:, :-1], use_cache=False).logits
    return of_responses(logits[:, PROMPT - 1 :], sequences)


def report(label: str, trainer: Tensor, rollout: Tensor) -> None:
    gaps = (trainer.detach() - rollout).abs()
    print(f"{label}: log-probabilities differ by {gaps.mean():.4f}, at most {gaps.max():.4f}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args(argv)
    torch.manual_seed(given.seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v32", **SIZES))
    model = model.bfloat16().float().to(given.device)  # so that the rollout has the same weights
    prompts = torch.randint(SIZES["vocab_size"], (SAMPLES, PROMPT), device=given.device)
    with tempfile.TemporaryDirectory() as folder:
        sequences, rollout = roll_out(model, prompts, Path(folder))
        recordings = [Recording.load(f"{folder}/{each}.safetensors") for each in range(SAMPLES)]

    with attach(model) as ours:
        with torch.no_grad(), ours.record() as own:
            report("without replay", log_probabilities(model, sequences), rollout)
        if difference := recordings[0].compare(own[0]):
            print(
                f"sample 0 first selects otherwise at token {difference.token}, "
                f"layer {difference.layer}; overlap {difference.overlap.mean():.4f}"
            )
        with ours.replay(recordings):
            before = log_probabilities(model, sequences)
            report("with replay", before, rollout)
            # A policy gradient, with made-up rewards.
            advantages = torch.linspace(1, -1, SAMPLES, device=given.device)[:, None]
            gain = ((before - rollout).exp() * advantages).mean()
            (-gain).backward()
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            with torch.no_grad():
                after = ((log_probabilities(model, sequences) - rollout).exp() * advantages).mean()
    print(f"one step raises the objective from {gain.detach():.4f} to {after:.4f}")


if __name__ == "__main__":
    main()
