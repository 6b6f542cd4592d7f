// The merge's fast path, for a row whose candidates all fit the block's registers.
//   1. Count the candidates into equal-width bins over the range of a sample. Values outside that
//      range go to the first or the last bin.
//   2. Find the threshold bin, which holds the k-th best, and rank its few entries by sort key.
//   3. List the winners, in the order of the lists.
//
// Binning may put two keys together but never swaps them, so the sample affects only the time.
#pragma once
#include "lists.cuh"

// The warp tiles that fit the registers: 8 lists of 2,048 candidates.
constexpr int kRegisterTiles = 32, kTilesPerWarp = kRegisterTiles / kWarps;
// The most candidates in the threshold bin that are ranked by comparing all pairs. That work is
// quadratic, so larger bins go to radix_select.cuh.
constexpr int kMaxBinEntries = 256;

struct BinEntries {
  SortKey sort_keys[kMaxBinEntries];
  unsigned short holders[kMaxBinEntries];  // (warp tile * 32 + lane) * 32 + bit
  unsigned won[kRegisterTiles * 32];       // a mask for each warp tile and lane
  int tile_winners[kRegisterTiles];
  unsigned count;
};
__shared__ BinEntries bin_entries;

// A barrier must follow.
DEVICE void clear_bin_entries() {
#pragma unroll
  for (int s = 0; s < kTilesPerWarp; ++s) bin_entries.won[s * kThreads + threadIdx.x] = 0;
  if (threadIdx.x < kRegisterTiles) bin_entries.tile_winners[threadIdx.x] = 0;
  if (threadIdx.x == 0) bin_entries.count = 0;
}

// Turns a key into the byte offset of its bin.
struct Binning {
  float times, plus;

  // Every warp must pass the same sample. The bins cover the sample's range, and half as much again
  // below it.
  DEVICE explicit Binning(uint4 sample) {
    constexpr unsigned kLowestFinite = 0x00800000, kFinites = 0xfeffffff;
    const unsigned keys[] = {sample.x, sample.y, sample.z, sample.w};
    unsigned least = ~0u, most = 0;
#pragma unroll
    for (const unsigned key : keys) {
      const unsigned above = radix_key(key) - kLowestFinite;
      least = min(least, above), most = max(most, above < kFinites ? above : 0);
    }
    const float low = value_of(radix_key(__reduce_min_sync(kAllLanes, least) + kLowestFinite));
    const float high = value_of(radix_key(__reduce_max_sync(kAllLanes, most) + kLowestFinite));
    times = __fdividef(2.0f / 3, high - low), plus = 1 - high * times;
    if (!(times > 0 && fabsf(plus) < 1e30f)) times = 1.0f / 64, plus = 0.5f;
  }

  // An entry without a candidate has a NaN for its value, which saturates to 0.
  DEVICE unsigned operator()(unsigned key) const {
    const float share = __saturatef(fmaf(value_of(key), times, plus));
    return __float_as_uint(fmaf(share, 4 * kBins - 1, 0x1p23f)) & 4 * kBins - 4;
  }
};

// A warp counts the entries that beat one entry. If that entry wins, it is marked in its holder's
// mask.
DEVICE void rank_bin_entries(int count, int need) {
#pragma unroll 1
  for (int i = warp_id(); i < count; i += kWarps) {
    const SortKey own = bin_entries.sort_keys[i];
    const unsigned holder = bin_entries.holders[i];
    int better = 0;
#pragma unroll 1
    for (int other = lane_id(); other < count; other += 32)
      better += bin_entries.sort_keys[other] >= own + (other >= i);  // equal only if corrupt
    if (warp_sum(better) >= need || lane_id()) continue;
    atomicOr(&bin_entries.won[holder / 32], 1u << holder % 32);
    atomicAdd(&bin_entries.tile_winners[holder / 1024], 1);
  }
}

// Lists the positions that `mask` marks in one warp tile, from `winners[start]` on.
DEVICE void list_marked(uint4 (&positions)[4], unsigned mask, int start) {
  const MarkScan scan(mask);
  const unsigned first = shared_address(winners + start);
  unsigned next;
  for_each_entry(positions, [&](unsigned position, int bit) {
    if (bit % 8 == 0) next = scan.start_of(bit / 8, first, 4);
    if (!(mask >> bit & 1)) return;
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(next), "r"(position) : "memory");
    next += 4;
  });
}

