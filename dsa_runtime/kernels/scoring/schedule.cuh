// The scheduler of the persistent scoring kernels. It divides a call evenly among the blocks, from
// the lengths on the device, so that a captured graph stays balanced as the lengths change.
//
// Rows are taken in tiles of as many rows as a block can hold. Adjacent rows of a tile that belong
// to one sequence form a run, and a run reads the pages of its longest window once. The pages of
// all runs are laid end to end and cut into one equal range for each block. Every block computes
// its own range, so no planning launch is needed.
#pragma once
#include "common/scan.cuh"
#include "scoring.cuh"

constexpr int kNoPage = 0x7fffffff;
// Loading a run's queries takes about as long as scoring this many pages. So each run starts with
// this many empty pages, and a block that gets many short runs gets fewer real ones.
constexpr int kRunOverhead = 3;

DEVICE int with_overhead(int pages) { return pages > 0 ? pages + kRunOverhead : 0; }

// An identity shuffle, which makes the compiler keep a value in a register instead of recomputing
// it for every page.
DEVICE int keep_in_register(int value) { return __shfl_sync(kAllLanes, value, lane_id()); }

// A range of one sequence's pages, and the `rows` rows from `first` on that score them.
struct WorkItem {
  int first, rows, table_row;
  int first_page, end_page;
};

// A block's range of pages, which includes the empty ones.
struct BlockRange {
  int start;  // the first row of a run
  int skip;   // pages from that run's first page to the next one that this block scores
  int remaining;
  int shortest;  // the pages in the shortest block's range, which is the same in all blocks

  DEVICE BlockRange uniform() const {
    return {warp_uniform(start), warp_uniform(skip), warp_uniform(remaining)};
  }
};

// Writes the range of block `part` to `shared_range`. Each thread contributes `own` pages, from
// runs that begin at row `start`. The whole block must call this.
template <int kThreads>
DEVICE void divide_evenly(unsigned part, int start, int own, BlockRange& shared_range) {
  __shared__ int warp_totals[kThreads / 32];
  const Scanned pages = scan_block<kThreads>(own, warp_totals);
  const int before = pages.before;
  const unsigned each = pages.total / gridDim.x, extra = pages.total % gridDim.x;
  const int begin = part * each + min(part, extra);
  if (before <= begin && begin < before + own)
    shared_range.start = start, shared_range.skip = begin - before;
  if (threadIdx.x == 0)
    shared_range.remaining = each + (part < extra), shared_range.shortest = each;
  sync_block();
}

// Iterates over a block's range as work items. Each warp has its own copy. `Scored::pages(row)` is
// the number of a row's first pages to leave out, because they are scored as a shared prefix.
template <typename Shared>
struct PageScheduler {
  BlockRange range;

  struct Pages {
    int table_row, first, end;
  };

  DEVICE static Pages pages_of(const ScoringCall& call, RowSpan span, int row) {
    const ScoringCall::Row own = call.row(span.first + row);
    const int first = Shared::pages(row);
    if (!Shared::kAny) return {own.table_row, 0, own.pages};
    return first < own.pages ? Pages{own.table_row, first, own.pages}
                             : Pages{own.table_row, kNoPage, 0};
  }

  // Computes the range of block `part`. The whole block must call this.
  template <int kThreads>
  DEVICE static void find(const ScoringCall& call, int part, BlockRange& shared_range) {
    const RowSpan span = call.span();
    // This loop, and the test in `next`, avoid a division, which would delay the first page's load.
    int each = call.tile;
#pragma unroll 1
    while (each * kThreads < span.count) each += call.tile;
    const int start = threadIdx.x * each, end = min(start + each, span.count);
    int total = 0, left_in_tile = 0;
    Pages run{};
#pragma unroll 4
    for (int row = start; row < end; ++row) {
      const Pages own = pages_of(call, span, row);
      if (left_in_tile == 0 || own.table_row != run.table_row)
        total += with_overhead(run.end - run.first), run = own;
      left_in_tile = (left_in_tile == 0 ? call.tile : left_in_tile) - 1;
      run.first = min(run.first, own.first), run.end = max(run.end, own.end);
    }
    divide_evenly<kThreads>(part, start, total + with_overhead(run.end - run.first), shared_range);
  }

  // Gets the next work item, or returns false at the end. The whole warp must call this.
  DEVICE bool next(const ScoringCall& call, WorkItem& item) {
    while (range.remaining > 0) {
      const RowSpan span = call.span();
      if (range.start >= span.count) break;  // only if the lengths change while the kernel runs
      int in_tile = range.start;
      if (!LIKELY(in_tile < call.tile)) in_tile = unsigned(in_tile) % call.tile;
      const int room = min(call.tile - in_tile, span.count - range.start);
      const Pages own = pages_of(call, span, range.start + min(lane_id(), room - 1));
      item.first = range.start;
      item.table_row = warp_uniform(own.table_row);
      item.rows = __reduce_min_sync(kAllLanes, own.table_row == item.table_row ? room : lane_id());
      const bool inside = lane_id() < item.rows;
      const int first =
          Shared::kAny ? __reduce_min_sync(kAllLanes, inside ? own.first : kNoPage) : 0;
      const int pages = with_overhead(__reduce_max_sync(kAllLanes, inside ? own.end : 0) - first);
      range.start += item.rows;
      if (range.skip >= pages) {
        range.skip -= pages;
        continue;
      }
      const int taken = min(pages - range.skip, range.remaining);
      item.first_page = first + max(range.skip - kRunOverhead, 0);
      item.end_page = first + range.skip + taken - kRunOverhead;
      range.remaining -= taken, range.skip = 0;
      if (item.first_page < item.end_page) return true;
    }
    return false;
  }

  // For an index from `WorkItem::first` on: its row, and the page at which that row's scores end.
  DEVICE static int row_at(int place) { return place; }
  DEVICE static int end_page_at(const ScoringCall& call, int place) {
    return DSA_COMPACTED ? call.row(call.span().first + place).pages : kNoPage;
  }
};

struct NoSharedPages {
  static constexpr bool kAny = false;
  DEVICE static int pages(int) { return 0; }
};
