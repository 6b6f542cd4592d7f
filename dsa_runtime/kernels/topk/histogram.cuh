// Each block's 4,096-bin histogram, and the search for the threshold bin, which holds the k-th best
// score of the row.
//
// A score's bin is the top 12 bits of its fp16 value. A bin's `order` is its index when the bins
// are sorted from best to worst.
#pragma once
#include "cluster.cuh"

constexpr int kInfinityBin = 0x7c0, kMinusInfinityBin = kBins / 2 + kInfinityBin;

// Converts an order to a bin. Positive bins are in reverse order, since their largest values come
// first.
DEVICE unsigned bin_at(unsigned order) { return order ^ (order / (kBins / 2) - 1 & kBins / 2 - 1); }

DEVICE void clear_bins() {
#pragma unroll
  for (int i = 0; i < kBins / 4 / kThreads; ++i)
    reinterpret_cast<int4*>(work().bins)[i * kThreads + threadIdx.x] = {0, 0, 0, 0};
}

// Counts two fp16 scores.
DEVICE void count_pair(unsigned pair) {
  // This is inline PTX because the compiler would otherwise spend a third more instructions on the
  // two byte offsets.
  asm("and.b32 %0, %0, 0xfff0fff0;" : "+r"(pair));
  char* bins = reinterpret_cast<char*>(work().bins);
  atomicAdd(reinterpret_cast<int*>(bins + (pair >> 18)), 1);
  atomicAdd(reinterpret_cast<int*>(bins + __umulhi(pair << 16, 1 << 14)), 1);
}

DEVICE void count_by_value(float a, float b) { count_pair(round_pair(a + 0.0f, b + 0.0f)); }

DEVICE void count_tile(const RoundedTile& tile) {
  for_each_bit([&](int segment, int i, unsigned) {
    if (segment < 2) count_pair(tile.pair[segment][i]);
  });
}

// For the fp16 histogram: gives the range of keys that round into a bin.
struct ValueBins {
  DEVICE int2 operator()(int order) const {
    const int bin = bin_at(order) & kBins / 2 - 1;
    const auto start_of = [](int bin) {
      return int(min(__float_as_uint(half_to_float(bin << 4)), unsigned{kNanKey}));
    };
    const int least = start_of(bin), most = max(least, start_of(bin + 1) - 1);
    return order < kBins / 2 ? int2{least, most} : int2{-most, -max(least, 1)};
  }
};

// For a radix pass: equal-width bins over a range of keys, except that the lowest key has its own
// bin. Large runs of equal scores tend to be at that key, because zero and other round values start
// an fp16 bin, and a sampled bound starts the range.
struct KeyBins {
  int low, high, shift;

  DEVICE KeyBins(int low, int high)
      : low(low), high(high), shift(max(0, 21 - __clz(unsigned(high) - unsigned(low)))) {}

  DEVICE void count(int key) const {
    if (key < low || key > high) return;
    const int order = key == low ? kBins - 1 : unsigned(high) - unsigned(key) >> shift;
    atomicAdd(&work().bins[bin_at(order)], 1);
  }

  DEVICE int2 operator()(int order) const {
    if (order == kBins - 1) return {low, low};
    const unsigned top = unsigned(high) - (unsigned(order) << shift);
    return {int(top - min(top - unsigned(low) - 1, (1u << shift) - 1)), int(top)};
  }
};

// The counts of four bins from `order` on, best first.
DEVICE int4 read_bins(unsigned order) {
  const int4 bin4 = reinterpret_cast<const int4*>(work().bins)[bin_at(order) / 4];
  return order < kBins / 2 ? int4{bin4.w, bin4.z, bin4.y, bin4.x} : bin4;
}

DEVICE int sum_of(int4 bin4) { return bin4.x + bin4.y + bin4.z + bin4.w; }

// The search when one block has the whole row. Each thread sums a few consecutive bins, the block
// scans those sums, and the thread whose bins reach `need` writes the result.
template <typename Bins>
DEVICE Threshold search_in_block(int need, Bins keys_of) {
  constexpr int kBinsPerThread = kBins / kThreads;
  static_assert(kBinsPerThread == 4 || kBinsPerThread == 8);
  int order = threadIdx.x * kBinsPerThread;
  // Half of the lanes read their second four bins first, to avoid bank conflicts. The sum is the
  // same.
  const int4* bin4s = reinterpret_cast<const int4*>(work().bins);
  const int start = kBinsPerThread == 8 ? lane_id() & 4 : 0;
  const unsigned bin4 = bin_at(order + start) / 4;
  const int four = sum_of(bin4s[bin4]),
            sum = four + (kBinsPerThread == 8 ? sum_of(bin4s[bin4 ^ 1]) : 0);
  const int of_warp = warp_sum(sum);
  if (lane_id() == 0) work().warp_counts[warp_id()] = of_warp;
  need -= warp_inclusive_sum(sum) - sum;
  sync_block();
  need -= warp_sum(lane_id() < warp_id() ? work().warp_counts[lane_id()] : 0);
  if (need > 0 && (need <= sum || threadIdx.x == kThreads - 1)) {
    const int early = start ? sum - four : four;
    if (kBinsPerThread == 8 && need > early) order += 4, need -= early;
    int4 count = read_bins(order);
    if (need > count.x + count.y)
      order += 2, need -= count.x + count.y, count.x = count.z, count.y = count.w;
    if (need > count.x) order += 1, need -= count.x, count.x = count.y;
    const int2 keys = keys_of(order);
    work().threshold = {keys.x, keys.y, count.x, need, 0, 0};
  }
  sync_block();
  return work().threshold;
}

