"""`plan_call`: the one function that chooses how an indexer's call runs.

It takes sizes and kinds, and never a tensor, so it needs no GPU. No choice that it makes
changes a byte of the result.
"""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.indexer import scratch
from dsa_runtime.indexer.division.balance import KeyRanges
from dsa_runtime.indexer.division.modes import DividedKeys, DividedRows, ShardedByRows
from dsa_runtime.indexer.layout import BatchLayout, BlockLayout, Layout, Setup
from dsa_runtime.indexer.request import OutputForm
from dsa_runtime.indexer.scratch import Scratch
from dsa_runtime.indexer.stages import blocks, divide_keys, divide_rows, output
from dsa_runtime.indexer.stages.base import KernelStage, Stage
from dsa_runtime.indexer.stages.compact import LaterChunks, PlanChunks
from dsa_runtime.indexer.stages.quantise import CopyQueries, Quantise, QuantiseOnCpu
from dsa_runtime.indexer.stages.score import CallScorer, Score
from dsa_runtime.indexer.stages.select import CallBackend, Select, SelectAndExpand, SelectNothing
from dsa_runtime.jit.loader import Build
from dsa_runtime.kernels.common.candidates import ROW_LISTS_WORDS
from dsa_runtime.kernels.division.shapes import MAX_DIVIDED_ROWS, AssignmentShape, division_shape
from dsa_runtime.kernels.scoring.launcher import has_wgmma
from dsa_runtime.sync.context_parallel import ContextParallel
from dsa_runtime.sync.gathered_rows import GatheredRows, Sharded, coded_if_large
from dsa_runtime.sync.modes import Replicated, SyncMode

Stages = tuple[Stage, ...]
Shape = tuple[int, ...] | None

# Copying a key for one row costs about as much as scoring it for this many rows that share it.
_ROWS_FOR_A_COPY = 8
# A page table this wide, in keys, makes the planner take its paths for batches that do not fit.
_WIDE_TABLE = 1 << 20


class _OutputOnly(Replicated):
    needs_scores = False


OUTPUT_ONLY = _OutputOnly(ranks=1, rank=0)
"""The mode of a call that only writes its output. Its positions come from an earlier layer, from a
recording, or from a collective that is over."""


class Work(NamedTuple):
    """What this rank does before the collective."""

    scratch: Scratch = Scratch()
    once: Stages = ()
    each_chunk: Stages = ()
    """These run after `once`, for every chunk of `scratch.chunk_rows` rows."""
    row_places: Shape = None
    own_work: Shape = None
    """The shapes of the int32 `Buffers` of these two names, if the call is divided."""


class Plan(NamedTuple):
    """How one call runs on one rank: its `work`, the collective of its `mode`, and the rest."""

    mode: SyncMode
    work: Work
    encode: Stages
    """These follow the work, if the ranks send their rows compressed."""
    assemble: Stages
    """These leave the selection as every rank has it, for the audit."""
    finish: Stages
    """These write this rank's own result."""
    result: Shape
    positions: Shape
    part: Shape
    """The shapes of three `Buffers`. Where one is None, that buffer is the one before it, and the
    result is the caller's `out`."""

    @property
    def stages(self) -> Stages:
        return self.work.once + self.work.each_chunk + self.encode + self.assemble + self.finish

    @property
    def only_launches(self) -> bool:
        """Whether the work is only kernel launches, which a `BoundWork` can then repeat."""
        return all(isinstance(each, KernelStage) for each in self.work.once + self.work.each_chunk)


def choose_mode(mode: SyncMode, rows: int, k: int, plain: bool, bound: int | None) -> SyncMode:
    """Refine the runtime's `mode` for one call, from what a rank knows even if its call is wrong.

    Args:
        plain: neither another backend nor candidate blocks keep the call in the runtime's mode.
        bound: as in `coded_if_large`.
    """
    if not (plain and rows):
        return mode
    if isinstance(mode, Sharded):
        if rows <= MAX_DIVIDED_ROWS and not isinstance(mode, ShardedByRows):
            return DividedKeys(mode.ranks, mode.rank, division_shape(rows, k, mode.ranks))
        mode = DividedRows(mode.ranks, mode.rank, AssignmentShape(rows, k, mode.ranks))
    return coded_if_large(mode, rows, k, bound)


