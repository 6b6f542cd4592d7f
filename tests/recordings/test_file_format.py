"""The format is what docs/recordings.md says, and a damaged file is refused with its cause."""

import contextlib
import json
import re
import resource
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors
import safetensors.numpy
import torch

from dsa_runtime import DSAError, Recording, RecordingError
from dsa_runtime.training.__main__ import main
from tests.recordings.rows import any_indices

# Written once, by the first writer of version 2, from the values below. It is never edited.
STORED = Path(__file__).parents[1] / "compatibility/stored/version-2.safetensors"
FIRST = [[0, -1, -1, -1], [0, 1, -1, -1], [3, 9, 10, 30], [7, 0, 5, 2], [1, 70000, -1, -1]]
THIRD = [[-1, -1, -1, -1], [0, 1, 2, 3], [0, 2, 3, 5], [4, -1, 4, -9], [2**24 - 1, -1, -1, -1]]
INDICES = torch.tensor([FIRST, FIRST, THIRD, FIRST], dtype=torch.int32).transpose(0, 1)
IDS, MODEL = [11, -1, 2**40, 0, 7], {"model_type": "glm_moe_dsa", "index_topk": 4, "é": [1.5]}


def parts_of(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata(), safetensors.numpy.load_file(path)


def checksum(metadata, tensors):
    lines = "".join(f"{key}={value}\n" for key, value in sorted(metadata.items()) if key != "crc32")
    data = lines.encode() + b"".join(tensors[name].tobytes() for name in sorted(tensors))
    return f"{zlib.crc32(data):08x}"


def table_of(tensors, layer):
    return np.frombuffer(zlib.decompress(tensors[f"{layer}.table"]), "<i4").reshape(3, -1).cumsum(1)


def deflated(values):
    return np.frombuffer(zlib.compress(np.asarray(values).tobytes()), np.uint8)


def plain_rows(tensors, layer, k):
    """A reader written from the docs alone."""
    low, high = (tensors[f"{layer}.{name}"].tobytes() for name in ("low", "high"))
    verbatim = iter(tensors[f"{layer}.verbatim"].tolist())
    for count, width, size in table_of(tensors, layer).T.tolist():
        if count == -1:
            yield next(verbatim)
            continue
        row, used = list(range(count)), (count * width + 7) // 8
        fields, unary = int.from_bytes(low[:used], "little"), int.from_bytes(high[:size], "little")
        low, high, position = low[used:], high[size:], -1
        for column in range(count if size else 0):
            zeros = (unary & -unary).bit_length() - 1
            row[column] = position = position + 1 + (zeros << width) + fields % 2**width
            fields, unary = fields >> width, unary >> zeros + 1
        yield row + [-1] * (k - count)


def test_the_stored_file_opens_whole_and_is_what_is_written_today(tmp_path):
    recording = Recording.load(STORED, tokens=5, layers=4, k=4)
    assert (recording.token_ids.tolist(), recording.model) == (IDS, MODEL)
    assert torch.equal(recording.indices, INDICES)
    recording.save(tmp_path / "r")
    stored, written = parts_of(STORED)[1], parts_of(tmp_path / "r")[1]
    assert stored.keys() == written.keys()
    for name in stored:  # zlib's own bytes may change
        plain = zlib.decompress if name.endswith(("table", "ids")) else bytes
        assert plain(stored[name]) == plain(written[name])


def test_a_reader_written_from_the_docs_reads_any_file(tmp_path):
    for seed in range(40):
        Recording(indices := any_indices(seed)).save(tmp_path / "r")
        metadata, tensors = parts_of(tmp_path / "r")
        assert [int(metadata[name]) for name in ("tokens", "layers", "k")] == list(indices.shape)
        assert (metadata["version"], metadata["crc32"]) == ("2", checksum(metadata, tensors))
        layers = [list(plain_rows(tensors, n, indices.shape[2])) for n in tensors["sources"]]
        assert layers == indices.transpose(0, 1).tolist()
        assert torch.equal(Recording.load(tmp_path / "r").indices, indices)


def test_the_tokens_and_the_model_are_saved_where_known(tmp_path):
    recording = Recording(INDICES, token_ids=np.array(IDS), model={"k": np.int8(4), "r": (1, 2)})
    recording.save(tmp_path / "r")
    loaded = Recording.load(tmp_path / "r")
    assert loaded.model == recording.model == {"k": 4, "r": [1, 2]}
    with pytest.raises(RecordingError, match="token 4 was 7 and is now 8"):
        loaded.check_tokens(torch.tensor([*IDS[:4], 8]))
    for indices, ids in [(INDICES[:2], IDS[:2]), (INDICES.repeat(2, 1, 1), IDS + [-1] * 5)]:
        recording.indices = indices
        recording.save(tmp_path / "r")
        assert Recording.load(tmp_path / "r").token_ids.tolist() == ids
    Recording(INDICES).save(tmp_path / "r")
    loaded = Recording.load(tmp_path / "r")
    assert (loaded.token_ids, loaded.model) == (None, None)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("glm", "model must be a mapping, got str"),
        ({"dtype": torch.int32}, "only what JSON can: got a dtype"),
        ({"scale": float("nan")}, "only what JSON can"),
        ({"notes": "n" * 2**20}, "model may take 1048576 bytes"),
    ],
)
def test_a_model_that_cannot_be_saved_is_refused(model, message):
    with pytest.raises(DSAError, match=message):
        Recording(INDICES, model=model)


