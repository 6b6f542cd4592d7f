"""Top-k on batches whose lengths differ widely, so that the long rows get their own launch."""

import random

import pytest
import torch

from bench.distributions import DISTRIBUTIONS
from dsa_runtime import select_topk

pytestmark = pytest.mark.gpu
WIDTH = 400_001


def by_sorting(scores, lengths, k):
    """The reference's answer for ties to the small position, quickly enough for large batches."""
    positions = torch.arange(scores.shape[1], device="cuda")
    inside = (scores.float() + 0.0).masked_fill(positions >= lengths[:, None], -torch.inf)
    best = inside.sort(descending=True, stable=True).indices[:, :k].sort().values
    return best.masked_fill(best >= lengths[:, None], -1).int()


def random_lengths(chance, rows):
    usual = chance.choice([0, 3000, 9000, 9000, WIDTH])
    lengths = [chance.choice([usual, chance.randint(usual // 2, usual)]) for _ in range(rows)]
    for _ in range(chance.choice([0, 1, 2, 7, 30, rows // 2])):
        lengths[chance.randrange(rows)] = int(WIDTH * chance.uniform(0.2, 1))
    return torch.tensor(lengths, dtype=torch.int32)


@pytest.mark.parametrize("rows", [28, 47, 64, 129, 256, 513, 1024, 1025])
@pytest.mark.parametrize(("k", "dtype"), [(2048, torch.float32), (512, torch.bfloat16)])
def test_one_graph_stays_right_as_a_batch_goes_from_even_to_skewed_and_back(rows, k, dtype):
    chance = random.Random(rows + k)
    torch.manual_seed(rows)
    scores = torch.empty(rows, WIDTH, dtype=dtype, device="cuda")
    lengths = torch.zeros(rows, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = select_topk(scores, lengths, k)
    for name, distribution in DISTRIBUTIONS.items():
        scores.copy_(distribution(torch.randn(rows, WIDTH, device="cuda")))
        lengths.copy_(random_lengths(chance, rows))
        out.fill_(-7)
        graph.replay()
        for part in torch.arange(rows, device="cuda").split(128):
            assert torch.equal(out[part], by_sorting(scores[part], lengths[part], k)), name


def test_skewed_batches_on_two_streams_at_once():
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    lengths = torch.tensor([3000, 70_000, 10, 5000, 9000, *[0] * 10] * 10, device="cuda").int()
    batches = [(torch.randn(150, 70_000, device="cuda"), lengths) for _ in streams]
    torch.cuda.synchronize()
    results = []
    for _ in range(50):
        for stream, batch in zip(streams, batches, strict=True):
            with torch.cuda.stream(stream):
                results.append(select_topk(*batch, 2048))
    torch.cuda.synchronize()
    for first, batch in enumerate(batches):
        assert (torch.stack(results[first::2]) == by_sorting(*batch, 2048)).all()
