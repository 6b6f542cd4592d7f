"""Stages around the collective: they encode a part, join the ranks' parts and write the result."""

from collections.abc import Iterable
from dataclasses import dataclass

from dsa_runtime.indexer.layout import Layout
from dsa_runtime.indexer.stages.base import UNUSED, Frame, Stage
from dsa_runtime.indexer.token_writer import TokenWriter
from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.jit.loader import Build
from dsa_runtime.kernels.elias_fano.launcher import RowCode, code_builds
from dsa_runtime.kernels.expansion.launcher import EXPAND_POOLED_KEYS
from dsa_runtime.kernels.mapping.launcher import mapping_builds
from dsa_runtime.kernels.merge.launcher import merge_builds
from dsa_runtime.sync.candidates import merge
from dsa_runtime.sync.gathered_rows import GatheredRows
from dsa_runtime.topk.mapping import copy_mapped, map_positions
from dsa_runtime.topk.request import UNMAPPED, IndexMap


@dataclass(frozen=True)
class Encode(Stage):
    """Compresses this rank's rows into its part."""

    code: RowCode

    def run(self, frame: Frame) -> Frame:
        mode, buffers = frame.context.mode, frame.buffers
        assert isinstance(mode, GatheredRows)
        mode.encode(buffers.part, buffers.positions, frame.context.config)
        return frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return code_builds(gpu, self.code)


@dataclass(frozen=True)
class AssemblingStage(Stage):
    """Writes the whole batch's selection, from what the collective has delivered."""

    maps: bool
    """Write cache slots. Otherwise write positions."""

    def mapping(self, frame: Frame) -> IndexMap:
        return frame.request.mapping if self.maps else UNMAPPED


class Merge(AssemblingStage):
    """Merges the candidates of ranks that each scored some of the keys."""

    def run(self, frame: Frame) -> Frame:
        out, row_places = frame.buffers.positions, frame.buffers.row_places
        context, mapping = frame.context, self.mapping(frame)
        if frame.candidates is not None:
            frame.candidates.merge(frame.received, out, mapping, context.mismatch)
        else:
            rules = frame.request.rules
            merge(frame.received, row_places, rules, out, mapping, context.mismatch, context.config)
        return frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return merge_builds(gpu, layout.k)


class Reorder(AssemblingStage):
    """Puts the rows of ranks that each took whole rows back into the batch's order."""

    def run(self, frame: Frame) -> Frame:
        out, row_places = frame.buffers.positions, frame.buffers.row_places
        context, mapping = frame.context, self.mapping(frame)
        assert isinstance(context.mode, GatheredRows)
        places = None if row_places is UNUSED else row_places
        context.mode.reorder(frame.received, places, out, mapping, context.mismatch, context.config)
        return frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return mapping_builds(gpu)


class PublishBlocks(Stage):
    """Copies the blocks, which follow each row's positions, to the caller's `KeyBlocks`."""

    def run(self, frame: Frame) -> Frame:
        request, both = frame.request, frame.buffers.positions
        assert request.publish is not None
        request.publish.blocks.copy_(both[:, request.rules.k :])
        return frame._replace(buffers=frame.buffers._replace(positions=both[:, : request.rules.k]))


class CopyPositions(Stage):
    def run(self, frame: Frame) -> Frame:
        frame.buffers.result.copy_(frame.buffers.positions)
        return frame


@dataclass(frozen=True)
class MapToSlots(Stage):
    """Writes this rank's cache slots for the positions to the result."""

    in_place: bool
    """Whether the positions are in the result already."""

    def run(self, frame: Frame) -> Frame:
        (result, positions, *_), mapping = frame.buffers, frame.request.mapping
        if self.in_place:
            map_positions(result, mapping, frame.context.config)
        else:
            copy_mapped(positions, result, mapping, frame.context.config)
        return frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return mapping_builds(gpu)


class Expand(Stage):
    """Writes the tokens that the selected keys stand for to the result, and maps them."""

    def run(self, frame: Frame) -> Frame:
        token_writer(frame).write(frame.buffers.positions)
        return frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return [EXPAND_POOLED_KEYS.build(gpu, {})]


class CopyToOut(Stage):
    """For an `out` that overlaps an input, which may be written only after all have been read."""

    def run(self, frame: Frame) -> Frame:
        out = frame.request.output.out
        assert out is not None
        return frame._replace(
            buffers=frame.buffers._replace(result=out.copy_(frame.buffers.result))
        )


def token_writer(frame: Frame) -> TokenWriter:
    request = frame.request
    tokens, out = request.output.tokens, frame.buffers.result
    return TokenWriter(request.grouping, tokens, request.mapping, out, frame.context.config)
