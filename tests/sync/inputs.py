"""Inputs that every rank of a group can make for itself."""

import pytest
import torch

from bench.collectives.lone_rank import deliver
from dsa_runtime import PeerError
from dsa_runtime.reference import reference_topk


def batch(seed, rows, cols, device="cpu"):
    """Scores with many ties, and lengths from an empty row to a full one."""
    generator = torch.Generator().manual_seed(seed)
    scores = (torch.randn(rows, cols, generator=generator) * 4).round()
    lengths = torch.randint(-1, cols + 1, (rows,), generator=generator, dtype=torch.int32)
    lengths[:1] = cols
    return scores.to(device), lengths.to(device)


def page_table(seed, tables, cols, page_size=64, device="cpu"):
    pages = -(-cols // page_size)
    order = torch.randperm(tables * pages, generator=torch.Generator().manual_seed(seed))
    return order.view(tables, pages).int().to(device)


def assert_reference(result, scores, lengths, k, **options):
    """Not by torch's `assert_close`, whose first call in each rank imports for seconds."""
    expected = reference_topk(scores, lengths, k, **options)
    assert result.dtype == expected.dtype, f"{result.dtype} is not {expected.dtype}"
    assert torch.equal(result.cpu(), expected), f"{result} is not {expected}"


def assert_noticed(runtimes, calls, out, message="passed different"):
    """Each of the lone ranks' calls leaves `out` empty, and raises once: at once or in `check`."""
    deliver(runtimes, calls)
    for runtime, call in zip(runtimes, calls, strict=True):
        out.zero_()
        with pytest.raises(PeerError, match=message):  # noqa: PT012
            call()
            if out.is_cuda:
                torch.cuda.synchronize()
                runtime.check()
        assert (out == -1).all()
        runtime.check()