#if DSA_CLUSTERS
// Adds to `sum` one column of the counts that the row's blocks have sent. The rows of absent blocks
// hold zeros, because a branch or a predicate for each block would take longer than all the loads.
template <int kWidth>
DEVICE ClusterCount add_blocks(Subcluster subcluster, const int (&sent)[kMaxClusterSize][kWidth],
                               int column, ClusterCount sum) {
#pragma unroll
  for (int peer = 0; peer < kMaxClusterSize; ++peer) {
    if (peer == 4 && subcluster.size <= 4) break;
    int precedes;  // inline PTX, or the product below becomes a predicate
    asm("shr.u32 %0, %1, 31;" : "=r"(precedes) : "r"(peer - subcluster.rank));
    sum.all += sent[peer][column];
    if (peer < kMaxClusterSize - 1) sum.before += sent[peer][column] * precedes;
  }
  return sum;
}

// The search when several blocks share the row. Every block receives the same counts, so all find
// the same bin.
template <typename Bins>
DEVICE Threshold search_in_cluster(Subcluster subcluster, int need, Bins keys_of) {
  constexpr int kBinWarps = kBinsPerCoarse / 32;
  const int lane = lane_id(), warp = warp_uniform(warp_id());
  const Mailbox coarse_mailbox(kCoarseCounts, subcluster), bins(kBinCounts, subcluster);
  auto& peer_coarse_bins = work().peer_coarse_bins[subcluster.searches & 1];
  // Phase 1: every block sends its 32 coarse counts to every block.
  if (warp < kCoarseBins / 4) {
    const int4* bin4s = reinterpret_cast<const int4*>(work().bins) + 128 * warp_id() + lane;
    const auto coarse_sum = [&](int i) { return warp_sum(sum_of(bin4s[32 * i])); };
    const int4 sums{coarse_sum(0), coarse_sum(1), coarse_sum(2), coarse_sum(3)};
    if (lane < subcluster.size)
      coarse_mailbox.send(lane, &peer_coarse_bins[subcluster.rank][4 * warp], sums);
  } else {
    coarse_mailbox.expect(subcluster.size * sizeof(peer_coarse_bins[0]));
    bins.expect(subcluster.size * sizeof(work().peer_bins[0]));
  }
  if (warp >= subcluster.size && warp < kMaxClusterSize) {
    peer_coarse_bins[warp][lane] = 0;
    reinterpret_cast<int4*>(work().peer_bins[warp])[lane] = {};
  }
  sync_block();

  // Phase 2: pick the coarse bin, and read this block's bins in it.
  ClusterCount of_coarse{};
  int coarse = 0;
  int4 own{};
  if (warp < kBinWarps) {
    coarse_mailbox.wait(subcluster.searches);
    const int column = bin_at(lane * kBinsPerCoarse) / kBinsPerCoarse;  // sent in memory order
    of_coarse = add_blocks(subcluster, peer_coarse_bins, column, {});
    const int through = warp_inclusive_sum(of_coarse.all);
    coarse = __popc(__ballot_sync(kAllLanes, through < need && lane < kCoarseBins - 1));
    own = read_bins(coarse * kBinsPerCoarse + 4 * lane);
  }
  sync_block();  // a block that has received the next message may send entries into the bins

  // Phase 3: send every block this block's prefix sums over those bins.
  bool falls_short = false;
  if (warp < kBinWarps) {
    const int last = warp_inclusive_sum(sum_of(own));
    const int4 running{last - own.w - own.z - own.y, last - own.w - own.z, last - own.w, last};
#pragma unroll
    for (int i = 0; i < kMaxClusterSize; i += kBinWarps)
      if (warp + i < subcluster.size)
        bins.send(warp + i, &work().peer_bins[subcluster.rank][4 * lane], running);

    // Phase 4: a thread for each of those bins adds up the blocks' prefix sums.
    const ClusterCount above{warp_sum(lane < coarse ? of_coarse.all : 0),
                             warp_sum(lane < coarse ? of_coarse.before : 0)};
    if (threadIdx.x == 0) work().bin_prefixes[0].through = above;
    BinPrefix& step = work().bin_prefixes[threadIdx.x + 1];
    step.keys = keys_of(coarse * kBinsPerCoarse + threadIdx.x);
    bins.wait(subcluster.searches);
    const ClusterCount so_far = add_blocks(subcluster, work().peer_bins, threadIdx.x, above);
    step.through = so_far;
    falls_short = so_far.all < need && threadIdx.x < kBinsPerCoarse - 1;
  }
  const BinPrefix* found = work().bin_prefixes + __syncthreads_count(falls_short);
  const ClusterCount above = found[0].through;
  const auto [keys, through] = found[1];
  return {keys.x,           keys.y,       through.all - above.all,
          need - above.all, above.before, through.before - above.before};
}
#endif

// Finds the bin of the `need`-th best score, or the last bin if fewer were counted. All of the
// row's blocks call this after they have counted.
template <typename Bins>
DEVICE Threshold find_threshold(Subcluster& subcluster, int need, Bins keys_of) {
  sync_block();
#if DSA_CLUSTERS
  if (subcluster.has_peers()) {
    const Threshold found = search_in_cluster(subcluster, need, keys_of);
    ++subcluster.searches;
    return found;
  }
#endif
  return search_in_block(need, keys_of);
}

// One radix pass, which makes the threshold's range of keys 2,048 times narrower.
// `count_keys(bins)` must count this block's keys.
template <typename CountKeys>
DEVICE Threshold narrow(Subcluster& subcluster, Threshold wide, CountKeys count_keys) {
  const KeyBins bins(wide.low, wide.high);
  clear_bins();
  sync_block();
  count_keys(bins);
  Threshold found = find_threshold(subcluster, wide.need, bins);
  found.above_before += wide.above_before;
  return found;
}
