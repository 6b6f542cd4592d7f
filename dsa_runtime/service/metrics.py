"""The service's Prometheus metrics."""

import functools
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


@functools.cache
def labelled(metric: Counter | Histogram, label: str) -> Any:
    """`metric.labels(label)`, without its checks and its lock on every request."""
    return metric.labels(label)


class Metrics:
    """Every metric, in a registry of its own."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace="dsa", registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, namespace="dsa", registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(
                name, text, ["model"], namespace="dsa", registry=registry, buckets=buckets
            )

        self.requests = counter("requests", "Inference requests received.", "model")
        self.errors = counter("errors", "Inference requests that failed.", "model", "status")
        self.latency = histogram("request_seconds", "From headers to answer.", _SECONDS)
        self.batch_size = histogram("batch_size", "Requests in one launch.", _SIZES)
        self.queued_requests = gauge("queued_requests", "Requests waiting or running.", "group")
        self.queued_bytes = gauge("queued_bytes", "Memory that open requests hold.")
        self.sequences = gauge("sequences", "Open sequences.", "group")
        self.cache_pages = gauge("cache_pages", "Pages of the key cache.", "group", "state")
        self.broadcasts = counter("broadcasts", "Collectives that carried indices.", "transport")
        self.graph_replays = counter("graph_replays", "Launches that were CUDA graphs.", "model")
        self.disagreements = counter("disagreements", "Verified launches where ranks differed.")
