"""The merge of the ranks' candidates, on scores that are hard for it. The ranks run in turn."""

import random
from functools import partial

import pytest
import torch

from bench.collectives.lone_rank import deliver, lone_ranks
from dsa_runtime import RuntimeConfig
from dsa_runtime.config import KernelConfig
from tests.sync.inputs import assert_reference, page_table

SPECIALS = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-42, -1e-42])
KINDS = {
    "ordinary": lambda noise: noise,
    "tied": lambda noise: (2 * noise).round(),
    "equal": torch.zeros_like,
    "rising": lambda noise: noise.sort().values,
    "special": lambda noise: SPECIALS[(100 * noise).long() % len(SPECIALS)],
    "mostly masked": lambda noise: noise.masked_fill(noise < 2.5, -torch.inf),
    "last bits": lambda noise: (1 + noise * 1e-6).masked_fill_(noise > 3, 1e30),
}


def check_merge(seed, device, sizes, portable=False):
    dice, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    ranks, (cols, k) = dice.choice((2, 3, 4, 8, 8, 16)), dice.choice(sizes)
    dtype = dice.choice((torch.float32, torch.float32, torch.bfloat16, torch.float16))
    scores = torch.stack([kind(torch.randn(cols, generator=generator)) for kind in KINDS.values()])
    scores, rows = scores.to(dtype), len(scores)
    lengths = torch.tensor([dice.choice((cols, cols, dice.randint(-1, cols), k)) for _ in KINDS])
    lengths, first = lengths.clamp_(max=cols), dice.choice((0, 0, dice.randint(0, k)))
    options = {
        "row_starts": dice.choice((None, (cols - lengths.clamp(min=0)) // 2)),
        "tie_break": dice.choice((None, "large")),
        "keep_first": first,
        "keep_last": dice.choice((0, 0, dice.randint(0, k - first))),
        **dice.choice(({"page_table": page_table(seed, rows, cols)}, {"offsets": lengths + 1}, {})),
    }
    given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    block = dice.choice((1, 64, None))
    cuts = [0, *sorted(dice.randint(0, cols) for _ in range(ranks - 1)), cols]
    config = RuntimeConfig(device=device, kernels=KernelConfig(portable=portable))
    runtimes, calls = lone_ranks(ranks, config), []
    for rank, runtime in enumerate(runtimes):
        if block:
            held, layout = torch.arange(cols) // block % ranks == rank, {"interleave": block}
        else:  # uneven, perhaps empty, and not in rank order
            start, end = cuts[(rank + seed) % ranks :][:2]
            held, layout = slice(start, end), {"first_column": start}
        mine = scores[:, held].contiguous().to(device), lengths.to(device)
        calls.append(partial(runtime.select_context_parallel, *mine, k, **layout, **given))
    deliver(runtimes, calls)
    assert_reference(calls[-1](), scores, lengths, k, **options)


def test_any_slices_merge_to_the_references_bytes(device):
    for seed in range(24):
        check_merge(seed, device, [(3, 1), (50, 64), (700, 1), (700, 61)])


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
def test_long_lists(portable):
    sizes = [(40_000, 2048), (140_000, 2048), (70_000, 2049), (100_000, 8192), (9000, 512)]
    for seed in range(30):
        check_merge(seed, "cuda", sizes, portable)
    check_merge(1, "cuda", [(1_100_000, 2048)], portable)


def check_noise(seed, device):
    """Whatever the buffer holds, but for its headers."""
    runtime, k = lone_ranks(8, RuntimeConfig(device=device))[0], (64, 2048, 3000)[seed % 3]
    lengths = torch.tensor([20_000, 70, 0, 9000], device=device)
    call = partial(runtime.select_context_parallel, torch.zeros(4, 2560, device=device), lengths, k)
    limit = (2, 5000, 2**31)[seed // 3 % 3]
    noise = torch.randint(-limit, limit, (8, 4 + 8 * k), generator=torch.manual_seed(seed))
    noise[:, :4] = 0
    runtime.group.received = noise.int().to(device)
    result = call(interleave=64, keep_last=seed % 2)
    assert ((result >= -1) & (result < lengths[:, None])).all()


def test_a_spoilt_buffer_gives_positions_inside_the_window(device):
    for seed in range(9):
        check_noise(seed, device)