def plan_call(layout: Layout, setup: Setup, mode: SyncMode) -> Plan:
    """Choose the stages and the buffers of a call on the rank whose share `mode` gives."""
    rows, k, form = layout.rows, layout.k, layout.form
    exchanged = k + (layout.publish.blocks if layout.publish else 0)
    own_positions = layout.keeps_positions or form is OutputForm.TOKENS or exchanged > k
    positions_are_result = not (own_positions or mode is OUTPUT_ONLY)

    # Slots are written by the earliest kernel that may write them: the top-k, the kernel that puts
    # the ranks' parts together, or a kernel of their own.
    in_place = form is OutputForm.SLOTS and positions_are_result
    topk_maps = in_place and setup.maps_while_selecting and not (mode.merges or layout.has_blocks)
    assembly_maps = in_place and not (topk_maps or mode.part_is_result or setup.audits)

    work = _plan_work(layout, setup, mode, topk_maps)
    if isinstance(mode, Sharded) and rows:
        work = work._replace(once=(divide_rows.WriteHeader(), *work.once))
    assemble: Stages = ()
    if not mode.part_is_result:
        assemble = (output.Merge(assembly_maps) if mode.merges else output.Reorder(assembly_maps),)
    finish: list[Stage] = [output.PublishBlocks()] if layout.publish else []
    if form is OutputForm.TOKENS:
        finish += [] if SelectAndExpand() in work.each_chunk else [output.Expand()]
    elif form is OutputForm.SLOTS and not (topk_maps or assembly_maps):
        finish.append(output.MapToSlots(in_place))
    elif not positions_are_result:
        finish.append(output.CopyPositions())
    if layout.out_overlaps:
        finish.append(output.CopyToOut())

    code = mode.code if isinstance(mode, GatheredRows) else None
    uses_out = layout.has_out and not layout.out_overlaps
    # Under context parallelism, `FindSlices` allocates the part.
    has_part = not (mode.part_is_result or isinstance(mode, ContextParallel))
    return Plan(
        mode,
        work,
        (output.Encode(code),) if code and mode.needs_scores else (),
        assemble,
        tuple(finish),
        result=None if uses_out else (rows, layout.result_width or k),
        positions=(rows, exchanged) if own_positions and mode is not OUTPUT_ONLY else None,
        part=mode.part_shape(rows, exchanged) if has_part else None,
    )


def plan_scoring(
    rows: int, batch: BatchLayout, setup: Setup, skip_up_to: int, beside: Fraction = Fraction()
) -> Work:
    """Plan only the scoring of `rows` rows. A window of at most `skip_up_to` keys is left out.

    Args:
        beside: as in `cut_on_host`.
    """
    room = scratch.cut_on_host(setup.memory_budget, rows, batch, beside=beside)
    return Work(room, each_chunk=_scoring(rows, batch, setup, skip_up_to))


def kernels_for(layout: Layout, setup: Setup, mode: SyncMode) -> Iterator[Build]:
    """List the kernels that calls like `layout` can launch, whatever their rows and width.

    A stage lists its kernels for every batch size, so these plans need only reach every stage.
    """
    assert layout.batch is not None
    assert setup.gpu is not None
    row_counts = 1, MAX_DIVIDED_ROWS, 2 * MAX_DIVIDED_ROWS * mode.ranks
    for rows, width in itertools.product(row_counts, (layout.k + 1, _WIDE_TABLE)):
        call = layout._replace(rows=rows, batch=layout.batch._replace(width=width, sequences=rows))
        refined = choose_mode(mode, rows, call.k, not call.has_blocks, MAX_COLUMNS)
        for stage in plan_call(call, setup, refined).stages:
            yield from stage.kernels(call, setup.gpu)


def _plan_work(layout: Layout, setup: Setup, mode: SyncMode, maps: bool) -> Work:
    if (batch := layout.batch) is None:
        return Work()
    if isinstance(mode, DividedKeys):
        return _divided_keys(layout, batch, setup)
    if isinstance(mode, DividedRows):
        return _divided_rows(layout, batch, setup, mode, maps)
    if isinstance(mode, ContextParallel):
        return _own_slice(layout, batch, setup)
    rows = len(range(layout.rows)[mode.own_rows(layout.rows)])
    if not rows:
        return Work()
    if rows < layout.rows:  # every n-th row, as strided views
        batch = batch._replace(contiguous=False)
    if layout.has_blocks and not batch.width:
        return Work(once=(SelectNothing(),))
    if layout.publish:
        return _publishing(rows, layout, batch, setup, layout.publish)
    if layout.within:
        return _within_blocks(rows, layout, batch, setup, layout.within)
    expands = layout.form is OutputForm.TOKENS and mode.part_is_result
    return _whole_rows(rows, layout.k, batch, setup, maps, expands)


def _whole_rows(
    rows: int, k: int, batch: BatchLayout, setup: Setup, maps: bool, expands: bool = False
) -> Work:
    """Plan the usual work. If `expands`, these rows are the whole batch, and tokens are wanted."""
    skip_up_to = k if setup.skips_short_windows else 0
    launches = _scores_with_kernels(batch, setup) and setup.native_topk and batch.width > k
    hopper = launches and _has_hopper_scorer(batch, setup)
    if hopper and (room := scratch.compact(setup.memory_budget, rows, batch)):
        sizes, select = (k, batch.rows_each(rows)), Select(maps, compacted=True)
        stages = PlanChunks(*sizes), Score(*sizes, True), select, LaterChunks(*sizes, select)
        return Work(room, each_chunk=_queries(batch, setup) + stages)
    work = plan_scoring(rows, batch, setup, skip_up_to)
    if expands and launches and work.scratch.chunk_rows == rows:
        return _then(work, SelectAndExpand())
    return _then(work, _selecting(setup, maps))


