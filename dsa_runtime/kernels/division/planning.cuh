// Divides a batch's keys among the ranks, from the lengths on the device.
// indexer/division/balance.py explains the division, and computes the same one on the CPU.
//
// The sequences' pages are laid end to end and cut into one equal range for each rank. A cut that
// would leave fewer than k keys on one side moves to the end of the sequence. A row's k best are
// among the k best of each of its key ranges, so the merged result is the same wherever the cuts
// fall.
#pragma once
#include "batch.cuh"
#include "common/scan.cuh"
#include "key_range.cuh"

constexpr int kMaxRows = DSA_MAX_ROWS;

struct DivisionArguments {
  DividedBatch batch;
  KeyRange* key_ranges;
  RowLists* lists;
  int4* part;
  int table_stride, page_stride;  // in the table's elements
  int keep_first, keep_last;
  int run_rows, list_vectors, part_vectors, gathers;

  // An all-reduce adds up the ranks' buffers, so then each rank's header has a place of its own.
  DEVICE int headers() const { return gathers ? 1 : batch.ranks; }
  DEVICE int own_header() const { return gathers ? 0 : batch.rank; }

  // Where `rank` writes its candidates for `row`, which is row number `member` of its run. `first`
  // says that the rank has the row's first key range, and `cut` that the row has several. shapes.py
  // describes both layouts.
  DEVICE ListPlace place(int row, int member, int rank, bool first, bool cut) const {
    const auto line = [&](int number) { return headers() + number * list_vectors; };
    if (gathers) return {line(2 * row), cut ? line(2 * row + 1) : 0};
    const int cut_lines = batch.rows + 3 * ((first ? rank : rank - 1) * run_rows + member);
    if (first) return {line(row), cut ? line(cut_lines) : 0};
    return {line(cut_lines + 1), line(cut_lines + 2)};
  }
};

// Adjacent rows of one sequence that are divided together: the first of them, and the pages of the
// longest.
struct Run {
  int run_start, pages;
};

// Finds the run of row `threadIdx.x`. The whole block must call this, each thread with its row's
// `pages`, and with whether that row `starts` a sequence.
template <int kMaxThreads>
DEVICE Run find_run(const DivisionArguments& arguments, bool starts, int pages) {
  __shared__ unsigned sequence_starts[kMaxThreads / 32];
  __shared__ int2 of_rows[kMaxThreads];
  const int row = threadIdx.x;
  if (!arguments.batch.table_rows) return {row, pages};
  unsigned earlier = __ballot_sync(kAllLanes, starts);
  if (lane_id() == 0) sequence_starts[warp_id()] = earlier;
  of_rows[row] = {starts, pages};
  __syncthreads();
  int warp = warp_id();
  for (earlier &= ~0u >> 31 - lane_id(); !earlier;) earlier = sequence_starts[--warp];
  const int run_start = row - (row - (32 * warp + 31 - __clz(earlier))) % arguments.run_rows;
  pages = of_rows[run_start].y;
  const int end = min(run_start + arguments.run_rows, arguments.batch.rows);
  for (int other = run_start + 1; other < end && !of_rows[other].x; ++other)
    pages = max(pages, of_rows[other].y);
  return {run_start, pages};
}

struct PlannedRow : DividedBatch::Row {
  int table_row_before;
};

// Reads row `threadIdx.x`.
DEVICE PlannedRow read_row(const DividedBatch& batch) {
  const int index = threadIdx.x;
  return {batch.row(index), batch.table_row(min(max(index - 1, 0), batch.rows - 1))};
}

// Returns this rank's key range of row `threadIdx.x`. The whole block must call this. If it
// `publishes`, it also writes the header, the key ranges, and the places of every row's candidate
// lists to global memory.
template <int kMaxThreads>
DEVICE KeyRange plan_row(const DivisionArguments& arguments, PlannedRow row, bool publishes) {
  __shared__ unsigned warp_totals[32];
  const DividedBatch& batch = arguments.batch;
  const int index = threadIdx.x, rank = batch.rank;
  const bool starts = index == 0 || index >= batch.rows || row.table_row_before != row.table_row;
  const bool scored = row.length > batch.k && arguments.keep_first + arguments.keep_last < batch.k;
  // Phase 1: lay the runs' pages end to end.
  const Run run = find_run<kMaxThreads>(arguments, starts, scored ? pages_for(row.length) : 0);
  const Scanned all = scan_block(index == run.run_start ? run.pages : 0, warp_totals);
  const int member = index - run.run_start;
  if (publishes)
    batch.digest.write_header(reinterpret_cast<Header*>(arguments.part) + arguments.own_header(),
                              batch.rows, [&](int) { return int2{row.length, member}; });
  if (index >= batch.rows) return {};

  // Phase 2: find the ranks, `first` to `last`, that get a part of this row's run.
  const int start = all.before - (index == run.run_start ? 0 : run.pages);
  const unsigned each = max((all.total + batch.ranks - 1) / batch.ranks, 1u);
  const int min_pages = min(pages_for(batch.k), (run.pages + 1) / 2);
  int first = (start + min_pages - 1) / each;
  int last = (start + max(run.pages - pages_for(batch.k), min_pages - 1)) / each;
  if (all.total < DSA_MIN_PAGES_PER_RANK * batch.ranks) first = last = index % batch.ranks;
  const bool cut = first < last;

  // Phase 3: find this rank's part.
  const bool has_range = run.pages > 0 && rank >= first && rank <= last;
  const int begin = has_range && rank > first ? rank * each - start : 0;
  KeyRange range = {begin * DSA_PAGE_TOKENS, 0, -1, run.run_start};
  const bool own = scored && has_range && range.start < row.length;
  if (own) {
    const int end = rank == last ? run.pages : (rank + 1) * each - start;
    range.tokens = min(end * DSA_PAGE_TOKENS, row.length) - range.start;
    range.entry = row.table_row * arguments.table_stride + begin * arguments.page_stride;
  }
  if (!publishes) return range;

  // Phase 4: write where this rank sends its candidates, and where the merge will find every
  // rank's.
  if (own) {
    range.skip = max(arguments.keep_first - range.start, 0);
    range.count =
        max(min(range.tokens, row.length - arguments.keep_last - range.start) - range.skip, 0);
    range.place = arguments.place(index, member, rank, rank == first, cut);
  }
  arguments.key_ranges[index] = range;

  const auto received = [&](int from) {
    ListPlace place = arguments.place(index, member, from, from == first, cut);
    const int offset = arguments.gathers ? from * arguments.part_vectors : 0;
    return ListPlace{place.positions + offset, cut ? place.keys + offset : 0};
  };
  RowLists lists = {row.length};
  if (scored) lists.count = last - first + 1, lists.first = received(first);
  if (scored && cut) {
    lists.second = received(first + 1), lists.in_order = true;
    lists.step = arguments.gathers ? arguments.part_vectors
                                   : 3 * arguments.run_rows * arguments.list_vectors;
  }
  arguments.lists[index] = lists;
  return range;
}

// Clears this block's share of the send buffer, as block `share` of `shares`. Whatever a rank does
// not write must be 0, because the collective may add the ranks' buffers.
DEVICE void clear_send_buffer(const DivisionArguments& arguments, int share, int shares) {
#pragma unroll 1
  for (int i = share * blockDim.x + threadIdx.x; i < arguments.part_vectors;
       i += shares * blockDim.x)
    if (i != arguments.own_header()) arguments.part[i] = {};
}
