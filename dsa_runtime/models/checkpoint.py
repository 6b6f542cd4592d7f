"""Reads a model's config, and a few of its tensors, from a Hugging Face folder."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from dsa_runtime.errors import ConfigError

_INDEX, _UNSHARDED = "model.safetensors.index.json", "model.safetensors"
_Prefixes = tuple[str, ...]


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(contents, dict):
        raise ConfigError(f"{path} must hold a JSON object, got {type(contents).__name__}")
    return contents


def read_tensors(folder: Path, prefixes: _Prefixes) -> dict[str, Tensor]:
    """The tensors whose names start with one of `prefixes`, as they are stored.

    With an index, each comes from the file that the index names, and no other file is opened.
    """
    indexed = os.path.lexists(folder / _INDEX)  # a broken link is an error, not an absent index
    files = (_files_from_index if indexed else _files_by_search)(folder, prefixes)
    tensors = {}
    for name, path in files.items():
        with _opened(path) as file:
            if name not in file.keys():  # noqa: SIM118
                raise ConfigError(
                    f"{folder / _INDEX} puts {name} in {path.name}, which does not hold it; "
                    "download both again"
                )
            tensors[name] = file.get_tensor(name)
    return tensors


def _files_from_index(folder: Path, prefixes: _Prefixes) -> dict[str, Path]:
    files = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ConfigError(f"{folder / _INDEX} must have a weight_map from tensors to file names")
    return {name: folder / file for name, file in files.items() if name.startswith(prefixes)}


def _files_by_search(folder: Path, prefixes: _Prefixes) -> dict[str, Path]:
    """Without an index, `model.safetensors` decides. Other files count only if it lacks a layer."""
    if (folder / _UNSHARDED).exists() and (names := _names(folder / _UNSHARDED, prefixes)):
        return dict.fromkeys(names, folder / _UNSHARDED)
    files: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*.safetensors")):
        for name in _names(path, prefixes):
            if files.setdefault(name, path) != path:
                raise ConfigError(
                    f"{name} is in both {files[name].name} and {path.name}, and {folder} has no "
                    f"{_INDEX} to say which counts; add it, or remove the stale file"
                )
    return files


def _names(path: Path, prefixes: _Prefixes) -> list[str]:
    with _opened(path) as file:
        return [name for name in file.keys() if name.startswith(prefixes)]  # noqa: SIM118


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
