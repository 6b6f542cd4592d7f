"""The bytes of each key format. tests/adapters/engines compares them with the engines' own."""

import math
import re
from fractions import Fraction

import pytest
import torch

from dsa_runtime import DSAError, PagedKeyCache
from dsa_runtime.config import KernelConfig
from tests.cache.formats import each_format, hard_keys, stored_values
from tests.indexer.cases import FP8, normal

E2M1 = [Fraction(halves, 2) for halves in (0, 1, 2, 3, 4, 6, 8, 12)]
SLOTS = [2 * 64 + 63, -1, 5, *range(64, 84)]


def mxfp4_block(values):
    """A block's codes and its scale byte, in exact arithmetic."""
    amax = Fraction(max(map(abs, values)))
    byte = next(byte for byte in range(1, 255) if amax <= 6 * Fraction(2) ** (byte - 127))
    codes = []
    for value in values:
        size = abs(Fraction(value)) / Fraction(2) ** (byte - 127)
        *_, code = min((abs(E2M1[code] - size), code % 2, code) for code in range(8))
        codes.append(code + 8 * (math.copysign(1, value) < 0))
    return codes, byte


def test_mxfp4_lies_where_engines_read_it(device):
    tensor = torch.full((3, 64, 1, 68), 0xAB, dtype=torch.uint8, device=device)
    keys = hard_keys(0, len(SLOTS))
    keys[0, :32], keys[2, :32] = keys[0, :32].sign() * 3e38, torch.arange(32) * 2.0**-131
    keys[3, 0], keys[4, 0] = 6 * 2.0**110, (6 + 2.0**-21) * 2.0**110
    cache = PagedKeyCache.wrap(tensor, key_format="mxfp4")
    cache.store(keys.to(device), torch.tensor(SLOTS, device=device))
    expected = bytearray(b"\xab" * 3 * 4352)
    for key, slot in zip(keys, SLOTS, strict=True):
        for block, values in enumerate(key.view(4, 32).tolist() if slot >= 0 else []):
            (codes, byte), page = mxfp4_block(values), slot // 64 * 4352
            start = page + slot % 64 * 64 + 16 * block
            expected[start : start + 16] = [codes[i] + 16 * codes[i + 1] for i in range(0, 32, 2)]
            expected[page + 4096 + slot % 64 * 4 + block] = byte
    assert tensor.cpu().numpy().tobytes() == expected


