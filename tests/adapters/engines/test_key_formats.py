"""Our key formats beside the engines' own quantisers and readers, on the CPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from dsa_runtime import PagedKeyCache
from tests.adapters.engines.installed import let_torchvision_import, skip_without
from tests.cache.formats import hard_keys, stored_values

SLOTS = torch.randperm(128, generator=torch.Generator().manual_seed(0))


def stored(keys, **options):
    cache = PagedKeyCache(2, **options)
    cache.store(keys, SLOTS)
    return cache


def values_and_scales(cache):
    return [each.reshape(128, -1) for each in cache.data.split([4096, 256], 1)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sglang_reads_what_its_plain_quantiser_gives(installed, dtype):
    skip_without("sglang")
    from sglang.kernels.ops.quantization.fp4_fake_quant import fake_quant_fp4
    from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4IndexerPool

    keys = hard_keys(0, 128, dtype=dtype, spread=124)
    pages = stored(keys, key_format="mxfp4").data
    pool = SimpleNamespace(
        use_fp4_indexer=True, index_k_with_scale_buffer=[pages], start_layer=0, page_size=64
    )
    read = DeepSeekV4IndexerPool.get_index_k_dequant(pool, 0, SLOTS)
    assert torch.equal(read, fake_quant_fp4(keys).bfloat16())


def test_vllm_reads_our_mxfp4_as_we_do(installed):
    skip_without("vllm")
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import dequantize_mxfp4_e8m0

    cache = stored(hard_keys(1, 128), key_format="mxfp4")
    read = dequantize_mxfp4_e8m0(*values_and_scales(cache), torch.float64)
    assert torch.equal(read, stored_values(cache, torch.arange(128)))


def sglang_quantises_to_the_same_mxfp4():
    from sglang.kernels.ops.quantization.fp4_indexer_quant import quantize_fp4_indexer_tensor

    # Its kernel never takes a scale below 1e-4, and drops the sign of a zero.
    keys = hard_keys(2, 128, dtype=torch.float32, spread=8).view(-1, 32)
    keys = keys.where(keys.any(1, keepdim=True), 1).view(128, 128)
    values, scales = values_and_scales(stored(keys, key_format="mxfp4"))
    for sign, nibble in ((0x08, 0x0F), (0x80, 0xF0)):
        values[values & nibble == sign] -= sign
    theirs = quantize_fp4_indexer_tensor(keys, rne=True)
    assert torch.equal(values[SLOTS], theirs[0].view(torch.uint8))
    assert torch.equal(scales[SLOTS].flatten(), theirs[1].view(torch.uint8))


def test_sglangs_kernel_gives_the_same_mxfp4():
    """In Triton's interpreter, which must be chosen before Triton is imported."""
    skip_without("sglang")
    subprocess.run(
        [sys.executable, "-m", __name__], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True
    )


if __name__ == "__main__":
    let_torchvision_import()
    sglang_quantises_to_the_same_mxfp4()
