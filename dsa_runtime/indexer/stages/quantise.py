"""Stages that put a chunk's queries into the scratch, as a scorer takes them.

A scorer takes contiguous queries in the key format's `query_dtype`, and float32 weights that
include the queries' scales.
"""

from collections.abc import Iterable

from dsa_runtime.indexer.layout import Layout
from dsa_runtime.indexer.stages.base import Frame, KernelStage, Stage, batch_of
from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.jit.launch import BoundLaunch
from dsa_runtime.jit.loader import Build
from dsa_runtime.kernels.quantise import launcher


class Quantise(KernelStage):
    def bind(self, frame: Frame) -> tuple[BoundLaunch, Frame]:
        (queries, weights, cache, _), after = frame.batch, _into_scratch(frame)
        tensors = queries, weights, after.batch.queries, after.batch.weights
        how = launcher.Quantising(
            cache.key_format, cache.quantisation.queries, frame.context.config
        )
        return launcher.launch_quantise_queries.bind(tensors, how), after

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        batch = batch_of(layout)
        defines = launcher.defines(batch.key_format, batch.query_dtype)
        return [launcher.QUANTISE_QUERIES.build(gpu, defines)]


class QuantiseOnCpu(Stage):
    def run(self, frame: Frame) -> Frame:
        (queries, weights, cache, _), after = frame.batch, _into_scratch(frame)
        into = after.batch.queries, after.batch.weights
        cache.key_format.quantise_queries(
            queries, weights, into, cache.quantisation, frame.context.config
        )
        return after


class CopyQueries(Stage):
    """For queries that are already quantised, but are strided or unaligned."""

    def run(self, frame: Frame) -> Frame:
        after = _into_scratch(frame)
        after.batch.queries.copy_(frame.batch.queries)
        after.batch.weights.copy_(frame.batch.weights)
        return after


def _into_scratch(frame: Frame) -> Frame:
    return frame._replace(
        batch=frame.context.scratch.with_queries(frame.buffers.scratch, frame.batch)
    )
