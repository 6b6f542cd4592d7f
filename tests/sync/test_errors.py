"""A call that fails or differs on one rank is named on the others, and the group goes on."""

import contextlib

import pytest
import torch

from dsa_runtime import (
    DivergenceError,
    DSAError,
    PeerError,
    RuntimeConfig,
    TopKRuntime,
    register_backend,
    select_topk,
)
from dsa_runtime.errors import ArgumentError
from dsa_runtime.topk.backends.native import NativeBackend
from tests.ranks import run_ranks
from tests.sync.inputs import assert_reference, batch, page_table

SCORES, LENGTHS = batch(0, 5, 200)
K = 16


class OutOfMemory(NativeBackend):
    def select(self, request, out):
        raise torch.OutOfMemoryError("no room for the scratch buffer")


def _goes_on(runtime):
    assert_reference(runtime.select(SCORES, LENGTHS, K), SCORES, LENGTHS, K)
    runtime.check()


def _error_on_one_rank(rank, sync, culprit, check_calls):
    config = RuntimeConfig(tp=3, sync=sync, check_calls=check_calls, device="cpu")
    with TopKRuntime(config) as runtime:
        guilty = rank == culprit
        with pytest.raises(ArgumentError if guilty else PeerError, match=r"lengths\[0\] = 700"):
            runtime.select(SCORES, LENGTHS + 500 * guilty, K)
        _goes_on(runtime)
        with pytest.raises(torch.OutOfMemoryError if guilty else PeerError) as caught:
            runtime.select(SCORES, LENGTHS, K, backend=OutOfMemory(config) if guilty else None)
        assert "no room" in str(caught.value)
        assert guilty or f"rank {culprit}" in str(caught.value)
        _goes_on(runtime)


@pytest.mark.parametrize(
    ("sync", "culprit", "check_calls"),
    [
        ("broadcast", 0, False),
        ("sharded", 2, False),
        ("broadcast", 0, True),
        ("replicated", 1, True),
    ],
)
def test_an_error_on_one_rank_reaches_the_others(sync, culprit, check_calls):
    run_ranks(3, _error_on_one_rank, sync, culprit, check_calls)


def _errors_that_spoil_nothing(rank):
    with TopKRuntime(RuntimeConfig(tp=2, device="cpu")) as runtime:
        with pytest.raises(ArgumentError, match="k must be from 1"):  # no rank can join
            runtime.select(SCORES, LENGTHS, 0)
        _goes_on(runtime)
        with pytest.raises(ArgumentError, match="page_table must be int32"):  # every rank joins
            runtime.select(SCORES, LENGTHS, K, page_table=page_table(0, 5, 200).float())
        _goes_on(runtime)
        if rank:  # a follower's own mistake
            with pytest.raises(ArgumentError, match="out must be int32"):
                runtime.select(SCORES, LENGTHS, K, out=torch.empty(5, K))
        else:
            _goes_on(runtime)
        _goes_on(runtime)


def test_shared_mistakes_and_a_followers_own_leave_no_stale_error():
    run_ranks(2, _errors_that_spoil_nothing)


def _leader_cannot_join(rank):
    with TopKRuntime(RuntimeConfig(tp=2, device="cpu")) as runtime:
        if rank == 0:
            with pytest.raises(ArgumentError):
                runtime.select(SCORES, LENGTHS, 16.0)
        else:
            with pytest.raises(PeerError, match=r"rank 0 did not join.*k must be an int"):
                runtime.select(SCORES, LENGTHS, K)
            return
        _goes_on(runtime)


def test_a_follower_is_told_when_it_got_the_leaders_next_result():
    run_ranks(2, _leader_cannot_join)


def _not_relayed(rank):
    with TopKRuntime(RuntimeConfig(tp=2, device="cpu"), relay_errors=False) as runtime:
        if rank:
            assert runtime.select(None, None, K, rows=5).unique().tolist() == [-1]
        else:
            with pytest.raises(ArgumentError, match="float64"):
                runtime.select(SCORES.double(), LENGTHS, K)
        _goes_on(runtime)


