"""Top-k on batches whose lengths differ widely, so that the blocks divide them by length."""

import random

import pytest
import torch

from bench.batches import Sequences, traffic
from bench.distributions import DISTRIBUTIONS
from dsa_runtime import select_topk
from dsa_runtime.jit.loader import Kernel
from tests.selection_checks import noise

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


@pytest.mark.parametrize("rows", [28, 47, 64, 129, 192, 193, 256, 513, 1024, 1025])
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
    lengths = torch.tensor([3000, 70_000, 10, 5000, 9000, *[0] * 10] * 14, device="cuda").int()
    batches = [(torch.randn(210, 70_000, device="cuda"), lengths) for _ in streams]
    torch.cuda.synchronize()
    results = []
    for _ in range(50):
        for stream, batch in zip(streams, batches, strict=True):
            with torch.cuda.stream(stream):
                results.append(select_topk(*batch, 2048))
    torch.cuda.synchronize()
    for first, batch in enumerate(batches):
        assert (torch.stack(results[first::2]) == by_sorting(*batch, 2048)).all()


def assert_right(batch, width, dtype=torch.int32):
    """The rows are overlapping views of one row of noise, so that a large batch stays small."""
    scores = noise(1, width + batch.rows).cuda().as_strided((batch.rows, width), (1, 1))
    lengths = batch.row_lengths().to("cuda", dtype)
    out = torch.full((batch.rows, 2048), -7, dtype=torch.int32, device="cuda")
    select_topk(scores, lengths, 2048, out=out)
    longest = max(int(lengths.max()), 2048)
    assert torch.equal(out, by_sorting(scores[:, :longest], lengths, 2048)), batch.name


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_log_normal_batches(dtype):
    for batch in traffic(seed=5):
        assert_right(batch, WIDTH, dtype)


@pytest.mark.parametrize("rows", [29, 32, 57, 64, 113, 128, 140, 192])
def test_even_batches_whose_last_rows_are_split_further(rows):
    for length in (100, 9000, 40_000, 131_072, WIDTH):
        assert_right(Sequences(rows, length), WIDTH)


@pytest.mark.parametrize("length", [12_288, 12_289, 16_385, 50_000])
def test_two_launches_take_each_row_between_them(length):
    """The first launch takes the longer rows until they no longer fit its blocks."""
    for count in (1, 40, 41, 80, 81, 160, 161, 299):
        assert_right(Sequences(count, length, among=(300 - count, 3000)), WIDTH)


@pytest.mark.parametrize("clusters", [0, 1, 3, 40])
def test_a_gpu_that_runs_more_or_fewer_clusters_than_the_plan_expects(clusters, monkeypatch):
    monkeypatch.setattr(Kernel, "resident_clusters", lambda *_: clusters)
    width = 300_000 + clusters  # a layout of its own, so that no remembered launch is used
    for rows in (30, 70, 300):
        assert_right(Sequences(rows, width, median=20_000), width)


@pytest.mark.parametrize("rows", [64, 300])
def test_a_schedule_from_before_the_wait_is_not_trusted(rows):
    """Scores rise, so a call returns each length less one, plus the row's offset. That is the next
    call's length."""
    scores = torch.arange(WIDTH, device="cuda").float().expand(rows, -1)
    batches = (Sequences(rows, WIDTH, median=10_000, seed=seed) for seed in range(21))
    chain = torch.stack([batch.row_lengths() for batch in batches]).cuda()
    offsets, links = chain.diff(dim=0) + 1, torch.empty_like(chain)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i, own in enumerate(offsets):
            select_topk(scores, links[i], 1, offsets=own, out=links[i + 1, :, None])
    for stale in (0, WIDTH, -(2**31), 2**31 - 1):
        links.fill_(stale)[0] = chain[0]
        graph.replay()
        assert torch.equal(links, chain)
