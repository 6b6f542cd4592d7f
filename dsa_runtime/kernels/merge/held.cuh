// The usual way to the winners: the block holds all of a row's candidates in registers.
//
//   1. Count them into even bins over the range of a sample. What lies outside goes to an end bin.
//   2. Find the bin of the last winner, and rank its few rivals by standing.
//   3. List the winners, in the order of the lists.
// Binning may tie two keys but never swaps them, so the sample affects time alone.
#pragma once
#include "lists.cuh"

constexpr int kHeldStrips = 32, kOwnStrips = kHeldStrips / kWarps;  // 8 lists of 2,048
// The most candidates that are ranked against each other. That work grows with the square.
constexpr int kMostRivals = 256;

struct Rivals {
  Standing standings[kMostRivals];
  unsigned short holders[kMostRivals];  // (strip * 32 + lane) * 32 + bit
  unsigned won[kHeldStrips * 32];       // a mask for each strip and lane
  int strip_winners[kHeldStrips];
  unsigned count;
};
__shared__ Rivals rivals;

// A barrier must follow.
DEVICE void clear_rivals() {
#pragma unroll
  for (int s = 0; s < kOwnStrips; ++s) rivals.won[s * kThreads + threadIdx.x] = 0;
  if (threadIdx.x < kHeldStrips) rivals.strip_winners[threadIdx.x] = 0;
  if (threadIdx.x == 0) rivals.count = 0;
}

// Turns a key into the byte offset of its bin.
struct Binning {
  float times, plus;

  // Every warp passes the same sample. The range reaches half as far again below it.
  DEVICE explicit Binning(uint4 sample) {
    constexpr unsigned kLeastFinite = 0x00800000, kFinites = 0xfeffffff;
    const unsigned keys[] = {sample.x, sample.y, sample.z, sample.w};
    unsigned least = ~0u, most = 0;
#pragma unroll
    for (const unsigned key : keys) {
      const unsigned above = rank_key(key) - kLeastFinite;
      least = min(least, above), most = max(most, above < kFinites ? above : 0);
    }
    const float low = value_of(rank_key(__reduce_min_sync(kAllLanes, least) + kLeastFinite));
    const float high = value_of(rank_key(__reduce_max_sync(kAllLanes, most) + kLeastFinite));
    times = __fdividef(2.0f / 3, high - low), plus = 1 - high * times;
    if (!(times > 0 && fabsf(plus) < 1e30f)) times = 1.0f / 64, plus = 0.5f;
  }

  // An entry without a candidate has a NaN for its value, which saturates to 0.
  DEVICE unsigned operator()(unsigned key) const {
    const float share = __saturatef(fmaf(value_of(key), times, plus));
    return __float_as_uint(fmaf(share, 4 * kBins - 1, 0x1p23f)) & 4 * kBins - 4;
  }
};

// A warp counts the rivals that beat one, and tells its holder if it wins.
DEVICE void rank_rivals(int count, int need) {
#pragma unroll 1
  for (int i = warp_id(); i < count; i += kWarps) {
    const Standing own = rivals.standings[i];
    const unsigned holder = rivals.holders[i];
    int better = 0;
#pragma unroll 1
    for (int other = lane_id(); other < count; other += 32)
      better += rivals.standings[other] >= own + (other >= i);  // equal only in a spoilt buffer
    if (warp_sum(better) >= need || lane_id()) continue;
    atomicOr(&rivals.won[holder / 32], 1u << holder % 32);
    atomicAdd(&rivals.strip_winners[holder / 1024], 1);
  }
}

