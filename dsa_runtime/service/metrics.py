"""The service's Prometheus metrics."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    """Every metric, in a registry of its own."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="dsa", registry=registry)
        gauge = partial(Gauge, namespace="dsa", registry=registry)
        histogram = partial(Histogram, labelnames=["model"], namespace="dsa", registry=registry)
        self.requests = counter("requests", "Inference requests received.", ["model"])
        self.errors = counter("errors", "Inference requests that failed.", ["model", "status"])
        self.latency = histogram("request_seconds", "Time to answer a request.", buckets=_SECONDS)
        self.batch_size = histogram("batch_size", "Requests in one batch.", buckets=_SIZES)
        self.queued_requests = gauge("queued_requests", "Requests waiting or running.", ["group"])
        self.queued_bytes = gauge("queued_bytes", "Memory that open requests hold.")
        self.sequences = gauge("sequences", "Open sequences.", ["group"])
        self.cache_pages = gauge("cache_pages", "Pages of the key cache.", ["group", "state"])
        self.broadcasts = counter("broadcasts", "Collectives that carried indices.", ["transport"])
        self.graph_replays = counter("graph_replays", "Batches run as CUDA graphs.", ["model"])
        self.disagreements = counter("disagreements", "Verified batches where ranks differed.")
