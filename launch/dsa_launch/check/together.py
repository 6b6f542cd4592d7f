"""Steps that every rank of a group takes, so that a fault on one is a finding on all."""

from collections.abc import Callable
from typing import Any

import torch

from dsa_comm.topology import name_ranks, ranks_by_value
from dsa_runtime import TopKRuntime


class Mismatch(Exception):
    """The case failed. Every rank of the group raises it at the same step."""


def on_every_rank(runtime: TopKRuntime, label: str, action: Callable[[], Any]) -> list[Any]:
    """Every rank's value, or `Mismatch` on all of them if any raised."""
    group, value, fault = runtime.group, None, None
    try:
        value = action()
        runtime.synchronize()
    except Exception as error:  # whatever a backend or transport raises is a finding
        kind = "" if isinstance(error, Mismatch) else f"{type(error).__name__}: "
        fault = f"{kind}{error}"
    answers = group.exchange([value, fault])
    faults = ranks_by_value(group.ranks, [text for _, text in answers])
    faults.pop(None, None)
    if faults:
        listed = "; ".join(f"on {name_ranks(ranks)}, {text}" for text, ranks in faults.items())
        raise Mismatch(f"{label}: {listed}")
    return [value for value, _ in answers]


def agree_on(runtime: TopKRuntime, label: str, action: Callable[[], str]) -> None:
    """As `on_every_rank`, and all must return the same."""
    values, ranks = on_every_rank(runtime, label, action), runtime.group.ranks
    if odd := [rank for rank, each in zip(ranks, values, strict=True) if each != values[0]]:
        raise Mismatch(f"{label}: rank {ranks[0]} and {name_ranks(odd)} disagree")


def capture(runtime: TopKRuntime, step: Callable[[], None]) -> Callable[[], None]:
    """Run `step` once, capture it, and return the graph's replay."""
    graph = torch.cuda.CUDAGraph()

    def record() -> None:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            step()

    on_every_rank(runtime, "before the capture", step)
    on_every_rank(runtime, "capture", record)
    return graph.replay
