// Gives each marked score of a tile its number in position order, by prefix sums and no atomics.
#pragma once
#include "workspace.cuh"

class Numbering {
 public:
  int total;  // marks in the whole tile

  // The scan within a warp. A group holds at most 128 marks, so four byte counters scan as one
  // word.
  DEVICE explicit Numbering(unsigned marks) : marks_(marks) {
    unsigned counts = marks - (marks >> 1 & 0x05050505u);
    counts = (counts & 0x03030303u) + (counts >> 2 & 0x03030303u);
    const unsigned through = warp_inclusive_sum(counts);
    before_ = through - counts;
    groups_ = __shfl_sync(kAllLanes, through, 31);
  }

  // The scan across warps, for the whole block. `turn` flips with each call.
  DEVICE void across_warps(int& turn) {
    if (lane_id() == 0) work.warp_marks[turn][warp_id()] = __dp4a(groups_, 0x01010101u, 0u);
    sync_block();
    read_warp_marks(work.warp_marks[turn]);
    turn ^= 1;
  }

  // The same, where the warps' counts are already known.
  DEVICE void read_warp_marks(const int* counts) {
    const int count = lane_id() < kWarps ? counts[lane_id()] : 0;
    warp_start_ = warp_sum(lane_id() < warp_id() ? count : 0);
    total = warp_sum(count);
  }

  // Calls visit(group, i, bit, first + number * step) for each of this thread's marks.
  template <int step, typename Visit>
  DEVICE void for_each_mark(unsigned first, Visit visit) const {
    if (groups_ == 0) return;
    unsigned next;
    for_each_bit([&](int group, int i, unsigned bit) {
      if (i == 0) {
        const unsigned unit = unsigned{step} << 8 * group,
                       earlier = step * 0x01010101u & (1u << 8 * group) - 1;
        next = __dp4a(before_, unit, __dp4a(groups_, earlier, first + warp_start_ * step));
      }
      if (marks_ & bit) {
        visit(group, i, bit, next);
        next += step;
      }
    });
  }

 private:
  unsigned marks_, before_, groups_;
  int warp_start_;
};
