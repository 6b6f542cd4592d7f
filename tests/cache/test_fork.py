"""Sequences that share pages through `PagedKeyCache.fork`."""

import random

import pytest
import torch

from dsa_runtime import CacheFullError, DSAError, PagedKeyCache
from dsa_runtime.cache.fp8 import quantise
from tests.indexer.cases import normal


def stored_scales(cache, name):
    table = cache.windows({name: cache.sequences[name]}).page_table[0]
    positions = torch.arange(cache.sequences[name], device=cache.device)
    return cache.read(table[positions // 64] * 64 + positions % 64)[1].cpu()


@pytest.mark.parametrize(("length", "copied"), [(0, 0), (128, 0), (130, 1)])
def test_whole_pages_are_shared_and_the_unfinished_one_is_copied(device, length, copied):
    cache = PagedKeyCache(8, device)
    cache.append("prompt", normal(0, length, 128, device=device))
    free, before = cache.free_pages, cache.windows({"prompt": length}).page_table
    cache.fork("prompt", "sample")
    assert cache.free_pages == free - copied
    assert torch.equal(cache.windows({"prompt": length}).page_table, before)
    assert torch.equal(stored_scales(cache, "sample"), stored_scales(cache, "prompt"))


@pytest.mark.parametrize("seed", range(4))
def test_a_write_never_reaches_another_sequence(device, seed):
    chance, cache = random.Random(seed), PagedKeyCache(14, device)
    expected, refusals = {}, 0
    for step in range(150):
        name, other = chance.sample(range(5), 2)
        before = cache.free_pages
        try:
            if name not in expected and other in expected:
                cache.fork(other, name)
                expected[name] = expected[other]
            elif name in expected and chance.random() < 0.15:
                cache.free(name)
                del expected[name]
            elif name in expected and chance.random() < 0.4:
                expected[name] = expected[name][: chance.randint(0, len(expected[name]))]
                cache.truncate(name, len(expected[name]))
            else:
                counts = {each: chance.choice([0, 1, 64, 150]) for each in (name, other)}
                keys = normal(step, sum(counts.values()), 128, dtype=torch.float32)
                cache.append(counts, keys.to(device))
                scales = quantise(keys, cache.quantisation.keys)[1].split(list(counts.values()))
                for each, new in zip(counts, scales, strict=True):
                    expected[each] = torch.cat([expected.get(each, new[:0]), new])
        except CacheFullError:
            refusals += 1
            assert cache.free_pages == before
        assert all(torch.equal(stored_scales(cache, each), expected[each]) for each in expected)
    for name in expected:
        cache.free(name)
    assert refusals
    assert cache.free_pages == 14


def test_the_last_writer_of_a_shared_page_keeps_it():
    cache = PagedKeyCache(2)
    cache.append("a", normal(0, 64, 128))
    cache.fork("a", "b")
    cache.truncate("a", 10)
    cache.truncate("b", 20)
    cache.append({"a": 1, "b": 1}, normal(1, 2, 128))
    assert cache.sequences == {"a": 11, "b": 21}


def test_a_fork_that_cannot_be_made_changes_nothing():
    cache = PagedKeyCache(1)
    cache.append("a", normal(0, 10, 128))
    for source, name, cause in (
        ("a", "b", "full"),
        ("c", "b", "no sequence"),
        ("a", "a", "already"),
    ):
        with pytest.raises(DSAError, match=cause):
            cache.fork(source, name)
    assert cache.sequences == {"a": 10}
    with pytest.raises(DSAError, match="engine"):
        PagedKeyCache.wrap(cache.data).fork("a", "b")
