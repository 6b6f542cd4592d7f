"""Chooses the launch of topk.cu from tensor shapes alone, so that a graph can replay it."""

import functools
from typing import NamedTuple

import torch

from dsa_runtime.kernels.compiler import SOURCES
from dsa_runtime.kernels.loader import Gpu, Kernel

_SCORES_PER_THREAD = 16
_CANDIDATE_BYTES = 8
_LARGEST_CLUSTER = 16


class Form(NamedTuple):
    """What a call's arguments decide about the compiled kernel."""

    dtype: torch.dtype
    any_arguments: bool
    """Takes int64 or strided index tensors, any page size and forced tokens."""


class Variant(NamedTuple):
    """What a call's sizes decide about the compiled kernel."""

    threads: int
    blocks_per_sm: int
    filters: bool
    """Can take rows that are longer than its cluster holds."""

    @property
    def tile(self) -> int:
        return self.threads * _SCORES_PER_THREAD

    def defines(self, form: Form) -> dict[str, int]:
        return {
            "DSA_THREADS": self.threads,
            "DSA_BLOCKS_PER_SM": self.blocks_per_sm,
            "DSA_FILTERS": self.filters,
            "DSA_ANY_ARGUMENTS": form.any_arguments,
            "DSA_FLOAT32": form.dtype == torch.float32,
            "DSA_BFLOAT16": form.dtype == torch.bfloat16,
        }


SHORT = Variant(threads=512, blocks_per_sm=2, filters=False)
GENERAL = Variant(threads=512, blocks_per_sm=2, filters=True)
WIDE = Variant(threads=1024, blocks_per_sm=1, filters=True)
VARIANTS = (SHORT, GENERAL, WIDE)


class Plan(NamedTuple):
    kernel: Kernel
    threads: int
    cluster: int
    capacity: int
    """Candidates that a block can keep."""
    shared_bytes: int


def choose_plan(gpu: Gpu, form: Form, rows: int, slots: int, k: int) -> Plan:
    """The launch for `rows` rows that span at most `slots` scores from a four-score boundary."""
    if slots <= SHORT.tile:
        return make_plan(gpu, form, SHORT, 1)
    variant = WIDE if k > 2560 else GENERAL
    largest = min(_LARGEST_CLUSTER, -(-slots // variant.tile)) if gpu.hopper else 1
    # A cluster pays only while every row's cluster runs at once.
    for cluster in range(largest, 1, -1):
        if rows <= _resident_clusters(gpu, form, variant, cluster):
            return make_plan(gpu, form, variant, cluster)
    return make_plan(gpu, form, variant, 1)


def make_plan(gpu: Gpu, form: Form, variant: Variant, cluster: int) -> Plan:
    kernel = _kernel(gpu, form, variant)
    room = kernel.spare_shared_bytes // (2 * _CANDIDATE_BYTES) * 2  # they are read in pairs
    capacity = min(variant.tile, room) if variant.filters else 0
    return Plan(kernel, variant.threads, cluster, capacity, capacity * _CANDIDATE_BYTES)


@functools.cache
def _resident_clusters(gpu: Gpu, form: Form, variant: Variant, cluster: int) -> int:
    plan = make_plan(gpu, form, variant, cluster)
    return plan.kernel.resident_clusters(plan.threads, cluster, plan.shared_bytes)


@functools.cache
def _kernel(gpu: Gpu, form: Form, variant: Variant) -> Kernel:
    return Kernel(gpu, SOURCES / "topk.cu", "select_topk", variant.defines(form))
