"""A rank's share of `TopKRuntime.select` under `sharded`, timed on one GPU, and a model of steps.

    python -m bench.collectives.shares [--ranks 8]

The kernel times are measured. The steps are NOT: they add a modelled collective, of a fixed latency
plus the bytes that a rank receives over a fixed bandwidth. Pass your own interconnect's figures.
"""

import argparse
import sys
from functools import partial

import torch

from bench.collectives.lone_rank import deliver, lone_ranks
from bench.collectives.table import Row, print_table
from bench.graph_timing import replay_microseconds
from dsa_runtime import RuntimeConfig, select_topk
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.kernels.elias_fano.launcher import launch_decoding
from dsa_runtime.kernels.mapping.launcher import launch_mapping
from dsa_runtime.sync.elias_fano import choose_code, encode
from dsa_runtime.sync.gathered_rows import coded_if_large
from dsa_runtime.topk.request import UNMAPPED, IndexMap

_K = 2048
# Rows, length, and whether the lengths rise from nearly nothing rather than by one a row.
_SHAPES = (
    (1, 131072, False),
    (16, 131072, False),
    (64, 131072, False),
    (256, 131072, False),
    (4096, 8192, False),
    (4096, 32768, False),
    (4096, 131072, False),
    (4096, 131072, True),
)
# A replay's own launch is shared among this many calls, which rotate over copies of the scores.
_CALLS_A_GRAPH = 8
_BYTES_OF_COPIES = 1 << 30


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--latency-us", type=float, default=9.0)
    parser.add_argument("--gigabytes-per-second", type=float, default=300.0)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    print(torch.cuda.get_device_name())
    measured: list[Row] = []
    modelled: list[Row] = []
    for rows, cols, ramp in _SHAPES:
        shape: Row = {"rows x length": f"{rows:,} x {cols // 1024}K{', ramp' if ramp else ''}"}
        whole, share, reorder, sent_bytes = _measure(rows, cols, ramp, arguments.ranks)
        measured.append(
            shape
            | {"whole": whole, "slowest share": share, "whole / share": f"{whole / share:.2f}"}
            | {"reordering": reorder}
        )
        wire = sent_bytes / arguments.gigabytes_per_second / 1e3
        gather = wire * (arguments.ranks - 1) / arguments.ranks
        modelled.append(
            shape
            | {"replicated": whole, "broadcast": whole + arguments.latency_us + wire}
            | {"sharded": share + reorder + arguments.latency_us + gather}
        )
    print_table(f"measured on one GPU, {arguments.ranks} shares (microseconds)", measured)
    print_table("the Elias-Fano code, measured (microseconds)", [_code(n) for n in (256, 4096)])
    link = f"{arguments.latency_us:g} us + bytes at {arguments.gigabytes_per_second:g} GB/s"
    print_table(f"MODEL of a step, a collective being {link} (microseconds)", modelled)


def _measure(rows: int, cols: int, ramp: bool, ranks: int) -> tuple[float, float, float, int]:
    copies = max(2, min(_CALLS_A_GRAPH, _BYTES_OF_COPIES // (rows * cols * 4)))
    batches = [torch.randn(rows, cols, device="cuda") for _ in range(copies)]
    batches = [batches[call % copies] for call in range(_CALLS_A_GRAPH)]
    counting = torch.arange(1, rows + 1, dtype=torch.int32, device="cuda")
    lengths = counting * (cols // rows) if ramp else counting + (cols - rows)
    out = torch.empty(rows, _K, dtype=torch.int32, device="cuda")
    whole = replay_microseconds([partial(select_topk, s, lengths, _K, out=out) for s in batches])
    runtimes = lone_ranks(ranks, RuntimeConfig(device="cuda"))
    calls = [[partial(each.select, s, lengths, _K, out=out) for s in batches] for each in runtimes]
    received, context = deliver(runtimes, [own[0] for own in calls]), runtimes[0].context
    slowest = max(replay_microseconds(own) for own in calls[:rows])
    mode = coded_if_large(context.mode, rows, _K, context.position_bound)
    given = received, None, out, UNMAPPED, context.mismatch, context.kernels
    reorder = replay_microseconds([partial(mode.reorder, *given)] * _CALLS_A_GRAPH)
    return whole, slowest - reorder, reorder, received.nbytes


def _code(rows: int) -> Row:
    """Encoding and decoding a batch, beside the mapping that the decoding replaces."""
    positions = select_topk(torch.randn(rows, 8192, device="cuda"), None, _K)
    config = KernelConfig()
    table = torch.arange(128, dtype=torch.int32, device="cuda").repeat(rows, 1)
    out, mapping, row = torch.empty_like(positions), IndexMap(table, 64), {"rows": f"{rows:,}"}
    calls = {"map alone": partial(launch_mapping, out, mapping, config, positions)}
    for bound in (MAX_COLUMNS, 256 * 1024):
        code = choose_code(rows, _K, bound)
        coded, bits = out.new_empty(rows, code.row_words), f"{2 + code.low_bits} bits"
        calls[f"encode, {bits}"] = partial(encode, code, positions, coded, config)
        given = code, out, mapping, config, coded, None, None
        calls[f"decode and map, {bits}"] = partial(launch_decoding, *given)
    return row | {
        name: replay_microseconds([call] * _CALLS_A_GRAPH) for name, call in calls.items()
    }


if __name__ == "__main__":
    main()
