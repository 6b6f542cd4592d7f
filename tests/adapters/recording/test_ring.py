"""What the packing kernel writes into the ring, against the file format's own code."""

import os

import numpy as np
import pytest
import torch

from dsa_runtime.adapters.recording.ring import CpuPacker, GpuPacker, Ring, RingShape
from dsa_runtime.config import KernelConfig
from dsa_runtime.kernels.packing.launcher import BEGIN_STEP, PACK_ROWS
from tests.jit.nvrtc import needs_nvrtc
from tests.recordings.rows import any_row


def make_ring(shape):
    with open(os.memfd_create("ring"), "r+b") as memory:
        memory.truncate(shape.nbytes)
        return Ring(shape, memory.fileno())


def selections(random, k, context):
    """Spread over a window, and crowded at its ends, which takes the longest codes."""
    for window in [k, k + 1, 2 * k - 1, 2 * k, 3 * k - 1, context - 1, context]:
        yield np.sort(random.choice(window, k, replace=False))
        yield np.arange(window - k, window)
        yield np.append(np.arange(k - 1), window - 1)
        yield np.arange(1, k + 1) * (window // k) - 1


@pytest.mark.parametrize("k", [1, 7, 512, 2048])
@pytest.mark.parametrize("times", [4, 5, 63, 64, 80, 512])
def test_every_selection_fits_its_record(k, times):
    rows = np.stack([*selections(np.random.default_rng(k), k, times * k)]).astype(np.int32)
    ring = make_ring(RingShape.of(len(rows), 1, k, times * k))
    packer = CpuPacker(ring)
    packer.begin_step(0, [torch.arange(len(rows))] * 3)
    packer.pack(0, torch.from_numpy(rows))
    _, records = ring.take(0, len(rows))
    assert [np.frombuffer(each[:4], np.int32)[0] for each in records] == [k] * 28


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_kernels_compile(arch, tmp_path):
    for source in [PACK_ROWS, BEGIN_STEP]:
        cubin = source.compile(arch, {"DSA_HOPPER": arch != "sm_80"}, tmp_path)
        assert cubin.startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1, 3, 40, 255, 257, 2048, 2051, 8192])
@pytest.mark.parametrize("context", [2**15, 2**24])
def test_the_kernel_writes_the_same_bytes(k, context):
    random = np.random.default_rng(k)
    rows = [*selections(random, k, context), *(any_row(random, k) for _ in range(100))]
    wide = torch.full((len(rows) + 3, k + 5), 7, dtype=torch.int32)
    wide[: len(rows), 1 : k + 1] = torch.from_numpy(np.stack(rows).astype(np.int32))
    rings = [make_ring(RingShape.of(len(rows) + 9, 3, k, context)) for _ in range(2)]
    device = torch.device("cuda", 0)
    packers = CpuPacker(rings[0]), GpuPacker(rings[1], device, KernelConfig())
    for packer, given in zip(packers, (wide, wide.to(device)), strict=True):
        numbers = torch.arange(2 * len(rows), device=given.device).view(-1, 2)
        packer.begin_step(
            len(rows) + 9 + 4, (numbers[:, 1], -numbers[:, 0].int(), 3 * numbers[:, 0])
        )
        packer.pack(1, given[:, 1 : k + 1])
        packer.close()
    assert np.array_equal(rings[0].memory, rings[1].memory)
