"""The codec's CPU and GPU sides write the same bytes as the release, and read any valid code."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from dsa_runtime import Recording, RecordingError, Replay
from dsa_runtime.kernels.packing.layers import (
    DECODE_ROWS,
    ENCODE_ROWS,
    MEASURE_ROWS,
    SUMMARISE_ROWS,
)
from dsa_runtime.recordings import rice_gpu
from dsa_runtime.recordings.packed_layer import PackedLayer
from dsa_runtime.recordings.possible_rows import check_windows
from tests.jit.nvrtc import ELF, needs_nvrtc
from tests.recordings.rows import any_row

# Release 0.1.0 wrote this file, with k = 2101: rows of every form, and codes of every width.
RELEASED = Path(__file__).parents[1] / "compatibility/stored/every-width.safetensors"
# The kernels give a thread 8 columns, a warp 256 and a block 2048.
KS = [1, 2, 7, 8, 9, 255, 257, 2047, 2048, 2049, 4096, 8192, 20011]
GUARD = 123456789


def mixed_rows(random, k):
    """Random rows of every form, and rows whose gaps are all in one place."""
    rows = [any_row(random, k) for _ in range(40)]
    for end in (k, k + 1, 2 * k, 3 * k - 1, 2**24, 2**24 + 1):
        for early in (0, k // 2, k - 1):
            rows.append(np.append(np.arange(early), np.arange(end - k + early, end)))
    for column in {0, 7, 8, 256, 2047, 2048, k - 1} & set(range(k)):
        for wrong in (-1, -2, 2 * column - 2):
            rows.append(np.where(np.arange(k) == column, wrong, 2 * np.arange(k)))
    return torch.from_numpy(random.permutation(rows).astype(np.int32))


def views(rows, device):
    """Buffers of guard values, each with a view of the shape of `rows` in another layout."""
    tokens, k = rows.shape
    for view in (
        lambda flat: flat[1 : 1 + tokens * k].view(tokens, k),
        lambda flat: flat[1 : 1 + tokens * k].view(k, tokens).T,
        lambda flat: flat.view(tokens, 3, k + 1)[:, 1, 1:],
        lambda flat: flat.view(tokens, k + 1, 3)[:, 1:, 1],
    ):
        flat = torch.full((tokens * 3 * (k + 1),), GUARD, dtype=torch.int32, device=device)
        yield flat, view(flat)


def any_code(random, k):
    """A layer that no writer would make but that a reader accepts, and its rows by the format."""
    table, lows, highs, rows = [], [], [], []
    for _ in range(12):
        count, width = int(random.choice([k, random.integers(1, k + 1)])), int(random.integers(25))
        count = min(count, 8 << 28 - width)
        most = min(count, 1 << 28 - width)
        size = int(random.choice([most, random.integers(-(-count // 8), most + 1)]))
        ones = np.sort(random.choice(8 * size, count, replace=False))
        highs.append(np.packbits(np.isin(np.arange(8 * size), ones), bitorder="little"))
        lows.append(random.integers(256, size=-(-count * width // 8), dtype=np.uint8))
        bits = np.unpackbits(lows[-1], bitorder="little")[: count * width].reshape(count, width)
        gaps = (np.diff(ones, prepend=-1) - 1 << width) + bits @ (1 << np.arange(width))
        rows.append(np.append(np.cumsum(gaps + 1) - 1, [-1] * (k - count)))
        table.append((count, width, size))
    streams = np.concatenate(lows), np.concatenate(highs), np.empty((0, k), np.int32)
    layer = PackedLayer(np.array(table, np.int32).T, *map(torch.from_numpy, streams))
    return layer, torch.from_numpy(np.array(rows, np.int32))


def test_a_file_holds_the_tensors_that_the_release_wrote(device, tmp_path):
    released = Recording.load(RELEASED)
    assert set(released.contents.stored[0].table[1]) == set(range(24))
    Recording(released.rows(0, device=device)[:, None]).save(tmp_path / "r")
    torch.testing.assert_close(load_file(tmp_path / "r"), load_file(RELEASED), rtol=0, atol=0)


@pytest.mark.parametrize("k", KS)
def test_any_rows_in_any_layout_get_the_cpus_code_and_come_back(k, device):
    random = np.random.default_rng(k)
    rows = mixed_rows(random, k)
    expected = PackedLayer.pack(rows)
    assert expected.fault() is None
    for flat, view in views(rows, device):
        layer = PackedLayer.pack(view.copy_(rows))
        assert layer.same_as(expected)
        start, stop = np.sort(random.integers(len(rows) + 1, size=2))
        view.fill_(GUARD)
        layer.unpack(0, view[:start])
        layer.to(view.device).unpack(start, view[start:stop])
        layer.unpack(stop, view[stop:])
        assert torch.equal(view.cpu(), rows)
        assert (flat != GUARD).sum() == rows.numel()


@pytest.mark.gpu
def test_a_large_layer_crosses_the_bus_in_pieces_and_holds_no_pinned_memory(monkeypatch):
    monkeypatch.setattr(rice_gpu, "_MOST_DIRECT_BYTES", 0)
    monkeypatch.setattr(rice_gpu, "_PIECE_BYTES", 1001)
    rows = mixed_rows(np.random.default_rng(0), 2048)
    layer = PackedLayer.pack(rows.cuda())
    assert layer.same_as(PackedLayer.pack(rows))
    assert all(stream.nbytes > 2002 and not stream.is_pinned() for stream in layer.streams)
    layer.unpack(0, out := torch.empty_like(rows, device="cuda"))
    assert torch.equal(out.cpu(), rows)


def test_layers_of_equal_sizes_are_stored_once_only_if_they_are_equal(device):
    rows = torch.tensor([[1, 5], [2, 5], [1, 5], [0, 1], [2, 5], [0, -1], [0, 1]], device=device)
    assert Recording(rows.int()[None]).packed().contents.sources == [0, 1, 0, 3, 1, 5, 3]


def test_expanded_rows_are_packed(device):
    for values in (torch.tensor(-1), torch.arange(0, 30, 3), torch.arange(70)[:, None]):
        rows = values.to(device, torch.int32).expand(70, 10)
        assert torch.equal(Recording(rows[:, None]).packed().rows(0), rows.cpu())


@pytest.mark.parametrize("k", KS)
def test_any_code_that_a_file_may_hold_is_read_as_the_format_says(k, device):
    layer, rows = any_code(np.random.default_rng(k), k)
    assert layer.fault() is None
    for flat, view in views(rows, device):
        layer.unpack(0, view)
        assert torch.equal(view.cpu(), rows)
        assert (flat != GUARD).sum() == rows.numel()


@pytest.mark.gpu
@pytest.mark.parametrize("k", [9, 2048, 5000])
@pytest.mark.parametrize("byte", [0, 1, 255])
def test_damage_that_no_check_has_seen_stays_inside_its_rows(k, byte):
    layer, rows = any_code(np.random.default_rng(k), k)
    layer.high.fill_(byte)
    for flat, view in views(rows, "cuda"):
        layer.unpack(0, view)
        assert torch.equal(view.cpu()[rows < 0], rows[rows < 0])
        view.fill_(GUARD)
        assert (flat == GUARD).all()


@pytest.mark.parametrize(("start", "shape"), [(-1, (2, 4)), (2, (2, 4)), (0, (3, 5))])
def test_rows_that_a_layer_lacks_are_refused(start, shape, device):
    out = torch.empty(shape, dtype=torch.int32, device=device)
    layer = PackedLayer.pack(torch.arange(12, dtype=torch.int32).view(3, 4)).to(out.device)
    with pytest.raises(IndexError, match=r"no .* rows from"):
        layer.unpack(start, out)


@pytest.mark.parametrize("k", [1, 9, 257, 2048, 4099])
def test_any_row_is_compared_with_its_window(k, device):
    rows = mixed_rows(np.random.default_rng(k), k)
    for _, view in views(rows, device):
        view.copy_(rows)
        for token, (row, given) in enumerate(zip(rows.numpy(), view.split(1), strict=True)):
            count, last = (row >= 0).sum(), int(row.max())
            for length in (last, last + 1):
                fits = last < max(length, 0) and count == min(max(length, 0), k)
                held = f"{count} positions up to {last}" if count else "nothing"
                refusal = pytest.raises(RecordingError, match=f"{token} of layer 3 has {held},")
                with contextlib.nullcontext() if fits else refusal:
                    check_windows("it", given, 3, token, torch.tensor([length], device=device))


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_replay_does_not_wait_for_the_gpu_and_runs_on_any_stream():
    rows = torch.arange(300 * 64, dtype=torch.int32).view(300, 64) * 3
    replay = Replay(Recording(rows[:, None]).packed(), "cuda")
    with torch.cuda.stream(torch.cuda.Stream()), never_waiting():
        parts = [replay.next(0, count, 64) for count in (1, 0, 299)]
    torch.cuda.synchronize()
    assert torch.equal(torch.cat(parts).cpu(), rows)


def test_a_compiled_function_may_pack(device):
    rows = torch.arange(40, dtype=torch.int32, device=device).view(5, 1, 8)
    packed = torch.compile(lambda rows: Recording(rows * 3).packed(), backend="eager")(rows)
    assert torch.equal(packed.indices, rows.cpu() * 3)


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_kernels_compile(arch, tmp_path):
    for source in (MEASURE_ROWS, ENCODE_ROWS, DECODE_ROWS, SUMMARISE_ROWS):
        assert source.compile(arch, {"DSA_HOPPER": arch != "sm_80"}, tmp_path).startswith(ELF)
