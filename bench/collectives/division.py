"""The indexer under `sharded`: all that each rank runs but the collective, timed on one GPU.

    python -m bench.collectives.division [--ranks 8] [--queries fp8 bf16] [--only TEXT]

Each rank in turn makes the whole call, and is handed what the collective would have delivered. Its
slots are compared with the undivided call's. The last column is NOT measured: it adds a modelled
collective, of a fixed latency plus the bytes that a rank receives over a fixed bandwidth.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from bench.batches import K, M, Sequences
from bench.collectives.lone_rank import deliver, lone_ranks
from bench.collectives.table import Row, print_table
from bench.graph_timing import replay_microseconds
from bench.host_timing import eager_microseconds
from bench.indexer.cases import TOP_K, Case, Inputs, make_inputs
from dsa_runtime import Indexer, RuntimeConfig, TopKRuntime, Windows, select_topk
from dsa_runtime.sync.context_parallel import SliceCandidates
from dsa_runtime.sync.gathered_rows import Sharded
from dsa_runtime.sync.modes import SyncMode

_BATCHES = (
    Sequences(16, 128 * K),
    Sequences(64, 128 * K),
    Sequences(64, 128 * K, mixed=True),
    Sequences(2, 512 * K, among=(62, 6 * K)),
    Sequences(4, 256 * K),
    Sequences(12, 128 * K),
    Sequences(1, M),
    Sequences(16, 128 * K, 4),
    Sequences(1, 32 * K, 4096),
    Sequences(1, 128 * K, 4096),
)
# Each prompt's length, and how many of its last tokens are in this step.
_PROMPTS = (
    (3 * K, 56),
    (128 * K, 640),
    (12 * K, 900),
    (48 * K, 1400),
    (6 * K, 100),
    (96 * K, 200),
    (24 * K, 480),
    (64 * K, 320),
)
_CALLS_A_GRAPH = 8
_CONFIG = RuntimeConfig(device="cuda")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--heads", type=int, choices=(16, 32, 64), default=64)
    parser.add_argument("--queries", nargs="+", choices=("fp8", "bf16"), default=["fp8", "bf16"])
    parser.add_argument("--only", default="", help="the batches whose names hold this")
    parser.add_argument("--latency-us", type=float, default=9.0)
    parser.add_argument("--gigabytes-per-second", type=float, default=300.0)
    arguments = parser.parse_args()
    if arguments.ranks < 2:
        parser.error("--ranks must be at least 2")
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    print(torch.cuda.get_device_name())
    tables: dict[str, list[Row]] = {kind: [] for kind in arguments.queries}
    for name, make in _cases(arguments.heads):
        layers = make() if arguments.only in name else None
        for kind, table in tables.items() if layers else ():
            row: Any = {"batch": name} | measure_batch(layers, kind == "fp8", arguments.ranks)
            wire = row["sent and received, KB"] * 1024 / arguments.gigabytes_per_second / 1e3
            row["MODEL, with the collective"] = row["slowest rank"] + arguments.latency_us + wire
            table.append(row)
    link = f"{arguments.latency_us:g} us + bytes at {arguments.gigabytes_per_second:g} GB/s"
    for kind, table in tables.items():
        title = f"{arguments.ranks} ranks, {kind} queries; the model is {link} (microseconds)"
        print_table(title, table)
    merges = [_context_parallel(rows, arguments.ranks) for rows in (1, 64)]
    print_table(f"context parallelism over {arguments.ranks} ranks (microseconds)", merges)


def _cases(heads: int) -> Iterator[tuple[str, Callable[[], list[Inputs]]]]:
    for batch in _BATCHES:
        phase = "prefill" if batch.is_prefill else "decode"
        yield f"{phase} {batch.name}", partial(make_inputs, Case("division", heads, batch))
    yield "prefill 4,096 rows of 8 prompts, 3K to 128K", partial(_unequal_prompts, heads)


def _unequal_prompts(heads: int) -> list[Inputs]:
    lengths = torch.cat([torch.arange(end - rows, end) + 1 for end, rows in _PROMPTS])
    owners = torch.arange(len(_PROMPTS)).repeat_interleave(torch.tensor(_PROMPTS)[:, 1])
    lengths, owners = lengths.int().cuda(), owners.int().cuda()
    full = Sequences(len(_PROMPTS), 128 * K, len(lengths) // len(_PROMPTS))
    return [
        replace(layer, windows=Windows(layer.windows.page_table, lengths, owners))
        for layer in make_inputs(Case("division", heads, full))
    ]


def measure_batch(
    layers: list[Inputs],
    fp8: bool,
    ranks: int,
    config: RuntimeConfig = _CONFIG,
    kind: type[SyncMode] = Sharded,
) -> Row:
    """Time the undivided call, and each rank's share of it in a mode of this `kind`."""

    def select(indexer: Indexer, layer: Inputs, received: Tensor | None = None) -> Tensor:
        if received is not None:
            indexer.runtime.group.received = received
        rows = (layer.fp8_queries, layer.fp8_weights) if fp8 else (layer.queries, layer.weights)
        return indexer.select(*rows, layer.cache, layer.windows, slots=True, out=layer.out)

    def timed(calls: list[Callable[[], object]]) -> float:
        return replay_microseconds([*itertools.islice(itertools.cycle(calls), _CALLS_A_GRAPH)], 9)

    alone = Indexer(TopKRuntime(_CONFIG), TOP_K)
    whole = timed([partial(select, alone, layer) for layer in layers])
    expected = layers[0].out.clone()
    runtimes = lone_ranks(ranks, config)
    for rank, runtime in enumerate(runtimes):
        runtime.context.mode = kind(ranks, rank)
    indexers = [Indexer(runtime, TOP_K) for runtime in runtimes]
    received = [
        deliver(runtimes, [partial(select, i, layer) for i in indexers]) for layer in layers
    ]
    times = []
    for indexer in indexers:
        layers[0].out.zero_()
        calls = [partial(select, indexer, *each) for each in zip(layers, received, strict=True)]
        times.append(timed(calls))
        assert torch.equal(layers[0].out, expected), "a rank's slots are not the undivided call's"
    collective, limit = runtimes[0].group.collective, 1.1 / ranks * whole + 14
    # In a ring, a rank sends as much as it receives, and an all-reduce goes round twice.
    moved = received[0].nbytes * (ranks - 1) / ranks * (2 if collective == "all-reduce" else 1)
    return {
        "undivided": whole,
        "slowest rank": max(times),
        "target": limit,
        "met": "yes" if max(times) <= limit else "NO",
        "fastest rank": min(times),
        "host": eager_microseconds(calls[0]) if max(times) < 40 else "",
        "collective": collective,
        "buffer / result": received[0].nbytes / expected.nbytes,
        "sent and received, KB": round(moved / 1024),
    }


