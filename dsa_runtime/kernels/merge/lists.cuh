// One row's lists of candidates, and the shared memory in which merge.cu works on them.
#pragma once
#include "common/candidates.cuh"
#include "common/scan.cuh"

constexpr int kThreads = DSA_THREADS, kWarps = kThreads / 32;
constexpr int kMostWinners = DSA_MOST_WINNERS;
// The most candidates that are ranked against each other. That work grows with the square.
constexpr int kMostRivals = 512;
// Survivors are the winners of better bins, and the rivals. A thread takes this many.
constexpr int kEach = (kMostWinners + kMostRivals + kThreads - 1) / kThreads;
constexpr int kMostSurvivors = kEach * kThreads;
// Survivors are listed with their keys if that fits the 48 KB which every GPU gives a block.
constexpr bool kListsKeys = kMostSurvivors <= 4096;

// In turn: the bins, the survivors, the words that number the winners, and their indices.
__shared__ alignas(16) unsigned area[kMostSurvivors * (kListsKeys ? 2 : 1)];
__shared__ unsigned warp_totals[32];

// A candidate's key above its position, such that the greater one wins.
using Standing = unsigned long long;

// Candidate c is entry c % 4 of quad c / 4, and each list counts as a power of two of quads.
struct Lists {
  const uint4* buffer;
  RowLists row;
  int list_quads, list_shift, quads;
  int head, tail;  // the positions that candidates may have
  int position_bits;
  unsigned flip;

  DEVICE Lists(const int* received, RowLists row, int k, int head, int tail, bool prefer_large)
      : buffer(reinterpret_cast<const uint4*>(received)),
        row(row),
        list_quads((k + 3) / 4),
        list_shift(32 - __clz(list_quads - 1)),
        quads(row.count << list_shift),
        head(head),
        tail(tail),
        position_bits(32 - __clz(tail - 1)),
        flip(prefer_large ? 0 : ~0u) {}

  DEVICE int within(int quad) const { return quad & (1 << list_shift) - 1; }
  DEVICE bool has(int quad) const { return quad < quads && within(quad) < list_quads; }

  DEVICE const uint4* find(int ListPlace::* kind, int quad) const {
    const int list = quad >> list_shift;
    return buffer + ((list ? row.second.*kind + (list - 1) * row.step : row.first.*kind) + within(quad));
  }
  DEVICE uint4 keys(int quad) const { return has(quad) ? *find(&ListPlace::keys, quad) : uint4{}; }
  DEVICE unsigned word(int ListPlace::* kind, int candidate) const {
    return reinterpret_cast<const unsigned*>(find(kind, candidate >> 2))[candidate & 3];
  }

  DEVICE Standing standing(unsigned key, unsigned position) const {
    return Standing{key} << position_bits | (position ^ flip) & (1u << position_bits) - 1;
  }

  // Reads every candidate, and calls visit(c, key, standing).
  template <typename Visit>
  DEVICE void for_each(Visit visit) const {
#pragma unroll 2
    for (int quad = threadIdx.x; quad < quads; quad += kThreads) {
      if (!has(quad)) continue;
      const uint4 key = *find(&ListPlace::keys, quad), at = *find(&ListPlace::positions, quad);
      const unsigned keys[] = {key.x, key.y, key.z, key.w}, stored[] = {at.x, at.y, at.z, at.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(4 * quad + i, keys[i], standing(keys[i], stored[i] - 1));
    }
  }
};
