// Divides a scoring call evenly among the blocks, from the lengths on the device.
//
// Rows are taken in tiles of as many as a block holds. A run is the neighbouring rows of a tile
// that belong to one sequence. It reads the pages of its longest window once. All runs' pages, end
// to end, are cut into one equal stretch for each block. Every block works this out for itself.
#pragma once
#include "scoring.cuh"

constexpr int kNoPage = 0x7fffffff;

// Hides how a value was made, or the compiler works it out again for every page.
DEVICE int held_by_lane(int value) { return __shfl_sync(kAllLanes, value, lane_id()); }

// Some pages of one sequence, and the rows that score them.
struct Piece {
  int first, rows, owner;
  int first_page, end_page;
};

// Where a block's stretch lies.
struct Cut {
  int start;  // a run starts here
  int skip;   // pages from that run's first to the stretch's next
  int remaining;
  int shortest;  // the pages of the shortest stretch, on which all blocks agree

  DEVICE Cut held() const {
    return {held_by_warp(start), held_by_warp(skip), held_by_warp(remaining)};
  }
};

// Each thread has `own` pages, of runs from `start` on. Finds stretch `part`; the whole block calls
// this.
template <int kThreads>
DEVICE void cut_evenly(unsigned part, int start, int own, Cut& shared_cut) {
  __shared__ int warp_totals[kThreads / 32];
  const int through = warp_inclusive_sum(own);
  if (lane_id() == 31) warp_totals[warp_id()] = through;
  sync_block();

  const int warp_total = lane_id() < kThreads / 32 ? warp_totals[lane_id()] : 0;
  const int before = warp_sum(lane_id() < warp_id() ? warp_total : 0) + through - own;
  const unsigned total = warp_sum(warp_total), each = total / gridDim.x, extra = total % gridDim.x;
  const int begin = part * each + min(part, extra);
  if (before <= begin && begin < before + own)
    shared_cut.start = start, shared_cut.skip = begin - before;
  if (threadIdx.x == 0) shared_cut.remaining = each + (part < extra), shared_cut.shortest = each;
  sync_block();
}

// Walks a block's stretch; each warp has its own copy. `Scored::pages(row)` counts the pages at a
// row's start that are scored in some other way.
template <typename Scored>
struct Stretch {
  Cut cut;

  struct Pages {
    int owner, first, end;
  };

  DEVICE static Pages pages_of(const ScoringCall& call, RowSpan span, int row) {
    const ScoringCall::Row own = call.row(span.first + row);
    const int first = Scored::pages(row);
    if (!Scored::kAny) return {own.owner, 0, own.pages};
    return first < own.pages ? Pages{own.owner, first, own.pages} : Pages{own.owner, kNoPage, 0};
  }

  // The whole block calls this.
  template <int kThreads>
  DEVICE static void find(const ScoringCall& call, int part, Cut& shared_cut) {
    const RowSpan span = call.span();
    // No division, here or for the first tile below: it would delay the first page's load.
    int each = call.tile;
#pragma unroll 1
    while (each * kThreads < span.count) each += call.tile;
    const int start = threadIdx.x * each, end = min(start + each, span.count);
    int total = 0, left_in_tile = 0;
    Pages run{};
#pragma unroll 4
    for (int row = start; row < end; ++row) {
      const Pages own = pages_of(call, span, row);
      if (left_in_tile == 0 || own.owner != run.owner)
        total += max(run.end - run.first, 0), run = own;
      left_in_tile = (left_in_tile == 0 ? call.tile : left_in_tile) - 1;
      run.first = min(run.first, own.first), run.end = max(run.end, own.end);
    }
    cut_evenly<kThreads>(part, start, total + max(run.end - run.first, 0), shared_cut);
  }

  // All lanes call this together. It returns false at the end.
  DEVICE bool next(const ScoringCall& call, Piece& piece) {
    while (cut.remaining > 0) {
      const RowSpan span = call.span();
      if (cut.start >= span.count) break;  // only if the lengths change while the kernel runs
      int in_tile = cut.start;
      if (!LIKELY(in_tile < call.tile)) in_tile = unsigned(in_tile) % call.tile;
      const int room = min(call.tile - in_tile, span.count - cut.start);
      const Pages own = pages_of(call, span, cut.start + min(lane_id(), room - 1));
      piece.first = cut.start;
      piece.owner = held_by_warp(own.owner);
      piece.rows = __reduce_min_sync(kAllLanes, own.owner == piece.owner ? room : lane_id());
      const bool inside = lane_id() < piece.rows;
      const int first =
          Scored::kAny ? __reduce_min_sync(kAllLanes, inside ? own.first : kNoPage) : 0;
      const int pages = max(__reduce_max_sync(kAllLanes, inside ? own.end : 0) - first, 0);
      cut.start += piece.rows;
      if (cut.skip >= pages) {
        cut.skip -= pages;
        continue;
      }
      const int taken = min(pages - cut.skip, cut.remaining);
      piece.first_page = first + cut.skip, piece.end_page = piece.first_page + taken;
      cut.remaining -= taken, cut.skip = 0;
      return true;
    }
    return false;
  }

  // The row at a place of a piece, and the end of the pages whose scores it takes.
  DEVICE static int row_at(int place) { return place; }
  DEVICE static int reach_at(const ScoringCall& call, int place) {
    return DSA_PACKED ? call.row(call.span().first + place).pages : kNoPage;
  }
};

struct NothingScored {
  static constexpr bool kAny = false;
  DEVICE static int pages(int) { return 0; }
};
