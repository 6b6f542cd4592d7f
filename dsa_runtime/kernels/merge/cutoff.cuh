// Finds which of a row's candidates win.
//
// Candidates are all near the top of their row, so the bins span just the range of their keys. One
// count of the keys, held in registers, then usually leaves a few rivals. With many ties, or more
// candidates than a block holds, further counts of their standings read the lists again.
#pragma once
#include "lists.cuh"

constexpr int kBinBits = 11, kBins = 1 << kBinBits, kBinsEach = kBins / kThreads;
constexpr int kHeldQuads = 4096 / kThreads;  // a thread's share of 8 lists of 2,048

// The last winner's standing is from `low` to `high`. So are `inside` candidates', and `need` win.
struct Cutoff {
  Standing low, high;
  int inside, need;
};

__shared__ Cutoff found_cutoff;
__shared__ unsigned survivor_count, rival_count;

// A barrier must follow.
DEVICE void clear_bins() {
#pragma unroll
  for (int i = 0; i < kBinsEach; ++i) area[i * kThreads + threadIdx.x] = 0;
  if (threadIdx.x == 0) survivor_count = rival_count = 0;
}

// Bin b has counted the standings from `wide.high - (b << shift)` down. If there are too few, all
// win.
DEVICE Cutoff narrow(Cutoff wide, int shift) {
  __syncthreads();
  unsigned counts[kBinsEach], own = 0;
#pragma unroll
  for (int i = 0; i < kBinsEach; ++i) own += counts[i] = area[threadIdx.x * kBinsEach + i];
  const Scanned all = scan_block(own, warp_totals);
  int need = min(wide.need, int(all.total)) - int(all.before);
  if (all.total == 0 && threadIdx.x == 0) found_cutoff = {wide.high, wide.high, 0, 0};
  if (need > 0 && need <= own) {
    int bin = threadIdx.x * kBinsEach, inside = counts[0];
#pragma unroll
    for (int i = 1; i < kBinsEach; ++i)
      if (need > inside) need -= inside, inside = counts[i], ++bin;
    const Standing high = wide.high - (Standing(bin) << shift);
    found_cutoff = {high - min(high - wide.low, (1ull << shift) - 1), high, inside, need};
  }
  __syncthreads();
  return found_cutoff;
}

DEVICE void list_survivor(unsigned place, int candidate, unsigned key) {
  if constexpr (kListsKeys) reinterpret_cast<uint2*>(area)[place] = {unsigned(candidate), key};
  else area[place] = candidate;
}

// The keys of a row that has few enough.
struct HeldKeys {
  uint4 held[kHeldQuads];
  int quads;

  DEVICE explicit HeldKeys(const Lists& lists) : quads(lists.quads) {
#pragma unroll
    for (int i = 0; i < kHeldQuads; ++i)
      if (i * kThreads < quads) held[i] = lists.keys(i * kThreads + threadIdx.x);
  }

  template <typename Visit>
  DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeldQuads; ++i) {
      if (i * kThreads >= quads) break;
      const unsigned keys[] = {held[i].x, held[i].y, held[i].z, held[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) visit(4 * (i * kThreads + threadIdx.x) + j, keys[j]);
    }
  }

  // The bins must be clear.
  DEVICE Cutoff count(int need, int position_bits) const {
    __shared__ uint2 warp_ranges[kWarps];
    uint2 range = {~0u, 1};  // the least key less 1, which passes over 0; and the greatest
    for_each([&](int, unsigned key) { range = {min(range.x, key - 1), max(range.y, key)}; });
    const auto of_warp = [](uint2 own) {
      return uint2{__reduce_min_sync(kAllLanes, own.x), __reduce_max_sync(kAllLanes, own.y)};
    };
    range = of_warp(range);
    if (lane_id() == 0) warp_ranges[warp_id()] = range;
    __syncthreads();
    range = of_warp(warp_ranges[lane_id() % kWarps]);
    const unsigned high = range.y, low = min(range.x, high - 1) + 1;
    const int shift = max(32 - kBinBits - __clz(high - low), 0);
    for_each([&](int, unsigned key) {
      if (key) atomicAdd(&area[high - key >> shift], 1);
    });
    return narrow({Standing{low} << position_bits, (high + 1ull << position_bits) - 1, 0, need},
                  shift + position_bits);
  }

  DEVICE void list_from(unsigned low) const {
    unsigned own = 0;
    for_each([&](int, unsigned key) { own += key >= low; });
    const unsigned through = warp_inclusive_sum(own);
    unsigned place = lane_id() == 31 ? atomicAdd(&survivor_count, through) : 0;
    place = __shfl_sync(kAllLanes, place, 31) + through - own;
    for_each([&](int candidate, unsigned key) {
      if (key >= low) list_survivor(place++, candidate, key);
    });
  }
};

