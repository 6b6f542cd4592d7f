// A 4,096-bin histogram in each block of a team, and the search for the bin that holds the k-th.
//
// A score's bin is the top 12 bits of its fp16 value. `place` orders the bins from best to worst.
#pragma once
#include "team.cuh"

constexpr int kInfinityBin = 0x7c0, kMinusInfinityBin = kBins / 2 + kInfinityBin;

DEVICE unsigned bin_at(unsigned place) { return place < kBins / 2 ? kBins / 2 - 1 - place : place; }

DEVICE void clear_bins() {
#pragma unroll
  for (int i = 0; i < kBins / 4 / kThreads; ++i)
    reinterpret_cast<int4*>(work.bins)[i * kThreads + threadIdx.x] = {0, 0, 0, 0};
}

DEVICE void count_pair(unsigned pair) {
  // Opaque, or the compiler spends a third more instructions on the two byte offsets.
  asm("and.b32 %0, %0, 0xfff0fff0;" : "+r"(pair));
  char* bins = reinterpret_cast<char*>(work.bins);
  atomicAdd(reinterpret_cast<int*>(bins + (pair >> 18)), 1);
  atomicAdd(reinterpret_cast<int*>(bins + __umulhi(pair << 16, 1 << 14)), 1);
}

DEVICE void count_by_value(float a, float b) { count_pair(round_pair(a + 0.0f, b + 0.0f)); }

DEVICE void count_tile(const RoundedTile& tile) {
  for_each_bit([&](int group, int i, unsigned) {
    if (group < 2) count_pair(tile.pair[group][i]);
  });
}

// The keys of the scores that round into a bin.
struct ValueBins {
  DEVICE int2 operator()(int place) const {
    const int bin = bin_at(place) & kBins / 2 - 1;
    const int least = bin > kInfinityBin ? kNanKey : __float_as_int(half_to_float(bin << 4));
    const int most = bin >= kInfinityBin ? least : __float_as_int(half_to_float(bin + 1 << 4)) - 1;
    return place < kBins / 2 ? int2{least, most} : int2{-most, -max(least, 1)};
  }
};

// Even bins over a range of keys, but the lowest key has one to itself. Plateaus tend to lie there:
// zero and other round values start a value bin, and a bound that was sampled starts the range.
struct KeyBins {
  int low, high, shift;

  DEVICE KeyBins(int low, int high)
      : low(low), high(high), shift(max(0, 21 - __clz(unsigned(high) - unsigned(low)))) {}

  DEVICE void count(int key) const {
    if (key < low || key > high) return;
    const int place = key == low ? kBins - 1 : unsigned(high) - unsigned(key) >> shift;
    atomicAdd(&work.bins[bin_at(place)], 1);
  }

  DEVICE int2 operator()(int place) const {
    if (place == kBins - 1) return {low, low};
    const unsigned top = unsigned(high) - (unsigned(place) << shift);
    return {int(top - min(top - unsigned(low) - 1, (1u << shift) - 1)), int(top)};
  }
};

// Four bins from `place` on, best first.
DEVICE int4 read_bins(unsigned place) {
  const int4 quad = reinterpret_cast<const int4*>(work.bins)[bin_at(place) / 4];
  return place < kBins / 2 ? int4{quad.w, quad.z, quad.y, quad.x} : quad;
}

DEVICE int sum_of(int4 quad) { return quad.x + quad.y + quad.z + quad.w; }

// Publishes the threshold, which is the need-th score of these four bins. `before` holds their
// counts in the blocks before this one, and `above_before` those blocks' count of better bins.
template <typename Bins>
DEVICE void publish(int place, int need, int4 count, int4 before, int above_before, Bins keys_of) {
  if (need > count.x + count.y) {
    place += 2, need -= count.x + count.y, above_before += before.x + before.y;
    count.x = count.z, count.y = count.w, before.x = before.z, before.y = before.w;
  }
  if (need > count.x) {
    place += 1, need -= count.x, above_before += before.x;
    count.x = count.y, before.x = before.y;
  }
  const int2 keys = keys_of(place);
  work.threshold = {keys.x, keys.y, count.x, need, above_before, before.x};
}