def _context_parallel(rows: int, ranks: int, cols: int = 128 * K) -> Row:
    """From scores, in blocks of 64. The merge maps to slots."""
    scores = torch.randn(rows, cols, device="cuda")
    lengths = torch.full((rows,), cols, dtype=torch.int32, device="cuda")
    table = torch.randperm(rows * cols // 64, dtype=torch.int32, device="cuda").view(rows, -1)
    out, runtimes = lengths.new_empty((rows, TOP_K)), lone_ranks(ranks, _CONFIG)
    options = {"interleave": 64, "page_table": table, "out": out}
    calls = [
        partial(runtime.select_context_parallel, held.flatten(1), lengths, TOP_K, **options)
        for rank, runtime in enumerate(runtimes)
        for held in [scores.view(rows, -1, 64)[:, rank::ranks].contiguous()]
    ]
    received = deliver(runtimes, calls)
    whole_call = replay_microseconds([calls[0]] * _CALLS_A_GRAPH)

    with mock.patch.object(SliceCandidates, "merge", autospec=True) as last_step:
        calls[0]()
    out.zero_()
    merge = partial(SliceCandidates.merge, *last_step.call_args.args)
    alone = replay_microseconds([merge] * _CALLS_A_GRAPH)
    assert torch.equal(out, select_topk(scores, lengths, TOP_K, page_table=table))
    return {
        "rows x length": f"{rows} x {cols // K}K",
        "the merge alone": alone,
        "selecting and merging": whole_call,
        "sent and received, KB": round(received.nbytes * (ranks - 1) / ranks / 1024),
    }


if __name__ == "__main__":
    main()
