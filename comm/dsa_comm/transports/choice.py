"""Which transport carries CUDA tensors. Every rank of a group reaches the same answer."""

from collections.abc import Sequence
from typing import NamedTuple

from dsa_comm.errors import SetupError
from dsa_comm.topology import name_ranks
from dsa_comm.transports import cupy_nccl, process_group, pynccl

TRANSPORTS = ("auto", pynccl.NAME, cupy_nccl.NAME, process_group.NAME)


class Offer(NamedTuple):
    """What one rank asked for, and what stands in the way of each direct transport there."""

    wanted: str
    device_type: str
    pynccl: str | None
    cupy: str | None


class Choice(NamedTuple):
    eager: str
    captured: str
    reason: str


def choose(ranks: Sequence[int], offers: Sequence[Offer]) -> Choice:
    """Take the first direct transport that every rank has, unless one was asked for by name."""
    for field, label in (("wanted", "transport"), ("device_type", "device")):
        values = [getattr(offer, field) for offer in offers]
        if len(set(values)) > 1:
            listed = ", ".join(f"rank {r} has {v}" for r, v in zip(ranks, values, strict=True))
            raise SetupError(f"the ranks of a group must have the same {label}, but {listed}")
    wanted, fallback = offers[0].wanted, process_group.NAME
    if offers[0].device_type == "cpu":
        if wanted not in ("auto", fallback):
            raise SetupError(f"transport {wanted!r} needs CUDA, but the device is cpu; use 'auto'")
        return Choice(fallback, fallback, "CPU tensors travel over gloo")
    obstacles = {
        pynccl.NAME: _first_obstacle(ranks, [offer.pynccl for offer in offers]),
        cupy_nccl.NAME: _first_obstacle(ranks, [offer.cupy for offer in offers]),
    }
    if wanted != "auto":
        if obstacle := obstacles.get(wanted):
            raise SetupError(f"transport {wanted!r} cannot be used: {obstacle}; use 'auto'")
        return Choice(wanted, wanted, "as configured")
    passed_over: list[str] = []
    for name, obstacle in obstacles.items():
        if obstacle is None:
            return Choice(fallback, name, "; ".join([*passed_over, f"every rank has {name}"]))
        passed_over.append(obstacle)
    return Choice(fallback, fallback, "; ".join(passed_over))


def _first_obstacle(ranks: Sequence[int], obstacles: Sequence[str | None]) -> str | None:
    first = next(filter(None, obstacles), None)
    if first is None or all(obstacle == first for obstacle in obstacles):
        return first
    held = [rank for rank, obstacle in zip(ranks, obstacles, strict=True) if obstacle == first]
    return f"on {name_ranks(held)}, {first}"
