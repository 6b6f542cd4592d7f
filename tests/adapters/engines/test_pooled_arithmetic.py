"""The arithmetic of HY4-Flash and of V4.1, beside SGLang's Triton quantisers."""

import torch

from dsa_runtime import PagedKeyCache
from tests.adapters.engines.batches import FP8
from tests.adapters.engines.test_arithmetic import DEVICE, our_pages, our_queries, same, vectors
from tests.adapters.engines.test_arithmetic import engine as engine
from tests.cache.formats import stored_values


def test_sglangs_hy4_flash(engine):
    engine("sglang")
    import triton
    from sglang.kernels.ops.attention.dsa.hy4_flash_indexpool import _rope_quant_row

    globals().update(tl=triton.language, their_quantiser=_rope_quant_row)

    @triton.jit
    def quantise(source, values, scales, zeros):
        places = tl.program_id(0) * 128 + tl.arange(0, 128)  # noqa: F821
        value, scale = their_quantiser(tl.load(source + places), tl.load(zeros), zeros)  # noqa: F821
        tl.store(values + places, value)  # noqa: F821
        tl.store(scales + tl.program_id(0), scale)  # noqa: F821

    given = vectors()
    theirs = torch.empty_like(given, dtype=FP8), torch.empty(32, device=DEVICE)
    quantise[(32,)](given.float(), *theirs, torch.zeros(32, device=DEVICE))
    # At position 0, its RoPE only moves each pair's second value to the end.
    moved = torch.cat([given[:, :64], given[:, 64::2], given[:, 65::2]], 1)
    assert same(theirs, our_queries("hy4-flash", moved))
    assert not same(theirs, our_queries("rotated-ue8m0", moved))


def test_sglangs_v41(engine):
    engine("sglang")
    from sglang.kernels.ops.quantization.fp4_indexer_quant import quantize_fp4_indexer_tensor

    def values(page):
        """SGLang drops the sign of a zero, so the bytes may differ."""
        cache = PagedKeyCache.wrap(page.cpu()[None], key_format="mxfp4")
        return stored_values(cache, torch.arange(64))

    parts = quantize_fp4_indexer_tensor(given := vectors(64), rne=True)
    theirs = values(torch.cat([each.view(torch.uint8).flatten() for each in parts]))
    assert torch.equal(theirs, values(our_pages("sglang-v4.1", given)))
    assert not torch.equal(theirs, values(our_pages("mxfp4", given)))
