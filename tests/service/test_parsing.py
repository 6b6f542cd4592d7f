"""The memory that is claimed for parsing a body covers what parsing takes."""

import json
import tracemalloc

import pytest

from dsa_runtime.protocol.document import parsed_bytes
from dsa_runtime.protocol.messages import decode_request
from dsa_runtime.service.topk.model import TopKModel

COUNT = 12_000


def text(value="1", count=1, datatype="FP32", extra="0"):
    scores = f'"name": "scores", "datatype": "{datatype}", "data": [{",".join([value] * count)}]'
    return f'{{"inputs": [{{{scores}}}], "parameters": {{"k": 1, "headers": {extra}}}}}'


BODIES = {
    "short numbers": text("1.5", COUNT).encode(),
    "widened integers": text("1000", COUNT, "UINT16").encode(),
    "numbers as strings": text('"1.5"', COUNT).encode(),
    "nested rows": text("[[1.5]]", COUNT).encode(),
    "UTF-16": text("1.5", COUNT).encode("utf-16"),
    "a wide character": text(extra=f'"{"a" * 300_000}\u20ac\U0001f600"').encode(),
    "an escaped one": text(extra=f'"{"a" * 300_000}\\ud83d\\ude00"').encode(),
    "objects": text(extra="[" + ",".join(f'{{"a{i}":{{}}}}' for i in range(COUNT)) + "]").encode(),
}


@pytest.mark.parametrize("form", BODIES)
def test_parsing_json_takes_no_more_than_is_claimed(form):
    body = bytearray(BODIES[form])
    tracemalloc.start()
    try:
        decode_request(TopKModel.signature, body, memoryview(b""), lambda _: None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak <= parsed_bytes(body)


@pytest.mark.parametrize(("datatype", "claims"), [("FP16", [200]), ("UINT16", [800])])
def test_copies_of_binary_data_are_claimed(datatype, claims):
    inputs = [
        {"name": name, "datatype": kind, "shape": [size], "parameters": {"binary_data_size": taken}}
        for name, kind, size, taken in [("lengths", "INT8", 1, 1), ("scores", datatype, 100, 200)]
    ]
    body, claimed = json.dumps({"inputs": inputs}).encode(), []
    decode_request(TopKModel.signature, body, memoryview(bytearray(201)), claimed.append)
    assert claimed == claims
