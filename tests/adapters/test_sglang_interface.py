import dataclasses
from types import SimpleNamespace

import pytest
import torch

from dsa_runtime import (
    DSAError,
    DSAIndexerMetadata,
    DSATopKBackend,
    RuntimeConfig,
    TopkTransformMethod,
)
from tests.adapters.sglang_steps import STEPS, step
from tests.selection_checks import ints
from tests.topk.backend_checks import assert_same_sets

K = 40
PAGED, RAGGED = TopkTransformMethod


def transform(backend, case, **options):
    method = TopkTransformMethod[case.method]
    return backend.topk_transform(**{**case.call, "topk_transform_method": method, **options})


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("backend", [DSATopKBackend.NATIVE, DSATopKBackend.TORCH])
def test_every_step_maps_unless_fusion_is_off(backend, name, device):
    case = step(name, K, device)
    assert_same_sets(transform(backend, case), case.mapped)
    assert_same_sets(transform(backend, case, force_unfused_topk=True), case.positions)
    unfused = RuntimeConfig(fuse_topk=False)
    assert_same_sets(transform(backend, case, config=unfused), case.positions)
    call = case.call
    found = backend.topk_func(call["logits"], call["lengths"], K, call["row_starts"])
    assert_same_sets(found, case.positions)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("kept", [("page_table_1",), ("real_page_table", "page_size")])
def test_either_page_table_is_enough(name, kept):
    case = step(name, K)
    metadata = SimpleNamespace(**{key: getattr(case.call["attn_metadata"], key) for key in kept})
    assert torch.equal(transform(DSATopKBackend.NATIVE, case, attn_metadata=metadata), case.mapped)


def test_names():
    assert DSATopKBackend("SGL_Kernel") is DSATopKBackend.SGL_KERNEL
    for member in DSATopKBackend:
        claims = [
            other for other in DSATopKBackend if getattr(member, f"is_{other.name.lower()}")()
        ]
        assert claims == [member]
    with pytest.raises(ValueError, match="did you mean 'flashinfer'"):
        DSATopKBackend("flashinfr")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("prefill-ragged", {"topk_indices_offset": None}, "needs topk_indices_offset"),
        ("decode-paged", {"attn_metadata": None}, "needs attn_metadata with real_page_table"),
        ("decode-paged", {"topk_transform_method": "paged"}, "must be PAGED or RAGGED"),
        ("some-requests-paged", {"batch_idx_list": [0, 1, 2]}, "3 entries, for 6 rows of 2"),
        ("decode-paged", {"config": RuntimeConfig(fuse_topk="false")}, "must be True or False"),
        ("decode-paged", {"config": {}}, "must be a RuntimeConfig, got dict"),
    ],
)
def test_what_is_lacking_or_wrong_is_named(name, change, message):
    with pytest.raises(DSAError, match=message):
        transform(DSATopKBackend.NATIVE, step(name, K), **change)


def test_metadata_selects_for_a_whole_pass_and_for_chunks():
    whole, chunk, ragged = (step(n, K) for n in ("prefill-paged", "chunk-paged", "prefill-ragged"))
    logits, starts, tables = (whole.call[key] for key in ("logits", "row_starts", "attn_metadata"))
    tables.dsa_seqlens_expanded, tables.topk_indices_offset = whole.call["lengths"], starts
    metadata = DSAIndexerMetadata(tables, PAGED)
    assert torch.equal(metadata.topk_transform(logits, K, ks=starts), whole.mapped)
    part = {"ks": starts[3:], "ke_offset": chunk.call["lengths"]}
    rows = {"cu_seqlens_q": ints(*[1] * 6), "batch_idx_list": chunk.call["batch_idx_list"]}
    found = metadata.topk_transform(chunk.call["logits"], K, **part, **rows)
    assert torch.equal(found, chunk.mapped)

    metadata = DSAIndexerMetadata(tables, RAGGED)
    assert torch.equal(metadata.topk_transform(logits, K, ks=starts), ragged.mapped)
    found = metadata.topk_transform(logits[3:], K, **part, topk_indices_offset_override=starts[3:])
    assert torch.equal(found, ragged.mapped[3:])
    found = metadata.topk_transform(logits, K, ks=starts, cu_seqlens_q=ints(3, 2, 4))
    assert (found - whole.positions)[:, 0].tolist() == [0, 0, 0, 3, 3, 5, 5, 5, 5]

    for change in ({"force_unfused_topk": True}, {"config": RuntimeConfig(fuse_topk=False)}):
        unfused = dataclasses.replace(metadata, **change)
        assert torch.equal(unfused.topk_transform(logits, K, ks=starts), whole.positions)
    with pytest.raises(dataclasses.FrozenInstanceError):
        metadata.topk_backend = DSATopKBackend.TORCH
