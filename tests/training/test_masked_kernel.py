"""`masked_topk`'s kernel on a GPU gives what torch's operators give on the CPU."""

import pytest
import torch

from dsa_runtime.training import masked_topk


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("k", "dtype"),
    [(2048, torch.float32), (700, torch.bfloat16), (8192, torch.float16), (1, torch.float32)],
)
def test_rows_with_any_share_of_masked_columns_match_the_cpu(k, dtype):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(40, 9001, generator=generator).to(dtype)
    hidden = torch.rand(logits.shape, generator=generator) < torch.linspace(0, 1, 40)[:, None]
    logits.masked_fill_(hidden, -torch.inf)[::3, 50::97] = torch.nan
    expected, on_gpu = masked_topk(logits[:, 3:], k), logits.cuda()[:, 3:]
    assert torch.equal(masked_topk(on_gpu, k).cpu(), expected)
    assert masked_topk(on_gpu[:0], k).shape == (0, k)
    compiled = torch.compile(masked_topk, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(on_gpu, k).cpu(), expected)
