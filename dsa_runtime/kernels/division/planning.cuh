// Divides a batch's keys among the ranks, from the lengths on the device. indexer/division/plan.py
// explains how, and does the same on the CPU.
#pragma once
#include "batch.cuh"
#include "common/scan.cuh"
#include "piece.cuh"

constexpr int kMostRows = DSA_MOST_ROWS;

struct DivisionArguments {
  DividedBatch batch;
  RowPiece* pieces;
  RowLists* lists;
  int4* part;
  int table_stride, page_stride;  // in the table's elements
  int keep_first, keep_last;
  int run_rows, list_quads, part_quads, gathers;

  // Where `rank` puts its list of a row, which is row `member` of its run.
  DEVICE ListPlace place(int row, int member, int rank, bool first, bool cut) const {
    const auto line = [&](int number) { return 1 + number * list_quads; };
    if (gathers) return {line(2 * row), cut ? line(2 * row + 1) : 0};
    const int cut_lines = batch.rows + 3 * ((first ? rank : rank - 1) * run_rows + member);
    if (first) return {line(row), cut ? line(cut_lines) : 0};
    return {line(cut_lines + 1), line(cut_lines + 2)};
  }
};

// Some neighbouring rows of one sequence.
struct Run {
  int leader, pages;
};

// The whole block calls this, with whether each row `starts` a sequence, and its own pages.
template <int kMostThreads>
DEVICE Run find_run(const DivisionArguments& arguments, bool starts, int pages) {
  __shared__ unsigned sequence_starts[kMostThreads / 32];
  __shared__ int2 of_rows[kMostThreads];
  const int row = threadIdx.x;
  if (!arguments.batch.table_rows) return {row, pages};
  unsigned earlier = __ballot_sync(kAllLanes, starts);
  if (lane_id() == 0) sequence_starts[warp_id()] = earlier;
  of_rows[row] = {starts, pages};
  __syncthreads();
  int warp = warp_id();
  for (earlier &= ~0u >> 31 - lane_id(); !earlier;) earlier = sequence_starts[--warp];
  const int leader = row - (row - (32 * warp + 31 - __clz(earlier))) % arguments.run_rows;
  pages = of_rows[leader].y;
  const int end = min(leader + arguments.run_rows, arguments.batch.rows);
  for (int other = leader + 1; other < end && !of_rows[other].x; ++other)
    pages = max(pages, of_rows[other].y);
  return {leader, pages};
}

struct PlannedRow : DividedBatch::Row {
  int owner_before;
};

// A thread's row.
DEVICE PlannedRow read_row(const DividedBatch& batch) {
  const int index = threadIdx.x;
  return {batch.row(index), batch.owner(min(max(index - 1, 0), batch.rows - 1))};
}

// Returns this rank's piece of a thread's row. The whole block calls this; if it `publishes`, it
// writes the pieces and the lists.
template <int kMostThreads>
DEVICE RowPiece plan_row(const DivisionArguments& arguments, PlannedRow row, bool publishes) {
  __shared__ unsigned warp_totals[32];
  const DividedBatch& batch = arguments.batch;
  const int index = threadIdx.x, rank = batch.rank;
  const bool starts = index == 0 || index >= batch.rows || row.owner_before != row.owner;
  const bool scored = row.length > batch.k && arguments.keep_first + arguments.keep_last < batch.k;
  const Run run = find_run<kMostThreads>(arguments, starts, scored ? pages_for(row.length) : 0);
  const Scanned all = scan_block(index == run.leader ? run.pages : 0, warp_totals);
  if (index >= batch.rows) return {};

  // The ranks from `first` to `last` have a piece of the run.
  const int start = all.before - (index == run.leader ? 0 : run.pages);
  const unsigned each = max((all.total + batch.ranks - 1) / batch.ranks, 1u);
  const int least = min(pages_for(batch.k), (run.pages + 1) / 2);
  int first = (start + least - 1) / each;
  int last = (start + max(run.pages - pages_for(batch.k), least - 1)) / each;
  if (all.total < DSA_LEAST_PAGES * batch.ranks) first = last = index % batch.ranks;
  const bool cut = first < last;

  const bool has_piece = run.pages > 0 && rank >= first && rank <= last;
  const int begin = has_piece && rank > first ? rank * each - start : 0;
  RowPiece piece = {begin * DSA_PAGE_TOKENS, 0, -1, run.leader};
  const bool own = scored && has_piece && piece.start < row.length;
  if (own) {
    const int end = rank == last ? run.pages : (rank + 1) * each - start;
    piece.tokens = min(end * DSA_PAGE_TOKENS, row.length) - piece.start;
    piece.entry = row.owner * arguments.table_stride + begin * arguments.page_stride;
  }
  if (!publishes) return piece;

  const int member = index - run.leader;
  if (own) {
    piece.skip = max(arguments.keep_first - piece.start, 0);
    piece.count =
        max(min(piece.tokens, row.length - arguments.keep_last - piece.start) - piece.skip, 0);
    piece.place = arguments.place(index, member, rank, rank == first, cut);
  }
  arguments.pieces[index] = piece;

  const auto received = [&](int from) {
    ListPlace place = arguments.place(index, member, from, from == first, cut);
    const int offset = arguments.gathers ? from * arguments.part_quads : 0;
    return ListPlace{place.positions + offset, cut ? place.keys + offset : 0};
  };
  RowLists lists = {row.length};
  if (scored) lists.count = last - first + 1, lists.first = received(first);
  if (scored && cut) {
    lists.second = received(first + 1), lists.in_order = true;
    lists.step =
        arguments.gathers ? arguments.part_quads : 3 * arguments.run_rows * arguments.list_quads;
  }
  arguments.lists[index] = lists;
  return piece;
}

// Part `share` of `shares` blocks. What no rank writes must be 0, since the parts may be added up.
DEVICE void clear_part(const DivisionArguments& arguments, int share, int shares) {
#pragma unroll 1
  for (int quad = share * blockDim.x + threadIdx.x; quad < arguments.part_quads;
       quad += shares * blockDim.x)
    arguments.part[quad] = {};
}
