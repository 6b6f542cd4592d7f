"""A MODEL of `sync="auto"`: what its choices cost, beside those of the two fixed modes.

    python -m bench.collectives.auto [--ranks 8]

The kernels' costs come from the runtime's own start-up measurement, on one GPU. Each batch's times
are measured as in `bench.collectives.division`. Every collective is a model: a fixed latency plus
the bytes that a rank receives over a fixed bandwidth. The host's time is left out.
"""

import argparse
import sys

import torch
from torch import Tensor

from bench.batches import K, Sequences
from bench.collectives.division import measure_batch
from bench.collectives.lone_rank import LoneRank
from bench.collectives.table import Row, print_table
from bench.indexer.cases import TOP_K, Case, make_inputs
from dsa_runtime import RuntimeConfig
from dsa_runtime.auto.calibration import Calibration
from dsa_runtime.auto.costs import CostModel, Costs, Load

_CONFIG = RuntimeConfig(device="cuda", max_length=256 * K)  # as in an engine that serves V3.2
_LINKS = {"NVLink": (9.0, 300.0), "slow": (50.0, 10.0)}  # us, and GB/s
_KNOWN = (
    *(Sequences(rows, size * K) for rows, size in ((1, 60), (8, 40), (32, 3), (32, 20), (128, 30))),
    Sequences(32, 60 * K, 4),
    *(Sequences(1, size * K, rows) for rows, size in ((1024, 4), (2048, 8), (8192, 8))),
    *(Sequences(1, size * K, 8192) for size in (16, 64)),
)
_CACHE_TOKENS = 4096 * K
_CAPTURED_ROWS = 16, 64, 128, 256


class _EchoingRank(LoneRank):
    """Receives its own part from every rank, which is enough to time its kernels."""

    def can_capture(self) -> bool:
        return False

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def all_gather(self, part: Tensor) -> Tensor:
        return part.repeat(self.size, 1)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=8)
    ranks = parser.parse_args().ranks
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    costs = Calibration(_EchoingRank(ranks, 0, "cuda"), _CONFIG.kernels).measure()
    print(torch.cuda.get_device_name(), costs)
    models = {name: _model(costs, ranks, *link) for name, link in _LINKS.items()}
    print_table("MODEL of known lengths (microseconds)", [_known(b, models) for b in _KNOWN])
    table = [row for rows in _CAPTURED_ROWS for row in _captured(rows, models["NVLink"])]
    print_table("MODEL of a graph over NVLink, with a cache of 4M tokens (microseconds)", table)


def _model(costs: Costs, ranks: int, latency: float, gigabytes_per_second: float) -> CostModel:
    link = {"latency": latency, "send_byte": 1e-3 / gigabytes_per_second}
    return CostModel(costs._replace(**link, host=0, divided_host=0), ranks, 0, _CONFIG.max_length)


def _with_link(measured: Row, model: CostModel) -> float:
    sending = model.costs.send_byte * 1024 * measured["sent and received, KB"]
    return float(measured["slowest rank"] + model.costs.latency + sending)


def _known(batch: Sequences, models: dict[str, CostModel]) -> Row:
    layers, lengths = make_inputs(Case("auto", 64, batch)), batch.row_lengths()
    measured = measure_batch(layers, True, models["NVLink"].ranks, _CONFIG)
    load = Load(batch.rows, TOP_K, int(lengths[lengths > TOP_K].sum()) / batch.rows, batch.total)
    row = {"batch": batch.name, "replicated": (whole := measured["undivided"])}
    for name, model in models.items():
        divided = _with_link(measured, model)
        chosen = divided if model.for_known_lengths(load).communicates else whole
        row |= {f"sharded, {name}": divided}
        row |= {f"auto / better, {name}": f"{chosen / min(whole, divided):.2f}"}
    return row


def _captured(rows: int, model: CostModel) -> list[Row]:
    """The mode is chosen once, and then meets short rows and a full cache."""
    full, table = _CACHE_TOKENS // rows, []
    mode = model.for_graph(Load(rows, TOP_K, full, rows))
    for length in (K, 3 * K, full) if mode.communicates else ():
        layers = make_inputs(Case("auto", 64, Sequences(rows, length), table=_CONFIG.max_length))
        measured = measure_batch(layers, True, model.ranks, _CONFIG, type(mode))
        whole, divided = measured["undivided"], _with_link(measured, model)
        names = {"batch": Sequences(rows, length).name, "mode": type(mode).__name__}
        table.append(names | {"replicated": whole, "auto": divided, "gain": whole - divided})
    unchanged = dict.fromkeys(("replicated", "auto", "gain"), "")
    return table or [{"batch": f"{rows} rows", "mode": "Replicated", **unchanged}]


if __name__ == "__main__":
    main()
