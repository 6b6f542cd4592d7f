"""`Arithmetic`: how an engine quantises a model's keys and queries, as one named value.

Engines differ in details that change a few percent of the selected keys, so a trainer must repeat
the rollout's. Recordings store the names in `ARITHMETICS`: never change what a name means.
"""

from typing import NamedTuple

from dsa_runtime.arguments import check_flag
from dsa_runtime.config.spelling import name_of, not_among
from dsa_runtime.errors import ArgumentError
from dsa_runtime.kernels.quantise.launcher import Quantiser

SCALE_FORMATS = ("float32", "ue8m0")
"""The scale formats that store a scale as a float32."""
BYTE_SCALES = "ue8m0-bytes"


class Arithmetic(NamedTuple):
    key_format: str
    keys: Quantiser
    queries: Quantiser
    byte_scales: bool = False
    """Whether a page stores an FP8 scale as its exponent. This changes no score."""

    @property
    def rotates(self) -> bool:
        return self.keys.hadamard

    @property
    def scale_format(self) -> str:
        """How the keys' scales are stored, in the words of `PagedKeyCache`."""
        if self.byte_scales:
            return BYTE_SCALES
        return "ue8m0" if self.keys.power_of_two else "float32"

    def with_rotation(self, hadamard: bool) -> "Arithmetic":
        keys, queries = (each._replace(hadamard=hadamard) for each in (self.keys, self.queries))
        return self._replace(keys=keys, queries=queries)


def _both(key_format: str, quantiser: Quantiser) -> Arithmetic:
    return Arithmetic(key_format, quantiser, quantiser)


_UE8M0 = Quantiser(power_of_two=True)
_RECIPROCAL = Quantiser(reciprocal=True)
_MXFP4 = Quantiser(power_of_two=True, least_amax=0)
_SGLANG_MXFP4 = _MXFP4._replace(least_amax=6e-4)  # its least scale is 1e-4
# A kernel that rotates and quantises in one pass keeps the rotated values in float32.
_FUSED_ROTATION = Quantiser(hadamard=True, rounds_rotated=False)
_SGLANG_V4 = _FUSED_ROTATION._replace(reciprocal=True)

ARITHMETICS = {
    "sglang-unfused": Arithmetic("fp8", _RECIPROCAL, _UE8M0).with_rotation(True),
    "sglang-unfused-unrotated": Arithmetic("fp8", _RECIPROCAL, _UE8M0),
    "sglang-fused": _both("fp8", _RECIPROCAL),
    "sglang-fused-rotated": Arithmetic("fp8", _RECIPROCAL, _SGLANG_V4).with_rotation(True),
    "sglang-v4": _both("fp8", _SGLANG_V4),
    "sglang-v4-mxfp4": _both(
        "mxfp4", _FUSED_ROTATION._replace(power_of_two=True, ties_to_zero=True)
    ),
    "sglang-v4.1": _both("mxfp4", _SGLANG_MXFP4),
    "sglang-mxfp4-rotated": _both("mxfp4", _SGLANG_MXFP4).with_rotation(True),
    "vllm-v3.2": _both("fp8", _UE8M0),
    "vllm-hy4": Arithmetic("fp8", _UE8M0, _UE8M0._replace(least_amax=1e-10)),
    "rotated-ue8m0": _both("fp8", _UE8M0).with_rotation(True),
    "hy4-flash": _both("fp8", _FUSED_ROTATION._replace(power_of_two=True)),
    "mxfp4": _both("mxfp4", _MXFP4),
    "bf16": _both("bf16", Quantiser()),
}
"""docs/key-formats.md says which engine uses each for which models."""
_PLAIN = {
    "fp8": _both("fp8", Quantiser()),
    "mxfp4": ARITHMETICS["mxfp4"],
    "bf16": ARITHMETICS["bf16"],
}


def sglang_token_arithmetic(*, fused: bool, rotated: bool) -> str:
    """The name for SGLang's `Indexer`, with or without its fused kernels and its rotation."""
    if fused:
        return "sglang-fused-rotated" if rotated else "sglang-fused"
    return "sglang-unfused" if rotated else "sglang-unfused-unrotated"


def check_arithmetic(name: object) -> str:
    """Return `name` as `ARITHMETICS` spells it."""
    if (known := name_of(name)) is None or known not in ARITHMETICS:
        raise ArgumentError(not_among("arithmetic", name, ARITHMETICS))
    return known


def choose_arithmetic(
    name: str | None = None,
    key_format: str | None = None,
    hadamard: bool | None = None,
    scale_format: str | None = None,
) -> Arithmetic:
    """Combine the options of `PagedKeyCache`. None means that an option was not given."""
    if key_format not in (None, *_PLAIN):
        listed = ", ".join(map(repr, _PLAIN))
        raise ArgumentError(f"key_format must be one of {listed}, got {key_format!r}")
    if scale_format not in (None, *SCALE_FORMATS, BYTE_SCALES):
        raise ArgumentError(
            f"scale_format must be 'float32', 'ue8m0' or 'ue8m0-bytes', got {scale_format!r}"
        )
    chosen = _PLAIN[key_format or "fp8"] if name is None else ARITHMETICS[check_arithmetic(name)]
    power_of_two = scale_format in ("ue8m0", BYTE_SCALES)
    if key_format not in (None, chosen.key_format):
        raise _conflict(name, "key_format", chosen.key_format, key_format)
    if chosen.key_format == "bf16" and power_of_two:
        raise ArgumentError(f"bf16 keys have no scales, so no scale_format={scale_format!r}")
    if chosen.key_format == "fp8" and scale_format is not None:
        if name is None:
            chosen = _both("fp8", Quantiser(power_of_two=power_of_two))
        elif power_of_two != chosen.keys.power_of_two:
            raise _conflict(name, "scale_format", chosen.scale_format, scale_format)
        chosen = chosen._replace(byte_scales=scale_format == BYTE_SCALES)
    return chosen if hadamard is None else chosen.with_rotation(check_flag("hadamard", hadamard))


def _conflict(name: str | None, option: str, own: str, given: str | None) -> ArgumentError:
    return ArgumentError(
        f"arithmetic={name!r} has {option}={own!r}, but {option}={given!r} was passed too; "
        "pass only one of the two"
    )
