"""Counters that appear on an engine's own `/metrics`, whichever process counts.

Each process writes a file in the Prometheus client's multiprocess format, into the folder that the
engine's HTTP server reads.
"""

import functools
import os
import tempfile
import threading
from typing import Any

from dsa_runtime.adapters.finding import find
from dsa_runtime.config.plugin import metrics_folder, share_metrics_folder

_HELP = {
    "steps": "Forward passes, by who scored and selected in them.",
    "rows": "Tokens in those forward passes.",
    "verified_rows": "Rows that DSA_RUNTIME_VERIFY compared, in each layer.",
    "differing_rows": "Compared rows that differed by more than rounding.",
    "auto_calls": "Eager calls under sync 'auto', by whether the ranks divided them.",
    "recordings": "Recordings made or failed, one for each file and each response.",
}
_writing = threading.Lock()


class Metric:
    """One series of the counter `dsa_runtime_<name>_total`. Get it from `metric`."""

    def __init__(self, name: str, labels: dict[str, str]) -> None:
        self.cell = memoryview(bytearray(8)).cast("d")
        """The value, in the mapped file if there is one. A lone writer may add to `cell[0]`."""
        if (file := _file(os.getpid())) is not None:
            family, as_key = f"dsa_runtime_{name}", find("prometheus_client.mmap_dict:mmap_key")
            key = as_key(family, f"{family}_total", [*labels], [*labels.values()], _HELP[name])
            with _writing:
                file.read_value(key)  # adds the series, as 0
            # Writing through the client would cost each of the engine's steps several calls.
            self.cell = memoryview(file._m)[file._positions[key] :][:8].cast("d")

    @property
    def value(self) -> float:
        return self.cell[0]

    def add(self, amount: int = 1) -> None:
        with _writing:
            self.cell[0] += amount


@functools.cache
def metric(name: str, **labels: str) -> Metric:
    """This process's series with those labels. It is exported, as 0, from this call on."""
    return Metric(name, labels)


@functools.cache
def _file(process: int) -> Any:
    """None if the engine serves no metrics, or serves them from another machine."""
    if (folder := metrics_folder()) is None or not folder.is_dir():
        return None
    mapped = find("prometheus_client.mmap_dict:MmapedDict")
    # Not named by the process's id alone: a restarted process may get an earlier one's id.
    descriptor, path = tempfile.mkstemp(".db", f"counter_dsa-runtime-{process}-", folder)
    os.close(descriptor)
    return mapped(path)


@functools.cache
def collect_from_workers() -> object:
    """For an HTTP server that exports only its own process's metrics, as vLLM's usually does.

    Adds the counters of the processes that this one starts. Returns what keeps their folder alive.
    """
    owned = tempfile.TemporaryDirectory(prefix="dsa-runtime-metrics-")
    collector = find("prometheus_client.multiprocess:MultiProcessCollector")
    if (folder := share_metrics_folder(owned.name)) != owned.name:
        owned.cleanup()
    if os.path.isdir(folder):
        collector(find("prometheus_client:REGISTRY"), folder)
    return owned
