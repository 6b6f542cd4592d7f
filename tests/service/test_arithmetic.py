"""With --arithmetic, the server quantises as the library's cache of that name does."""

import pytest
import torch

from dsa_runtime import Grouping, PagedKeyCache, Windows
from dsa_runtime.errors import ConfigError
from dsa_runtime.service.config import ServiceConfig
from tests.indexer.cases import make_indexer
from tests.service.job import Job

K, TOKENS = 64, 800
NAME = "sglang-unfused"  # it rounds rotated values to the input's dtype, so widening would show


def test_the_librarys_bytes_for_each_dtype_with_and_without_graphs(device):
    noise = torch.Generator().manual_seed(0)
    kind = torch.device(device).type
    flags = f"--device {kind} --arithmetic {NAME} --cache-tokens 4096 --graph-k {K}"
    with Job(None, f"{flags} --graph-columns 1024") as job:
        client = job.wait_ready().client
        for size, dtype in [(1, torch.bfloat16), (2, torch.bfloat16), (2, torch.float16)]:
            keys = torch.randn(TOKENS // size, 128, generator=noise).to(dtype)
            queries = torch.randn(TOKENS, 16, 128, generator=noise).to(dtype)
            weights, grouping = torch.randn(TOKENS, 16, generator=noise), Grouping(size)
            cache = PagedKeyCache(16, device, arithmetic=NAME)
            lengths = torch.arange(TOKENS, device=device) + 1
            windows = Windows(cache.append(0, keys.to(device)).page_table, lengths, 0 * lengths)
            indexer = make_indexer(device, K, grouping=grouping)
            expected = indexer.select(queries.to(device), weights.to(device), cache, windows).cpu()
            with client.sequence(K, grouping=grouping) as sequence:
                for first, end in [(0, 736), (736, 799), (799, 800)]:
                    step = keys[first // size : end // size], queries[first:end], weights[first:end]
                    assert torch.equal(sequence.step(*step), expected[first:end])
        assert job.metric("dsa_graph_replays_total") == (4 if kind == "cuda" else 0)


def test_an_arithmetic_and_a_scale_format_are_refused_together():
    with pytest.raises(ConfigError, match="pass only one"):
        ServiceConfig(arithmetic=NAME, scale_format="ue8m0")
