"""An agent loop whose samples carry their recordings, and a training step that replays them.

    python -m examples.agent_loop

A small random model stands in for the engine. Like SGLang or vLLM, it answers a request with new
tokens and with the bytes of a recording, from the token that the request asks for.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from dsa_runtime import Recording
from dsa_runtime.adapters.transformers import attach
from examples.replay_step import SIZES

GROUP, PROMPT, ANSWER, TOOL_OUTPUT, MAX_TOKENS = 4, 40, 12, 10, 70
EOS = 2


@dataclass
class Sample:
    tokens: list[int]
    recording: Recording | None = None


def engine(model: nn.Module, tokens: list[int], recording_start: int) -> tuple[list[int], bytes]:
    ids = torch.tensor([tokens])
    with attach(model) as ours, ours.record() as recordings:
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=ANSWER, do_sample=True
        )
    return output[0, len(tokens) :].tolist(), recordings[0][recording_start:].to_bytes()


def take_turn(model: nn.Module, sample: Sample) -> None:
    """Ask only for the rows that the sample lacks, and join them to those that it has."""
    earlier = [] if sample.recording is None else [sample.recording]
    answer, data = engine(model, sample.tokens, earlier[0].stop if earlier else 0)
    sample.tokens += answer
    sample.recording = Recording.join([*earlier, Recording.from_bytes(data)])


def truncate(sample: Sample) -> None:
    """Cut a long sample and close it with EOS. The last token needs no row."""
    if len(sample.tokens) > MAX_TOKENS and sample.recording is not None:
        sample.tokens = [*sample.tokens[: MAX_TOKENS - 1], EOS]
        sample.recording = sample.recording[: MAX_TOKENS - 1]


def pack(samples: list[Sample]) -> dict[str, Tensor]:
    """All samples in one row, without padding."""
    lengths = [len(sample.tokens) for sample in samples]
    edges = torch.tensor([0, *lengths]).cumsum(0).int()
    return {
        "input_ids": torch.tensor([[token for sample in samples for token in sample.tokens]]),
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
    }


def train(model: nn.Module, samples: list[Sample], advantages: Tensor) -> None:
    batch = pack(samples)
    positions = batch["position_ids"][0, 1:]
    # Each sample's answers are trained, and not its prompt or the tool's output.
    is_answer = (positions >= PROMPT) & ((positions - PROMPT) % (ANSWER + TOOL_OUTPUT) < ANSWER)
    weights = advantages.repeat_interleave(batch["cu_seq_lens_q"].diff())[1:] * is_answer
    with attach(model) as ours:
        with ours.replay([sample.recording for sample in samples], overlap=True) as report:
            logits = model(**batch, use_cache=False).logits[0, :-1]
        losses = nn.functional.cross_entropy(logits, batch["input_ids"][0, 1:], reduction="none")
        (losses * weights).mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()
    print(
        f"replayed {report.replayed_rows} rows and selected {report.selected_rows}; "
        f"the trainer's own selection overlaps by {report.overlap:.4f}"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--seed", type=int, default=0)
    torch.manual_seed(parser.parse_args(argv).seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v32", **SIZES))
    prompt = torch.randint(SIZES["vocab_size"], (PROMPT,)).tolist()
    samples = [Sample(list(prompt)) for _ in range(GROUP)]
    for number, sample in enumerate(samples):
        take_turn(model, sample)
        if number % 2:  # these samples call a tool, and answer again
            sample.tokens += torch.randint(SIZES["vocab_size"], (TOOL_OUTPUT,)).tolist()
            take_turn(model, sample)
        truncate(sample)
    print(f"samples of {[len(sample.tokens) for sample in samples]} tokens")
    for _ in range(2):  # the second step is off-policy, so its own selection would differ
        train(model, samples, advantages=torch.linspace(1, -1, GROUP))


if __name__ == "__main__":
    main()
