"""Sequences that share pages through `PagedKeyCache.fork`."""

import random

import pytest
import torch

from dsa_runtime import CacheFullError, DSAError, Indexer, PagedKeyCache, RuntimeConfig, TopKRuntime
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


def after_another_sequence(device):
    """A cache whose free pages all hold a freed sequence's keys."""
    cache = PagedKeyCache(8, device)
    cache.append("freed", normal(9, 8 * 64, 128, device=device))
    cache.free("freed")
    return cache


def scales_of(keys):
    return quantise(keys.cpu(), PagedKeyCache(1).quantisation.keys)[1]


@pytest.mark.parametrize("reserved", [1, 64, 70])
def test_a_fork_between_reserve_and_store_gets_the_stored_keys(device, reserved):
    cache, keys = after_another_sequence(device), normal(0, reserved + 2, 128, device=device)
    slots = cache.reserve({"parent": reserved})
    cache.fork("parent", "child")
    cache.fork("child", "grandchild")
    cache.store(keys[:-2], slots)
    cache.append({"parent": 1, "child": 1}, keys[-2:])
    assert torch.equal(stored_scales(cache, "grandchild"), scales_of(keys[:-2]))
    assert torch.equal(stored_scales(cache, "parent"), scales_of(keys[:-1]))
    assert torch.equal(stored_scales(cache, "child"), scales_of(torch.cat([keys[:-2], keys[-1:]])))


@pytest.mark.parametrize("grows", ["parent", "child"])
def test_a_page_is_not_copied_before_its_reserved_keys_are_stored(device, grows):
    cache, keys = after_another_sequence(device), normal(0, 65, 128, device=device)
    slots = cache.reserve({"parent": 64})
    cache.append("other", keys[:3])
    cache.fork("parent", "child")
    cache.truncate(grows, 10)
    for grow in (lambda: cache.reserve({grows: 1}), lambda: cache.append(grows, keys[64:])):
        with pytest.raises(DSAError, match=f"'{grows}' shares its last page .* call store"):
            grow()
    assert (cache.sequences[grows], cache.free_pages) == (10, 6)
    cache.store(keys[:64], slots)
    cache.append(grows, keys[64:])
    assert torch.equal(stored_scales(cache, grows), scales_of(torch.cat([keys[:10], keys[64:]])))


@pytest.mark.parametrize("name", ["parent", "child"])
def test_a_reserved_key_is_not_read_or_scored_before_it_is_stored(name):
    cache, keys, queries = after_another_sequence("cpu"), normal(0, 70, 128), normal(1, 1, 16, 128)
    cache.append("parent", keys[:69])
    slots = cache.reserve({"parent": 1})
    cache.fork("parent", "child")
    windows = cache.windows({name: 1})
    with TopKRuntime(RuntimeConfig(device="cpu")) as runtime:
        indexer = Indexer(runtime, k=8)
        for use in (
            lambda: cache.read(slots),
            lambda: indexer.select(queries, None, cache, windows),
            lambda: indexer.scores(queries, None, cache, windows),
        ):
            with pytest.raises(DSAError, match=f"slot {int(slots)} is reserved, but .* not stored"):
                use()
        earlier = indexer.scores(
            queries, None, cache, windows._replace(lengths=windows.lengths - 1)
        )
        cache.store(keys[69:], slots)
        assert torch.equal(indexer.scores(queries, None, cache, windows)[:, :69], earlier[:, :69])


def test_a_reservation_that_was_given_up_blocks_nothing(device):
    cache, keys = PagedKeyCache(3, device), normal(0, 12, 128, device=device)
    cache.reserve({"aborted": 3 * 64})
    cache.free("aborted")
    cache.append("a", keys[:10])
    for source, name, key in ("a", "b", keys[10:11]), ("b", "c", keys[11:]):
        cache.fork(source, name)
        cache.append(name, key)
    assert torch.equal(stored_scales(cache, "c"), scales_of(keys))


def test_a_late_store_does_not_overwrite_the_slots_next_key():
    cache, keys = PagedKeyCache(2), normal(0, 3, 128)
    slots = cache.reserve({"aborted": 1, "running": 1})
    cache.free("aborted")
    cache.append("new", keys[2:])
    with pytest.raises(DSAError, match="slot 0 was reserved for tokens that were then freed"):
        cache.store(keys[:2], slots)
    cache.store(keys[:2], slots.where(slots > 0, -1))
    assert torch.equal(stored_scales(cache, "new"), scales_of(keys[2:]))
    cache.truncate("new", 0)
    cache.append("new", keys[:1])
    cache.truncate("new", 0)
    cache.store(keys[1:2], cache.reserve({"new": 1}))
    assert torch.equal(stored_scales(cache, "new"), stored_scales(cache, "running"))


@pytest.mark.gpu
def test_forks_around_a_captured_store():
    cache, keys = after_another_sequence("cuda"), normal(0, 3, 128, device="cuda")
    key, slot = keys[:1].clone(), torch.full((1,), -1, dtype=torch.int32, device="cuda")
    cache.store(key, slot)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cache.store(key, slot)
    for step in range(3):
        slot.copy_(cache.reserve({step: 1}))
        key.copy_(keys[step])
        cache.fork(step, step + 1)
        graph.replay()
    for step in range(4):
        assert torch.equal(stored_scales(cache, step), scales_of(keys[: step + 1]))
