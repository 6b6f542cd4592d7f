"""Top-k tests that only the CUDA kernel could fail: paths, launches, graphs and streams."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench.distributions import DISTRIBUTIONS
from dsa_runtime import DSAError, RuntimeConfig, TopKRuntime, select_topk
from dsa_runtime.config import KernelConfig
from dsa_runtime.reference import reference_topk
from dsa_runtime.topk.backends.native import NativeBackend
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import IndexMap
from tests.kernels.paths import select_copies
from tests.selection_checks import assert_matches, ints, noise
from tests.topk.test_properties import random_call

pytestmark = pytest.mark.gpu
K, LONG = 2048, 131072
portable_or_not = pytest.mark.parametrize("portable", [False, True], ids=["own", "portable"])


def rows_for_every_path():
    """Long and short rows of each distribution, and rows that mislead the sample."""
    scores = torch.cat([make(noise(1, LONG)) for make in DISTRIBUTIONS.values()] * 2)
    lengths = [LONG] * len(DISTRIBUTIONS) + [7000] * len(DISTRIBUTIONS)
    misleading = noise(4, LONG)
    misleading[0] = float("nan")  # too many candidates
    misleading[1, 1000:] = float("-inf")
    misleading[2, : LONG // 2] -= 100  # too few: the ties are not where they are looked for
    misleading[2, LONG // 2 :] = 1.0
    return torch.cat([scores, misleading]), ints(*lengths, LONG, LONG, LONG, 5)


@portable_or_not
@pytest.mark.parametrize("tie_break", ["small", "large"])
@pytest.mark.parametrize("copies", [1, 3, 14])  # large clusters, small ones, and none
def test_every_path_is_reached_and_exact(portable, copies, tie_break):
    scores, lengths = rows_for_every_path()
    k = 512 if portable else K
    expected = reference_topk(scores, lengths, k, tie_break=tie_break).repeat(copies, 1)
    out, paths = select_copies(scores, lengths, k, copies, tie_break, portable)
    assert torch.equal(out, expected)
    assert set(paths) == set(range(6))  # every `Path` of row.cuh


@portable_or_not
@pytest.mark.parametrize("batch", range(3))
def test_random_calls_in_batches_of_any_size(portable, batch):
    backend = NativeBackend(RuntimeConfig(kernels=KernelConfig(portable=portable)))
    for seed in range(1000 + 30 * batch, 1030 + 30 * batch):
        scores, lengths, k, options = random_call(seed, widest=300000)
        expected = assert_matches("cuda", scores, lengths, k, backend, **options)
        copies = random.Random(seed).choice([6, 20, 60, 300])
        given = {"scores": scores, "lengths": lengths, **options}
        for name, value in given.items():
            if isinstance(value, torch.Tensor):
                given[name] = torch.cat([value.cuda()] * (1 if name == "page_table" else copies))
        result = select_topk(k=k, backend=backend, **given)
        assert torch.equal(result.cpu(), expected.repeat(copies, 1)), f"seed {seed}"


@pytest.mark.parametrize("rows", [2, 70])
def test_graph_replays_as_lengths_change(rows):
    scores = torch.empty(rows, 300000, device="cuda")
    lengths = torch.zeros(rows, dtype=torch.int32, device="cuda")
    table = torch.randint(10**6, (rows, 5000), dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the first use may fall inside a capture
        out = select_topk(
            scores, lengths, K, page_table=table, backend=NativeBackend(RuntimeConfig())
        )
    for length in (300000, 100, 20000, 0, 5000, 299999):
        scores.normal_()
        lengths.fill_(length)
        graph.replay()
        expected = reference_topk(scores[-2:], lengths[-2:], K, page_table=table[-2:])
        assert torch.equal(out[-2:].cpu(), expected)


def test_launches_wait_for_the_kernel_before():
    """Each call reads what the one before wrote, though launches overlap."""
    scores = noise(1, LONG).cuda()
    chain = torch.zeros(41, 1, dtype=torch.int32, device="cuda")
    chain[0] = LONG
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in range(40):
            select_topk(scores, chain[step], 1, keep_last=1, out=chain[step + 1 : step + 2])
    graph.replay()
    assert chain.flatten().tolist() == list(range(LONG, LONG - 41, -1))


@pytest.mark.parametrize("width", [8000, LONG, 500_000])
@pytest.mark.parametrize("written", ["lengths", "row_starts", "offsets"])
def test_what_was_read_before_the_wait_is_not_trusted(width, written):
    """Scores rise, so a call returns its window's last position, which the next one is given."""
    scores, step = torch.arange(width, device="cuda").float()[None], width // 41
    given = {"lengths": ints(width), "row_starts": ints(0), "offsets": ints(1 - step)}
    if written == "row_starts":  # then the window ends with the row
        given["offsets"] = ints(step)
    chain = [step if written == "row_starts" else width]
    for _ in range(40):
        values = {name: int(value) for name, value in given.items()} | {written: chain[-1]}
        length = min(values["lengths"], width - values["row_starts"])
        chain.append(length - 1 + values["offsets"] if length > 0 else -1)
    given = {name: value.cuda() for name, value in given.items()}
    links, graph = torch.empty(41, 1, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(40):
            select_topk(scores, k=1, out=links[i + 1 : i + 2], **given | {written: links[i]})
    for stale in (0, width // 2, -(2**31), 2**31 - 1):
        links.fill_(stale)[0] = chain[0]
        graph.replay()
        assert links.flatten().tolist() == chain


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "width"),
    [(12, 8000), (200, 8000), (600, 8000), (600, 16001), (4, 70001), (4, 370001), (40, 40001)],
)
def test_each_launch_is_exact_on_every_distribution(rows, width, dtype):
    """Also with the k-th best just beside zero, where its rounded value loses the sign."""
    plain = noise(1, width)
    around_zero = plain - plain.topk(K).values[0, -1]
    kinds = [make(plain) for make in DISTRIBUTIONS.values()]
    kinds += [around_zero, *((around_zero + shift) * 2e-5 for shift in (-0.01, 0, 0.01))]
    for scores in torch.cat(kinds).to(dtype).split(4):
        lengths = ints(width, width - 1, width, width - 777)[: len(scores)]
        copies = rows // len(scores)
        result = select_topk(scores.cuda().repeat(copies, 1), lengths.cuda().repeat(copies), K)
        assert torch.equal(result.cpu(), reference_topk(scores, lengths, K).repeat(copies, 1))


