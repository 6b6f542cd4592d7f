"""The kernel that merges attention over the splits of a row's keys."""

import math

import pytest
import torch

from dsa_runtime import DSAError
from dsa_runtime.config import KernelConfig
from dsa_runtime.kernels.attention_splits.launcher import MERGE_SPLITS, launch_merge_splits
from dsa_runtime.kernels.common.floats import float_defines
from tests.jit.nvrtc import ELF, needs_nvrtc


def merged(outputs, lse, heads):
    results = outputs.new_empty(len(lse), heads, 512), lse.new_empty(len(lse), heads)
    launch_merge_splits(outputs, lse, *results, KernelConfig())
    return results


@needs_nvrtc
def test_the_kernel_compiles(tmp_path):
    defines = {**float_defines(torch.bfloat16), "DSA_SPLITS": 4, "DSA_HOPPER": False}
    assert MERGE_SPLITS.compile("sm_90", defines, tmp_path).startswith(ELF)


def test_another_layout_is_refused():
    with pytest.raises(DSAError, match=r"contiguous heads of 512.*\(256, 1, 4\)"):
        merged(torch.zeros(1, 4, 64, 512), torch.zeros(1, 64, 4).mT, 64)


@pytest.mark.gpu
@pytest.mark.parametrize(("splits", "padded", "heads"), [(2, 64, 64), (4, 64, 5), (2, 128, 128)])
def test_each_split_counts_by_its_share_of_the_softmax(splits, padded, heads):
    torch.manual_seed(heads)
    outputs = torch.randn(37, splits, padded, 512, device="cuda").bfloat16()
    lse = torch.randn(37, splits, padded, device="cuda") * 3 + 200  # exp(200) is past float32
    lse[1, 1:] = lse[2] = -math.inf  # these splits have no key
    expected = (lse.double().softmax(1).nan_to_num()[..., None] * outputs).sum(1)
    expected_lse = lse.logsumexp(1).abs()
    outputs[lse.isinf()] = math.nan
    output, total = merged(outputs, lse.abs(), heads)
    torch.testing.assert_close(output.double(), expected[:, :heads], rtol=2**-8, atol=1e-5)
    torch.testing.assert_close(total, expected_lse[:, :heads])
