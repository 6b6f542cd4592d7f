"""Exact, repeatable top-k for DeepSeek Sparse Attention, on every rank of a group."""

from dsa_runtime.adapters.sglang.metadata import DSAIndexerMetadata
from dsa_runtime.adapters.sglang.topk import DSATopKBackend, TopkTransformMethod
from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.cache.page_allocator import CacheFullError
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.client import Client
from dsa_runtime.config.capabilities import Capabilities
from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.errors import DSAError
from dsa_runtime.indexer.key_blocks import KeyBlocks
from dsa_runtime.indexing import Indexer
from dsa_runtime.models.front_end import IndexerFrontEnd
from dsa_runtime.protocol.refusal import ServiceError
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.recorder import Recorder, Replay
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.reuse import LayerReuse
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.sync.errors import DivergenceError, PeerError
from dsa_runtime.topk.registry import available_backends, register_backend
from dsa_runtime.topk.select import select_topk
from dsa_runtime.version import __version__

__all__ = [
    "CacheFullError",
    "Capabilities",
    "Client",
    "DSAError",
    "DSAIndexerMetadata",
    "DSATopKBackend",
    "DivergenceError",
    "Grouping",
    "Indexer",
    "IndexerFrontEnd",
    "KeyBlocks",
    "LayerReuse",
    "PagedKeyCache",
    "PeerError",
    "Recorder",
    "Recording",
    "RecordingError",
    "Replay",
    "RuntimeConfig",
    "ServiceError",
    "TopKRuntime",
    "TopkTransformMethod",
    "Windows",
    "__version__",
    "available_backends",
    "register_backend",
    "select_topk",
]
