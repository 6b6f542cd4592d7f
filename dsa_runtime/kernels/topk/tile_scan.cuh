// A prefix sum over a tile: gives each marked score its index among the marked ones, in position
// order. It uses no atomics, so the order is the same in every run.
#pragma once
#include "common/scan.cuh"
#include "workspace.cuh"

class TileScan {
 public:
  int total;  // marks in the whole tile

  // Scans within the warp. `marks` has a bit for each of this thread's scores (tile.cuh).
  DEVICE explicit TileScan(unsigned marks) : marks_(marks), in_warp_(marks) {}

  // Scans across warps; the whole block must call this. `buffer` alternates between calls.
  DEVICE void across_warps(int& buffer) {
    if (lane_id() == 0)
      work().warp_marks[buffer][warp_id()] = __dp4a(in_warp_.totals, 0x01010101u, 0u);
    sync_block();
    read_warp_marks(work().warp_marks[buffer]);
    buffer ^= 1;
  }

  // Scans across warps whose counts are already in shared memory.
  DEVICE void read_warp_marks(const int* counts) {
    const int count = lane_id() < kWarps ? counts[lane_id()] : 0;
    warp_start_ = warp_sum(lane_id() < warp_id() ? count : 0);
    total = warp_sum(count);
  }

  // Calls visit(segment, i, bit, first + index * step) for each of this thread's marks.
  template <int step, typename Visit>
  DEVICE void for_each_mark(unsigned first, Visit visit) const {
    if (in_warp_.totals == 0) return;
    unsigned next;
    for_each_bit([&](int segment, int i, unsigned bit) {
      if (i == 0) next = in_warp_.start_of(segment, first + warp_start_ * step, step);
      if (marks_ & bit) {
        visit(segment, i, bit, next);
        next += step;
      }
    });
  }

 private:
  unsigned marks_;
  MarkScan in_warp_;
  int warp_start_;
};
