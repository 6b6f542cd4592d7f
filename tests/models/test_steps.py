"""However a sequence is cut into steps, it has the keys and selections of one prefill."""

import random

import pytest
import torch

from dsa_runtime import CacheFullError, DSAError, PagedKeyCache
from tests.indexer.cases import make_indexer, same_bits
from tests.models.configs import POOLING, plain_scores, random_front_end, tokens


def stored_bytes(cache, name):
    table, (length,), _, _ = cache.windows({name: 1})
    positions = torch.arange(int(length) // (cache.tokens_per_key or 1), device=cache.device)
    keys, scales = cache.read(table[0, positions // 64] * 64 + positions % 64)
    return keys.view(torch.uint8).cpu().numpy().tobytes(), scales.tolist()


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("deepseek_v4", torch.float32, {"hadamard": True}),
        ("deepseek_v4", torch.bfloat16, {"key_format": "mxfp4", "hadamard": True}),
        ("glm5_next", torch.float32, {}),
        ("qwen4", torch.bfloat16, {}),
        ("qwen4_exp", torch.float32, {}),
        ("hy_v4", torch.bfloat16, {"scale_format": "ue8m0-bytes"}),
        ("longcat_flash", torch.float32, {}),
    ],
)
def test_token_by_token_equals_one_prefill(device, kind, dtype, options):
    """The inputs make the projections exact, which otherwise depend on the batch."""
    front, inputs = random_front_end(kind).to(device, dtype), tokens(kind, 43, device=device)
    cache, indexer = front.new_cache(2, **options), front.new_indexer(make_indexer(device).runtime)

    def step(name, rows):
        queries, keys, weights = front(*(None if each is None else each[rows] for each in inputs))
        batch = queries, weights, cache, cache.append(name, keys)
        return indexer.scores(*batch), indexer.select(*batch)

    scores, indices = step("prefill", slice(None))
    for token in range(43):
        own_scores, own_indices = step("decode", slice(token, token + 1))
        seen = front.description.keys_seen(token + 1)
        assert same_bits(own_scores[0], scores[token, :seen])
        assert torch.equal(own_indices[0], indices[token])
        size = indexer.grouping.tokens_per_key if indexer.grouping.expands else 1
        assert (own_indices >= 0).sum() == min(seen, front.k) * size + (token + 1) % size
    assert stored_bytes(cache, "decode") == stored_bytes(cache, "prefill")
    plain = plain_scores(front.cpu(), tokens(kind, 43))
    error = (scores.cpu() - plain)[plain.isfinite()].norm() / plain[plain.isfinite()].norm()
    assert error < {"fp8": 0.06, "mxfp4": 0.25, "bf16": 0.01}[cache.key_format.name]


@pytest.mark.parametrize("kind", POOLING)
def test_batches_drafts_and_forks_keep_every_unfinished_group(device, kind):
    front, chance = random_front_end(kind).to(device), random.Random(kind)
    cache, held, greatest = front.new_cache(40, max_rewind=6), {}, {}
    supply = front(*tokens(kind, 500, device=device)).keys
    for _ in range(60):
        name, action = chance.choice("abc"), chance.random()
        if action < 0.5 or name not in held:
            names = [name, *chance.sample("abcd", chance.randrange(3))]
            new = {
                n: supply[chance.randrange(300) :][: chance.choice([0, 1, 5, 70])] for n in names
            }
            counts = {n: len(rows) for n, rows in new.items()}
            windows = cache.append(counts, torch.cat(list(new.values())))
            held |= {n: torch.cat([held.get(n, rows[:0]), rows]) for n, rows in new.items()}
            greatest |= {n: max(greatest.get(n, 0), len(held[n])) for n in new}
            ends = [len(held[n]) - back for n in new for back in reversed(range(counts[n]))]
            assert windows.lengths.tolist() == ends
        elif action < 0.8:
            held[name] = held[name][: chance.randint(max(greatest[name] - 6, 0), len(held[name]))]
            cache.truncate(name, len(held[name]))
        elif free := [n for n in "abc" if n not in held]:
            cache.fork(name, free[0])
            held[free[0]], greatest[free[0]] = held[name], greatest[name]
        else:
            cache.free(name)
            del held[name], greatest[name]
        assert cache.sequences == {n: len(rows) for n, rows in held.items()}
        if len(keys := front.pool(held.get(name, supply[:0]))):
            arithmetic = front.description.arithmetic()
            plain = PagedKeyCache.wrap(cache.data.clone(), arithmetic=arithmetic)
            plain.store(keys, slots := torch.arange(len(keys), device=device))
            values, scales = plain.read(slots)
            expected = values.view(torch.uint8).cpu().numpy().tobytes(), scales.tolist()
            assert stored_bytes(cache, name) == expected


@pytest.mark.parametrize(("kind", "least"), [("deepseek_v4", 32), ("glm5_next", 30)])
def test_a_step_that_is_refused_changes_nothing(kind, least):
    front = random_front_end(kind)
    cache, expected = front.new_cache(1, max_rewind=8), front.new_cache(1)
    keys = front(*tokens(kind, 300)).keys
    cache.append("a", keys[:40])
    with pytest.raises(CacheFullError):
        cache.append({"b": 1, "a": 259}, keys[40:])
    for call, message in [
        (lambda: cache.truncate("a", least - 1), f"back to {least} tokens, but not to {least - 1}"),
        (lambda: cache.truncate("a", 41), "length must be from 0 to 40"),
        (lambda: cache.windows({"a": 41}), "sequence 'a' must be from 0 to 40"),
        (lambda: cache.append("a", keys[:1].bfloat16()), r"before pooling\) must be float32"),
        (lambda: cache.append("a", front.pool(keys)), r"before pooling\) must have shape"),
        (lambda: cache.reserve({"a": 1}), "cannot reserve"),
        (lambda: cache.truncate("b", 0), "no sequence 'b'"),
    ]:
        with pytest.raises(DSAError, match=message):
            call()
    assert cache.sequences == {"a": 40}
    expected.append("a", keys[:50])
    for length in (least, 0):
        cache.truncate("a", length)
        cache.append("a", keys[length:50])
        assert stored_bytes(cache, "a") == stored_bytes(expected, "a")
    assert cache.append({}, keys[:0]).lengths.tolist() == []
