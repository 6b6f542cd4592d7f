"""SGLang's n-gram worker, with a guess for its search, and with no compiled kernel on the CPU."""

import sys
from unittest import mock

import numpy as np
import torch

from tests.adapters.engines.installed import as_if_on_a_gpu
from tests.adapters.recording.exact_model import LIKELIEST


def guess_drafts():
    """Call it before SGLang makes its workers."""
    if not torch.cuda.is_available():
        _use_triton_kernels()
    from sglang.srt.speculative import ngram_worker

    ngram_worker.NgramCorpus = _corpus


def _corpus(*, draft_token_num, **_):
    def batch_get(ids, tails, lengths):
        chains = [[tail[-1]] + [LIKELIEST] * (draft_token_num - 1) for tail in tails]
        return np.ravel(chains), np.ravel([np.tri(draft_token_num, dtype=np.int64)] * len(tails))

    return mock.Mock(batch_get=batch_get)


def _use_triton_kernels():
    """Those that SGLang has for Intel's GPUs."""
    sys.modules["sgl_kernel.speculative"] = mock.Mock()
    from sglang.kernels.ops.speculative import cache_locs, reconstruct_tree, spec_tree
    from sglang.srt.layers.attention import dsa_backend

    cache_locs._is_xpu = reconstruct_tree._is_xpu = spec_tree._is_xpu = True
    dsa_backend.seqlens_expand_triton = as_if_on_a_gpu()(dsa_backend.seqlens_expand_triton)
