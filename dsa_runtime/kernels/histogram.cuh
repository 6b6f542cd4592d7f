// A 4,096-bin histogram in each block of a team, and the search for the bin that holds the k-th.
//
// Bins lie in memory as sign-and-magnitude numbers do, so that a score's bin is just the top 12
// bits of its fp16 value. `place` counts them from the best down.
#pragma once
#include "workspace.cuh"

DEVICE unsigned bin_at(unsigned place) { return place < kBins / 2 ? kBins / 2 - 1 - place : place; }

DEVICE void clear_bins() {
#pragma unroll
  for (int i = 0; i < kBins / 4 / kThreads; ++i)
    reinterpret_cast<int4*>(work.bins)[i * kThreads + threadIdx.x] = {0, 0, 0, 0};
}

// Adding zero turns -0.0 into +0.0 and every NaN into one. Rounding toward zero keeps the order,
// and leaves the infinities and NaN alone in their bins.
DEVICE void count_by_value(float a, float b) {
  unsigned pair;
  asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(a + 0.0f), "f"(b + 0.0f));
  // Opaque, or the compiler spends a third more instructions on the two byte offsets.
  asm("and.b32 %0, %0, 0xfff0fff0;" : "+r"(pair));
  char* bins = reinterpret_cast<char*>(work.bins);
  atomicAdd(reinterpret_cast<int*>(bins + (pair >> 18)), 1);
  atomicAdd(reinterpret_cast<int*>(bins + __umulhi(pair << 16, 1 << 14)), 1);
}

// The keys that count_by_value puts in a bin.
struct ValueBins {
  DEVICE int2 operator()(int place) const {
    constexpr int kInfinityBin = 0x7c0;
    const int bin = bin_at(place) & kBins / 2 - 1;
    const int least = bin > kInfinityBin ? kNanKey : __float_as_int(half_to_float(bin << 4));
    const int most = bin >= kInfinityBin ? least : __float_as_int(half_to_float(bin + 1 << 4)) - 1;
    return place < kBins / 2 ? int2{least, most} : int2{-most, -max(least, 1)};
  }
};

// Even bins over a range of keys.
struct KeyBins {
  int low, high, shift;

  DEVICE KeyBins(int low, int high)
      : low(low), high(high), shift(max(0, 20 - __clz(unsigned(high) - unsigned(low)))) {}

  DEVICE void count(int key) const {
    if (key >= low && key <= high)
      atomicAdd(&work.bins[bin_at(unsigned(high) - unsigned(key) >> shift)], 1);
  }

  DEVICE int2 operator()(int place) const {
    const unsigned top = unsigned(high) - (unsigned(place) << shift);
    return {int(top - min(top - unsigned(low), (1u << shift) - 1)), int(top)};
  }
};

// Finds the bin of the need-th best counted score. The whole team calls it, once it has counted.
// Other blocks may still be reading this block's bins when it returns.
template <typename Bins>
DEVICE Threshold find_threshold(Team team, int need, Bins keys_of) {
  const int lane = lane_id(), warp = warp_id();
  const int4* quads = reinterpret_cast<const int4*>(work.bins);
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kBands / kWarps; ++i) {
    const int band = i * kWarps + warp;
    const int4 quad = quads[bin_at(band * kBandBins) / kBandBins * 32 + lane];
    const int count = warp_sum(quad.x + quad.y + quad.z + quad.w);
    if (lane == 0) work.bands[band] = count;
  }
  if (team.shared() && threadIdx.x < kBands + kBandBins)
    work.team_counts[0][threadIdx.x] = work.team_counts[1][threadIdx.x] = 0;
  team.sync();

  // In a team, warp r fetches from block r.
  int* sums = work.team_counts[warp < team.rank];
  if (team.shared()) {
    if (warp < team.size) atomicAdd(&sums[lane], in_block(warp, work.bands[lane]));
    __syncthreads();
  }
  int band, above_before = 0;
  int4 mine;  // four bins, best first
  if (warp < team.size) {
    const int before = team.shared() ? work.team_counts[1][lane] : 0;
    const int count = team.shared() ? work.team_counts[0][lane] + before : work.bands[lane];
    const int through = warp_inclusive_sum(count);
    band = min(__popc(__ballot_sync(kAllLanes, through < need)), kBands - 1);
    const int4& source = quads[bin_at(band * kBandBins + 4 * lane) / 4];
    mine = team.shared() ? in_block(warp, source) : source;
    need -= __shfl_sync(kAllLanes, through - count, band);
    if (band < kBands / 2) mine = {mine.w, mine.z, mine.y, mine.x};
    if (team.shared()) {
      above_before = lane < band ? before : 0;
      int* bins = sums + kBands + lane;
      atomicAdd(bins, mine.x), atomicAdd(bins + 32, mine.y);
      atomicAdd(bins + 64, mine.z), atomicAdd(bins + 96, mine.w);
    }
  }
  if (team.shared()) __syncthreads();

  if (warp == 0) {
    int count[4] = {mine.x, mine.y, mine.z, mine.w}, before[4] = {};
    if (team.shared()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        before[i] = work.team_counts[1][kBands + 32 * i + lane];
        count[i] = work.team_counts[0][kBands + 32 * i + lane] + before[i];
      }
    }
    const int sum = count[0] + count[1] + count[2] + count[3];
    const int through = warp_inclusive_sum(sum);
    Threshold found;
    found.need = need - (through - sum);
    found.inside = count[0], found.inside_before = before[0];
    const bool reached = found.need > 0;
    int place = band * kBandBins + 4 * lane;
#pragma unroll
    for (int i = 1; i < 4; ++i)
      if (found.need > found.inside) {
        found.need -= found.inside, above_before += found.inside_before, ++place;
        found.inside = count[i], found.inside_before = before[i];
      }
    const bool passed = through < need && lane < 31;
    if (team.shared()) above_before = warp_sum(above_before + (passed ? before[3] : 0));
    if (reached && !passed) {
      const int2 keys = keys_of(place);
      found.low = keys.x, found.high = keys.y, found.above_before = above_before;
      work.threshold = found;
    }
  }
  __syncthreads();
  return work.threshold;
}

// One radix pass: narrows a threshold's range 4,096 times. `count_keys(bins)` counts this block's
// keys. Nobody may be reading this block's bins.
template <typename CountKeys>
DEVICE Threshold narrow(Team team, Threshold wide, CountKeys count_keys) {
  const KeyBins bins(wide.low, wide.high);
  clear_bins();
  __syncthreads();
  count_keys(bins);
  Threshold found = find_threshold(team, wide.need, bins);
  found.above_before += wide.above_before;
  return found;
}
