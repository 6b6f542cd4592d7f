"""Chooses the launch of topk.cu from tensor shapes alone, so that a graph can replay it."""

import enum
import math
from typing import NamedTuple

import torch

from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.jit.loader import Build, Grid, Kernel, KernelSource
from dsa_runtime.kernels.common.sources import kernel_source

SELECT_TOPK = kernel_source("topk/topk.cu", "select_topk")

_SCORES_PER_THREAD = 16
_WARP_TILE = 32 * _SCORES_PER_THREAD
CANDIDATE_BYTES = 8
MAX_CLUSTER_SIZE = 16
_MAX_SCHEDULED_ROWS = 1024  # the most lengths that row_schedule.cuh can read
# Scheduling adds 1 to 5 us to equal rows. It pays only if rows would otherwise get at most this
# many blocks, and each of those blocks could have more than this many tiles.
_LARGEST_SMALL_CLUSTER, _MAX_TILES_ALONE = 4, 8
# With a whole tile of candidates, two scheduled blocks would leave a multiprocessor 28 KB of L1
# cache in place of 60. That is too little for their loads in flight, and costs up to a quarter.
_SCHEDULED_CAPACITY = 14 * _WARP_TILE
# One launch takes every row if that leaves at least this share of its blocks for splitting rows.
_SPARE_SHARE = 1 / 7
# Otherwise that launch gets this share of the blocks that it could have, and the second launch
# starts in the room that is left.
_FIRST_LAUNCH_SHARE = 5 / 7
# Splitting a row adds work, so in such a full GPU it pays only if the row has more than this many
# tiles, and more than this many times a block's mean load.
_MAX_UNSPLIT_TILES, _MAX_UNSPLIT_LOAD = 1.5, 1.5
# From this cluster size on, a block keeps a third tile in registers to avoid filtering.
_MIN_LARGE_CLUSTER = 8
# A sampled bound passes up to about 2.5 k candidates, and a block can keep one tile of them.
MAX_K_FOR_ONE_TILE = 2560


class Form(NamedTuple):
    """What a call's arguments decide about the compiled kernel."""

    dtype: torch.dtype
    any_arguments: bool
    """Whether it takes int64 index tensors, strided columns, any page size and forced tokens."""
    compacted: bool = False
    """Whether it takes the first chunk of compacted scores."""
    source: KernelSource = SELECT_TOPK
    """topk.cu, or a kernel that includes it."""


class Role(enum.IntEnum):
    """How a launch's blocks find their rows, as the kernel's enum of this name numbers them."""

    ALL_ROWS = 0
    SCHEDULED = 1
    OTHER_ROWS = 2


class TopkVariant(NamedTuple):
    """What a call's sizes decide about the compiled kernel."""

    threads: int
    blocks_per_sm: int
    filters: bool
    """Whether it can filter, which rows that do not fit the cluster's registers need."""
    clusters: bool
    register_tiles: int = 1
    """The most tiles that a block selects from without filtering."""
    finds_early: bool = False
    """Whether it reads the lengths while the previous kernel runs (early_row.cuh)."""
    role: Role = Role.ALL_ROWS
    rereads_thread_index: bool = False
    """Whether it computes each thread's addresses again, where it would spill them (topk.cu)."""

    @property
    def tile(self) -> int:
        return self.threads * _SCORES_PER_THREAD

    def capacity(self, shared_bytes: int) -> int:
        """Return how many candidates a block can keep in this much dynamic shared memory."""
        room = shared_bytes // (_WARP_TILE * CANDIDATE_BYTES) * _WARP_TILE
        return min(self.tile, room) if self.filters else 0

    def defines(self, form: Form, hopper: bool) -> dict[str, int]:
        plain = self.role is Role.ALL_ROWS and not (form.any_arguments or form.compacted)
        return {
            "DSA_THREADS": self.threads,
            "DSA_BLOCKS_PER_SM": self.blocks_per_sm,
            "DSA_FILTERS": self.filters,
            "DSA_CLUSTERS": self.clusters and hopper,
            "DSA_REGISTER_TILES": self.register_tiles if hopper or not self.filters else 1,
            "DSA_FINDS_EARLY": self.finds_early and hopper and plain,
            "DSA_ROLE": self.role,
            "DSA_REREADS_THREAD_INDEX": self.rereads_thread_index,
            "DSA_COMPACTED": form.compacted,
            "DSA_ANY_ARGUMENTS": form.any_arguments,
            "DSA_FLOAT32": form.dtype == torch.float32,
            "DSA_BFLOAT16": form.dtype == torch.bfloat16,
        }