// Returns the number of winners listed, or -1 if the threshold bin has too many entries. The caller
// has called `clear_bins` and `clear_bin_entries`, and a barrier must follow.
DEVICE int select_in_registers(const Lists& lists, int need) {
  const int lane = lane_id(), sampled = lane * lists.warp_tiles / 32;
  const Lists::WarpTile for_sample = lists.warp_tile(sampled);
  const uint4 sample = lane < for_sample.vectors ? for_sample.keys[lane] : uint4{};
  const auto number = [](int s) { return s * kWarps + warp_id(); };
  Lists::WarpTile warp_tiles[kTilesPerWarp];
  uint4 keys[kTilesPerWarp][4], positions[kTilesPerWarp][4];
  const auto for_each_tile = [&](auto visit) {
#pragma unroll
    for (int s = 0; s < kTilesPerWarp; ++s)
      if (number(s) < lists.warp_tiles) visit(s);
  };
  for_each_tile([&](int s) {
    warp_tiles[s] = lists.warp_tile(number(s));
    load_vectors(warp_tiles[s].keys, warp_tiles[s].vectors, keys[s]);
  });

  // Step 1: the histogram. Each key is replaced by its bin's offset.
  if (number(0) < lists.warp_tiles) {
    const Binning binning(sample);
    for_each_tile([&](int s) {
      for_each_entry(keys[s], [&](unsigned& key, int) {
        key = binning(key);
        atomicAdd(reinterpret_cast<unsigned*>(reinterpret_cast<char*>(bins) + key), 1);
      });
    });
  }
  for_each_tile(
      [&](int s) { load_vectors(warp_tiles[s].positions, warp_tiles[s].vectors, positions[s]); });
  // Step 2: mark the candidates above the threshold bin, then list and rank those in it.
  const ThresholdBin threshold = find_threshold_bin(need);

  unsigned masks[kTilesPerWarp];
  for_each_tile([&](int s) {
    unsigned above = 0, inside = 0;
    for_each_entry(keys[s], [&](unsigned offset, int bit) {
      asm("{ .reg .pred above, inside; setp.gt.u32 above, %2, %3; setp.eq.u32 inside, %2, %3;"
          "  @above add.u32 %0, %0, %4; @inside add.u32 %1, %1, %4; }"
          : "+r"(above), "+r"(inside)
          : "r"(offset), "r"(4 * threshold.bin), "r"(1u << bit));
    });
    if (threshold.bin == 0)  // this bin also has the entries that hold no candidate
      for_each_entry(positions[s],
                     [&](unsigned at, int bit) { inside &= ~(unsigned{!at} << bit); });
    for (; inside; inside &= inside - 1) {
      const int bit = __ffs(inside) - 1, word = 16 * (bit & 24) + 4 * lane + (bit & 3);
      const SortKey sort_key =
          lists.sort_key(reinterpret_cast<const unsigned*>(warp_tiles[s].keys)[word],
                         reinterpret_cast<const unsigned*>(warp_tiles[s].positions)[word]);
      const unsigned place = atomicAdd(&bin_entries.count, 1);
      if (place >= kMaxBinEntries) break;
      bin_entries.sort_keys[place] = sort_key;
      bin_entries.holders[place] = (number(s) * 32 + lane) * 32 + bit;
    }
    const int count = warp_sum(__popc(masks[s] = above));
    if (lane == 0) bin_entries.tile_winners[number(s)] = count;
  });
  __syncthreads();
  const int count = bin_entries.count;
  if (!LIKELY(count <= kMaxBinEntries)) return -1;
  rank_bin_entries(count, threshold.need);
  __syncthreads();

  // Step 3: list the winners.
  const int of_tile = bin_entries.tile_winners[lane];
  for_each_tile([&](int s) {
    list_marked(positions[s], masks[s] | bin_entries.won[number(s) * 32 + lane],
                warp_sum(lane < number(s) ? of_tile : 0));
  });
  return warp_sum(of_tile);
}