def test_without_relaying_the_followers_get_empty_rows():
    run_ranks(2, _not_relayed)


def _different_calls(rank):
    with TopKRuntime(RuntimeConfig(tp=3, check_calls=True, device="cpu")) as runtime:
        rows, messages = 4 if rank == 2 else 5, []
        for call in (
            lambda: runtime.select(SCORES[:rows], LENGTHS[:rows], K),
            lambda: runtime.broadcast(torch.zeros(rows, K, dtype=torch.int32)),
            lambda: runtime.broadcast(SCORES) if rank else runtime.select(SCORES, LENGTHS, K),
            lambda: runtime.select(SCORES[:0] if rank else SCORES, None, K),
        ):
            with pytest.raises(PeerError) as caught:
                call()
            messages.append(str(caught.value))
            _goes_on(runtime)
        return messages


def test_check_calls_names_the_call_and_the_shapes_on_every_rank():
    first, *others = run_ranks(3, _different_calls)
    assert others == [first, first]
    assert "ranks 0, 1 called select(rows=5, k=16); rank 2 called select(rows=4, k=16)" in first[0]
    assert "rank 2 called broadcast(shape=[4, 16]" in first[1]
    assert "rank 0 called select(rows=5, k=16); ranks 1, 2 called broadcast" in first[2]
    assert "ranks 1, 2 called select(rows=0, k=16)" in first[3]


def _bad_slices(rank):
    with TopKRuntime(RuntimeConfig(tp=2, device="cpu")) as runtime:
        mine = SCORES[:, 100 * rank :][:, :100]
        with pytest.raises(ArgumentError, match=r"the ranks hold \[0, 100\), \[90, 190\)"):
            runtime.select_context_parallel(mine, LENGTHS, K, first_column=90 * rank)
        with pytest.raises(ArgumentError, match=r"lengths\[0\] = 201 .* 200 columns"):
            runtime.select_context_parallel(mine, LENGTHS + 1, K, first_column=100 * rank)
        with pytest.raises(ArgumentError if rank else PeerError, match="first_column must be"):
            runtime.select_context_parallel(mine, LENGTHS, K, first_column=-rank)
        _goes_on(runtime)


def test_slices_that_do_not_make_up_the_row_are_refused():
    run_ranks(2, _bad_slices)


def _unreliable_backends(rank):
    register_backend("promises-nothing", select_topk)
    with TopKRuntime(RuntimeConfig(tp=2, sync="replicated", device="cpu")) as runtime:
        with pytest.raises(ArgumentError, match="does not repeat its bytes"):
            runtime.select(SCORES, LENGTHS, K, backend="promises_nothing")
        config = RuntimeConfig(decode_backend="promises-nothing")
        with TopKRuntime(config, runtime.group) as other:
            with pytest.raises(ArgumentError, match="is not exact"):
                other.select_context_parallel(SCORES, LENGTHS, K, interleave=1, phase="decode")
            _goes_on(other)


def test_a_call_cannot_rely_on_what_its_backend_does_not_promise():
    run_ranks(2, _unreliable_backends)


def _audits(rank):
    config = RuntimeConfig(tp=3, sync="replicated", audit=True, device="cpu")
    with TopKRuntime(config) as runtime:
        for _ in range(2):  # the ranks' own page tables are no divergence
            runtime.select(SCORES, LENGTHS, K, page_table=page_table(rank, 5, 200))
        assert runtime.audit() == 2
        runtime.select(SCORES, LENGTHS, K, tie_break="large" if rank == 0 else "small")
        _goes_on(runtime)
        with pytest.raises(DivergenceError, match="rank 0 diverged from ranks 1, 2") as caught:
            runtime.audit()
        assert caught.value.ranks == (0,)
        for _ in range(1 + (rank == 2)):
            _goes_on(runtime)
        with pytest.raises(DivergenceError, match="rank 2: 2 calls"):
            runtime.audit()
        assert runtime.audit() == 0
        with TopKRuntime(RuntimeConfig(sync="replicated", audit_every=3), runtime.group) as other:
            for _ in range(4):
                _goes_on(other)
            other.select(SCORES.flip(0) if rank == 1 else SCORES, None, K)
            with pytest.raises(DivergenceError, match="rank 1 diverged"):
                _goes_on(other)


