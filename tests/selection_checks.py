"""Helpers that compare a selection with the reference."""

import torch

from dsa_runtime import select_topk
from dsa_runtime.reference import reference_topk


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def noise(rows, cols, seed=0):
    return torch.randn(rows, cols, generator=seeded(seed))


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def moved(value, device):
    """`value` on `device`, with its strides and alignment, which `.to` would tidy."""
    if not isinstance(value, torch.Tensor) or value.device.type == device:
        return value
    storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device)
    return storage.as_strided(value.shape, value.stride(), value.storage_offset())


def assert_matches(device, scores, lengths, k, backend="native", **options):
    """Select from CPU tensors on `device`, into a poisoned output; return the result on the CPU."""
    expected = reference_topk(scores, lengths, k, **options)
    out = torch.full(expected.shape, -7, dtype=torch.int32, device=device)
    on_device = {name: moved(value, device) for name, value in options.items()}
    scores, lengths = moved(scores, device), moved(lengths, device)
    assert select_topk(scores, lengths, k, backend=backend, out=out, **on_device) is out
    wrong = (out.cpu() != expected).any(1).nonzero().flatten().tolist()
    assert not wrong, f"rows {wrong[:8]} of {list(scores.shape)} differ, k={k}, {list(options)}"
    return expected
