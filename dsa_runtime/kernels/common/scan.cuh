// Prefix sums over the threads of a block, and over the marks of a warp.
#pragma once
#include "common/device.cuh"

struct Scanned {
  unsigned before, total;
};

// Returns the sum of `own` over the threads before this one, and over all. The whole block must
// call this, and must pass another barrier before it reuses `warp_totals`, which has an entry for
// each warp. A kernel whose block size is a constant passes that as kThreads.
template <int kThreads = 0, typename Count>
DEVICE Scanned scan_block(unsigned own, Count* warp_totals) {
  const unsigned through = warp_inclusive_sum(own);
  if (lane_id() == 31) warp_totals[warp_id()] = through;
  sync_block();
  const unsigned of_warp =
      lane_id() < (kThreads ? kThreads : blockDim.x) / 32 ? warp_totals[lane_id()] : 0;
  return {warp_sum(lane_id() < warp_id() ? of_warp : 0) + through - own,
          unsigned(warp_sum(of_warp))};
}

// Like `scan_block`, but returns only the total.
template <int kThreads = 0, typename Count>
DEVICE unsigned sum_block(unsigned own, Count* warp_totals) {
  const unsigned of_warp = warp_sum(own);
  if (lane_id() == 0) warp_totals[warp_id()] = of_warp;
  sync_block();
  return warp_sum(lane_id() < (kThreads ? kThreads : blockDim.x) / 32 ? warp_totals[lane_id()] : 0);
}

// A prefix sum over the marks of a warp's 512 items, which are four segments of 128. A lane has
// four consecutive items of each segment, and bit `8 * segment + i` of its `marks` stands for item
// i. A segment has at most 128 marks, so each gets a byte, and one scan serves all four.
struct MarkScan {
  unsigned before, totals;  // a byte for each segment: the marks in earlier lanes, and in all

  DEVICE explicit MarkScan(unsigned marks) {
    unsigned counts = marks - (marks >> 1 & 0x05050505u);
    counts = (counts & 0x03030303u) + (counts >> 2 & 0x03030303u);
    const unsigned through = warp_inclusive_sum(counts);
    before = through - counts;
    totals = __shfl_sync(kAllLanes, through, 31);
  }

  // Returns `first + step * n`, where n marks come before this lane's items of `segment`.
  DEVICE unsigned start_of(int segment, unsigned first, unsigned step) const {
    const unsigned earlier = step * 0x01010101u & (1u << 8 * segment) - 1;
    return __dp4a(before, step << 8 * segment, __dp4a(totals, earlier, first));
  }
};
