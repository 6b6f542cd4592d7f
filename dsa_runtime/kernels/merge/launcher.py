"""Launches merge.cu and context_parallel.cu. sync/candidates.py describes their buffers."""

from typing import Any, NamedTuple

import torch

from dsa_runtime.config.limits import MAX_K
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import Gpu, describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Build, Grid
from dsa_runtime.kernels.common.candidates import VECTOR_WORDS, list_vectors
from dsa_runtime.kernels.common.header import (
    MismatchTarget,
    describe_digest,
    describe_headers,
)
from dsa_runtime.kernels.common.mapping import (
    DESTINATION_ADDRESSES,
    describe_destination,
    describe_indices,
    is_unusual,
)
from dsa_runtime.kernels.common.sources import cuda_struct, kernel_source

_LocalColumns = cuda_struct("merge/context_parallel.cu", "LocalColumns")
MERGE_CANDIDATES = kernel_source("merge/merge.cu", "merge_candidates")
FIND_RANGES = kernel_source("merge/context_parallel.cu", "find_ranges")
PACK_CANDIDATES = kernel_source("merge/context_parallel.cu", "pack_candidates")

_MERGE_THREADS, _SLICE_THREADS = 512, 256
_USUAL_K = 2048


class MergeSettings(NamedTuple):
    keep_first: int
    keep_last: int
    prefer_large: bool
    page_size: int
    mismatch: MismatchTarget
    config: KernelConfig


class SliceSettings(NamedTuple):
    local: tuple[int, int, int]
    """This rank's columns: the first one, the length of each run, and the period of the runs."""
    columns: int
    ranks: int
    k: int
    keep_first: int
    keep_last: int
    page_size: int
    bounds: tuple[int, int]
    """The first and the end column of a contiguous slice, for the header. Otherwise zeros."""
    settings_digest: int
    config: KernelConfig


def merge_defines(k: int, any_arguments: bool) -> dict[str, int]:
    return {
        "DSA_ANY_ARGUMENTS": any_arguments,
        "DSA_THREADS": _MERGE_THREADS,
        "DSA_MAX_WINNERS": _USUAL_K if k <= _USUAL_K else MAX_K,
    }


def slice_defines(dtype: torch.dtype) -> dict[str, int]:
    return {"DSA_FLOAT32": dtype == torch.float32, "DSA_BFLOAT16": dtype == torch.bfloat16}


def merge_builds(gpu: Gpu, k: int) -> list[Build]:
    return [MERGE_CANDIDATES.build(gpu, merge_defines(k, each)) for each in (False, True)]


def slice_builds(gpu: Gpu, dtype: torch.dtype) -> list[Build]:
    """The two kernels by which a rank makes candidates from its slice of `dtype` scores."""
    find = FIND_RANGES.build(gpu, slice_defines(torch.float32))
    return [find, PACK_CANDIDATES.build(gpu, slice_defines(dtype))]


@Launcher
def launch_merge(tensors: Any, settings: MergeSettings) -> Launch:
    """Takes out, page_table, table_rows, offsets, the received `[parts, words]`, and the lists."""
    out, table, table_rows, offsets, received, _ = tensors
    (rows, k), mapping = out.shape, (table, settings.page_size, table_rows, offsets)
    arguments = MERGE_CANDIDATES.arguments(
        to=describe_destination(out, mapping),
        headers=describe_headers(received, settings.mismatch),
        k=k,
        keep_first=settings.keep_first,
        keep_last=settings.keep_last,
        prefer_large=settings.prefer_large,
    )
    kernel = MERGE_CANDIDATES.load(
        describe_gpu(out.get_device(), settings.config), merge_defines(k, is_unusual(out, mapping))
    )
    per_call = *DESTINATION_ADDRESSES, "received", "rows"
    return Launch(kernel, Grid(rows, _MERGE_THREADS), arguments, per_call)


@Launcher
def launch_find_ranges(tensors: Any, settings: SliceSettings) -> Launch:
    """Find the local columns that this rank selects from.

    The kernel reads lengths, row_starts, local_lengths, tokens, page_table and table_rows. It
    writes the `[2, rows]` ranges, the lists, and the header of this rank's part.
    """
    lengths, row_starts, local_lengths, tokens, table, table_rows, ranges, _, _ = tensors
    rows = len(lengths)
    arguments = FIND_RANGES.arguments(
        to=describe_destination(ranges, (table, settings.page_size, table_rows, None)),
        lengths=describe_indices(lengths),
        row_starts=describe_indices(row_starts),
        local_lengths=describe_indices(local_lengths),
        digest=describe_digest(tokens, settings.settings_digest),
        local=_LocalColumns(*settings.local),
        rows=rows,
        columns=settings.columns,
        keep_first=settings.keep_first,
        keep_last=settings.keep_last,
        ranks=settings.ranks,
        list_vectors=list_vectors(settings.k),
        first_column=settings.bounds[0],
        end_column=settings.bounds[1],
    )
    gpu = describe_gpu(ranges.get_device(), settings.config)
    read = "lengths", "row_starts", "local_lengths", "digest.tokens", "to.table", "to.table_rows"
    return Launch(
        FIND_RANGES.load(gpu, slice_defines(torch.float32)),
        Grid(-(-rows // _SLICE_THREADS) + 1, _SLICE_THREADS),
        arguments,
        (*(f"{name}.data" for name in read), "ranges", "lists", "header"),
    )


@Launcher
def launch_pack(tensors: Any, settings: SliceSettings) -> Launch:
    """Write candidate lists. Takes scores, contiguous selection, begins, row_starts, lists."""
    scores, found, _, row_starts, lists = tensors
    words = VECTOR_WORDS * list_vectors(settings.k)
    blocks_per_row = -(-words // _SLICE_THREADS)
    arguments = PACK_CANDIDATES.arguments(
        row_starts=describe_indices(row_starts),
        local=_LocalColumns(*settings.local),
        row_stride=scores.stride(0),
        count=found.shape[1],
        list_words=words,
        blocks_per_row=blocks_per_row,
    )
    gpu = describe_gpu(lists.get_device(), settings.config)
    return Launch(
        PACK_CANDIDATES.load(gpu, slice_defines(scores.dtype)),
        Grid(len(found) * blocks_per_row, _SLICE_THREADS),
        arguments,
        ("scores", "found", "begins", "row_starts.data", "lists"),
    )
