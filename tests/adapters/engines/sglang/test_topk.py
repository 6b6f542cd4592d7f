"""The plug-in and our copy of the interface against SGLang's real modules, on the CPU."""

import dataclasses
import importlib.util
import inspect
import os
import sys

import pytest
import torch
import torch.distributed as dist

import dsa_runtime
from bench.engines.launching import advertise_entry_points
from tests.adapters.engines.installed import (
    let_torchvision_import,
    skip_without,
)
from tests.adapters.sglang_steps import STEPS, step
from tests.ranks import run_ranks
from tests.topk.backend_checks import assert_same_sets

K = 40
needs_dependencies = pytest.mark.skipif(
    importlib.util.find_spec("compressed_tensors") is None,
    reason="needs SGLang's dependencies: make test-engines",
)


def transform(sglang, case, backend="sgl-kernel", **options):
    method = sglang.TopkTransformMethod[case.method]
    call = {**case.call, "topk_transform_method": method, **options}
    return sglang.DSATopKBackend(backend).topk_transform(**call)


@pytest.mark.parametrize("name", STEPS)
def test_every_step_is_ours(sglang, load_sglang_plugins, monkeypatch, caplog, name):
    case = step(name, K)
    stock = transform(sglang, case, "torch", force_unfused_topk=True)
    ours = dsa_runtime.DSATopKBackend.TORCH.topk_func(
        case.call["logits"], case.call["lengths"], K, case.call["row_starts"]
    )
    assert torch.equal(ours, stock), "our torch backend has SGLang's order"
    load_sglang_plugins()
    assert "loaded, with sync" in caplog.text
    assert torch.equal(transform(sglang, case), case.mapped)
    assert torch.equal(transform(sglang, case, force_unfused_topk=True), case.positions)
    assert_same_sets(stock, case.positions)
    monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", "0")
    assert torch.equal(transform(sglang, case), case.positions)


@needs_dependencies
def test_sglangs_own_metadata_reaches_us_and_ours_matches_it(sglang, load_sglang_plugins):
    from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata as Theirs

    ours = dsa_runtime.DSAIndexerMetadata
    names = [[each.name for each in dataclasses.fields(kind)] for kind in (Theirs, ours)]
    assert [*names[0], "config"] == names[1]
    for name, method in inspect.getmembers(Theirs, inspect.isfunction):
        if not name.startswith("_"):
            parameters = inspect.signature(getattr(ours, name)).parameters
            assert list(inspect.signature(method).parameters) == list(parameters)
    load_sglang_plugins()
    for name in ("decode-paged", "prefill-paged", "prefill-ragged"):
        case = step(name, K)
        tables, logits, starts = (
            case.call[key] for key in ("attn_metadata", "logits", "row_starts")
        )
        tables.dsa_seqlens_expanded, tables.topk_indices_offset = case.call["lengths"], starts
        for kind in (Theirs, ours):
            metadata = kind(tables, sglang.TopkTransformMethod[case.method])
            assert torch.equal(metadata.topk_transform(logits, K, ks=starts), case.mapped)


def test_flashinfers_tie_break_is_kept(sglang, load_sglang_plugins, monkeypatch):
    monkeypatch.setenv("SGLANG_DSA_TOPK_FLASHINFER_TIE_BREAK", "large")
    load_sglang_plugins()
    call = (torch.ones(1, 4), torch.tensor([4]), 2)
    assert sglang.DSATopKBackend.FLASHINFER.topk_func(*call).tolist() == [[2, 3]]
    assert sglang.DSATopKBackend.SGL_KERNEL.topk_func(*call).tolist() == [[0, 1]]


def test_it_is_inert_until_switched_on(sglang, load_sglang_plugins, monkeypatch):
    monkeypatch.delenv("DSA_RUNTIME_PLUGIN")
    before = dict(vars(sglang.DSATopKBackend))
    load_sglang_plugins()
    assert dict(vars(sglang.DSATopKBackend)) == before


def test_a_misspelt_switch_stops_start_up(load_sglang_plugins):
    with pytest.raises(SystemExit, match="did you mean 'true'"):
        load_sglang_plugins(plugin="ture")


@pytest.mark.parametrize("switch", ["1", "strict"])
@pytest.mark.parametrize("change", ["renamed", "new argument"])
def test_a_top_k_that_does_not_fit_is_left_alone_and_stops_only_strict(
    sglang, load_sglang_plugins, monkeypatch, caplog, change, switch
):
    def newer(self, score, lengths, topk, row_starts, mask): ...

    stock = sglang.DSATopKBackend.topk_transform
    if change == "renamed":
        monkeypatch.delattr(sglang.DSATopKBackend, "topk_func")
    else:
        monkeypatch.setattr(sglang.DSATopKBackend, "topk_func", newer)
    if switch == "strict":
        with pytest.raises(SystemExit, match=r"cannot attach to sglang.*topk_func.*unset DSA_RUN"):
            load_sglang_plugins(plugin=switch)
    else:
        load_sglang_plugins(plugin=switch)
    assert "SGLang scores and selects, because" in caplog.text
    assert sglang.DSATopKBackend.topk_transform is stock


def broadcast_in_sglang(rank, folder):
    os.environ.update(DSA_RUNTIME_PLUGIN="1", SGLANG_DSA_TOPK_BROADCAST="1")
    sys.path.insert(0, folder)
    let_torchvision_import()
    from sglang.srt.distributed.parallel_state import init_model_parallel_group
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import get_parallel

    load_plugins()
    from sglang.srt.layers.attention.dsa.dsa_indexer import _broadcast_indexer_topk_from_rank0

    dist.init_process_group("gloo")
    group = init_model_parallel_group([[0], [1, 2]], 0, "gloo", False, False, False)
    group.broadcast = None  # SGLang's own way must go unused
    with get_parallel().override(attn_tp_group=group):
        steps = (torch.full((rows, 8), 10 * rank + rows).int()[:, ::2] for rows in (1, 3))
        return [_broadcast_indexer_topk_from_rank0(each).unique().tolist() for each in steps]


@needs_dependencies
def test_the_broadcast_is_ours_on_sglangs_group(tmp_path):
    skip_without("sglang")
    found = run_ranks(3, broadcast_in_sglang, advertise_entry_points(tmp_path), seconds=280)
    assert found == [[[1], [3]], [[11], [13]], [[11], [13]]]
