"""Requests as people send them, bad ones, and the limits, against a server with small limits."""

import gzip
import json
import select
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsa_runtime import Client, DSAError, ServiceError
from dsa_runtime.reference import reference_topk
from tests.service.job import INDEXER, TOPK, Job, wait_until
from tests.service.one_rank.steps import END, START, post_step
from tests.service.tokens import Tokens

pytestmark = pytest.mark.xdist_group("service-requests")

ROWS = [[1, 9, 3, 7], [8, 2, 6, 4]]
FLAT = [float(score) for row in ROWS for score in row]
ANSWER = [1, 3, 0, 2]
HEADER = "Inference-Header-Content-Length"
MIB = 1 << 20


@pytest.fixture(scope="module")
def job():
    limits = "--max-body-mb 4 --max-json-mb 2 --max-indices 1000000 --max-queued-mb 16"
    with Job(None, f"{limits} --client-timeout 2 --sequence-timeout 1") as job:
        yield job.wait_ready()
        assert "Traceback" not in job.log


def request(parameters=None, more=(), **scores):
    entry = {"name": "scores", "shape": [2, 4], "datatype": "FP32", "data": FLAT, **scores}
    entry = {name: value for name, value in entry.items() if value is not None}
    return {"inputs": [entry, *more], "parameters": {"k": 2, **(parameters or {})}}


def binary(array, datatype, size=None, **parameters):
    options = {"binary_data_size": array.nbytes if size is None else size}
    document = request(parameters, datatype=datatype, data=None, shape=list(array.shape))
    document["inputs"][0]["parameters"] = options
    text = json.dumps(document).encode()
    return text + array.tobytes(), {HEADER: str(len(text))}


def lengths(data, **members):
    return [{"name": "lengths", "data": data, **members}]


TEXT = json.dumps(request())
CLEAN = TEXT.encode()
GZIP = {"Content-Encoding": "gzip"}