// Lists the positions that `mask` marks, from `start` on. A quarter has at most 128, so four byte
// counters scan as one word.
DEVICE void list_strip(uint4 (&positions)[4], unsigned mask, int start) {
  unsigned counts = mask - (mask >> 1 & 0x05050505u);
  counts = (counts & 0x03030303u) + (counts >> 2 & 0x03030303u);
  const unsigned through = warp_inclusive_sum(counts), before = through - counts;
  const unsigned quarters = __shfl_sync(kAllLanes, through, 31),
                 first = shared_address(winners + start);
  unsigned next;
  for_each_entry(positions, [&](unsigned position, int bit) {
    if (bit % 8 == 0)
      next = __dp4a(before, 4u << bit, __dp4a(quarters, 0x04040404u & (1u << bit) - 1, first));
    if (!(mask >> bit & 1)) return;
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(next), "r"(position) : "memory");
    next += 4;
  });
}

// Returns how many it has listed, or -1 if there are too many rivals. The bins and the rivals must
// be clear, and a barrier must follow.
DEVICE int list_held_winners(const Lists& lists, int need) {
  const int lane = lane_id(), sampled = lane * lists.strips / 32;
  const Lists::Strip for_sample = lists.strip(sampled);
  const uint4 sample = lane < for_sample.quads ? for_sample.keys[lane] : uint4{};
  const auto number = [](int s) { return s * kWarps + warp_id(); };
  Lists::Strip strips[kOwnStrips];
  uint4 keys[kOwnStrips][4], positions[kOwnStrips][4];
  const auto for_each_strip = [&](auto visit) {
#pragma unroll
    for (int s = 0; s < kOwnStrips; ++s)
      if (number(s) < lists.strips) visit(s);
  };
  for_each_strip([&](int s) {
    strips[s] = lists.strip(number(s));
    load_quads(strips[s].keys, strips[s].quads, keys[s]);
  });

  if (number(0) < lists.strips) {
    const Binning binning(sample);
    for_each_strip([&](int s) {
      for_each_entry(keys[s], [&](unsigned& key, int) {
        key = binning(key);
        atomicAdd(reinterpret_cast<unsigned*>(reinterpret_cast<char*>(bins) + key), 1);
      });
    });
  }
  for_each_strip([&](int s) { load_quads(strips[s].positions, strips[s].quads, positions[s]); });
  const LastBin last = find_last_bin(need);

  unsigned masks[kOwnStrips];
  for_each_strip([&](int s) {
    unsigned above = 0, inside = 0;
    for_each_entry(keys[s], [&](unsigned offset, int bit) {
      asm("{ .reg .pred above, inside; setp.gt.u32 above, %2, %3; setp.eq.u32 inside, %2, %3;"
          "  @above add.u32 %0, %0, %4; @inside add.u32 %1, %1, %4; }"
          : "+r"(above), "+r"(inside)
          : "r"(offset), "r"(4 * last.bin), "r"(1u << bit));
    });
    if (last.bin == 0)  // which also has the entries that hold no candidate
      for_each_entry(positions[s],
                     [&](unsigned at, int bit) { inside &= ~(unsigned{!at} << bit); });
    for (; inside; inside &= inside - 1) {
      const int bit = __ffs(inside) - 1, word = 16 * (bit & 24) + 4 * lane + (bit & 3);
      const Standing standing =
          lists.standing(reinterpret_cast<const unsigned*>(strips[s].keys)[word],
                         reinterpret_cast<const unsigned*>(strips[s].positions)[word]);
      const unsigned place = atomicAdd(&rivals.count, 1);
      if (place >= kMostRivals) break;
      rivals.standings[place] = standing;
      rivals.holders[place] = (number(s) * 32 + lane) * 32 + bit;
    }
    const int count = warp_sum(__popc(masks[s] = above));
    if (lane == 0) rivals.strip_winners[number(s)] = count;
  });
  __syncthreads();
  const int count = rivals.count;
  if (!LIKELY(count <= kMostRivals)) return -1;
  rank_rivals(count, last.need);
  __syncthreads();

  const int of_strip = rivals.strip_winners[lane];
  for_each_strip([&](int s) {
    list_strip(positions[s], masks[s] | rivals.won[number(s) * 32 + lane],
               warp_sum(lane < number(s) ? of_strip : 0));
  });
  return warp_sum(of_strip);
}