@portable_or_not
@pytest.mark.parametrize("tie_break", ["small", "large"])
@pytest.mark.parametrize(
    ("copies", "width"),
    [(1, 5001), (1, 160001), (1, 600001), (16, 65001), (80, 15001), (80, 40001)],
)
def test_minus_infinity_fills_what_finite_scores_leave(portable, copies, width, tie_break):
    """The kernel pads a row with -inf too, before a window's start and after its end."""
    scores, starts = noise(4, width), ints(0, 1, 3, 2)
    for row, finite in zip(scores, (0, 1500, K - 1, K + 2), strict=True):
        row[row.argsort()[: width - finite]] = -torch.inf
    lengths = ints(width, width - 1, width - 3, width - 600)
    backend = NativeBackend(RuntimeConfig(kernels=KernelConfig(portable=portable)))
    given = (torch.cat([each.cuda()] * copies) for each in (scores, lengths, starts))
    result = select_topk(next(given), next(given), K, next(given), tie_break, backend=backend)
    expected = reference_topk(scores, lengths, K, starts, tie_break)
    assert torch.equal(result.cpu(), expected.repeat(copies, 1))


@pytest.mark.parametrize("copies", [1, 5, 30, 80])  # each size of cluster, and none
@pytest.mark.parametrize("length", [8192, 8193, 16_384, 16_385, 24_576, 150_000, 393_216])
def test_winners_at_the_edges_of_tiles(copies, length):
    """They lie together at a row's start, at its end or across a tile's edge, or evenly apart."""
    scores = noise(4, length)
    scores[0, :K] += 50
    scores[1, -K:] += 50
    scores[2, 8192 - K // 2 : 8192 + K // 2] += 50
    scores[3, :: length // K] += 50
    result = select_topk(scores.cuda().repeat(copies, 1), None, K)
    assert torch.equal(result.cpu(), reference_topk(scores, None, K).repeat(copies, 1))


@pytest.mark.parametrize("k", [2045, 2046, K])
@pytest.mark.parametrize("width", [5000, 40_000])
def test_an_output_at_any_alignment_keeps_its_neighbours(k, width):
    scores = noise(4, width)
    table = torch.randint(10**6, (4, width // 64 + 1), dtype=torch.int32)
    around = torch.full((4, K + 5), -7, dtype=torch.int32)
    out = around.cuda()
    select_topk(scores.cuda(), None, k, page_table=table.cuda(), out=out[:, 1 : k + 1])
    around[:, 1 : k + 1] = reference_topk(scores, None, k, page_table=table)
    assert torch.equal(out.cpu(), around)


def test_two_streams_and_threads_at_once():
    inputs = [noise(4, LONG, seed).cuda() for seed in range(2)]
    torch.cuda.synchronize()

    def run(scores):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([select_topk(scores, None, K) for _ in range(200)]).cpu()

    with ThreadPoolExecutor(2) as pool:
        for scores, results in zip(inputs, pool.map(run, inputs), strict=True):
            assert (results == reference_topk(scores, None, K)).all()


def test_a_thread_that_has_never_used_cuda():
    scores, out = noise(1, 9000).cuda(), torch.zeros(1, K, dtype=torch.int32, device="cuda")
    expected = select_topk(scores, None, K)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(select_topk, scores, None, K, out=out).result()
    assert torch.equal(out, expected)


def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GB of free GPU memory")
    scores = torch.randn(2049, 1 << 20, device="cuda")
    rows = [0, 1024, 2048]
    assert torch.equal(
        select_topk(scores, None, K)[rows].cpu(), reference_topk(scores[rows], None, K)
    )


@portable_or_not
def test_longest_row(portable):
    backend = NativeBackend(RuntimeConfig(kernels=KernelConfig(portable=portable)))
    scores = torch.randn(2, 1 << 24, device="cuda")
    scores[1] = scores[1].round()
    ranked = (scores + 0.0).sort(descending=True, stable=True).indices
    for k in (K, 8192):
        assert torch.equal(
            select_topk(scores, None, k, backend=backend), ranked[:, :k].sort().values.int()
        )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_windows_that_leave_the_row_are_cut(dtype):
    scores, most = noise(6, 20000), torch.iinfo(dtype).max
    starts = torch.tensor([0, 15000, 20001, -5000, most, -most - 1], dtype=dtype)
    lengths = torch.tensor([most, 9000, 10, 9000, most, 100], dtype=dtype)
    expected = reference_topk(
        scores,
        ints(20000, 5000, 0, 4000, 0, 0),
        K,
        ints(0, 15000, 0, 0, 0, 0),
        offsets=ints(0, 0, 0, 5000, 0, 0),
    )
    assert torch.equal(select_topk(scores.cuda(), lengths.cuda(), K, starts.cuda()).cpu(), expected)


def test_windows_that_leave_the_page_table_are_cut():
    scores, table = noise(3, 20000), torch.arange(100, 300, dtype=torch.int32).view(2, 100)
    result = select_topk(
        scores.cuda(), None, K, page_table=table.cuda(), table_rows=ints(1, 2, -1).cuda()
    )
    expected = reference_topk(
        scores, ints(6400, 0, 0), K, page_table=table, table_rows=ints(1, 0, 0)
    )
    assert torch.equal(result.cpu(), expected)
    empty = select_topk(scores.cuda(), None, K, page_table=table.cuda()[:1, :0].expand(3, 0))
    assert (empty == -1).all()


def test_mapping_afterwards_equals_mapping_in_the_launch():
    for seed in range(30):
        scores, lengths, k, options = random_call(seed, widest=9000)
        expected = reference_topk(scores, lengths, k, **options)
        fields = {name: options.pop(name) for name in IndexMap._fields if name in options}
        fields = {n: v.cuda() if isinstance(v, torch.Tensor) else v for n, v in fields.items()}
        positions = reference_topk(scores, lengths, k, **options).cuda()
        map_positions(positions, IndexMap(**fields), KernelConfig())
        assert torch.equal(positions.cpu(), expected)


def test_no_allocation_and_no_wait_with_out():
    scores, out = noise(8, LONG).cuda(), torch.empty(8, K, dtype=torch.int32, device="cuda")
    select_topk(scores, None, K, out=out)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        select_topk(scores, None, K, out=out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_a_subclass_keeps_its_own_select():
    class Negated(NativeBackend):
        def select(self, request, out):
            super().select(request._replace(scores=-request.scores), out)

    scores, backend = noise(2, 500), Negated(RuntimeConfig())
    for _ in range(2):
        answer = select_topk(scores.cuda(), None, 8, backend=backend)
        assert torch.equal(answer.cpu(), reference_topk(-scores, None, 8))


def test_a_repeated_layout_reads_its_own_tensors_and_is_still_checked():
    for seed in range(3):
        scores, lengths = noise(2, 9000, seed), ints(8000, 100 + seed)
        table = torch.randperm(400, dtype=torch.int32).view(2, 200)
        starts = ints(seed, 5)
        assert_matches("cuda", scores, lengths, 64, row_starts=starts, offsets=ints(7, seed))
        assert_matches("cuda", scores, lengths, 64, page_table=table, table_rows=ints(seed % 2, 1))
    row = noise(1, 8196)
    for shift in (0, 1):  # the second no longer fits one tile
        assert_matches("cuda", row[:, shift : shift + 8192], None, 64)
    scores, lengths = scores.cuda(), lengths.cuda()
    select_topk(scores, lengths, 1)
    for arguments in ((lengths, 1.0), (lengths, True), (lengths.cpu(), 1), (lengths.float(), 1)):
        with pytest.raises(DSAError):
            select_topk(scores, *arguments)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_windows_are_cut_alike_whichever_kernel_maps(backend):
    scores, table = noise(3, 20000).cuda(), torch.arange(200, dtype=torch.int32).view(2, 100).cuda()
    lengths = ints(20000, 9000, 9000).cuda()
    for options in ({"table_rows": ints(1, 2, 0).cuda()}, {"row_starts": ints(0, 50, 7).cuda()}):
        options["page_table"] = table if "table_rows" in options else table[[0, 1, 0]]
        expected = select_topk(scores, lengths, K, **options)
        assert (expected[0] >= 0).all()
        for fuse in (True, False):
            with TopKRuntime(RuntimeConfig(device="cuda", backend=backend, fuse_topk=fuse)) as each:
                found = each.select(scores, lengths, K, **options)
                assert torch.equal(found.sort().values, expected.sort().values)
                merged = each.select_context_parallel(scores, lengths, K, interleave=1, **options)
                assert torch.equal(merged, expected)