def _divided_keys(layout: Layout, batch: BatchLayout, setup: Setup) -> Work:
    rows, on_cpu = layout.rows, setup.gpu is None
    divide = divide_keys.DivideKeysOnCpu() if on_cpu else divide_keys.DivideKeys()
    work = Work(
        once=(divide,), row_places=(rows, ROW_LISTS_WORDS), own_work=(rows, len(KeyRanges._fields))
    )
    if batch.width <= layout.k or not batch.sequences:
        return work
    room = scratch.cut_on_host(setup.memory_budget, rows, batch)
    once: Stages
    score: Stages
    if on_cpu or not (setup.native_scorer and batch.flat_table):
        once = divide, divide_keys.ShiftPageTable()
        score = _scoring(rows, batch._replace(has_table_rows=False), setup, 0)
    elif room.chunk_rows == rows and _has_hopper_scorer(batch, setup):
        once = ()
        score = *_queries(batch, setup), divide_keys.DivideAndScore(0, batch.rows_each(rows))
    else:
        once = (divide,)
        score = *_queries(batch, setup), divide_keys.ScoreRanges(0, batch.rows_each(rows))
    select = divide_keys.SelectInRangesOnCpu() if on_cpu else divide_keys.SelectInRanges()
    return work._replace(scratch=room, once=once, each_chunk=(*score, select))


def _divided_rows(
    layout: Layout, batch: BatchLayout, setup: Setup, mode: DividedRows, maps: bool
) -> Work:
    rows, own = mode.shape.rows_each, batch._replace(has_table_rows=True, contiguous=True)
    work = _whole_rows(rows, layout.k, own, setup, maps)._replace(row_places=(layout.rows, 2))
    if setup.gpu is None:
        return work._replace(once=(divide_rows.AssignRowsOnCpu(),))
    before = () if batch.contiguous else (divide_rows.MakeContiguous(),)
    own_work = (divide_rows.AssignRows.copy_words(rows, batch),)
    return work._replace(once=(*before, divide_rows.AssignRows()), own_work=own_work)


def _own_slice(layout: Layout, batch: BatchLayout, setup: Setup) -> Work:
    work = Work()
    if layout.rows and batch.width and layout.forced < layout.k:
        work = _then(plan_scoring(layout.rows, batch, setup, 0), divide_keys.SelectInSlices())
    return work._replace(once=(divide_keys.FindSlices(),))


def _publishing(
    rows: int, layout: Layout, batch: BatchLayout, setup: Setup, publish: BlockLayout
) -> Work:
    skip_up_to = min(layout.k, publish.blocks * publish.size) if setup.skips_short_windows else 0
    work = plan_scoring(rows, batch, setup, skip_up_to, scratch.for_maxima(publish))
    return _then(work, _selecting(setup, maps=False), blocks.SelectBlocks())


def _within_blocks(
    rows: int, layout: Layout, batch: BatchLayout, setup: Setup, within: BlockLayout
) -> Work:
    """Score short sequences whole, since their rows share the keys. Copy the keys of long ones."""
    skip_up_to, columns = layout.k if setup.skips_short_windows else 0, within.blocks * within.size
    sharing = rows // max(batch.sequences, 1) if batch.has_table_rows else 1
    if batch.width <= columns * min(max(sharing, 1), _ROWS_FOR_A_COPY):
        work = plan_scoring(rows, batch, setup, skip_up_to, scratch.for_picked_scores(within))
        return _then(work, blocks.PickScores(), blocks.SelectWithin())
    copies = batch._replace(width=columns, has_table_rows=False)
    room = scratch.cut_on_host(setup.memory_budget, rows, copies, copies_keys=True)
    score = _scoring(rows, copies, setup, skip_up_to)
    return Work(room, each_chunk=(blocks.CollectKeys(), *score, blocks.SelectWithin()))


def _scoring(rows: int, batch: BatchLayout, setup: Setup, skip_up_to: int) -> Stages:
    if batch.width <= skip_up_to:
        return ()
    kind = Score if setup.gpu is not None and setup.native_scorer else CallScorer
    return *_queries(batch, setup), kind(skip_up_to, batch.rows_each(rows))


def _queries(batch: BatchLayout, setup: Setup) -> Stages:
    if batch.quantised:
        return () if batch.contiguous else (CopyQueries(),)
    return (QuantiseOnCpu() if setup.gpu is None else Quantise(),)


def _selecting(setup: Setup, maps: bool) -> Stage:
    return Select(maps) if setup.gpu is not None and setup.native_topk else CallBackend(maps)


def _scores_with_kernels(batch: BatchLayout, setup: Setup) -> bool:
    """Whether scoring is only our own kernels. A fused stage is slow to prepare, so the planner
    chooses one only where a `BoundWork` will keep it."""
    copies = batch.quantised and not batch.contiguous
    return setup.gpu is not None and setup.native_scorer and not copies


def _has_hopper_scorer(batch: BatchLayout, setup: Setup) -> bool:
    hopper = setup.gpu is not None and has_wgmma(setup.gpu)
    return hopper and batch.has_fp8_kernel and _scores_with_kernels(batch, setup)


def _then(work: Work, *stages: Stage) -> Work:
    return work._replace(each_chunk=work.each_chunk + stages)
