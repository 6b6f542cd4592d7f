// One row's lists of candidates, and the shared memory in which merge.cu works on them.
#pragma once
#include "common/candidates.cuh"
#include "common/scan.cuh"

constexpr int kThreads = DSA_THREADS, kWarps = kThreads / 32;
constexpr int kMostWinners = DSA_MOST_WINNERS;
constexpr int kBinBits = 10, kBins = 1 << kBinBits, kBinsEach = kBins / kThreads;

__shared__ unsigned bins[kBins], warp_totals[32];
// The winners' positions, each plus 1. numbering.cuh has its words here too.
__shared__ alignas(16) unsigned winners[kMostWinners < 4096 ? 4096 : kMostWinners];

// A candidate's rank key above its position, such that the greater one wins.
using Standing = unsigned long long;

// A strip is 128 quads of one list. Each list counts as a power of two of strips.
struct Lists {
  const uint4* buffer;
  RowLists row;
  int list_quads, list_shift, strips;
  unsigned flip;

  DEVICE Lists(const int* received, RowLists row, int k, bool prefer_large)
      : buffer(reinterpret_cast<const uint4*>(received)),
        row(row),
        list_quads((k + 3) / 4),
        list_shift(32 - __clz((k - 1) / 512)),
        strips(row.count << list_shift),
        flip(prefer_large ? 0 : ~0u) {}

  struct Strip {
    const uint4 *keys, *positions;
    int quads;  // that it has, if that is under 128
  };

  DEVICE Strip strip(int number) const {
    const int list = number >> list_shift, skip = (number - (list << list_shift)) * 128;
    const int later = list ? (list - 1) * row.step + skip : skip;
    const ListPlace place = list ? row.second : row.first;
    return {buffer + (place.keys + later), buffer + (place.positions + later),
            number < strips ? list_quads - skip : 0};
  }

  // From a candidate as it is stored.
  DEVICE Standing standing(unsigned key, unsigned position) const {
    return Standing{rank_key(key)} << 32 | position ^ flip;
  }
};

// A lane holds a quad of each quarter of a strip. Its masks have bit 8 * quarter + i for entry i.
template <typename Visit>
DEVICE void for_each_entry(uint4 (&quads)[4], Visit visit) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint4& quad = quads[quarter];
    visit(quad.x, 8 * quarter), visit(quad.y, 8 * quarter + 1);
    visit(quad.z, 8 * quarter + 2), visit(quad.w, 8 * quarter + 3);
  }
}

DEVICE void load_quads(const uint4* from, int count, uint4 (&quads)[4]) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter)
    quads[quarter] = 32 * quarter + lane_id() < count ? from[32 * quarter + lane_id()] : uint4{};
}

// A barrier must follow.
DEVICE void clear_bins() {
#pragma unroll
  for (int i = 0; i < kBinsEach; ++i) bins[i * kThreads + threadIdx.x] = 0;
}

// The bin of the last winner, which holds `inside` candidates, of which `need` win.
struct alignas(16) LastBin {
  int bin, inside, need;
};

// Higher bins are better. If too few were counted, it is bin 0. The whole block calls this.
DEVICE LastBin find_last_bin(int need) {
  __shared__ LastBin found;
  __syncthreads();
  int bin = kBins - 1 - threadIdx.x * kBinsEach, counts[kBinsEach], own = 0;
#pragma unroll
  for (int i = 0; i < kBinsEach; ++i) own += counts[i] = bins[bin - i];
  need -= scan_block(own, warp_totals).before;
  if (need > 0 && (need <= own || threadIdx.x == kThreads - 1)) {
    int inside = counts[0];
#pragma unroll
    for (int i = 1; i < kBinsEach; ++i)
      if (need > inside) need -= inside, inside = counts[i], --bin;
    found = {bin, inside, need};
  }
  __syncthreads();
  return found;
}
