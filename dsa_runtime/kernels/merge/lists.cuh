// Reads one row's candidate lists, and declares the shared memory in which merge.cu works on them.
#pragma once
#include "common/candidates.cuh"
#include "common/scan.cuh"

constexpr int kThreads = DSA_THREADS, kWarps = kThreads / 32;
constexpr int kMaxWinners = DSA_MAX_WINNERS;
// More bins would leave fewer candidates to rank, but take longer to clear and to scan.
constexpr int kBinBits = 10, kBins = 1 << kBinBits, kBinsEach = kBins / kThreads;

__shared__ unsigned bins[kBins], warp_totals[32];
// The winners' positions, each plus 1. position_sort.cuh also uses this as its scratch space.
__shared__ alignas(16) unsigned winners[kMaxWinners < 4096 ? 4096 : kMaxWinners];

// A candidate's radix key in the high word and its position in the low word, such that the greater
// value wins.
using SortKey = unsigned long long;

// The lists are read in warp tiles of 512 candidates (128 uint4). Each list is padded to a power of
// two of warp tiles, so that finding a tile's list takes no division.
struct Lists {
  const uint4* buffer;
  RowLists row;
  int list_vectors, list_shift, warp_tiles;
  unsigned flip;

  DEVICE Lists(const int* received, RowLists row, int k, bool prefer_large)
      : buffer(reinterpret_cast<const uint4*>(received)),
        row(row),
        list_vectors((k + 3) / 4),
        list_shift(32 - __clz((k - 1) / 512)),
        warp_tiles(row.count << list_shift),
        flip(prefer_large ? 0 : ~0u) {}

  struct WarpTile {
    const uint4 *keys, *positions;
    int vectors;  // the uint4s from here to the end of the list
  };

  DEVICE WarpTile warp_tile(int number) const {
    const int list = number >> list_shift, skip = (number - (list << list_shift)) * 128;
    const int later = list ? (list - 1) * row.step + skip : skip;
    const ListPlace place = list ? row.second : row.first;
    return {buffer + (place.keys + later), buffer + (place.positions + later),
            number < warp_tiles ? list_vectors - skip : 0};
  }

  // Takes a key and a position as they are stored in the buffer.
  DEVICE SortKey sort_key(unsigned key, unsigned position) const {
    return SortKey{radix_key(key)} << 32 | position ^ flip;
  }
};

// A lane holds one uint4 from each quarter of a warp tile. This calls visit(entry, bit) for each
// entry, where bit `8 * quarter + i` stands for entry i of a quarter in the lane's masks.
template <typename Visit>
DEVICE void for_each_entry(uint4 (&vectors)[4], Visit visit) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint4& vector = vectors[quarter];
    visit(vector.x, 8 * quarter), visit(vector.y, 8 * quarter + 1);
    visit(vector.z, 8 * quarter + 2), visit(vector.w, 8 * quarter + 3);
  }
}

DEVICE void load_vectors(const uint4* from, int count, uint4 (&vectors)[4]) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter)
    vectors[quarter] = 32 * quarter + lane_id() < count ? from[32 * quarter + lane_id()] : uint4{};
}

// A barrier must follow.
DEVICE void clear_bins() {
#pragma unroll
  for (int i = 0; i < kBinsEach; ++i) bins[i * kThreads + threadIdx.x] = 0;
}

// The bin that holds the k-th best. It has `inside` candidates, of which `need` win.
struct alignas(16) ThresholdBin {
  int bin, inside, need;
};

// Finds the threshold bin, where higher bins are better. If fewer than `need` were counted, it is
// bin 0. The whole block must call this.
DEVICE ThresholdBin find_threshold_bin(int need) {
  __shared__ ThresholdBin found;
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
