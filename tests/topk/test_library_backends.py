"""Every backend on a GPU, with its real library."""

import pytest
import torch

from dsa_runtime import DSAError, RuntimeConfig, select_topk
from dsa_runtime.reference import reference_topk
from dsa_runtime.topk.backends.torch_topk import TorchBackend
from dsa_runtime.topk.registry import backend_class
from tests.selection_checks import ints, noise, seeded
from tests.service.job import Job
from tests.topk.backend_checks import assert_same_sets, mappings, on, problem, tie_free, usable

pytestmark = pytest.mark.gpu

K = 2048
NAMES = ["native", "torch", "flashinfer", "sgl-kernel"]
REPEATING = {"flashinfer_deterministic": True}


def select(backend, scores, lengths, k=K, **options):
    call = on("cuda", {"scores": scores, "lengths": lengths, **options})
    return select_topk(k=k, backend=backend, **call).cpu()


@pytest.mark.parametrize("starts", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_the_references_set_mapped_or_not_and_fused_or_not(name, starts):
    fused, unfused = usable(name, "cuda"), usable(name, "cuda", fuse_topk=False)
    scores, lengths, row_starts = problem(K, starts)
    forced = {"keep_first": 16, "keep_last": 1024}
    for options in ({}, forced, *mappings(*scores.shape).values()):
        expected = reference_topk(scores, lengths, K, row_starts, **options)
        for backend in (fused, unfused):
            found = select(backend, scores, lengths, row_starts=row_starts, **options)
            assert_same_sets(found, expected)


@pytest.mark.parametrize("name", ["flashinfer", "sgl-kernel"])
def test_mapping_is_done_by_the_librarys_own_kernel(name, monkeypatch):
    backend = usable(name, "cuda")
    monkeypatch.delattr("dsa_runtime.topk.library.map_positions")
    for starts in (False, True):
        scores, lengths, row_starts = problem(K, starts)
        for options in mappings(*scores.shape).values():
            found = select(backend, scores, lengths, row_starts=row_starts, **options)
            assert_same_sets(found, reference_topk(scores, lengths, K, row_starts, **options))


@pytest.mark.parametrize("name", NAMES)
def test_every_declared_dtype_and_the_ends_of_k(name):
    backend = usable(name, "cuda")
    able = backend.capabilities
    for dtype in able.dtypes:
        for k in {able.k[0], able.k[-1], *{100, 512}.intersection(able.k)}:
            scores = noise(20, 40001).to(dtype).cuda()[:, 1:]
            out = torch.empty(k, 20, dtype=torch.int32, device="cuda").T
            found = select_topk(scores, None, k, backend=backend, out=out).long()
            assert found.sort().values.diff().ne(0).all()
            taken = scores.gather(1, found).sort(descending=True).values
            assert torch.equal(taken, scores.topk(k).values), (dtype, k)


@pytest.mark.parametrize("name", NAMES[1:])
def test_windows_that_leave_the_row_or_the_table_are_cut(name):
    backend, scores = usable(name, "cuda"), tie_free(4, 6400)
    starts, table = ints(0, 100, 7000, 0), torch.arange(80, dtype=torch.int32).view(1, 80)
    lengths = torch.tensor([2**40, 6400, 5, 3000])
    found = select(backend, scores, lengths, row_starts=starts)
    assert_same_sets(found, reference_topk(scores, ints(6400, 6300, 0, 3000), K, starts))
    found = select(backend, scores, lengths, page_table=table, table_rows=ints(0, 1, 0, -1))
    assert_same_sets(found, reference_topk(scores, ints(5120, 0, 5, 0), K))


@pytest.mark.parametrize("cols", [9000, 70000])
@pytest.mark.parametrize("name", NAMES)
def test_windows_of_special_values_give_k_positions_inside_them(name, cols):
    scores = tie_free(4, cols)
    scores[0], scores[1], scores[2, 100:], scores[3] = -torch.inf, torch.nan, -torch.inf, 0
    lengths, starts = ints(*[cols // 2] * 4), ints(1, 2, 3, 4)
    found = select(usable(name, "cuda"), scores, lengths, row_starts=starts)
    assert [len(set(row) & set(range(cols // 2))) for row in found.tolist()] == [K] * 4


@pytest.mark.parametrize("starts", [False, True])
def test_flashinfer_without_the_arguments_that_early_releases_lack(starts):
    backend = usable("flashinfer", "cuda")
    backend._has_pages = False
    scores, lengths, row_starts = problem(K, starts)
    for options in mappings(*scores.shape).values():
        found = select(backend, scores, lengths, row_starts=row_starts, **options)
        assert_same_sets(found, reference_topk(scores, lengths, K, row_starts, **options))


@pytest.mark.parametrize("tie_break", ["small", "large"])
@pytest.mark.parametrize("cols", [8192, 65536])
def test_flashinfer_takes_the_tied_positions_it_should(tie_break, cols):
    scores = torch.randint(4, (6, cols), generator=seeded(0)).float()
    lengths, starts = ints(*[cols - 9] * 6), ints(0, 1, 2, 3, 8, 9)
    by_setting = usable("flashinfer", "cuda", flashinfer_tie_break=tie_break)
    repeating = usable("flashinfer", "cuda", **REPEATING)
    for options in ({}, *mappings(6, cols).values()):
        expected = reference_topk(scores, lengths, K, starts, tie_break, **options)
        options = {**options, "row_starts": starts}
        assert_same_sets(select(by_setting, scores, lengths, **options), expected)
        assert torch.equal(
            select(repeating, scores, lengths, tie_break=tie_break, **options), expected
        )


@pytest.mark.parametrize("name", NAMES)
def test_exactness_and_repetition_are_as_declared(name):
    backend = usable(name, "cuda", **REPEATING)
    crowded = 1 + torch.rand(16, 131072, generator=seeded(0)).cuda() / 100
    found = select_topk(crowded, None, K, backend=backend).long()
    taken = crowded.gather(1, found).sort(descending=True).values
    assert torch.equal(taken, crowded.topk(K).values) == backend.capabilities.exact
    if backend.capabilities.repeats:
        for scores in (crowded, crowded.bfloat16().float(), noise(16, 131072).cuda().round()):
            first, *others = (select_topk(scores, None, K, backend=backend) for _ in range(10))
            assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("kind", [None, "paged", "ragged", "shared"])
@pytest.mark.parametrize("name", NAMES)
def test_a_graph_replays_with_fresh_scores_and_lengths(name, kind):
    backend, rows, cols = usable(name, "cuda"), 4, 40000
    options = mappings(rows, cols).get(kind, {})
    call = on("cuda", {"scores": tie_free(rows, cols), "lengths": ints(5, 5, 5, 5), **options})
    call["row_starts"] = ints(0, 1, 2, 3).cuda()
    select_topk(k=K, backend=backend, **call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = select_topk(k=K, backend=backend, **call)
    for seed, lengths in enumerate([(39000, 9000, 2049, 30000), (3, 0, -1, 2048), (39997,) * 4]):
        scores = tie_free(rows, cols, seed + 1)
        call["scores"].copy_(scores)
        call["lengths"].copy_(ints(*lengths))
        graph.replay()
        assert_same_sets(out, reference_topk(scores, lengths, K, ints(0, 1, 2, 3), **options))


@pytest.mark.parametrize("name", NAMES)
def test_it_serves_under_tp_4_dp_2(name):
    try:
        backend_class(name).load()
    except RuntimeError as error:
        pytest.skip(str(error))
    scores, lengths, row_starts = problem(K, True)
    with Job(4, f"--tp 4 --dp 2 --device cuda --dsa-topk-backend {name}") as job:
        client = job.wait_ready().client
        assert f"backend {name}" in job.log
        for group, options in enumerate([{}, mappings(*scores.shape)["paged"]]):
            options = {**options, "row_starts": row_starts}
            found = client.topk(scores, lengths, K, group=group, verify=True, **options)
            assert_same_sets(found, reference_topk(scores, lengths, K, **options))


def test_start_up_finds_a_library_that_fails_only_on_long_rows():
    class ShortRowsOnly(TorchBackend):
        def positions(self, windows):
            if windows.scores.shape[1] > 8192:
                raise RuntimeError("too much shared memory")
            return super().positions(windows)

    with pytest.raises(DSAError, match=r"row of \d+ scores .*too much shared memory"):
        ShortRowsOnly(RuntimeConfig()).prepare(torch.device("cuda"))
