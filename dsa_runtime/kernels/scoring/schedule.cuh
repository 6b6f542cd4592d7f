// Divides a scoring call evenly among the blocks, from the lengths on the device.
//
// A group is a run of neighbouring rows, within one tile, that share a sequence. It reads the pages
// of its longest window once. All groups' pages, end to end, are cut into one equal stretch for
// each block. Every block works this out for itself, so no kernel has to plan ahead.
#pragma once
#include "scoring.cuh"

// Part of a group's pages.
struct Piece {
  int row, rows, owner;
  int first_page, end_page;
};

// A block's stretch. Each warp walks its own copy.
struct Stretch {
  int row;      // a group starts here
  int skip;     // pages from that group's first to the stretch's next
  int remaining;

  // All lanes call this together. It returns false at the end.
  DEVICE bool next(const Problem& problem, Piece& piece) {
    while (remaining > 0 && row < problem.rows) {
      const int room = min(problem.tile - row % problem.tile, problem.rows - row);
      const Problem::Row mine = problem.row(row + min(lane_id(), room - 1));
      piece.row = row;
      piece.owner = __shfl_sync(kAllLanes, mine.owner, 0);
      piece.rows = __reduce_min_sync(kAllLanes, mine.owner == piece.owner ? room : lane_id());
      const int pages = __reduce_max_sync(kAllLanes, lane_id() < piece.rows ? mine.pages : 0);
      row += piece.rows;
      if (skip >= pages) {
        skip -= pages;
        continue;
      }
      piece.first_page = skip, piece.end_page = min(pages, skip + remaining);
      remaining -= piece.end_page - skip, skip = 0;
      return true;
    }
    return false;
  }
};

// The pages of the groups in rows `first` to `end`, which are whole tiles.
DEVICE int count_pages(const Problem& problem, int first, int end) {
  int total = 0, longest = 0, owner = 0, left_in_tile = 0;
#pragma unroll 4
  for (int index = first; index < end; ++index) {
    const Problem::Row row = problem.row(index);
    if (left_in_tile == 0 || row.owner != owner) total += longest, longest = 0;
    left_in_tile = (left_in_tile == 0 ? problem.tile : left_in_tile) - 1;
    longest = max(longest, row.pages), owner = row.owner;
  }
  return total + longest;
}

// The whole block calls this. It synchronises the block.
template <int kThreads>
DEVICE Stretch find_stretch(const Problem& problem) {
  __shared__ int warp_totals[kThreads / 32];
  __shared__ int2 start;
  const int tiles = (problem.rows + problem.tile - 1) / problem.tile;
  const int span = (tiles + kThreads - 1) / kThreads * problem.tile;
  const int first = threadIdx.x * span;
  const int own = count_pages(problem, first, min(first + span, problem.rows));
  const int through = warp_inclusive_sum(own);
  if (lane_id() == 31) warp_totals[warp_id()] = through;
  __syncthreads();

  const int warp_total = lane_id() < kThreads / 32 ? warp_totals[lane_id()] : 0;
  const int before = warp_sum(lane_id() < warp_id() ? warp_total : 0) + through - own;
  const unsigned total = warp_sum(warp_total), each = total / gridDim.x, extra = total % gridDim.x;
  const int begin = blockIdx.x * each + min(blockIdx.x, extra);
  if (before <= begin && begin < before + own) start = {first, begin - before};
  __syncthreads();
  // The shuffles tell the compiler that the warp agrees.
  return {__shfl_sync(kAllLanes, start.x, 0), __shfl_sync(kAllLanes, start.y, 0),
          int(each + (blockIdx.x < extra))};
}
