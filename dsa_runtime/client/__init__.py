"""The Python client of `dsa_runtime.serve`."""

from dsa_runtime.client.client import Client
from dsa_runtime.client.sequence import IndexerSequence

__all__ = ["Client", "IndexerSequence"]