def test_a_damaged_file_of_version_1_is_refused(tmp_path):
    whole = STORED.with_name("version-1.safetensors").read_bytes()
    for contents, message in [
        (whole[:-1], "cut off"),
        (whole[:-1] + b"\x01", "checksum"),
        (whole.replace(b"I32", b"F32"), "must hold int32"),
        (whole.replace(b'"version":"1"', b'"version":"2"'), "gives tokens as None"),
    ]:
        (tmp_path / "r").write_bytes(contents)
        with pytest.raises(RecordingError, match=message):
            Recording.load(tmp_path / "r")


def test_any_damage_is_refused_with_its_cause_or_changes_nothing(tmp_path):
    whole, random, causes = STORED.read_bytes(), np.random.default_rng(0), set()
    known = "cut off|not a recording|version|checksum|lacks|must hold|no size|refers to|repeats"
    for _ in range(1500):
        damaged, at = bytearray(whole), random.integers(len(whole))
        span = slice(at, at + random.integers(1, 9))
        match random.integers(4):
            case 0:
                damaged[at] ^= 1 << random.integers(8)
            case 1:
                damaged[span] = random.bytes(len(damaged[span]))
            case 2:
                damaged[at] = random.choice(list(b"0123456789 "))
            case 3:
                damaged[span] = random.bytes(random.integers(9))
        (tmp_path / "r").write_bytes(damaged)
        try:
            loaded = Recording.load(tmp_path / "r")
        except RecordingError as error:
            causes.add(re.search(known, str(error))[0])
        else:
            assert (loaded.token_ids.tolist(), loaded.model) == (IDS, MODEL)
            assert torch.equal(loaded.indices, INDICES)
    assert causes >= {"cut off", "version", "checksum", "lacks"}


EMPTY_ROWS = {
    **{f"{layer}.verbatim": np.zeros((0, 10**12), np.int32) for layer in (0, 2)},
    **{f"{layer}.{name}": np.zeros(0, np.uint8) for layer in (0, 2) for name in ("low", "high")},
    **{f"{layer}.table": deflated(np.zeros(15, "<i4")) for layer in (0, 2)},
}