SAME = {
    "clean": (CLEAN, {"Content-Type": "application/json"}),
    "curl's content type": (CLEAN, {"Content-Type": "application/x-www-form-urlencoded"}),
    "nested": (request(data=ROWS),),
    "no shape or datatype": (request(data=ROWS, shape=None, datatype=None),),
    **{name: (request(datatype=name),) for name in ("FP64", "INT64", "BF16", "UINT32", "fp16")},
    "binary FP64": binary(np.array(ROWS, "<f8"), "FP64"),
    "binary INT64": binary(np.array(ROWS, "<i8"), "INT64"),
    "k as 2.0": (request({"k": 2.0}),),
    "parameters as text": (request({"k": "2", "tie_break": "Small", "verify": "True"}),),
    "numbers as text": (request(data=[str(score) for score in FLAT], shape=["2", "4"]),),
    "null parameters": (request({"group": None, "tie_break": None}),),
    "lengths as floats": (request(more=lengths([4.0, 4.0])),),
    "lengths as a column": (request(more=lengths([[4], [4]])),),
    "special values": (request(data=["-inf", "NaN", 3, float("inf"), 1e39, 2, 10**20, 4]),),
    "byte-order mark": (TEXT.encode("utf-8-sig"),),
    "UTF-16": (TEXT.encode("utf-16"),),
    "indented, CRLF": (json.dumps(request(), indent=2).replace("\n", "\r\n").encode(),),
    "brackets in a string": ({**request(), "id": '\\"' + "[" * 99},),
    "chunked": ([CLEAN[:9], CLEAN[9:]],),
    "gzip": (gzip.compress(CLEAN), GZIP),
    "gzip in two members": (gzip.compress(CLEAN[:9]) + gzip.compress(CLEAN[9:]), GZIP),
    "deflate, chunked": ([zlib.compress(CLEAN)], {"Content-Encoding": "deflate"}),
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_clean_answer(job, form):
    reply = job.request(TOPK, *SAME[form])
    assert reply.status == 200, reply.body
    assert reply.indices == ANSWER


def test_a_single_row(job):
    reply = job.request(TOPK, request(data=[1, 9, 3, 7], shape=[4], more=lengths(3)))
    assert (reply.indices, reply.json["outputs"][0]["shape"]) == ([1, 2], [1, 2])


@pytest.mark.parametrize(
    ("datatype", "row", "expected"),
    [
        ("FP64", [1.0, 1 + 1e-12, 1 + 2e-12, 1.0], [1, 2]),
        ("FP64", [1e300, "nan", 1e301, 0.1], [1, 2]),
        ("FP64", [0.1, "nan", "nan", "nan"], [1, 2]),
        ("INT64", [2**60, 2**60 + 2, 2**60, 2**60 + 1], [1, 3]),
    ],
)
def test_wide_scores_are_not_rounded_into_ties(job, datatype, row, expected):
    assert job.request(TOPK, request(data=row, shape=[1, 4], datatype=datatype)).indices == expected


def test_a_long_json_request_and_answer(job):
    scores = torch.randn(10, 8000, generator=torch.Generator().manual_seed(0))
    reply = job.request(TOPK, request({"k": 7000}, data=scores.tolist(), shape=None))
    assert reply.indices == reference_topk(scores, None, 7000).flatten().tolist()


FLOATS = np.array(ROWS, "<f4")
REFUSED = {
    "the body is empty": (b"",),
    "not valid JSON": (CLEAN[:-1],),
    "must be a JSON object": (b"[1]",),
    "Content-Encoding: gzip": (gzip.compress(CLEAN),),
    "not valid gzip": (CLEAN, GZIP),
    "ends early": (gzip.compress(CLEAN)[:-9], GZIP),
    "unknown Content-Encoding 'br'": (CLEAN, {"Content-Encoding": "br"}),
    "nested 100000 deep": (b"[" * 100_000,),
    "gives 'k' twice": (CLEAN.replace(b'"k": 2', b'"k": 2, "k": 3'),),
    "'k' belongs inside 'parameters'": ({**request(), "k": 2},),
    "k is missing": (request({"k": None}),),
    "from 1 to 8192, got 0": (request({"k": 0}),),
    "got 2.5": (request({"k": 2.5}),),
    "got True": (request({"k": True}),),
    "did you mean 'tie_break'": (request({"tiebreak": "large"}),),
    "'small' or 'large', got 'first'": (request({"tie_break": "first"}),),
    "group must be a whole number from 0 to 0, got 1": (request({"group": 1}),),
    "lengths[0] = 9": (request(more=lengths([9, 1], datatype="INT32")),),
    "keep_first=3": (request({"keep_first": 3}),),
    "did you mean 'scores'": (request(name="score"),),
    "'scores' is given twice": (request(more=request()["inputs"]),),
    "datatype 'BYTES'": (request(datatype="BYTES"),),
    "whole numbers or FP8": (request(datatype="UINT8"),),
    "holds 12 values, but its data has 8": (request(shape=[3, 4]),),
    "nested as [2, 4]": (request(data=ROWS, shape=[4, 2]),),
    "got [2, 2, 2]": (request(shape=[2, 2, 2]),),
    "got [-1, 4]": (request(shape=[-1, 4]),),
    "differ in length": (request(data=[[1, 2], [3]], shape=None),),
    "value 1 is null": (request(data=[1, None], shape=None),),
    "value 0 is '1,5'": (request(data=["1,5"], shape=None),),
    "1.5, which is not a valid INT32": (request(more=lengths([1.5, 2], datatype="INT32")),),
    "lengths must hold whole numbers": (request(more=lengths([1.5, 2])),),
    "lengths must have shape [2]": (request(more=lengths([1])),),
    "lengths[1] = 5": (request(more=lengths([4, 5])),),
    "page_table[0, 0] = -1": (request(more=[{"name": "page_table", "data": [[-1], [0]]}]),),
    f"the header {HEADER}": (binary(FLOATS, "FP32")[0],),
    f"{HEADER} must be a positive number": (CLEAN, {HEADER: "-1"}),
    "but the whole body has": (CLEAN, {HEADER: "9999"}),
    "takes 64 bytes": binary(FLOATS, "FP64"),
    "32 bytes are left": binary(FLOATS, "FP32", size=64),
    "2 bytes that no input claims": (CLEAN + b"xx", {HEADER: str(len(CLEAN))}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_request_is_a_400_that_names_the_cause(job, cause):
    before = job.metric("dsa_errors_total", model="topk", status=400)
    reply = job.request(TOPK, *REFUSED[cause])
    assert reply.status == 400
    assert cause in reply.error
    assert job.metric("dsa_errors_total", model="topk", status=400) == before + 1
    assert job.request(TOPK, CLEAN).indices == ANSWER


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v2/models/top/infer", CLEAN, "did you mean 'topk'"),
        ("/v2/models/Indexer/ready", None, "did you mean 'indexer'"),
        ("/v2/models/topk/versions/2/infer", CLEAN, "unknown model version '2'"),
        ("/", CLEAN, "no route for POST '/'"),
        (TOPK, None, "no route for GET"),
    ],
)
def test_what_does_not_exist_is_a_404(job, path, body, cause):
    reply = job.request(path, body)
    assert reply.status == 404
    assert cause in reply.error


def test_a_path_may_have_a_version_or_a_query_and_a_probe_may_use_head(job):
    assert job.request("/v2/models/topk/versions/1/infer?from=test", CLEAN).indices == ANSWER
    with job.connect() as connection:
        for path in ("/v2/health/ready", "/v2/models/topk/versions/1/ready"):
            connection.request("HEAD", path)
            response = connection.getresponse()
            assert (response.status, response.read()) == (200, b"")


TOO_LARGE = {
    "--max-body-mb": (b"", {"Content-Length": str(10**12), HEADER: "9"}),  # none of it is sent
    "(--max-body-mb)": (gzip.compress(bytes(64 * MIB), 1), {**GZIP, HEADER: "9"}),
    "--max-json-mb": ([b" " * MIB] * 3,),
    "--max-indices": (request({"k": 8192}, shape=[2**31 - 1, 0], data=[]),),
    "--max-queued-mb": (b"[" + b"0," * 900_000 + b"0]",),
}


@pytest.mark.parametrize("flag", TOO_LARGE)
def test_past_a_limit_is_a_413_that_names_its_flag(job, flag):
    reply = job.request(TOPK, *TOO_LARGE[flag])
    assert reply.status == 413
    assert flag in reply.error
    assert job.metric("dsa_queued_bytes") == 0


def start_upload(job, stack, announced, body, headers=""):
    peer = stack.enter_context(socket.create_connection(("127.0.0.1", job.port), timeout=20))
    head = f"POST {TOPK} HTTP/1.1\r\nHost: x\r\nContent-Length: {announced}\r\n{headers}\r\n"
    peer.sendall(head.encode() + body)
    return peer


def test_a_full_queue_is_a_503_until_its_clients_vanish(job):
    scores = torch.zeros(1, 900_000)
    with ExitStack() as stack:
        for _ in range(4):
            start_upload(job, stack, 4 * MIB, bytes(7 * MIB // 2), f"{HEADER}: 9\r\n")
        wait_until(lambda: job.metric("dsa_queued_bytes") >= 14 * MIB, 20, "the uploads")
        with pytest.raises(ServiceError, match="the queue is full") as caught:
            job.client.topk(scores, None, 1)
        assert (caught.value.status, caught.value.retry_after) == (503, 1)
    wait_until(lambda: job.metric("dsa_queued_bytes") == 0, 20, "the memory to be given back")
    assert job.client.topk(scores, None, 1).tolist() == [[0]]


def test_stalled_clients_hold_up_no_one_and_are_dropped(job):
    body, headers = binary(np.zeros((60, 1), "<f4"), "FP32", k=8192)
    with ExitStack() as stack:
        senders = [start_upload(job, stack, 2 * MIB, b"{") for _ in range(20)]
        start_upload(job, stack, len(body), body, f"{HEADER}: {headers[HEADER]}\r\n")  # never reads
        assert job.request(TOPK, CLEAN).indices == ANSWER
        assert job.metric("dsa_queued_bytes") > 0
        assert b" 400 " in senders[0].recv(4096)
        wait_until(lambda: job.metric("dsa_queued_bytes") == 0, 20, "stalled clients to be dropped")


def test_a_trickling_client_is_dropped(job):
    with ExitStack() as stack:
        peer = start_upload(job, stack, MIB, b"{")
        wait_until(lambda: peer.send(b" ") and select.select([peer], [], [], 0)[0], 20, "a 400")
        assert b"--client-timeout" in peer.recv(4096)


def test_a_client_that_waits_is_invited_or_refused_before_it_sends(job):
    with ExitStack() as stack:
        peer = start_upload(job, stack, len(CLEAN), b"", "Expect: 100-continue\r\n")
        assert peer.recv(4096) == b"HTTP/1.1 100 Continue\r\n\r\n"
        peer.sendall(CLEAN)
        assert peer.recv(4096).startswith(b"HTTP/1.1 200 ")
        peer = start_upload(job, stack, 5 * MIB, b"", "Expect: 100-continue\r\n")
        assert peer.recv(4096).startswith(b"HTTP/1.1 413 ")


def test_malformed_http_is_a_400(job):
    with socket.create_connection(("127.0.0.1", job.port), timeout=20) as peer:
        peer.sendall(f"POST {TOPK} HTTP/1.1\r\nHost: x\r\nContent-Length: x\r\n\r\n".encode())
        assert b" 400 " in peer.recv(4096)


def test_client_takes_lists_and_arrays_and_is_shared_by_threads(job):
    with ThreadPoolExecutor(4) as pool:
        forms = [ROWS, np.array(ROWS), torch.tensor(ROWS).T.contiguous().T, FLOATS[::-1][::-1]]
        answers = pool.map(lambda scores: job.client.topk(scores, [4, 4], np.int64(2)), forms * 5)
        assert all(answer.flatten().tolist() == ANSWER for answer in answers)
    with pytest.raises(DSAError, match=r"scores has dtype torch\.bool"):
        job.client.topk(torch.ones(1, 2, dtype=torch.bool), None, 1)


def test_client_names_a_server_that_is_not_there():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        client = Client(f"127.0.0.1:{unused.getsockname()[1]}")
        assert not client.ready()
        with pytest.raises(ServiceError, match=r"no answer from 127\.0\.0\.1"):
            client.topk(ROWS, None, 1)


FUZZ = settings(
    max_examples=400, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
EDGES = [0, -1, 1, 2, 128, 2**24, 2**31 - 1, 2**31, 2**63, -(2**63), 10**400, "FP64", "UINT64"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=3) | st.sampled_from(EDGES),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=6,
)


def full_topk_request():
    per_row = [("lengths", [3, 2]), ("row_starts", [1, 0]), ("table_rows", [0, 0])]
    more = [{"name": name, "datatype": "INT64", "data": data} for name, data in per_row]
    more.append({"name": "page_table", "shape": [1, 2], "data": [[5, 6]]})
    parameters = {"page_size": 2, "keep_last": 1, "tie_break": "large", "group": 0, "verify": True}
    outputs = [{"name": "indices", "parameters": {"binary_data": False}}]
    return {**request(parameters, more, data=ROWS), "id": "a", "outputs": outputs}


def full_indexer_request():
    shapes = {"keys": [1, 128], "queries": [1, 16, 128], "weights": [1, 16]}
    inputs = [
        {"name": name, "shape": shape, "datatype": "FP32", "data": [1] * int(np.prod(shape))}
        for name, shape in shapes.items()
    ]
    parameters = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
    return {"inputs": inputs, "parameters": {**parameters, "k": 2, "layer": 0, "position": 0}}


def test_what_is_fuzzed_is_valid_to_begin_with(job):
    assert job.request(TOPK, full_topk_request()).indices == [10, 12, 10, 11]
    assert job.request(INDEXER, full_indexer_request()).indices == [0, -1]


def test_an_idle_sequence_expires(job):
    with job.client.sequence() as sequence:
        sequence.append(torch.ones(65, 128))
        wait_until(lambda: job.metric("dsa_cache_pages", state="used") == 0, 20, "it to expire")
        with pytest.raises(ServiceError, match="expired after 1 s") as caught:
            sequence.append(torch.ones(1, 128))
        assert caught.value.status == 404


def test_an_expired_sequence_does_not_get_the_last_answer_of_a_former_one(job):
    post = partial(post_step, job, "again", None)
    post(0, 20, **START)
    assert post(20, 21, **END).status == 200
    post(0, 20, Tokens(20, seed=1), **START)
    wait_until(lambda: job.metric("dsa_sequences") == 0, 20, "it to expire")
    assert post(20, 21, **END).status == 404


def test_refused_starts_do_not_keep_an_abandoned_sequence_alive(job):
    post = partial(post_step, job, "abandoned", None)
    post(0, 2, sequence_owner="crashed", **START)
    start = partial(post, 0, 1, sequence_owner="restarted", **START, **END)
    wait_until(lambda: start().status == 200, 20, "it to expire")


def places(node):
    keys = node if isinstance(node, dict) else range(min(len(node), 6))
    for key in keys:
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize(
    ("path", "make"), [(TOPK, full_topk_request), (INDEXER, full_indexer_request)]
)
@FUZZ
@given(data=st.data())
def test_fuzzed_members_never_give_a_500(job, path, make, data):
    document = json.loads(json.dumps(make()))
    for _ in range(data.draw(st.integers(1, 2))):
        candidates = list(places(document))
        node, key = candidates[data.draw(st.integers(0, len(candidates) - 1))]
        node[key] = data.draw(VALUES)
    reply = job.request(path, document)
    assert reply.status in (200, 400, 413) or "sequence" in reply.error, reply.body
    assert reply.status < 500, reply.body
    assert ("outputs" if reply.status == 200 else "error") in reply.json


@FUZZ
@given(st.integers(0, 200), st.integers(0, 8), st.binary(max_size=8), st.booleans())
def test_fuzzed_bytes_never_give_a_500(job, place, cut, inserted, compressed):
    body, headers = binary(FLOATS, "FP32")
    if compressed:
        body, headers = gzip.compress(body, mtime=0), {**headers, **GZIP}
    reply = job.request(TOPK, body[:place] + inserted + body[place + cut :], headers)
    assert reply.status in (200, 400, 413), reply.body
    assert job.client.ready()