def test_every_mxfp4_code_and_scale_reads_back(device):
    page = torch.cat([torch.arange(4096) % 256, torch.arange(256)]).byte()[None].to(device)
    values, scales = PagedKeyCache.wrap(page, key_format="mxfp4").read(torch.arange(64).to(device))
    table = [float(sign * size) for sign in (1, -1) for size in E2M1]
    assert values.float().flatten()[:512].tolist() == [
        table[code] for byte in range(256) for code in (byte % 16, byte // 16)
    ]
    assert scales.flatten()[:255].tolist() == [2.0 ** (byte - 127) for byte in range(255)]
    assert scales[-1, -1].isnan()


def test_scale_bytes_are_the_exponent_of_a_rounded_scale(device):
    keys, slots = hard_keys(1, 64).to(device), torch.arange(64, device=device)
    floats = PagedKeyCache(1, device, scale_format="ue8m0")
    exponents = PagedKeyCache.wrap(torch.empty_like(floats.data), scale_format="ue8m0-bytes")
    for cache in (floats, exponents):
        cache.store(keys, slots)
    scales = floats.read(slots)[1].tolist()
    assert exponents.data[0, 8192:].tolist() == [127 + math.log2(s) for s in scales for _ in "four"]
    assert torch.equal(exponents.data[0, :8192], floats.data[0, :8192])
    assert exponents.read(slots)[1].tolist() == scales


@pytest.mark.parametrize("size", [128, 256])
def test_a_bfloat16_tensor_is_wrapped_in_place_and_gives_the_head_size(device, size):
    layers = torch.zeros(3, 2, 64, 1, size, dtype=torch.bfloat16, device=device)
    keys, slots = hard_keys(2, 3, size).to(device), torch.tensor(SLOTS[:3], device=device)
    cache = PagedKeyCache.wrap(layers[:, 1], key_format="bf16")
    cache.store(keys, slots)
    expected = torch.zeros_like(layers)
    expected[2, 1, 63], expected[0, 1, 5] = keys[0], keys[2]
    assert torch.equal(layers, expected)
    as_bytes = PagedKeyCache.wrap(cache.data, key_format="bf16")
    assert torch.equal(stored_values(as_bytes, slots[::2]), keys[::2].bfloat16().double())


@each_format
def test_a_rotated_key_is_stored_to_its_formats_precision(device, options):
    size, cache = options.get("head_size", 128), PagedKeyCache(1, device, hadamard=True, **options)
    keys = normal(3, 64, size, dtype=torch.float32)
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    rotated = keys @ torch.tensor(signs) / math.sqrt(size)
    cache.append(0, keys.to(device))
    error = stored_values(cache, torch.arange(64, device=device)).cpu() - rotated
    limit = {"fp8": 0.03, "mxfp4": 0.13, "bf16": 0.002}[cache.key_format.name]
    assert limit / 4 < error.norm() / rotated.norm() < limit


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_kernel_stores_the_bytes_that_the_cpu_does(options, dtype, portable):
    size, spread = options.get("head_size", 128), 10 if dtype == torch.float16 else 110
    padded = torch.nn.functional.pad(hard_keys(4, 4093, size, dtype, spread), (1, 1))
    slots = torch.randperm(4096, generator=torch.Generator().manual_seed(0))[:4093]
    for hadamard in (False, True):
        expected = PagedKeyCache(64, hadamard=hadamard, **options)
        expected.data.zero_()
        expected.store(padded[:, 1:-1], slots)
        for keys in (padded.cuda()[:, 1:-1], padded[:, 1:-1].contiguous().cuda()):
            kernels = KernelConfig(portable=portable)
            cache = PagedKeyCache(64, "cuda", hadamard=hadamard, kernels=kernels, **options)
            cache.data.zero_()
            cache.store(keys, slots.cuda())
            assert torch.equal(cache.data.cpu(), expected.data), hadamard


def wrap(*shape, dtype=torch.uint8, **options):
    return PagedKeyCache.wrap(torch.zeros(shape).to(dtype), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PagedKeyCache(1, key_format="fp4"), "one of 'fp8', 'mxfp4', 'bf16', got 'fp4'"),
        (lambda: PagedKeyCache(1, key_format=torch.bfloat16), "got torch.bfloat16"),
        (lambda: PagedKeyCache(1, head_size=256), "'fp8', head_size must be 128, got 256"),
        (lambda: PagedKeyCache(1, key_format="bf16", head_size=64), "128 or 256, got 64"),
        (lambda: PagedKeyCache(1, key_format="bf16", scale_format="ue8m0"), "have no scales"),
        (lambda: wrap(2, 64, 68), "key_format='fp8', the cache must have shape [pages, 8448]"),
        (lambda: wrap(2, 64, 132, key_format="mxfp4"), "[pages, 4352] or [pages, 64, 68]"),
        (lambda: wrap(2, 128, 68, key_format="mxfp4"), "page size of 64 tokens, got [2, 128, 68]"),
        (lambda: wrap(2, 64, 128, dtype=torch.bfloat16), "key_format='fp8', the cache must be"),
        (lambda: wrap(2, 64, 256, dtype=FP8, key_format="bf16"), "uint8 or bfloat16, got"),
        (lambda: wrap(2, 64, 512, key_format="bf16", head_size=128), "[pages, 64, 256]"),
    ],
)
def test_a_wrong_format_is_named(call, message):
    with pytest.raises(DSAError, match=re.escape(message)):
        call()
