"""Each named arithmetic, against a restatement of its engine's kernels, and on the GPU."""

import re

import numpy as np
import pytest
import torch

from dsa_runtime import DSAError, PagedKeyCache
from dsa_runtime.cache.arithmetic import ARITHMETICS
from dsa_runtime.config import KernelConfig
from tests.cache.formats import hard_keys, stored_values
from tests.indexer.cases import FP8, normal

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def hadamard(x):
    for step in (1, 2, 4, 8, 16, 32, 64):
        partner, is_high = x[:, np.arange(128) ^ step], np.arange(128) & step > 0
        x = np.where(is_high, partner - x, x + partner)
    return x * np.float32(128**-0.5)


def rounded_hadamard(x):
    return torch.from_numpy(hadamard(x)).bfloat16().float().numpy()


def e4m3(x):
    return torch.from_numpy(x).to(FP8).double().numpy()


def by_reciprocal(x):
    scale = np.abs(x).max(1, keepdims=True).clip(np.float32(1e-4)) / np.float32(448)
    return e4m3(x * (np.float32(1) / scale)) * scale


def ue8m0(x, floor=1e-4):
    scale = 2 ** np.ceil(np.log2(np.abs(x.astype(float)).max(1, keepdims=True).clip(floor) / 448))
    return e4m3(x / scale) * scale


def mxfp4(x, least_scale=2.0**-126, ties_to_zero=False):
    blocks = x.astype(float).reshape(-1, 32)
    scale = 2 ** np.ceil(np.log2((np.abs(blocks).max(1, keepdims=True) / 6).clip(least_scale)))
    codes = E2M1 if ties_to_zero else E2M1[[0, 2, 4, 6, 1, 3, 5, 7]]  # the first nearest wins
    nearest = codes[np.abs(np.abs(blocks / scale)[..., None] - codes).argmin(-1)]
    return (np.sign(blocks) * nearest * scale).reshape(x.shape)


def after(first, second):
    return lambda x: second(first(x))


KEYS_AND_QUERIES = {
    "sglang-unfused": (after(rounded_hadamard, by_reciprocal), after(rounded_hadamard, ue8m0)),
    "sglang-unfused-unrotated": (by_reciprocal, ue8m0),
    "sglang-fused": (by_reciprocal,) * 2,
    "sglang-fused-rotated": (
        after(rounded_hadamard, by_reciprocal),
        after(hadamard, by_reciprocal),
    ),
    "sglang-v4": (after(hadamard, by_reciprocal),) * 2,
    "sglang-v4-mxfp4": (lambda x: mxfp4(hadamard(x), 1e-4 / 6, ties_to_zero=True),) * 2,
    "sglang-v4.1": (lambda x: mxfp4(x, 1e-4),) * 2,
    "sglang-mxfp4-rotated": (lambda x: mxfp4(rounded_hadamard(x), 1e-4),) * 2,
    "vllm-v3.2": (ue8m0,) * 2,
    "vllm-hy4": (ue8m0, lambda x: ue8m0(x, floor=1e-10)),
    "rotated-ue8m0": (after(rounded_hadamard, ue8m0),) * 2,
    "hy4-flash": (after(hadamard, ue8m0),) * 2,
    "mxfp4": (mxfp4,) * 2,
    "bf16": (lambda x: x,) * 2,
}


def hard_vectors(dtype=torch.bfloat16):
    """Ordinary vectors, tiny ones, and ones with ties before or after the rotation."""
    ties = hard_keys(1, 128, spread=20)
    sizes = torch.logspace(-11, 2, 256)[:, None]
    ordinary = normal(0, 256, 128, dtype=torch.float32) * sizes
    unrotated = torch.from_numpy(hadamard(hard_keys(2, 128, spread=0).numpy()))
    return torch.cat([ordinary, ties.clamp(-6e4, 6e4), unrotated]).to(dtype)


