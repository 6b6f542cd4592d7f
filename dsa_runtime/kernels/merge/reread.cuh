// The way to the winners that always works, for many ties or more candidates than a block holds.
// Each pass reads the lists again, and narrows the range of the last winner's standing.
#pragma once
#include "lists.cuh"

// Calls visit(standing, position) for every candidate.
template <typename Visit>
DEVICE void for_each_candidate(const Lists& lists, Visit visit) {
#pragma unroll 1
  for (int number = warp_id(); number < lists.strips; number += kWarps) {
    const Lists::Strip strip = lists.strip(number);
    uint4 keys[4], positions[4];
    load_quads(strip.keys, strip.quads, keys), load_quads(strip.positions, strip.quads, positions);
    for_each_entry(keys, [&](unsigned key, int bit) {
      const unsigned position = (&positions[bit / 8].x)[bit % 8];
      if (position) visit(lists.standing(key, position), position);
    });
  }
}

// Lists the winners in any order, and returns how many. A barrier must follow.
DEVICE int list_reread_winners(const Lists& lists, int need) {
  __shared__ unsigned listed;
  if (threadIdx.x == 0) listed = 0;
  Standing low = 0;  // the range is the 2^bits standings from here on
  LastBin last = {0, need + 1, need};
#pragma unroll 1
  for (int bits = 64; bits > 0 && last.inside > last.need;) {
    const Standing span = ~0ull >> 64 - bits;
    bits = max(bits - kBinBits, 0);
    clear_bins();
    __syncthreads();
    for_each_candidate(lists, [&](Standing own, unsigned) {
      if (own - low <= span) atomicAdd(&bins[own - low >> bits], 1);
    });
    last = find_last_bin(last.need);
    low += Standing(last.bin) << bits;
  }
  for_each_candidate(lists, [&](Standing own, unsigned position) {
    if (own < low) return;
    const unsigned place = atomicAdd(&listed, 1);
    if (place < need) winners[place] = position;  // there are more only in a spoilt buffer
  });
  __syncthreads();
  return min(listed, need);
}