def rewritten(folder, changes):
    """The stored file as a faulty writer would have made it, with a checksum that matches."""
    metadata, tensors = parts_of(STORED)
    for name, value in changes.items():
        if isinstance(name, tuple):  # a field of layer 0's table, and a token
            (table := table_of(tensors, 0))[name] = value
            tensors["0.table"] = deflated(np.diff(table, prepend=0).astype("<i4"))
        elif value is None:
            del tensors[name]
        else:
            (metadata if isinstance(value, str) else tensors)[name] = value
    metadata["crc32"] = checksum(metadata, tensors)
    safetensors.numpy.save_file(tensors, folder / "r", metadata)
    return folder / "r"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": str(10**9)}, "promises 1000000000 tokens, but '0.table' holds 5"),
        ({"tokens": str(10**17)}, "tokens=100000000000000000 is over the format's limit"),
        ({"layers": str(10**12)}, "layers=1000000000000 is over the format's limit, 65536"),
        ({"k": str(10**12), **EMPTY_ROWS}, "k=1000000000000 is over the format's limit"),
        ({"model": json.dumps({"a": "n" * 2**20})}, "its model takes 1048585 bytes"),
        ({"version": "3"}, "gives start as None"),
        ({"tokens": "4"}, "promises 4 tokens, but '0.table' holds something else"),
        ({"tokens": "-5"}, "gives tokens as '-5', no size"),
        ({"layers": "60000"}, r"'sources' must hold int32 \(60000\)"),
        ({"layers": "20000", "sources": np.arange(20000, dtype=np.int32)}, "lacks the tensor '1"),
        ({"k": str(10**6)}, r"'0.verbatim' must hold int32 \(rows, 1000000\)"),
        ({"0.table": deflated(np.zeros(10**7, np.uint8))}, "holds something else"),
        ({"0.table": np.ones(9, np.uint8)}, "'0.table' is no zlib stream"),
        ({"token_ids": deflated([1, 2])}, "promises 5 tokens, but 'token_ids' holds 2"),
        ({"2.high": None}, "lacks the tensor '2.high'"),
        ({"1.low": np.ones(1, np.uint8)}, "'1.low', which nothing refers to"),
        ({"sources": np.array([0, 2, 2, 0], np.int32)}, "layer 1 repeats 2"),
        ({"sources": np.array([0, 0, 2, 1], np.int32)}, "layer 3 repeats 1"),
        ({(0, 1): 5}, "in layer 0, token 1 cannot have count 5"),
        ({(1, 2): 25}, "token 2 cannot have count 4, width 25"),
        ({(2, 2): 2**30}, "token 2 cannot have count 4, width 2 and size 1073741824"),
        ({(1, 2): 20}, "its table promises 14 low bytes, but it holds 5"),
        ({(0, 0): -1}, "its table promises 2 verbatim rows, but it holds 1"),
        ({(0, 2): 3}, "token 2 has 4 positions, not 3"),
        ({"model": "{"}, "its model is no JSON"),
        ({"model": "[]"}, "its model must be a JSON object"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused_before_memory_is_taken(
    changes, message, tmp_path
):
    path = rewritten(tmp_path, changes)
    tracemalloc.start()
    try:
        with pytest.raises(RecordingError, match=message):
            Recording.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20 + 4 * path.stat().st_size
    finally:
        tracemalloc.stop()


def test_whatever_bits_a_file_holds_its_rows_are_those_that_the_docs_give(tmp_path):
    random, tensors, opened = np.random.default_rng(0), parts_of(STORED)[1], 0
    for _ in range(100):
        low, high = tensors["0.low"], tensors["0.high"].copy()
        high[random.integers(len(high))] = random.integers(256)
        changes = {"0.low": random.integers(256, size=len(low), dtype=np.uint8), "0.high": high}
        path = rewritten(tmp_path, changes | {"later": "metadata is ignored"})
        if np.unpackbits(high).sum() == np.unpackbits(tensors["0.high"]).sum():
            opened += 1
            assert Recording.load(path).rows(0).tolist() == list(
                plain_rows(tensors | changes, 0, 4)
            )
        else:
            with pytest.raises(RecordingError, match="positions, not"):
                Recording.load(path)
    assert opened > 5


def test_a_tensor_that_the_file_lacks_the_bytes_for_is_refused(tmp_path):
    whole = STORED.read_bytes()
    size = int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8 : 8 + size])
    last = header["token_ids"]
    last["shape"], last["data_offsets"][1] = [2**40], last["data_offsets"][0] + 2**40
    text = json.dumps(header).encode()
    (tmp_path / "r").write_bytes(len(text).to_bytes(8, "little") + text + whole[8 + size :])
    with pytest.raises(RecordingError, match="cut off"):
        Recording.load(tmp_path / "r")


def of_empty_rows(folder, tokens, k):
    """A small file that inflates a thousandfold."""
    verbatim = {f"{layer}.verbatim": np.zeros((0, k), np.int32) for layer in (0, 2)}
    tables = dict.fromkeys(("0.table", "2.table"), deflated(np.zeros(3 * tokens, "<i4")))
    sizes = {"tokens": str(tokens), "k": str(k), "token_ids": None}
    return rewritten(folder, EMPTY_ROWS | verbatim | tables | sizes)


@contextlib.contextmanager
def little_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**24, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("wanted", [{"tokens": 20}, {"layers": 61}, {"k": 2048}])
def test_the_sizes_asked_for_are_checked_before_anything_is_inflated(wanted, tmp_path):
    path = of_empty_rows(tmp_path, 10**6, 4)
    for read, source in [(Recording.load, path), (Recording.from_bytes, path.read_bytes())]:
        tracemalloc.start()
        try:
            with pytest.raises(
                RecordingError, match="has {}=.*, not {}".format(*next(iter(wanted.items())))
            ):
                read(source, **wanted)
            assert tracemalloc.get_traced_memory()[1] < 2**20
        finally:
            tracemalloc.stop()


def test_running_out_of_memory_is_our_error(tmp_path, capsys):
    wide = Recording.load(of_empty_rows(tmp_path, 1000, 2**24))
    other = Recording(torch.zeros(1, 1, 1, dtype=torch.int32).expand(wide.shape))
    empty = np.zeros(7 * 10**7, np.uint8)
    large = safetensors.numpy.save({"0.low": empty}, parts_of(STORED)[0])
    path = of_empty_rows(tmp_path, 2 * 10**7, 4)
    for call, purpose in [
        (lambda: Recording.load(path), "load the recording"),
        (lambda: Recording.from_bytes(large), "load the recording"),
        (lambda: wide.indices, r"unpack a recording of shape \(1000, 4, "),
        (lambda: wide.rows(0), "unpack 1000 rows"),
        (lambda: wide.compare(other), "compare recordings of k=16777216"),
    ]:
        with pytest.raises(RecordingError, match=f"no memory to {purpose}"), little_memory():
            call()
    with little_memory():
        status = main(["compare", str(path), str(path)])
    assert status == 2
    assert "no memory to load" in capsys.readouterr().err
