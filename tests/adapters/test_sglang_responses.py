import base64

import pytest
import torch

from dsa_runtime.adapters.sglang.recording import read_indexer_topk
from dsa_runtime.errors import DSAError
from tests.adapters.trainers.real_megatron import LAYERS, K, random_recording

ROWS = random_recording(30, 0).indices


def response(rows=ROWS, **changes):
    text = base64.b64encode(rows.numpy().tobytes()).decode()
    info = {"indexer_topk": text, "prompt_tokens": 20, "completion_tokens": 11}
    return {"text": "", "meta_info": info | changes}


def test_a_response_or_its_meta_info_is_read_with_its_tokens():
    for given, ids in [(response(), list(range(31))), (response()["meta_info"], torch.arange(30))]:
        recording = read_indexer_topk(given, LAYERS, K, token_ids=ids)
        assert torch.equal(recording.indices, ROWS)
        assert recording.token_ids.tolist() == list(range(30))


def test_the_order_is_kept_unless_rows_are_to_ascend():
    rows = torch.cat([ROWS[:K], ROWS[K:].flip(2)])
    kept, ordered = (
        read_indexer_topk(response(rows), LAYERS, K, ascending=x) for x in (False, True)
    )
    assert ordered.nbytes < kept.nbytes
    assert torch.equal(kept.indices, rows)
    assert torch.equal(ordered.indices, ROWS)


def test_compressed_entries():
    rows = random_recording(30, 0, per_key=4).indices
    assert torch.equal(read_indexer_topk(response(rows), LAYERS, K, tokens_per_key=4).indices, rows)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (response(ROWS.where(ROWS < 0, ROWS + 64)), {}, "SGLANG_DSA_FUSE_TOPK=0"),
        (response(indexer_topk=None), {}, "--enable-return-indexer-topk"),
        (response(indexer_topk="é"), {}, "no base64"),
        (response(ROWS[:-1]), {}, "not 30 tokens of 4 layers"),
        (response(prompt_tokens=None), {"layers": 7}, "not whole tokens of 7 layers"),
        (response(), {"layers": 2, "k": 8}, "Check layers and k"),
        (response(), {"token_ids": [1, 2]}, "of 31 tokens, but token_ids has 2"),
        ([response()], {}, "one request's dict, got list"),
    ],
)
def test_what_is_no_recording_is_refused(given, options, message):
    with pytest.raises(DSAError, match=message):
        read_indexer_topk(given, **{"layers": LAYERS, "k": K} | options)
