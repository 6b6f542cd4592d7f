// Sorts the winners by position. Positions are distinct, so the sort can compute each one's index
// from bitmaps, with no comparisons.
//
// It refines the indices four bits at a time. A round starts with each position's index among the
// distinct prefixes (leading bits) seen so far. The position sets one bit, for its next four bits,
// in that prefix's word. The number of set bits before its own is then its index among the longer
// prefixes. A row of 1M takes two rounds, and a row of 16M three.
#pragma once
#include "lists.cuh"

constexpr int kWordBits = kMaxWinners <= 4096 ? 12 : 13,
              kVectorsEach = (1 << kWordBits - 2) / kThreads;
static_assert(4 << kWordBits <= sizeof(winners) && kMaxWinners <= 1 << kWordBits);

constexpr int kWinnersEach = kMaxWinners / kThreads;

// Sorts the first `total` winners, drops those at or past `end`, and returns how many remain. The
// whole block must call this.
DEVICE int sort_winners(int total, int end) {
  int positions[kWinnersEach];
#pragma unroll
  for (int i = 0; i < kWinnersEach; ++i) {
    const unsigned position = winners[i * kThreads + threadIdx.x] - 1;
    positions[i] = i * kThreads + threadIdx.x < total && position < end ? position : -1;
  }
  __syncthreads();
  uint4* own_words = reinterpret_cast<uint4*>(winners) + threadIdx.x * kVectorsEach;
  int shift = max((32 - __clz(end - 1) - kWordBits + 3) / 4, 1) * 4;
  unsigned numbers[kWinnersEach];
#pragma unroll
  for (int i = 0; i < kWinnersEach; ++i) numbers[i] = positions[i] >> shift;
#pragma unroll 1
  while (shift > 0) {
    shift -= 4;
#pragma unroll
    for (int i = 0; i < kVectorsEach; ++i)
      reinterpret_cast<uint4*>(winners)[i * kThreads + threadIdx.x] = {};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWinnersEach; ++i)
      if (positions[i] >= 0) atomicOr(&winners[numbers[i]], 1 << (positions[i] >> shift & 15));
    __syncthreads();

    // A word's upper half gets the count of the bits in the words before it.
    uint4 words[kVectorsEach];
    unsigned own = 0;
#pragma unroll
    for (int i = 0; i < kVectorsEach; ++i) {
      words[i] = own_words[i];
      const auto count = [&](unsigned& word) {
        const unsigned set = __popc(word);
        word += own << 16, own += set;
      };
      count(words[i].x), count(words[i].y), count(words[i].z), count(words[i].w);
    }
    const Scanned all = scan_block(own, warp_totals);
    const unsigned before = all.before << 16;
    total = all.total;
#pragma unroll
    for (int i = 0; i < kVectorsEach; ++i)
      own_words[i] = {words[i].x + before, words[i].y + before, words[i].z + before,
                      words[i].w + before};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWinnersEach; ++i) {
      if (positions[i] < 0) continue;
      const unsigned word = winners[numbers[i]];
      numbers[i] = (word >> 16) + __popc(word & (1 << (positions[i] >> shift & 15)) - 1);
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kWinnersEach; ++i)
    if (positions[i] >= 0) winners[numbers[i]] = positions[i] + 1;
  __syncthreads();
  return total;
}
