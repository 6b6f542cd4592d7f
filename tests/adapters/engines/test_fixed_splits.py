"""FlashMLA's kernel for an FP8 cache, with every row's keys split at the same places."""

import importlib.util

import pytest
import torch

from bench.engines.invariance.kernels import INTERFACES, QUERY_SIZE, K, RandomCache
from dsa_runtime.adapters.engines.fixed_splits import attend_in_fixed_splits
from dsa_runtime.config import KernelConfig
from tests.adapters.engines.flash_mla import plain_attention, plain_flash_mla


@pytest.mark.parametrize(
    ("rows", "heads", "k", "launches"),
    [(1, 16, 2048, [1]), (34, 128, 256, [34]), (100, 64, 300, [100]), (529, 3, 256, [528, 1])],
)
def test_the_splits_add_up_to_attention_over_the_whole_row(rows, heads, k, launches):
    torch.manual_seed(rows)
    keys, queries = torch.randn(99, QUERY_SIZE), torch.randn(rows, heads, QUERY_SIZE)
    indices = torch.randint(-1, 99, (rows, k), dtype=torch.int32)
    with plain_flash_mla(keys) as flash_mla:
        found = attend_in_fixed_splits(flash_mla, queries, indices, heads, KernelConfig())
    torch.testing.assert_close(found, plain_attention(keys, queries, indices))
    shapes = [call.args[0].shape[:2] for call in flash_mla.call_args_list]
    assert shapes == [(count, 4 if heads <= 32 else 2) for count in launches]


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 64, 128])
@pytest.mark.parametrize("engine", INTERFACES)
def test_a_row_gets_the_same_bits_in_any_batch_and_is_as_accurate_as_before(engine, heads):
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"needs {engine}, with its kernels")
    torch.manual_seed(heads)
    cache, rows = RandomCache(engine, 8192), 1200
    with torch.device("cuda"):
        queries = torch.randn(rows, max(heads, 64), QUERY_SIZE).bfloat16()
        indices = torch.randint(8192, (rows, K), dtype=torch.int32)
        indices[torch.arange(K) > torch.randint(2 * K, (rows, 1))] = -1

    def fixed(some):
        return cache.attend_in_fixed_splits(queries[some, :heads], indices[some], heads)[0]

    def own(some):
        results = cache.attend(cache.own_schedule(), queries[some, None], indices[some, None])
        return results[0][:, 0, :heads]

    together = fixed(slice(None))
    batches = slice(0, 1), slice(3, 20), slice(100, 233), slice(500, 1100), slice(1199, 1200)
    assert all(torch.equal(fixed(some), together[some]) for some in batches)
    assert not all(torch.equal(own(some), own(slice(None))[some]) for some in batches)

    values, scales, rope = (each.contiguous() for each in cache.keys.split([512, 16, 128], 1))
    scales = scales.view(torch.float32).bfloat16().repeat_interleave(128, 1)  # as FlashMLA rounds
    keys = torch.cat(
        [values.view(torch.float8_e4m3fn).bfloat16() * scales, rope.view(torch.bfloat16)], 1
    )
    exact, _ = plain_attention(keys.float(), queries[:64, :heads].float(), indices[:64])
    ours, theirs = (float((each(slice(64)) - exact).norm() / exact.norm()) for each in (fixed, own))
    print(f"relative error: {ours:.5f} in fixed splits, {theirs:.5f} under FlashMLA's schedule")
    assert ours < 1.5 * theirs < 0.01