# For rows of one tile. More resident blocks hide more latency, but each has fewer registers.
SHORT = TopkVariant(threads=512, blocks_per_sm=2, filters=False, clusters=False)
SHORT_FEW = SHORT._replace(finds_early=True)
SHORT_MANY = SHORT._replace(blocks_per_sm=4, rereads_thread_index=True)
# For many rows of up to four tiles, and of up to two. They need no filtering, and a kernel without
# that code has the registers for more tiles.
MEDIUM = SHORT._replace(register_tiles=4)
MEDIUM_MANY = SHORT_MANY._replace(blocks_per_sm=3, register_tiles=2)
# For so few rows that each tile gets a multiprocessor.
SPREAD = SHORT_FEW._replace(blocks_per_sm=1, clusters=True)
# For longer rows. LONG puts two rows on a multiprocessor, LONG_FEW gives each row one or more
# multiprocessors, and LONG_FEWEST gives each row eight or more. More tiles in registers would gain
# little over filtering, and would slow the radix passes for rows with many equal scores.
LONG = TopkVariant(threads=512, blocks_per_sm=2, filters=True, clusters=False, register_tiles=2)
LONG_FEW = LONG._replace(blocks_per_sm=1, clusters=True)
LONG_FEWEST = LONG_FEW._replace(register_tiles=3)
# For a launch on at most half of the GPU, which can start while the previous kernel still runs.
LONG_EARLY = LONG_FEWEST._replace(finds_early=True)
# For large k: twice the tile, and so room for twice the candidates, but every step is slower.
LARGE_TILE = TopkVariant(threads=1024, blocks_per_sm=1, filters=True, clusters=True)
# For rows that may differ much in length, and for the rows that such a launch leaves.
SCHEDULED = LONG._replace(clusters=True, role=Role.SCHEDULED, rereads_thread_index=True)
OTHER_ROWS = LONG._replace(role=Role.OTHER_ROWS)
VARIANTS = (
    *(SHORT, SHORT_FEW, SHORT_MANY, MEDIUM, MEDIUM_MANY, SPREAD),
    *(LONG, LONG_FEW, LONG_FEWEST, LONG_EARLY, LARGE_TILE, SCHEDULED, OTHER_ROWS),
)


class RowSchedule(NamedTuple):
    """The `Schedule` of row_schedule.cuh, which documents the fields."""

    blocks: int = 0
    alone: int = 0
    takes_all: bool = False
    least_limit: int = 0
    most_shares: int = 0


class Geometry(NamedTuple):
    kernel: Kernel
    grid: Grid
    capacity: int
    """Candidates that a block can keep."""
    schedule: RowSchedule = RowSchedule()


def builds(gpu: Gpu, form: Form) -> list[Build]:
    """Every variant that `choose_geometries` can choose for `form`, whatever the sizes."""
    usable = (each for each in VARIANTS if gpu.hopper or not each.role)  # roles need clusters
    return [form.source.build(gpu, each.defines(form, gpu.hopper)) for each in usable]