def test_the_audit_reports_the_ranks_that_differ():
    run_ranks(3, _audits)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.select(None, None, K), "pass rows"),
        (lambda r: r.select(None, None, K, rows=2), "scores must be a tensor, got NoneType"),
        (lambda r: r.select(SCORES, None, K, rows=4), r"shape \[4, cols\], got \[5, 200\]"),
        (lambda r: r.select(SCORES, None, K, rows=-1), "rows must be from 0"),
        (lambda r: r.select(SCORES[0], None, K), r"got \[200\]"),
        (lambda r: r.select(SCORES.to("meta"), None, K), "scores is on meta"),
        (lambda r: r.select(SCORES, None, K, phase="warmup"), "phase must be"),
        (lambda r: r.select(SCORES, None, K, backend="nothing"), "nothing"),
        (lambda r: r.broadcast([1, 2]), "indices must be a tensor"),
        (lambda r: r.own_rows(2.0), "rows must be an int"),
        (lambda r: r.audit(), "audit=True"),
        (lambda r: r.select_context_parallel(SCORES, LENGTHS, K), "either first_column"),
        (lambda r: r.select_context_parallel(SCORES, None, K, interleave=1), "lengths is needed"),
        (lambda r: r.select_context_parallel(SCORES, LENGTHS, K, interleave=0), "interleave must"),
        (lambda r: r.select_context_parallel(SCORES, LENGTHS + 1, K, interleave=8), "201 keys"),
        (lambda r: (r.close(), r.select(SCORES, None, K)), "closed"),
    ],
)
def test_a_wrong_call_is_refused_by_name(call, message):
    with (
        TopKRuntime(RuntimeConfig(device="cpu")) as runtime,
        pytest.raises(DSAError, match=message),
    ):
        call(runtime)


def _audits_after_an_error(rank, sync, culprit, every):
    def failing(runtime, call):
        with contextlib.suppress(ArgumentError, PeerError):
            call(LENGTHS + 500 * (rank == culprit), torch.empty(5, K) if rank == culprit else None)
        _goes_on(runtime)

    config = RuntimeConfig(tp=2, sync=sync, audit=True, audit_every=every, device="cpu", timeout=20)
    with TopKRuntime(config) as runtime:
        half = SCORES[:, rank::2].contiguous()
        calls = (
            lambda lengths, _: runtime.select(SCORES, lengths, K),
            lambda _, out: runtime.select(SCORES, LENGTHS, K, out=out),
            lambda n, _: runtime.select_context_parallel(half, n, K, interleave=1),
        )
        for call in calls:
            _goes_on(runtime)
            failing(runtime, call)
        counted = runtime.audit()
        if sync == "replicated" and not every:  # what truly differs is still found
            runtime.select(SCORES.flip(0) if rank else SCORES, None, K)
            failing(runtime, calls[0])
            with pytest.raises(DivergenceError, match="rank 1 diverged"):
                runtime.audit()
        return counted


@pytest.mark.parametrize(
    ("sync", "culprit", "every", "counted"),
    [
        ("broadcast", 0, 0, 6),
        ("broadcast", 1, 0, 7),  # a follower does not read lengths
        ("sharded", 1, 2, 1),
        ("replicated", 1, 0, 6),
        ("replicated", 0, 2, 1),
    ],
)
def test_a_call_that_failed_on_one_rank_is_no_divergence(sync, culprit, every, counted):
    assert run_ranks(2, _audits_after_an_error, sync, culprit, every) == [counted] * 2
