"""Seeded random calls give the reference's bytes."""

import random

import pytest
import torch

from bench.distributions import DISTRIBUTIONS
from dsa_runtime import select_topk
from tests.selection_checks import assert_matches, noise, seeded


def random_call(seed, widest=70000):
    """scores, lengths, k and options, all on the CPU."""
    draw = random.Random(seed)
    rows, cols = draw.choice([1, 2, 5]), draw.choice([draw.randint(1, widest), 300, 8192, 16390])
    k = draw.choice([draw.randint(1, 8192), draw.randint(1, 64), 512, 2048, 2048])
    dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    margin = draw.choice([0, 0, 1, 3])
    scores = draw.choice(list(DISTRIBUTIONS.values()))(noise(rows, cols + margin, seed))
    for special in draw.sample([float("nan"), float("inf"), float("-inf"), -0.0], 2):
        share = draw.choice([0, 0, 0.001, 0.01, 0.9])
        scores[torch.rand(scores.shape, generator=seeded(draw.getrandbits(30))) < share] = special
    scores = scores.to(dtype)[:, margin:]

    index_dtype = draw.choice([torch.int32, torch.int32, torch.int64])

    def per_row(pick):
        return torch.tensor([pick(row) for row in range(rows)], dtype=index_dtype)

    options = {"tie_break": draw.choice([None, "small", "large"])}
    starts = per_row(lambda _: 0)
    if draw.random() < 0.5:
        options["row_starts"] = starts = per_row(lambda _: draw.randint(0, cols // 4))
    lengths = per_row(
        lambda row: draw.choice([cols - starts[row], draw.randint(-1, cols * 3 // 4)])
    )
    if draw.random() < 0.25:
        options["keep_first"] = draw.randint(0, k // 2)
        options["keep_last"] = draw.randint(0, k // 2)
    mapping = draw.choice(["none", "paged", "ragged"])
    if mapping == "paged":
        size = options["page_size"] = draw.choice([1, 7, 64])
        table = torch.randint(10**6, (3, cols // size + 1), generator=seeded(seed))
        options["page_table"] = table.to(index_dtype)
        options["table_rows"] = per_row(lambda _: draw.randrange(3))
    elif mapping == "ragged":
        options["offsets"] = per_row(lambda _: draw.randrange(10**6))
    return scores, draw.choice([lengths, lengths, None]), k, options


@pytest.mark.parametrize("batch", range(4))
def test_random_calls(device, batch):
    for seed in range(40 * batch, 40 * batch + 40):
        scores, lengths, k, options = random_call(seed)
        assert_matches(device, scores, lengths, k, **options)


@pytest.mark.parametrize("rows", [7, 40, 150])
def test_a_row_is_the_same_alone_and_in_a_batch(device, rows):
    scores = noise(rows, 40000).bfloat16().float().to(device)
    together = select_topk(scores, None, 2048)
    for row in (0, rows // 2, rows - 1):
        assert torch.equal(select_topk(scores[row : row + 1], None, 2048)[0], together[row])


def test_strided_output_and_index_tensors(device):
    scores, lengths = noise(4, 9000), torch.tensor([9000, 0, 5000, 0, 10, 0, 8999, 0]).int()[::2]
    expected = assert_matches(device, scores, lengths, 64)
    buffer = torch.full((64, 9), -7, dtype=torch.int32, device=device)
    select_topk(scores.to(device), lengths.to(device), 64, out=buffer.T[1::2])
    assert torch.equal(buffer.T[1::2].cpu(), expected)
    assert (buffer.T[::2] == -7).all()


def test_scores_are_never_written(device):
    scores = noise(2, 20001).to(device).requires_grad_()
    before = scores.detach().clone()
    select_topk(scores, None, 100, torch.tensor([1, 3], device=device), keep_last=5)
    assert torch.equal(scores, before)
