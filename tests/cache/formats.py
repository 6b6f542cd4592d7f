"""Every key format as `PagedKeyCache`'s options, and keys that are hard to quantise."""

import pytest
import torch

from tests.indexer.cases import normal

FORMATS = {
    "fp8": {},
    "fp8-bytes": {"scale_format": "ue8m0-bytes"},
    "mxfp4": {"key_format": "mxfp4"},
    "bf16": {"key_format": "bf16"},
    "bf16-256": {"key_format": "bf16", "head_size": 256},
}
each_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)


def hard_keys(seed, count, size=128, dtype=torch.float32, spread=100):
    """Blocks of 32 values, from 2^-spread to 2^spread. A quarter are on or between MXFP4's codes,
    and some are zero."""
    generator = torch.Generator().manual_seed(seed)
    blocks = normal(seed, count * size // 32, 32, dtype=torch.float32)
    blocks[::4] = torch.randint(-24, 25, blocks[::4].shape, generator=generator) / 4
    blocks[1::13] = 0
    exponents = torch.randint(-spread, spread + 1, (len(blocks), 1), generator=generator)
    return (blocks * exponents.exp2()).view(count, size).to(dtype)


def stored_values(cache, slots):
    """float64 `[slots, head size]`."""
    values, scales = cache.read(slots)
    scales = scales.double().view(len(slots), -1, 1)
    return (values.double().view(len(slots), scales.shape[1], -1) * scales).flatten(1)
