"""Turns a checkpoint's FP8 weights and their scales into float32, whichever tool quantised them.

Every supported format follows one rule: a weight `[out, in]` is cut into blocks, and each block is
multiplied by its scale. The tools differ in the scale tensor's name and in the block, which may
be a tile, a run of one row, a whole row or the whole weight.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.arguments import FLOAT_DTYPES
from dsa_runtime.config.config_json import read_section
from dsa_runtime.errors import ConfigError

_ScaleBlock = tuple[int, int]

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_SCALES = ("weight_scale_inv", "weight_scale", "scale")
_ACTIVATIONS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")
# A tensor with one of these names shows that the weight has a format that we do not read.
_REFUSED = {
    "weight_scale_2": "NVFP4",
    "weight_global_scale": "NVFP4",
    "qweight": "INT4 or INT8 from GPTQ or AWQ",
    "weight_packed": "packed INT4, INT8 or MXFP4",
    "weight.absmax": "4 bits from bitsandbytes",
}
_USUAL_BLOCK, _MXFP8_BLOCK = (128, 128), (1, 32)
_REMEDY = "use a checkpoint whose indexer is FP8, bfloat16, float16 or float32"


def dequantise(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return `tensors` with each FP8 weight as float32, and without scales or zero points.

    Activations are not quantised here, so their scales are dropped.
    """
    for suffix, kind in _REFUSED.items():
        for name in tensors:
            if name.endswith(f".{suffix}"):
                raise ConfigError(f"{name} belongs to a weight in {kind}; {_REMEDY}")
    plain = {name: v for name, v in tensors.items() if name.rpartition(".")[2] not in _ACTIVATIONS}
    for name in [name for name in plain if name.endswith(".weight")]:
        values, module = plain[name], name.removesuffix("weight")
        if values.is_floating_point() and values.element_size() > 1:
            continue
        if values.dtype not in _FP8 or values.dim() != 2:
            raise ConfigError(
                f"{name} is {values.dtype} {list(values.shape)}, as INT4, INT8 and FP4 weights "
                f"are, and not an FP8 matrix; {_REMEDY}"
            )
        if (zero := plain.pop(f"{name}_zero_point", None)) is not None and zero.float().any():
            raise ConfigError(f"{name}_zero_point is not zero, as FP8's must be; {_REMEDY}")
        # A second scale tensor stays, and is then refused as one that the layer does not have.
        found = next((module + each for each in _SCALES if module + each in plain), None)
        blocks = _declared_blocks(config)
        if found is None:
            grid = _grid(values, blocks[0] if blocks else _USUAL_BLOCK)
            raise ConfigError(
                f"{name} is FP8, but has no scales: expected {name}_scale_inv of shape {grid}, "
                f"{name}_scale or {module}scale"
            )
        plain[name] = _multiply(values, found, plain.pop(found), blocks)
    return plain


def check_finite(name: str, values: Tensor) -> None:
    """A NaN in the weights makes every score NaN, and then each row selects its first k keys."""
    if count := count_not_finite(values):
        raise ConfigError(
            f"{count} of the {values.numel()} values of {name} are NaN or infinite; "
            "the weights are damaged, so download or export them again"
        )


def count_not_finite(values: Tensor) -> int:
    """A finite sum shows that all values are finite, in one pass and without a copy."""
    if values.dtype in FLOAT_DTYPES and values.detach().sum().isfinite():
        return 0
    return int(values.float().isfinite().logical_not_().sum())


def _multiply(values: Tensor, name: str, scales: Tensor, declared: list[_ScaleBlock]) -> Tensor:
    rows, columns = values.shape
    block = _block(values, name, scales, declared)
    if scales.dtype == torch.uint8 and block == _MXFP8_BLOCK:
        scales = torch.exp2(scales.float() - 127)  # E8M0, which older torch has no dtype for
    if not scales.is_floating_point():
        raise ConfigError(
            f"{name} is {scales.dtype}; scales must be floating-point, or MXFP8's exponent bytes"
        )
    check_finite(name, scales)
    grid = scales.float().reshape(_grid(values, block))
    grid = grid.repeat_interleave(min(block[0], rows), 0)[:rows]
    return values.float() * grid.repeat_interleave(min(block[1], columns), 1)[:, :columns]


def _block(values: Tensor, name: str, scales: Tensor, declared: list[_ScaleBlock]) -> _ScaleBlock:
    """Infer the block from the shape of `scales`. If several fit, the config's block wins."""
    rows, columns = values.shape
    shape = [*scales.shape, 1, 1][: max(scales.dim(), 2)]
    fitting = [block for block in declared if _grid(values, block) == shape]
    if len({(min(down, rows), min(across, columns)) for down, across in fitting}) > 1:
        raise ConfigError(
            f"{name} fits each of the blocks {fitting} in quantization_config; "
            "set its weight_block_size to the indexer's"
        )
    others = [(rows, columns), (1, columns), _MXFP8_BLOCK]
    if declared and name.endswith("_inv"):  # `weight_scale_inv` always uses the config's block
        others = []
    allowed = [*(declared or [_USUAL_BLOCK]), *others]
    for block in allowed:
        if _grid(values, block) == shape:
            return block
    shapes = " or ".join(dict.fromkeys(str(_grid(values, block)) for block in allowed))
    raise ConfigError(
        f"{name} has shape {list(scales.shape)}, but its weight of {[rows, columns]} needs "
        f"{shapes}; check quantization_config's weight_block_size"
    )


def _grid(values: Tensor, block: _ScaleBlock) -> list[int]:
    return [-(-size // step) for size, step in zip(values.shape, block, strict=True)]


def _declared_blocks(config: Mapping[str, Any]) -> list[_ScaleBlock]:
    settings = read_section(config, "quantization_config")
    if (block := settings.get("weight_block_size")) is not None:
        return [_as_block("weight_block_size", block)]
    return list(dict.fromkeys(_nested_blocks(settings)))


def _nested_blocks(settings: Mapping[str, Any], of_weights: bool = False) -> list[_ScaleBlock]:
    """The weights' blocks in a compressed-tensors or Quark config, which nests them by layer."""
    blocks = []
    for key, value in settings.items():
        if isinstance(value, Mapping):
            blocks += _nested_blocks(value, key in ("weight", "weights"))
        elif of_weights and value and key in ("block_structure", "block_size"):
            blocks.append(_as_block(key, value))
        elif of_weights and key == "group_size" and value not in (None, -1):
            blocks.append(_as_block(key, [1, value]))
    return blocks


def _as_block(key: str, value: object) -> _ScaleBlock:
    sizes = value
    if isinstance(value, str):  # such as "64x64"
        sizes = [int(size) if size.isdecimal() else 0 for size in value.split("x")]
    match sizes:
        case [int(down), int(across)] if min(down, across) > 0:
            return down, across
    raise ConfigError(f"quantization_config's {key} must be two positive integers, got {value!r}")
