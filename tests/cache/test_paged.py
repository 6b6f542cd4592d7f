import math
import random
import re
import struct

import pytest
import torch

from dsa_runtime import CacheFullError, DSAError, PagedKeyCache
from dsa_runtime.cache.fp8 import quantise
from dsa_runtime.config import KernelConfig
from dsa_runtime.kernels.quantise.launcher import Quantiser
from tests.indexer.cases import FP8, normal


def stored_keys(cache, sequence):
    table, lengths, _, _ = cache.windows({sequence: cache.sequences[sequence]})
    keys, scales = cache.read(table[0][(lengths - 1) // 64] * 64 + (lengths - 1) % 64)
    return keys.float().cpu(), scales.cpu()


@pytest.mark.parametrize("scale_format", ["float32", "ue8m0"])
def test_a_key_and_its_scale_lie_where_engines_read_them(device, scale_format):
    tensor = torch.full((3, 64, 1, 132), 0xAB, dtype=torch.uint8, device=device)
    keys = normal(0, 3, 128)
    keys[2] = 0
    slots = [2 * 64 + 63, -1, 5]
    cache = PagedKeyCache.wrap(tensor, scale_format=scale_format)
    cache.store(keys.to(device), torch.tensor(slots, device=device))
    expected = bytearray(b"\xab" * 3 * 8448)
    for key, slot in zip(keys.float()[::2], slots[::2], strict=True):
        scale = float(key.abs().max().clamp(min=1e-4)) / 448
        if scale_format == "ue8m0":
            scale = 2.0 ** math.ceil(math.log2(scale))
        start = slot // 64 * 8448 + slot % 64 * 128
        expected[start : start + 128] = (key / scale).to(FP8).view(torch.uint8).tolist()
        struct.pack_into("<f", expected, slot // 64 * 8448 + 8192 + slot % 64 * 4, scale)
    assert tensor.cpu().numpy().tobytes() == expected


def test_the_rotation_is_the_orthonormal_hadamard_matrix():
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(128)] for i in range(128)])
    keys = normal(0, 50, 128, dtype=torch.float32)
    values, scales = quantise(keys, Quantiser(hadamard=True))
    rotated = keys @ signs / math.sqrt(128)
    torch.testing.assert_close(scales, rotated.abs().amax(1) / 448)
    torch.testing.assert_close(values.float() * scales[:, None], rotated, rtol=1 / 16, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_kernel_stores_the_bytes_that_the_cpu_does(dtype, portable):
    spread = torch.logspace(-7, 3, 4096)[:, None] * torch.logspace(-6, 0, 130)
    padded = (normal(0, 4096, 130, dtype=torch.float32) * spread).to(dtype)
    slots = torch.randperm(4096, generator=torch.Generator().manual_seed(0))
    for hadamard in (False, True):
        for scale_format in ("float32", "ue8m0"):
            options = {"hadamard": hadamard, "scale_format": scale_format}
            expected = PagedKeyCache(64, **options)
            expected.store(padded[:, 1:129], slots)
            for keys in (padded.cuda()[:, 1:129], padded[:, 1:129].contiguous().cuda()):
                kernels = KernelConfig(portable=portable)
                cache = PagedKeyCache(64, "cuda", kernels=kernels, **options)
                cache.store(keys, slots.cuda())
                assert torch.equal(cache.data.cpu(), expected.data), options


def test_random_appends_truncations_and_frees_keep_every_key(device):
    chance, cache, held, refused = random.Random(0), PagedKeyCache(8, device), {}, 0
    for step in range(150):
        name, action = chance.choice("abcd"), chance.random()
        if action < 0.6 or name not in held:
            counts = {name: chance.randrange(100), chance.choice("ef"): chance.randrange(9)}
            keys = normal(step, sum(counts.values()), 128)
            try:
                cache.append(counts, keys.to(device))
            except CacheFullError:
                refused += 1
            else:
                for name, part in zip(counts, keys.split(list(counts.values())), strict=True):
                    held[name] = torch.cat([held.get(name, part[:0]), part])
        elif action < 0.85:
            held[name] = held[name][: chance.randint(0, len(held[name]))]
            cache.truncate(name, len(held[name]))
        else:
            del held[name]
            cache.free(name)
        assert cache.sequences == {name: len(keys) for name, keys in held.items()}
        assert cache.free_pages == 8 - sum(-(-len(keys) // 64) for keys in held.values())
        if name in held:
            values, scales = quantise(held[name], Quantiser())
            assert all(map(torch.equal, stored_keys(cache, name), (values.float(), scales)))
    assert refused


def test_a_full_cache_refuses_the_whole_append(device):
    cache = PagedKeyCache(3, device)
    cache.append("a", normal(0, 100, 128, device=device))
    before = cache.data.clone()
    with pytest.raises(CacheFullError, match="need 2 pages, and 1 of 3 are free"):
        cache.append({"a": 29, "b": 1}, normal(1, 30, 128, device=device))
    assert (cache.sequences, cache.free_pages) == ({"a": 100}, 1)
    assert torch.equal(cache.data, before)


def test_an_append_that_fails_while_storing_is_taken_back(monkeypatch):
    cache = PagedKeyCache(4)
    cache.append("a", normal(0, 60, 128))

    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(type(cache.key_format), "store", fail)
    with pytest.raises(torch.OutOfMemoryError):
        cache.append({"a": 10, "b": 10}, normal(1, 20, 128))
    assert (cache.sequences, cache.free_pages) == ({"a": 60}, 3)
    assert cache.reserve({"a": 5}).tolist() == [60, 61, 62, 63, 64]


def test_one_layer_of_a_larger_tensor_is_wrapped_in_place(device):
    layers = torch.zeros(4, 2, 64, 132, dtype=torch.uint8, device=device).view(FP8)
    keys, own = normal(0, 256, 128, device=device), PagedKeyCache(4, device)
    PagedKeyCache.wrap(layers[:, 1]).store(keys, torch.arange(256, device=device))
    own.append(0, keys)
    assert torch.equal(layers.view(torch.uint8)[:, 1].flatten(1), own.data)
    assert not layers.view(torch.uint8)[:, 0].any()


def test_a_cache_made_in_inference_mode_is_written_outside_it():
    with torch.inference_mode():
        cache = PagedKeyCache(1)
    cache.append(0, normal(0, 3, 128))
    assert torch.equal(stored_keys(cache, 0)[1], quantise(normal(0, 3, 128), Quantiser())[1])


def pages(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: PagedKeyCache(4, page_size=16), "page_size must be 64, got 16"),
        (lambda c: PagedKeyCache(4, scale_format="e8"), "scale_format must be"),
        (lambda c: PagedKeyCache(4, "gpu"), "device must be cpu, cuda or cuda:N"),
        (lambda c: PagedKeyCache(0), "pages must be from 1"),
        (lambda c: c.wrap(pages(4, 16, 132)), "page size of 64 tokens, got [4, 16, 132]"),
        (lambda c: c.wrap(pages(2, 4, 16, 132)), "page size of 64 tokens, got [2, 4, 16, 132]"),
        (lambda c: c.wrap(torch.zeros(4, 8448)), "got torch.float32"),
        (lambda c: c.wrap(pages(4, 64, 140)[..., :132]), "pages must be contiguous"),
        (lambda c: c.wrap(pages(4, 8452)[:, :8448]), "16-byte boundaries"),
        (lambda c: c.wrap(c.data).append(0, normal(0, 1, 128)), "the engine allocates its pages"),
        (lambda c: c.append(0, normal(0, 4, 64)), "[tokens, 128], got [4, 64]"),
        (lambda c: c.append(0, normal(0, 4, 128).double()), "got torch.float64"),
        (lambda c: c.append({0: 3}, normal(0, 4, 128)), "add up to 3, but keys has 4 rows"),
        (lambda c: c.append([0], normal(0, 4, 128)), "hashable"),
        (lambda c: c.reserve({0: -1}), "the count of sequence 0 must be from 0"),
        (lambda c: c.store(normal(0, 1, 128), torch.tensor([128])), "slots holds 128"),
        (lambda c: c.truncate("a", 11), "length must be from 0 to 10, got 11"),
        (lambda c: c.windows({"a": 11}), "holds 10 tokens"),
        (lambda c: c.free("b"), "no sequence 'b'"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    cache = PagedKeyCache(2)
    cache.append("a", normal(0, 10, 128))
    with pytest.raises(DSAError, match=re.escape(message)):
        call(cache)
    assert cache.sequences == {"a": 10}


def test_a_cache_that_the_host_cannot_hold_is_refused(monkeypatch):
    empty = torch.empty  # whether a real terabyte is refused depends on the kernel's overcommit
    monkeypatch.setattr(torch, "empty", lambda pages, *rest, **kw: empty(2**60, **kw))
    with pytest.raises(DSAError, match="pages=33554432 needs 283,467,841,536 bytes"):
        PagedKeyCache(2**25)
