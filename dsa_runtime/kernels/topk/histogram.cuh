// A 4,096-bin histogram in each block of a team, and the search for the bin that holds the k-th.
//
// A score's bin is the top 12 bits of its fp16 value. `place` orders the bins from best to worst.
#pragma once
#include "team.cuh"

constexpr int kInfinityBin = 0x7c0, kMinusInfinityBin = kBins / 2 + kInfinityBin;

// The positive half is reversed.
DEVICE unsigned bin_at(unsigned place) { return place ^ (place / (kBins / 2) - 1 & kBins / 2 - 1); }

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
    const auto start_of = [](int bin) {
      return int(min(__float_as_uint(half_to_float(bin << 4)), unsigned{kNanKey}));
    };
    const int least = start_of(bin), most = max(least, start_of(bin + 1) - 1);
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

// One block: each thread sums a run of bins, and the one whose run reaches `need` publishes.
template <typename Bins>
DEVICE Threshold search_alone(int need, Bins keys_of) {
  constexpr int kRun = kBins / kThreads;
  static_assert(kRun == 4 || kRun == 8);
  int place = threadIdx.x * kRun;
  // A sum takes any order. Half of the lanes start with their second four, so no two share a bank.
  const int4* quads = reinterpret_cast<const int4*>(work.bins);
  const int start = kRun == 8 ? lane_id() & 4 : 0;
  const unsigned quad = bin_at(place + start) / 4;
  const int four = sum_of(quads[quad]), sum = four + (kRun == 8 ? sum_of(quads[quad ^ 1]) : 0);
  const int of_warp = warp_sum(sum);
  if (lane_id() == 0) work.warp_counts[warp_id()] = of_warp;
  need -= warp_inclusive_sum(sum) - sum;
  sync_block();
  need -= warp_sum(lane_id() < warp_id() ? work.warp_counts[lane_id()] : 0);
  if (need > 0 && (need <= sum || threadIdx.x == kThreads - 1)) {
    const int early = start ? sum - four : four;
    if (kRun == 8 && need > early) place += 4, need -= early;
    int4 count = read_bins(place);
    if (need > count.x + count.y)
      place += 2, need -= count.x + count.y, count.x = count.z, count.y = count.w;
    if (need > count.x) place += 1, need -= count.x, count.x = count.y;
    const int2 keys = keys_of(place);
    work.threshold = {keys.x, keys.y, count.x, need, 0, 0};
  }
  sync_block();
  return work.threshold;
}

#if DSA_CLUSTERS
// Adds one column of what the team's blocks have sent to `sum`. A branch or a predicate for each
// block would take longer than all the loads, so absent blocks' rows hold zeros.
template <int kWidth>
DEVICE Tally add_blocks(Team team, const int (&sent)[kLargestTeam][kWidth], int column, Tally sum) {
#pragma unroll
  for (int peer = 0; peer < kLargestTeam; ++peer) {
    if (peer == 4 && team.size <= 4) break;
    int precedes;  // opaque, or the product below becomes a predicate
    asm("shr.u32 %0, %1, 31;" : "=r"(precedes) : "r"(peer - team.rank));
    sum.all += sent[peer][column];
    if (peer < kLargestTeam - 1) sum.before += sent[peer][column] * precedes;
  }
  return sum;
}

// A team: all tell all their band counts, so all pick one band. Then they tell all their running
// counts over its bins, and a thread for each bin adds those up.
template <typename Bins>
DEVICE Threshold search_together(Team team, int need, Bins keys_of) {
  constexpr int kBinWarps = kBandBins / 32;
  const int lane = lane_id(), warp = held_by_warp(warp_id());
  const Mailbox bands(kBandCounts, team), bins(kBinCounts, team);
  auto& team_bands = work.team_bands[team.searches & 1];
  if (warp < kBands / 4) {
    const int4* quads = reinterpret_cast<const int4*>(work.bins) + 128 * warp_id() + lane;
    const auto band_sum = [&](int i) { return warp_sum(sum_of(quads[32 * i])); };
    const int4 sums{band_sum(0), band_sum(1), band_sum(2), band_sum(3)};
    if (lane < team.size) bands.send(lane, &team_bands[team.rank][4 * warp], sums);
  } else {
    bands.expect(team.size * sizeof(team_bands[0]));
    bins.expect(team.size * sizeof(work.team_bins[0]));
  }
  if (warp >= team.size && warp < kLargestTeam) {
    team_bands[warp][lane] = 0;
    reinterpret_cast<int4*>(work.team_bins[warp])[lane] = {};
  }
  sync_block();

  bool falls_short = false;
  if (warp < kBinWarps) {
    bands.wait(team.searches);
    const int column = bin_at(lane * kBandBins) / kBandBins;  // bands were sent as they lie
    const Tally of_band = add_blocks(team, team_bands, column, {});
    const int through = warp_inclusive_sum(of_band.all);
    const int band = __popc(__ballot_sync(kAllLanes, through < need && lane < kBands - 1));
    const int4 own = read_bins(band * kBandBins + 4 * lane);
    const int last = warp_inclusive_sum(sum_of(own));
    const int4 running{last - own.w - own.z - own.y, last - own.w - own.z, last - own.w, last};
#pragma unroll
    for (int i = 0; i < kLargestTeam; i += kBinWarps)
      if (warp + i < team.size) bins.send(warp + i, &work.team_bins[team.rank][4 * lane], running);

    const Tally above{warp_sum(lane < band ? of_band.all : 0),
                      warp_sum(lane < band ? of_band.before : 0)};
    if (threadIdx.x == 0) work.steps[0].through = above;
    Step& step = work.steps[threadIdx.x + 1];
    step.keys = keys_of(band * kBandBins + threadIdx.x);
    bins.wait(team.searches);
    const Tally so_far = add_blocks(team, work.team_bins, threadIdx.x, above);
    step.through = so_far;
    falls_short = so_far.all < need && threadIdx.x < kBandBins - 1;
  }
  const Step* found = work.steps + __syncthreads_count(falls_short);
  const Tally above = found[0].through;
  const auto [keys, through] = found[1];
  return {keys.x,           keys.y,       through.all - above.all,
          need - above.all, above.before, through.before - above.before};
}
#endif

// Finds the bin of the need-th best counted score, or the last bin if there are too few. The whole
// team calls it, once it has counted.
template <typename Bins>
DEVICE Threshold find_threshold(Team& team, int need, Bins keys_of) {
  sync_block();
#if DSA_CLUSTERS
  if (team.shared()) {
    const Threshold found = search_together(team, need, keys_of);
    ++team.searches;
    return found;
  }
#endif
  return search_alone(need, keys_of);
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
