"""The settings of torch that a caller may have left on, each as a context manager."""

import contextlib

import torch


@contextlib.contextmanager
def _setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def matmul_precision(value):
    return _setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, value)


def default_dtype(value):
    return _setting(torch.get_default_dtype, torch.set_default_dtype, value)


STATES = {
    "bfloat16 autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "float16 autocast": lambda device: torch.autocast(device, torch.float16),
    "default bfloat16": lambda device: default_dtype(torch.bfloat16),
    "default float64": lambda device: default_dtype(torch.float64),
    "default device": lambda device: torch.device("meta"),
    "inference mode": lambda device: torch.inference_mode(),
    "TF32": lambda device: matmul_precision("high"),
    "bfloat16 products": lambda device: matmul_precision("medium"),
}
