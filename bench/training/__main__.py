"""`python -m bench.training`: the size of recordings, and the cost of each step in training."""

import argparse

import torch

from bench.collectives.table import print_table
from bench.training.accuracy import accuracy_rows
from bench.training.codec import codec_rows
from bench.training.costs import (
    loss_rows,
    masked_rows,
    megatron_rows,
    select_rows,
    transformers_rows,
)
from bench.training.peers import peer_rows
from bench.training.recording import recording_rows
from bench.training.sizes import model_rows, window_rows

_PARTS = ("size", "recording", "replay", "loss", "masked", "accuracy")
_OPTIONAL = ("peers", "megatron", "transformers")  # these need other libraries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=(*_PARTS, *_OPTIONAL), default=_PARTS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, help="in a sequence (32768; CPU 4096)")
    parser.add_argument("--heads", type=int, nargs="+", choices=(16, 32, 64), default=[64])
    parser.add_argument("--runs", type=int, help="each time is their median (7; CPU 1)")
    arguments = parser.parse_args()
    device = torch.empty(0, device=arguments.device).device  # with its index
    on_gpu = device.type == "cuda"
    tokens = arguments.tokens or (32768 if on_gpu else 4096)
    runs = arguments.runs or (7 if on_gpu else 1)
    torch.manual_seed(0)
    print(
        torch.cuda.get_device_name(device) if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    )
    if "size" in arguments.only:
        print_table("Bits an index in a file, by window", window_rows(device))
        print_table("GLM-5.2's schedule at 128K, from a sample of its tokens", model_rows(device))
    if "recording" in arguments.only:
        steps, requests = recording_rows(tokens, device, runs)
        print_table("Recording a step, with GLM-5.2's schedule at 128K", steps)
        print_table("From a request's end to its recording", requests)
    if "replay" in arguments.only:
        rows = [
            row for heads in arguments.heads for row in select_rows(tokens, heads, device, runs)
        ]
        print_table(f"Selecting one layer of {tokens} tokens", rows)
        print_table("Packing and replaying that layer", codec_rows(tokens, device, runs))
    if "loss" in arguments.only:
        rows = [row for heads in arguments.heads for row in loss_rows(tokens, heads, device, runs)]
        print_table(f"Forward and backward, {tokens} tokens", rows)
    if "masked" in arguments.only:
        print_table(f"{tokens // 4} causal rows of logits", masked_rows(tokens // 4, device, runs))
    if "accuracy" in arguments.only:
        rows = [row for heads in arguments.heads for row in accuracy_rows(heads, device)]
        print_table("Relative error beside float64", rows)
    if "peers" in arguments.only:
        rows = [row for heads in arguments.heads for row in peer_rows(tokens, heads, device, runs)]
        print_table(f"From the scores to the three gradients, {tokens} tokens", rows)
    if "megatron" in arguments.only:  # its own loss grows with the square of the tokens
        sizes = [(size, heads) for size in (tokens // 4, tokens) for heads in arguments.heads]
        rows = [row for size in sizes for row in megatron_rows(*size, device, runs)]
        print_table("Megatron-Core's sparse loss, with selection and target", rows)
    if "transformers" in arguments.only:  # its scores grow with the square of the tokens
        size = tokens // 4
        rows = [row for n in arguments.heads for row in transformers_rows(size, n, device, runs)]
        print_table(f"One indexer of transformers' DeepSeek V3.2, {size} tokens", rows)


if __name__ == "__main__":
    main()