def choose_geometries(
    gpu: Gpu, form: Form, rows: int, items: int, k: int, has_lengths: bool
) -> list[Geometry]:
    """Choose the launches for `rows` rows of at most `items` scores, alignment padding included.

    There is either one launch, or a scheduled one and then one for the rows that it leaves.
    """
    few = rows <= gpu.multiprocessors
    one_wave = rows <= LONG.blocks_per_sm * gpu.multiprocessors
    tiles = -(-items // LONG.tile)
    if tiles <= 1:
        variant = SHORT_FEW if few else SHORT if one_wave else SHORT_MANY
        return [_geometry(gpu, form, variant, rows, 1)]
    if tiles <= MEDIUM_MANY.register_tiles and not one_wave:
        return [_geometry(gpu, form, MEDIUM_MANY, rows, 1)]
    if tiles <= MEDIUM.register_tiles and not few:
        return [_geometry(gpu, form, MEDIUM, rows, 1)]
    cluster = _largest_cluster(gpu, form, rows, tiles)
    if cluster == tiles:
        return [_geometry(gpu, form, SPREAD, rows, cluster)]
    if k > MAX_K_FOR_ONE_TILE:
        return [_geometry(gpu, form, LARGE_TILE, rows, min(cluster, -(-items // LARGE_TILE.tile)))]
    if cluster >= _MIN_LARGE_CLUSTER and 2 * rows * cluster <= gpu.multiprocessors:
        return [_geometry(gpu, form, LONG_EARLY, rows, cluster)]
    variant = LONG_FEWEST if cluster >= _MIN_LARGE_CLUSTER else LONG_FEW if few else LONG
    may_differ = has_lengths and rows <= _MAX_SCHEDULED_ROWS and tiles > _MAX_TILES_ALONE * cluster
    schedules = gpu.hopper and may_differ and cluster <= _LARGEST_SMALL_CLUSTER
    if schedules and (launches := _scheduled(gpu, form, rows)):
        return launches
    return [_geometry(gpu, form, variant, rows, cluster)]


def _scheduled(gpu: Gpu, form: Form, rows: int) -> list[Geometry]:
    """Return the launches that divide rows by length, or none if the GPU has no large cluster."""
    kernel = _kernel(gpu, form, SCHEDULED)
    capacity = min(SCHEDULED.capacity(kernel.spare_shared_bytes), _SCHEDULED_CAPACITY)
    shared_bytes = capacity * CANDIDATE_BYTES
    clusters = kernel.resident_clusters(SCHEDULED.threads, MAX_CLUSTER_SIZE, shared_bytes)
    if not clusters:
        return []

    def first_launch(schedule: RowSchedule) -> Geometry:
        grid = Grid(schedule.blocks, SCHEDULED.threads, MAX_CLUSTER_SIZE, shared_bytes)
        return Geometry(kernel, grid, capacity, schedule)

    resident = clusters * MAX_CLUSTER_SIZE
    if rows <= resident * (1 - _SPARE_SHARE):
        alone = -(-clusters // SCHEDULED.blocks_per_sm) * MAX_CLUSTER_SIZE
        return [first_launch(RowSchedule(resident, alone, True, SCHEDULED.tile))]
    shares = int(OTHER_ROWS.blocks_per_sm * gpu.multiprocessors / _MAX_UNSPLIT_LOAD)
    blocks = math.ceil(clusters * _FIRST_LAUNCH_SHARE) * MAX_CLUSTER_SIZE
    schedule = RowSchedule(blocks, blocks, False, int(_MAX_UNSPLIT_TILES * SCHEDULED.tile), shares)
    others = _geometry(gpu, form, OTHER_ROWS, rows, 1)
    return [first_launch(schedule), others._replace(schedule=schedule)]


def _largest_cluster(gpu: Gpu, form: Form, rows: int, tiles: int) -> int:
    """A cluster pays only while every block of every row has a multiprocessor to itself."""
    most = min(MAX_CLUSTER_SIZE, tiles, gpu.multiprocessors // rows) if gpu.hopper else 1
    fitting = (size for size in range(most, 1, -1) if rows <= _resident_clusters(gpu, form, size))
    return next(fitting, 1)


def _geometry(gpu: Gpu, form: Form, variant: TopkVariant, rows: int, cluster: int) -> Geometry:
    kernel = _kernel(gpu, form, variant)
    capacity = variant.capacity(kernel.spare_shared_bytes)
    shared_bytes = capacity * CANDIDATE_BYTES
    return Geometry(kernel, Grid(rows * cluster, variant.threads, cluster, shared_bytes), capacity)


def _resident_clusters(gpu: Gpu, form: Form, cluster: int) -> int:
    kernel = _kernel(gpu, form, LONG_FEW)
    # Asking for all the shared memory keeps a second block off the multiprocessor.
    return kernel.resident_clusters(LONG_FEW.threads, cluster, kernel.spare_shared_bytes)


def _kernel(gpu: Gpu, form: Form, variant: TopkVariant) -> Kernel:
    return form.source.load(gpu, variant.defines(form, gpu.hopper))
