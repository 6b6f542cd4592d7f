"""Transports by name. A new one is a file with a subclass of `Transport`, and a line here.

The launchers read this list and must start without torch, so a transport's file imports torch and
its own library inside the functions that use them.
"""

from dsa_comm.errors import SetupError
from dsa_comm.transports.base import Transport
from dsa_comm.transports.cupy_nccl import CupyTransport
from dsa_comm.transports.process_group import ProcessGroupTransport
from dsa_comm.transports.pynccl import PyNcclTransport

AUTO = "auto"
DEFAULT = ProcessGroupTransport.name
"""Every group has this one, and "auto" uses it outside a capture."""

# In a capture, "auto" takes the first transport that every rank has. One that is listed after the
# default is therefore used only when it is asked for by name.
_TRANSPORTS: list[type[Transport]] = [PyNcclTransport, CupyTransport, ProcessGroupTransport]


def transport_names() -> tuple[str, ...]:
    """Every transport's name, in order of preference. "auto" is not among them."""
    return tuple(kind.name for kind in _TRANSPORTS)


def transport_class(name: str) -> type[Transport]:
    for kind in _TRANSPORTS:
        if kind.name == name:
            return kind
    known = ", ".join((AUTO, *transport_names()))
    raise SetupError(f"transport must be one of {known}, got {name!r}")


def needs_cuda(name: str) -> bool:
    """Whether a group on the CPU cannot ask for `name`, which is a transport's name or "auto"."""
    return name != AUTO and transport_class(name).needs_cuda
