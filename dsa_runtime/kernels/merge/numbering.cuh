// Numbers positions in ascending order, without sorting them.
//
// A round starts with each position's number among the distinct prefixes, its leading bits. It sets
// a bit for the next four in that prefix's word. The bits that are set before a position's own are
// its number among the longer prefixes. Two rounds serve a row of 1M, and three one of 16M.
#pragma once
#include "lists.cuh"

constexpr int kWordBits = kMostWinners <= 4096 ? 12 : 13, kWordQuads = (1 << kWordBits - 2) / kThreads;
static_assert(4 << kWordBits <= sizeof(area) && kMostWinners <= 1 << kWordBits);

// Replaces each position, which has `bits` bits, by its number; -1 stays. Returns how many there
// are. The whole block calls this, and `area` is free before and after.
DEVICE int number_positions(int (&positions)[kEach], int bits) {
  uint4* own_words = reinterpret_cast<uint4*>(area) + threadIdx.x * kWordQuads;
  int shift = max((bits - kWordBits + 3) / 4, 1) * 4, total;
  unsigned numbers[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) numbers[i] = positions[i] >> shift;
#pragma unroll 1
  while (shift > 0) {
    shift -= 4;
#pragma unroll
    for (int i = 0; i < kWordQuads; ++i)
      reinterpret_cast<uint4*>(area)[i * kThreads + threadIdx.x] = {};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      if (positions[i] >= 0) atomicOr(&area[numbers[i]], 1 << (positions[i] >> shift & 15));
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
    for (int i = 0; i < kEach; ++i) {
      if (positions[i] < 0) continue;
      const unsigned word = area[numbers[i]];
      numbers[i] = (word >> 16) + __popc(word & (1 << (positions[i] >> shift & 15)) - 1);
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (positions[i] >= 0) positions[i] = numbers[i];
  return total;
}
