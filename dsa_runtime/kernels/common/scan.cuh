// A prefix sum over the threads of a block.
#pragma once
#include "common/device.cuh"

struct Scanned {
  unsigned before, total;
};

// Returns the sum of `own` over the threads before this one, and over all. The whole block must
// call this, and must pass another barrier before it reuses `warp_totals`.
DEVICE Scanned scan_block(unsigned own, unsigned (&warp_totals)[32]) {
  const unsigned through = warp_inclusive_sum(own);
  if (lane_id() == 31) warp_totals[warp_id()] = through;
  __syncthreads();
  const unsigned of_warp = lane_id() < blockDim.x / 32 ? warp_totals[lane_id()] : 0;
  return {warp_sum(lane_id() < warp_id() ? of_warp : 0) + through - own,
          unsigned(warp_sum(of_warp))};
}

// Like `scan_block`, but returns only the total.
DEVICE unsigned sum_block(unsigned own, unsigned (&warp_totals)[32]) {
  const unsigned of_warp = warp_sum(own);
  if (lane_id() == 0) warp_totals[warp_id()] = of_warp;
  __syncthreads();
  return warp_sum(lane_id() < blockDim.x / 32 ? warp_totals[lane_id()] : 0);
}
