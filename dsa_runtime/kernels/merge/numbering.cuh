// Puts the winners in order by numbering them, with no comparisons.
//
// A round starts with each position's number among the distinct prefixes, its leading bits. It sets
// a bit for the next four in that prefix's word. The bits that are set before a position's own are
// its number among the longer prefixes. Two rounds serve a row of 1M, and three one of 16M.
#pragma once
#include "lists.cuh"

constexpr int kWordBits = kMostWinners <= 4096 ? 12 : 13,
              kWordQuads = (1 << kWordBits - 2) / kThreads;
static_assert(4 << kWordBits <= sizeof(winners) && kMostWinners <= 1 << kWordBits);

constexpr int kWinnersEach = kMostWinners / kThreads;

// Of the first `total` winners, keeps those below `end`, and returns how many. The whole block
// calls this.
DEVICE int sort_winners(int total, int end) {
  int positions[kWinnersEach];
#pragma unroll
  for (int i = 0; i < kWinnersEach; ++i) {
    const unsigned position = winners[i * kThreads + threadIdx.x] - 1;
    positions[i] = i * kThreads + threadIdx.x < total && position < end ? position : -1;
  }
  __syncthreads();
  uint4* own_words = reinterpret_cast<uint4*>(winners) + threadIdx.x * kWordQuads;
  int shift = max((32 - __clz(end - 1) - kWordBits + 3) / 4, 1) * 4;
  unsigned numbers[kWinnersEach];
#pragma unroll
  for (int i = 0; i < kWinnersEach; ++i) numbers[i] = positions[i] >> shift;
#pragma unroll 1
  while (shift > 0) {
    shift -= 4;
#pragma unroll
    for (int i = 0; i < kWordQuads; ++i)
      reinterpret_cast<uint4*>(winners)[i * kThreads + threadIdx.x] = {};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWinnersEach; ++i)
      if (positions[i] >= 0) atomicOr(&winners[numbers[i]], 1 << (positions[i] >> shift & 15));
    __syncthreads();

    // A word's upper half gets the count of the bits in the words before it.
    uint4 words[kWordQuads];
    unsigned own = 0;
#pragma unroll
    for (int i = 0; i < kWordQuads; ++i) {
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
    for (int i = 0; i < kWordQuads; ++i)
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