def quantised_queries(cache, vectors, kernels=None):
    queries = vectors.view(-1, 16, 128)
    values = torch.empty_like(queries, dtype=cache.key_format.query_dtype)
    weights = torch.ones(queries.shape[:2], device=queries.device)
    into = values, torch.empty_like(weights)
    how = cache.quantisation, kernels or KernelConfig()
    cache.key_format.quantise_queries(queries, weights, into, *how)
    return into


@pytest.mark.parametrize("name", ARITHMETICS)
def test_keys_and_queries_are_quantised_as_the_engine_does(device, name):
    vectors, cache = hard_vectors(), PagedKeyCache(8, device, arithmetic=name)
    cache.append(0, vectors.to(device))
    keys = stored_values(cache, torch.arange(512, device=device))
    values, scales = quantised_queries(cache, vectors.to(device))
    queries = (values.double() * scales.double()[..., None]).view(-1, 128)
    for found, restated in zip((keys, queries), KEYS_AND_QUERIES[name], strict=True):
        np.testing.assert_array_equal(found.cpu().numpy(), restated(vectors.float().numpy()))


def test_the_vectors_tell_every_two_arithmetics_apart():
    vectors = hard_vectors().float().numpy()
    results = {b"".join(f(vectors).tobytes() for f in both) for both in KEYS_AND_QUERIES.values()}
    assert len(results) == len(ARITHMETICS)


def test_multiplying_by_the_reciprocal_is_not_dividing():
    plain, sglang = PagedKeyCache(8), PagedKeyCache(8, arithmetic="sglang-fused")
    for cache in (plain, sglang):
        cache.append(0, hard_vectors())
    (values, scales), (theirs, their_scales) = (c.read(torch.arange(512)) for c in (plain, sglang))
    assert torch.equal(scales, their_scales)
    assert not torch.equal(values.float(), theirs.float())


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_kernels_give_the_bytes_that_the_cpu_does(dtype, portable):
    vectors, kernels = hard_vectors(dtype), KernelConfig(portable=portable)
    if dtype == torch.float16:
        vectors = vectors.clamp(-1e3, 1e3)  # the rotation must not overflow
    for name in ARITHMETICS:
        results = []
        for device in ("cpu", "cuda"):
            cache = PagedKeyCache(8, device, arithmetic=name, kernels=kernels)
            cache.append(0, vectors.to(device))
            tensors = cache.data, *quantised_queries(cache, vectors.to(device), kernels)
            results.append([each.cpu().view(torch.uint8) for each in tensors])
        assert all(map(torch.equal, *results)), name


def test_other_options_beside_an_arithmetic():
    def chosen(**options):
        return PagedKeyCache(1, **options).quantisation

    assert chosen(arithmetic="SGLang_Unfused", hadamard=False) == chosen(
        arithmetic="sglang-unfused-unrotated", key_format="fp8", scale_format="float32"
    )
    on_sm100 = chosen(arithmetic="vllm-v3.2", scale_format="ue8m0-bytes")
    assert on_sm100 == chosen(scale_format="ue8m0-bytes")
    pages = torch.zeros(1, 64, 68, dtype=torch.uint8)
    assert PagedKeyCache.wrap(pages, arithmetic="sglang-v4.1").key_format.name == "mxfp4"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arithmetic": "sglang-fuse"}, "did you mean 'sglang-fused'?"),
        ({"arithmetic": ["vllm-v3.2"]}, "arithmetic must be one of sglang-unfused, "),
        ({"arithmetic": "sglang-v4", "key_format": "mxfp4"}, "has key_format='fp8', but"),
        ({"arithmetic": "vllm-hy4", "scale_format": "float32"}, "has scale_format='ue8m0', but"),
        ({"arithmetic": "sglang-v4", "scale_format": "ue8m0-bytes"}, "pass only one of the two"),
    ],
)
def test_options_that_contradict_are_refused(options, message):
    with pytest.raises(DSAError, match=re.escape(message)):
        PagedKeyCache(1, **options)
