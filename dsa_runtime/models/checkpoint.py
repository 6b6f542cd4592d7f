"""Reads a model's config, and a few of its tensors, from a Hugging Face folder."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from dsa_runtime.errors import ConfigError

_INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(contents, dict):
        raise ConfigError(f"{path} must hold a JSON object, got {type(contents).__name__}")
    return contents


def read_weights(folder: Path, prefix: str, config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it. FP8 weights come back as float32.

    With an index, only the shards that hold them need be there.
    """
    found: dict[str, Tensor] = {}
    for path in _files(folder, prefix):
        try:
            with safetensors.safe_open(path, framework="pt") as file:
                names = (name for name in file.keys() if name.startswith(prefix))  # noqa: SIM118
                found |= {name.removeprefix(prefix): file.get_tensor(name) for name in names}
        except (OSError, safetensors.SafetensorError) as error:
            raise ConfigError(f"cannot read {path}: {error}") from error
    for name in [name for name in found if name.endswith(".weight")]:
        if found[name].element_size() == 1:
            scales = found.pop(f"{name}_scale_inv", None)
            found[name] = _dequantise(prefix + name, found[name], scales, _block_size(config))
    return found


def _files(folder: Path, prefix: str) -> Iterable[Path]:
    if not (folder / _INDEX).exists():
        return sorted(folder.glob("*.safetensors"))
    places = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise ConfigError(f"{folder / _INDEX} must have a weight_map from tensors to file names")
    return sorted({folder / file for name, file in places.items() if name.startswith(prefix)})


def _block_size(config: Mapping[str, Any]) -> list[int]:
    settings = config.get("quantization_config") or {}
    block = settings.get("weight_block_size") if isinstance(settings, Mapping) else settings
    match block:
        case None:
            return [128, 128]
        case [int(down), int(across)] if min(down, across) > 0:
            return [down, across]
    raise ConfigError(
        f"quantization_config's weight_block_size must be two positive integers, got {block!r}"
    )


def _dequantise(name: str, values: Tensor, scales: Tensor | None, block: Iterable[int]) -> Tensor:
    down, across = block
    grid = (-(-values.shape[0] // down), -(-values.shape[-1] // across))
    fits = scales is not None and scales.is_floating_point() and scales.shape == grid
    if scales is None or not fits or values.dtype != torch.float8_e4m3fn:
        raise ConfigError(
            f"{name} is {values.dtype}; a quantised weight must be FP8 e4m3, beside a "
            f"floating-point {name}_scale_inv of shape {list(grid)}"
        )
    scales = scales.float().repeat_interleave(down, 0).repeat_interleave(across, 1)
    return values.float() * scales[: values.shape[0], : values.shape[1]]
