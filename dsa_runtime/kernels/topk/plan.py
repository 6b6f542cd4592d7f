"""Chooses the launch of topk.cu from tensor shapes alone, so that a graph can replay it."""

from typing import NamedTuple

import torch

from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.jit.loader import Kernel
from dsa_runtime.jit.structs import INT32, INT64, POINTER, c_struct
from dsa_runtime.kernels.common.mapping import Destination, Indices
from dsa_runtime.kernels.common.sources import kernel_source

TopkArguments = c_struct(
    "TopkArguments",
    to=Destination,
    scores=POINTER,
    row_stride=INT64,
    lengths=Indices,
    row_starts=Indices,
    paths=POINTER,
    cols=INT32,
    k=INT32,
    keep_first=INT32,
    keep_last=INT32,
    prefer_large=INT32,
    capacity=INT32,
)
SELECT_TOPK = kernel_source("topk/topk.cu", "select_topk", TopkArguments)

_SCORES_PER_THREAD = 16
_CHUNK = 32 * _SCORES_PER_THREAD
_CANDIDATE_BYTES = 8
_LARGEST_CLUSTER = 16
# A sampled bound passes up to about 2.5 k candidates, and a block keeps one tile of them.
_LARGEST_K_FOR_ONE_TILE = 2560


class Form(NamedTuple):
    """What a call's arguments decide about the compiled kernel."""

    dtype: torch.dtype
    any_arguments: bool
    """Takes int64 index tensors, gaps between columns, any page size and forced tokens."""


class TopkVariant(NamedTuple):
    """What a call's sizes decide about the compiled kernel."""

    threads: int
    blocks_per_sm: int
    filters: bool
    """Can take rows that are longer than its cluster holds."""
    clusters: bool

    @property
    def tile(self) -> int:
        return self.threads * _SCORES_PER_THREAD

    def defines(self, form: Form, hopper: bool) -> dict[str, int]:
        return {
            "DSA_THREADS": self.threads,
            "DSA_BLOCKS_PER_SM": self.blocks_per_sm,
            "DSA_FILTERS": self.filters,
            "DSA_CLUSTERS": self.clusters and hopper,
            "DSA_ANY_ARGUMENTS": form.any_arguments,
            "DSA_FLOAT32": form.dtype == torch.float32,
            "DSA_BFLOAT16": form.dtype == torch.bfloat16,
        }


# Rows of one tile. More blocks at once hide each other's waits, but have fewer registers.
SHORT = TopkVariant(threads=512, blocks_per_sm=2, filters=False, clusters=False)
SHORT_MANY = TopkVariant(threads=512, blocks_per_sm=4, filters=False, clusters=False)
# Longer rows: two on a multiprocessor, or one or more multiprocessors for each.
LONG = TopkVariant(threads=512, blocks_per_sm=2, filters=True, clusters=False)
LONG_FEW = TopkVariant(threads=512, blocks_per_sm=1, filters=True, clusters=True)
# Twice the tile, and twice the candidates; every step takes longer.
LARGE_TILE = TopkVariant(threads=1024, blocks_per_sm=1, filters=True, clusters=True)
VARIANTS = (SHORT, SHORT_MANY, LONG, LONG_FEW, LARGE_TILE)


class Geometry(NamedTuple):
    kernel: Kernel
    threads: int
    cluster: int
    capacity: int
    """Candidates that a block can keep."""
    shared_bytes: int


def choose_geometry(gpu: Gpu, form: Form, rows: int, slots: int, k: int) -> Geometry:
    """The launch for `rows` rows that span at most `slots` scores from a four-score boundary."""
    if slots <= SHORT.tile:
        one_wave = rows <= SHORT.blocks_per_sm * gpu.multiprocessors
        return _geometry(gpu, form, SHORT if one_wave else SHORT_MANY, 1)
    tiles = -(-slots // LONG.tile)
    cluster = _largest_cluster(gpu, form, rows, tiles)
    few = rows <= gpu.multiprocessors
    saves_filtering = few and cluster < tiles <= 2 * cluster
    if saves_filtering or k > _LARGEST_K_FOR_ONE_TILE:
        return _geometry(gpu, form, LARGE_TILE, min(cluster, -(-slots // LARGE_TILE.tile)))
    return _geometry(gpu, form, LONG_FEW if few else LONG, cluster)


def _largest_cluster(gpu: Gpu, form: Form, rows: int, tiles: int) -> int:
    """A cluster pays only while every block of every row has a multiprocessor to itself."""
    most = min(_LARGEST_CLUSTER, tiles, gpu.multiprocessors // rows) if gpu.hopper else 1
    fitting = (size for size in range(most, 1, -1) if rows <= _resident_clusters(gpu, form, size))
    return next(fitting, 1)


def _geometry(gpu: Gpu, form: Form, variant: TopkVariant, cluster: int) -> Geometry:
    kernel = _kernel(gpu, form, variant)
    room = kernel.spare_shared_bytes // (_CHUNK * _CANDIDATE_BYTES) * _CHUNK
    capacity = min(variant.tile, room) if variant.filters else 0
    return Geometry(kernel, variant.threads, cluster, capacity, capacity * _CANDIDATE_BYTES)


def _resident_clusters(gpu: Gpu, form: Form, cluster: int) -> int:
    kernel = _kernel(gpu, form, LONG_FEW)
    # Asking for all the shared memory keeps a second block off the multiprocessor.
    return kernel.resident_clusters(LONG_FEW.threads, cluster, kernel.spare_shared_bytes)


def _kernel(gpu: Gpu, form: Form, variant: TopkVariant) -> Kernel:
    return SELECT_TOPK.load(gpu, variant.defines(form, gpu.hopper))
