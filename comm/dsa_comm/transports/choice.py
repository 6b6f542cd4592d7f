"""Which transport carries a group's tensors. Every rank of the group reaches the same answer."""

from collections.abc import Sequence
from typing import NamedTuple

from dsa_comm.errors import SetupError
from dsa_comm.topology import name_ranks, ranks_by_value
from dsa_comm.transports.base import GroupSetup
from dsa_comm.transports.registry import AUTO, DEFAULT, needs_cuda, transport_class, transport_names


class Offer(NamedTuple):
    """The transport that one rank asked for, and why that rank cannot use each candidate."""

    wanted: str
    device_type: str
    reasons: dict[str, str | None]


class Choice(NamedTuple):
    eager: str
    captured: str
    reason: str


def make_offer(wanted: str, setup: GroupSetup) -> Offer:
    """This rank's offer. Only the candidates are probed, since probing may import a library."""
    names = _candidates(wanted, setup.device.type)
    reasons = {name: transport_class(name).why_unusable(setup) for name in names}
    return Offer(wanted, setup.device.type, reasons)


def choose(ranks: Sequence[int], offers: Sequence[Offer]) -> Choice:
    """The transport that was named; otherwise, for captures, the best that every rank has."""
    for field, label in (("wanted", "transport"), ("device_type", "device")):
        values = [getattr(offer, field) for offer in offers]
        if len(set(values)) > 1:
            listed = ", ".join(f"rank {r} has {v}" for r, v in zip(ranks, values, strict=True))
            raise SetupError(f"the ranks of a group must have the same {label}, but {listed}")
    wanted, device_type, _ = offers[0]
    if device_type == "cpu":
        if needs_cuda(wanted):
            raise SetupError(f"transport {wanted!r} needs CUDA, but the device is cpu; use 'auto'")
        if wanted in (AUTO, DEFAULT):
            return Choice(DEFAULT, DEFAULT, "CPU tensors travel over gloo")
    reasons = {
        name: _first_reason(ranks, [offer.reasons[name] for offer in offers])
        for name in _candidates(wanted, device_type)
    }
    if wanted != AUTO:
        if reason := reasons[wanted]:
            raise SetupError(f"transport {wanted!r} cannot be used: {reason}; use 'auto'")
        return Choice(wanted, wanted, "as configured")
    rejected: list[str] = []
    for name, reason in reasons.items():
        if reason is None:
            return Choice(DEFAULT, name, "; ".join([*rejected, f"every rank has {name}"]))
        rejected.append(reason)
    return Choice(DEFAULT, DEFAULT, "; ".join(rejected))


def _candidates(wanted: str, device_type: str) -> tuple[str, ...]:
    if wanted != AUTO:
        return () if device_type == "cpu" and needs_cuda(wanted) else (wanted,)
    names = transport_names()
    return () if device_type == "cpu" else names[: names.index(DEFAULT)]


def _first_reason(ranks: Sequence[int], reasons: Sequence[str | None]) -> str | None:
    first = next(filter(None, reasons), None)
    if first is None or all(reason == first for reason in reasons):
        return first
    return f"on {name_ranks(ranks_by_value(ranks, reasons)[first])}, {first}"
