// The merge's fallback, for many ties or for more candidates than fit the registers: a radix select
// on the 64-bit sort keys. Each pass reads the lists again, and narrows the range that holds the
// k-th best.
#pragma once
#include "lists.cuh"

// Calls visit(sort_key, position) for every candidate.
template <typename Visit>
DEVICE void for_each_candidate(const Lists& lists, Visit visit) {
#pragma unroll 1
  for (int number = warp_id(); number < lists.warp_tiles; number += kWarps) {
    const Lists::WarpTile warp_tile = lists.warp_tile(number);
    uint4 keys[4], positions[4];
    load_vectors(warp_tile.keys, warp_tile.vectors, keys),
        load_vectors(warp_tile.positions, warp_tile.vectors, positions);
    for_each_entry(keys, [&](unsigned key, int bit) {
      const unsigned position = (&positions[bit / 8].x)[bit % 8];
      if (position) visit(lists.sort_key(key, position), position);
    });
  }
}

// Lists the winners in any order, and returns their number. A barrier must follow.
DEVICE int select_by_radix(const Lists& lists, int need) {
  __shared__ unsigned listed;
  if (threadIdx.x == 0) listed = 0;
  SortKey low = 0;  // the range is the 2^bits sort keys from here on
  ThresholdBin threshold = {0, need + 1, need};
#pragma unroll 1
  for (int bits = 64; bits > 0 && threshold.inside > threshold.need;) {
    const SortKey span = ~0ull >> 64 - bits;
    bits = max(bits - kBinBits, 0);
    clear_bins();
    __syncthreads();
    for_each_candidate(lists, [&](SortKey own, unsigned) {
      if (own - low <= span) atomicAdd(&bins[own - low >> bits], 1);
    });
    threshold = find_threshold_bin(threshold.need);
    low += SortKey(threshold.bin) << bits;
  }
  for_each_candidate(lists, [&](SortKey own, unsigned position) {
    if (own < low) return;
    const unsigned place = atomicAdd(&listed, 1);
    if (place < need) winners[place] = position;  // only a corrupt buffer has more
  });
  __syncthreads();
  return min(listed, need);
}
