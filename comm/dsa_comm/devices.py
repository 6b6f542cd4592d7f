"""Turns a name such as "cuda" into a `torch.device`, and checks that it exists."""

import re

import torch

from dsa_comm.errors import SetupError
from dsa_comm.numbers import as_int

# torch's own parser keeps 8 bits of the index, so it would read "cuda:256" as GPU 0.
_NAME = re.compile(r"(cpu|cuda)(?::([0-9]+))?")


def resolve_device(device: torch.device | str | int) -> torch.device:
    """The CPU, or a GPU that torch finds, with its index filled in.

    `device` is "cpu", "cuda" (the current GPU) or "cuda:N", in any case and spacing; such a
    `torch.device`; or, as in torch, a GPU's number. Anything else raises `SetupError`.
    """
    name = ""
    if isinstance(device, str | torch.device):
        name = "".join(str(device).lower().split())
    elif (number := as_int(device)) is not None:
        name = f"cuda:{number}"
    if (parsed := _NAME.fullmatch(name)) is None:
        raise SetupError(f"device must be cpu, cuda or cuda:N, got {device!r}")
    kind, index = parsed.groups()
    if kind == "cpu":
        return torch.device("cpu")
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= found:
        raise SetupError(
            f"device is {name!r}, but torch {torch.__version__} finds {found} CUDA "
            f"device{'' if found == 1 else 's'}; use {'a lower index or ' if found else ''}'cpu'"
        )
    return torch.device("cuda", torch.cuda.current_device() if index is None else int(index))
