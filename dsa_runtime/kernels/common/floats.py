"""Passes floats to kernels: a tensor's dtype as the macros of floats.cuh, a number as its bits."""

import struct

import torch


def float_defines(dtype: torch.dtype) -> dict[str, int]:
    return {"DSA_FLOAT32": dtype == torch.float32, "DSA_BFLOAT16": dtype == torch.bfloat16}


def float_bits(value: float) -> int:
    """`value` as a float32, for an `int` of a kernel's arguments."""
    bits: int = struct.unpack("i", struct.pack("f", value))[0]
    return bits
