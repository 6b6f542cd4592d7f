"""How large a recording's file is. Scores are random, and so the selections have no clusters."""

import math
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from bench.collectives.table import Row
from dsa_runtime import LayerReuse, Recording, select_topk

K = 2048
_SAMPLE = 256  # tokens; version 1 would take 84 GB for all of GLM-5.2's
GLM_LAYERS, GLM_TOKENS, GLM_REUSE = 78, 2**17, LayerReuse(frequency=4, offset=3)


def window_rows(device: torch.device) -> list[Row]:
    rows: list[Row] = []
    for length in (K, 3000, 2**12, 2**15, 100_000, 2**17, 2**20):
        indices = _selections(torch.full((_SAMPLE,), length, device=device))[:, None]
        bits, target = 8 * _file_bytes(indices) / indices.numel(), 3 + math.log2(length / K)
        rows.append({"window": length, "bits": f"{bits:.2f}", "target": f"{target:.2f}"})
    return rows


def model_rows(device: torch.device) -> list[Row]:
    """The sample's tokens are evenly spaced, and each has its own window."""
    step = GLM_TOKENS // _SAMPLE
    lengths = torch.arange(step // 2, GLM_TOKENS, step, device=device)
    sources = [GLM_REUSE.source(layer) for layer in range(GLM_LAYERS)]
    selected = {source: _selections(lengths) for source in set(sources)}
    indices = torch.stack([selected[source] for source in sources], 1)
    before, now = indices.nbytes / _SAMPLE / 1000, _file_bytes(indices) / _SAMPLE / 1000
    sizes = {"version 1, kB a token": before, "version 2": now, "times smaller": before / now}
    return [{"selecting layers": len(selected), **sizes}]


def spread_indices(lengths: Tensor) -> Tensor:
    """Rows with a random key in each of k equal parts of their window. Nothing is scored."""
    columns, parts = torch.arange(K + 1, device=lengths.device), []
    for part in lengths[:, None].split(256):
        edges = columns * part.clamp(min=K) // K
        inside = (torch.rand(len(part), K, device=lengths.device) * edges.diff()).long()
        parts.append((edges[:, :-1] + inside).masked_fill_(columns[:-1] >= part, -1).int())
    return torch.cat(parts)


def _selections(lengths: Tensor) -> Tensor:
    def select(part: Tensor) -> Tensor:
        return select_topk(torch.rand(len(part), int(part.max()), device=part.device), part, K)

    return torch.cat([select(part) for part in lengths.split(16)])


def _file_bytes(indices: Tensor) -> int:
    with tempfile.TemporaryDirectory() as folder:
        Recording(indices).save(path := Path(folder, "recording"))
        if Recording.load(path).compare(Recording(indices)) is not None:
            raise SystemExit("the file does not hold the indices that were saved")
        return path.stat().st_size