// One block: each thread sums a run of bins, and the one whose run reaches `need` publishes.
template <typename Bins>
DEVICE void search_alone(int need, Bins keys_of) {
  constexpr int kRun = kBins / kThreads;
  static_assert(kRun == 4 || kRun == 8);
  const int place = threadIdx.x * kRun;
  // A sum takes any order. Half of the lanes start with their second four, so no two share a bank.
  const int4* quads = reinterpret_cast<const int4*>(work.bins);
  const unsigned quad = bin_at(place + (kRun == 8 ? lane_id() & 4 : 0)) / 4;
  const int sum = sum_of(quads[quad]) + (kRun == 8 ? sum_of(quads[quad ^ 1]) : 0);
  const int through = warp_inclusive_sum(sum);
  if (lane_id() == 31) work.warp_counts[warp_id()] = through;
  sync_block();
  need -= through - sum + warp_sum(lane_id() < warp_id() ? work.warp_counts[lane_id()] : 0);
  if (need > 0 && (need <= sum || threadIdx.x == kThreads - 1)) {
    const int4 first = read_bins(place), second = kRun == 8 ? read_bins(place + 4) : int4{};
    const bool late = kRun == 8 && need > sum_of(first);
    publish(place + 4 * late, late ? need - sum_of(first) : need, late ? second : first, {}, 0,
            keys_of);
  }
}

#if DSA_CLUSTERS
// A team: all tell all their band counts, so all pick one band; then the same with its bins.
template <typename Bins>
DEVICE void search_together(Team team, int need, Bins keys_of) {
  const int lane = lane_id(), warp = warp_id();
  const Mailbox bands(kBandCounts, team), bins(kBinCounts, team);
  const auto& team_bands = work.team_bands[team.searches & 1];
  bands.expect(team.size * sizeof(team_bands[0]));
  bins.expect(team.size * sizeof(work.team_bins[0]));
  constexpr int kPerWarp = kBands / kWarps;
  const int first = warp_sum(sum_of(read_bins(warp * kPerWarp * kBandBins + 4 * lane)));
  const void* slot = &team_bands[team.rank][warp * kPerWarp];
  if (kPerWarp == 2) {
    const long long second = warp_sum(sum_of(read_bins((2 * warp + 1) * kBandBins + 4 * lane)));
    if (lane < team.size) bands.send(lane, slot, second << 32 | first);
  } else if (lane < team.size) {
    bands.send(lane, slot, first);
  }
  if (warp >= team.size) return;

  // Warp r answers block r. Sums run over four blocks at a time, so that their loads overlap.
  bands.wait(team.searches);
  int count = 0, above_before = 0;
#pragma unroll 1
  for (int batch = 0; batch < team.size; batch += 4)
#pragma unroll
    for (int peer = batch; peer < batch + 4; ++peer) {
      if (peer == team.rank) above_before = count;
      if (peer < team.size) count += team_bands[peer][lane];
    }
  const int through = warp_inclusive_sum(count);
  const int band = min(__popc(__ballot_sync(kAllLanes, through < need)), kBands - 1);
  const int place = band * kBandBins + 4 * lane;
  bins.send(warp, &work.team_bins[team.rank][lane], read_bins(place));
  if (warp > 0) return;

  need -= __shfl_sync(kAllLanes, through - count, band);
  if (lane >= band) above_before = 0;
  bins.wait(team.searches);
  int4 counts{}, before{};
#pragma unroll 1
  for (int batch = 0; batch < team.size; batch += 4)
#pragma unroll
    for (int peer = batch; peer < batch + 4; ++peer) {
      if (peer == team.rank) before = counts;
      if (peer >= team.size) continue;
      const int4 theirs = work.team_bins[peer][lane];
      counts.x += theirs.x, counts.y += theirs.y, counts.z += theirs.z, counts.w += theirs.w;
    }
  const int sum = sum_of(counts);
  need -= warp_inclusive_sum(sum) - sum;
  const bool passed = need > sum && lane < 31;
  above_before = warp_sum(above_before + (passed ? sum_of(before) : 0));
  if (need > 0 && !passed) publish(place, need, counts, before, above_before, keys_of);
}
#endif

// Finds the bin of the need-th best counted score, or the last bin if there are too few. The whole
// team calls it, once it has counted.
template <typename Bins>
DEVICE Threshold find_threshold(Team& team, int need, Bins keys_of) {
  sync_block();
  if (!team.shared()) search_alone(need, keys_of);
#if DSA_CLUSTERS
  else
    search_together(team, need, keys_of);
#endif
  ++team.searches;
  sync_block();
  return work.threshold;
}

// One radix pass: narrows a threshold's range 2,048 times. `count_keys(bins)` counts this block's
// keys.
template <typename CountKeys>
DEVICE Threshold narrow(Team& team, Threshold wide, CountKeys count_keys) {
  const KeyBins bins(wide.low, wide.high);
  clear_bins();
  sync_block();
  count_keys(bins);
  Threshold found = find_threshold(team, wide.need, bins);
  found.above_before += wide.above_before;
  return found;
}
