"""Plain PyTorch in place of FlashMLA's sparse decode kernel on an H200, and of our merge."""

import contextlib
import math
from types import SimpleNamespace
from unittest import mock

import torch

from dsa_runtime.adapters.engines import fixed_splits


def plain_attention(keys, queries, indices):
    """The output and the log-sum-exp. A row with no key gets zeros and +inf."""
    chosen = keys[indices]
    scores = queries @ chosen.mT * queries.shape[-1] ** -0.5
    scores.masked_fill_(indices[..., None, :] < 0, -math.inf)
    lse = scores.logsumexp(-1).nan_to_num(neginf=math.inf)
    return scores.softmax(-1).nan_to_num() @ chosen[..., :512], lse


@contextlib.contextmanager
def plain_flash_mla(keys):
    """Yields a kernel that checks that its schedule gives each row, whole, to exactly one part."""

    def kernel(q, indices, schedule, num_splits):
        rows, splits, heads, _ = q.shape
        assert heads in (64, 128)
        assert schedule.shape == (132 // splits // (heads // 64), 8)
        assert schedule.dtype == num_splits.dtype == torch.int32
        working = [part for part in schedule.tolist() if part[0] < rows]
        shares = [range(first, last + 1) for first, last, *_ in working]
        assert [row for share in shares for row in share] == [*range(rows)]
        assert all(0 < len(share) <= -(-rows // len(schedule)) for share in shares)
        assert all(part[2:] == [0, indices.shape[-1] / 64, 0, 0, 0, 0] for part in working)
        assert num_splits.tolist() == [*range(rows + 1)]
        output, lse = plain_attention(keys, q, indices)
        return output, lse.mT

    def merge(split_outputs, split_lse, output, lse, config):
        heads = output.shape[1]
        split_lse = split_lse[..., :heads].nan_to_num(posinf=-math.inf)
        output.copy_((split_lse.softmax(1)[..., None] * split_outputs[:, :, :heads]).sum(1))
        lse.copy_(split_lse.logsumexp(1))

    with (
        mock.patch.object(fixed_splits, "launch_merge_splits", merge),
        mock.patch.object(fixed_splits, "describe_gpu") as described,
    ):
        described.return_value = SimpleNamespace(multiprocessors=132)
        yield mock.Mock(side_effect=kernel)