// Lists the candidates that reach the cutoff's range, and returns that. The bins must be clear.
DEVICE Cutoff list_survivors(const Lists& lists, int need) {
  const int bits = lists.position_bits;
  Cutoff cutoff = {1ull << bits, (1ull << 32 + bits) - 1, kMostRivals + 1, need};
  if (LIKELY(lists.quads <= kHeldQuads * kThreads)) {
    const HeldKeys keys(lists);
    cutoff = keys.count(need, bits);
    if (LIKELY(cutoff.inside <= kMostRivals)) return keys.list_from(cutoff.low >> bits), cutoff;
  }
  // Standings repeat only in a spoilt buffer, and then the list may not hold every survivor.
  while (cutoff.inside > kMostRivals && cutoff.low < cutoff.high) {
    clear_bins();
    __syncthreads();
    const int shift = max(64 - kBinBits - __clzll(cutoff.high - cutoff.low), 0);
    lists.for_each([&](int, unsigned, Standing own) {
      if (own >= cutoff.low && own <= cutoff.high) atomicAdd(&area[cutoff.high - own >> shift], 1);
    });
    cutoff = narrow(cutoff, shift);
  }
  lists.for_each([&](int candidate, unsigned key, Standing own) {
    if (own < cutoff.low) return;
    const unsigned place = atomicAdd(&survivor_count, 1);
    if (place < kMostSurvivors) list_survivor(place, candidate, key);
  });
  return cutoff;
}

// The standing of the last rival that wins. A warp counts the rivals that beat one.
DEVICE Standing rank_rivals(const Standing* rivals, Cutoff cutoff) {
  __shared__ Standing last_winner;
  if (threadIdx.x == 0) last_winner = cutoff.low;
  __syncthreads();
  const int count = min(rival_count, kMostRivals);
#pragma unroll 1
  for (int i = warp_id(); i < count; i += kWarps) {
    const Standing own = rivals[i];
    int better = 0;
#pragma unroll 1
    for (int other = lane_id(); other < count; other += 32)
      better += rivals[other] >= own + (other >= i);
    if (warp_sum(better) == cutoff.need - 1 && lane_id() == 0) last_winner = own;
  }
  __syncthreads();
  return last_winner;
}

// Gives each thread the positions of some of the winners, and -1 for the rest of its share.
DEVICE void find_winners(const Lists& lists, int need, int (&positions)[kEach]) {
  __shared__ Standing rivals[kMostRivals];
  const Cutoff cutoff = list_survivors(lists, need);
  __syncthreads();
  const int survivors = survivor_count;
  unsigned keys[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int place = i * kThreads + threadIdx.x;
    keys[i] = positions[i] = 0;
    if (place >= survivors) continue;
    const int candidate = area[kListsKeys ? 2 * place : place];
    keys[i] = kListsKeys ? area[2 * place + 1] : lists.word(&ListPlace::keys, candidate);
    positions[i] = lists.word(&ListPlace::positions, candidate);
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    positions[i] -= 1u;
    const Standing own = lists.standing(keys[i], positions[i]);
    if (!keys[i] || own > cutoff.high) continue;
    const unsigned place = atomicAdd(&rival_count, 1);
    if (place < kMostRivals) rivals[place] = own;
  }
  const Standing last_winner = rank_rivals(rivals, cutoff);
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (lists.standing(keys[i], positions[i]) < last_winner || positions[i] < lists.head ||
        positions[i] >= lists.tail)
      positions[i] = -1;
}
