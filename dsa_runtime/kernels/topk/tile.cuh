// Scores, their order, and tiles: the scores that a block holds in registers at one time.
//
// A warp holds a strip of 512 neighbouring slots as four groups of 128, and a lane holds four
// neighbours of each group. So loads are coalesced, and a thread's facts about its 16 scores fit
// one mask: bit 8 * group + i.
#pragma once
#include "common/device.cuh"

constexpr int kThreads = DSA_THREADS;
constexpr int kWarps = kThreads / 32;
constexpr int kGroups = 4;
constexpr int kStrip = 128 * kGroups;
constexpr int kTile = kStrip * kWarps;
constexpr unsigned kWholeMask = 0x0f0f0f0fu;

// Keys are integers that compare as scores rank: -0.0 is 0, and every NaN is one above +inf.
constexpr int kInfinityKey = 0x7f800000;
constexpr int kNanKey = kInfinityKey + 1;

DEVICE int key_of(float score) {
  const int bits = __float_as_int(score), magnitude = bits & 0x7fffffff;
  return magnitude > kInfinityKey ? kNanKey : bits < 0 ? -magnitude : magnitude;
}

DEVICE float score_of(int key) { return __int_as_float(key < 0 ? -key | 0x80000000 : key); }

// A Quad is four neighbouring scores as they lie in memory. Padding is -inf.
#if DSA_FLOAT32
using Score = unsigned;
using Quad = uint4;
constexpr Score kPadding = 0xff800000u;
DEVICE Quad make_quad(Score a, Score b, Score c, Score d) { return {a, b, c, d}; }
DEVICE float widen(Score bits) { return __uint_as_float(bits); }
DEVICE float4 widen(Quad quad) {
  return {widen(quad.x), widen(quad.y), widen(quad.z), widen(quad.w)};
}
DEVICE Quad load_with_line(const Score* address) {
  Quad quad;
  asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(quad.x), "=r"(quad.y), "=r"(quad.z), "=r"(quad.w)
               : "l"(address));
  return quad;
}
#else
using Score = unsigned short;
using Quad = uint2;
#if DSA_BFLOAT16
constexpr Score kPadding = 0xff80;
DEVICE float widen(Score bits) { return bf16_to_float(bits); }
#else
constexpr Score kPadding = 0xfc00;
DEVICE float widen(Score bits) { return half_to_float(bits); }
#endif
DEVICE Quad make_quad(unsigned a, unsigned b, unsigned c, unsigned d) {
  return {a | b << 16, c | d << 16};
}
DEVICE float4 widen(Quad quad) {
  return {widen(Score(quad.x)), widen(Score(quad.x >> 16)), widen(Score(quad.y)),
          widen(Score(quad.y >> 16))};
}
DEVICE Quad load_with_line(const Score* address) {
  Quad quad;
  asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];"
               : "=r"(quad.x), "=r"(quad.y)
               : "l"(address));
  return quad;
}
#endif

// A tile is read once, so it is the first to leave L2.
DEVICE Quad load_quad(const Score* address) {
  return __ldcs(reinterpret_cast<const Quad*>(address));
}

DEVICE int strip_start() { return warp_id() * kStrip; }
DEVICE int first_slot() { return strip_start() + lane_id() * 4; }
DEVICE int slot_of_bit(int bit) { return first_slot() + (bit >> 3) * 128 + (bit & 3); }

// Calls visit(group, i, bit) for each of a thread's scores, unrolled so that they stay in
// registers.
template <typename Visit>
DEVICE void for_each_bit(Visit visit) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(group, i, 1u << (8 * group + i));
}

struct Tile {
  float score[kGroups][4];
  unsigned valid;  // the rest is padding, if the warp holds any scores

  DEVICE Tile widened() const { return *this; }  // as for a PendingTile

  DEVICE void set(int group, float4 quad) {
    score[group][0] = quad.x, score[group][1] = quad.y;
    score[group][2] = quad.z, score[group][3] = quad.w;
  }

  // The scores that rank at or above `bound`, which is no NaN. Padding passes a bound of -inf.
  DEVICE unsigned at_least(float bound) const {
    unsigned mask = 0;
    for_each_bit([&](int group, int i, unsigned bit) {
      asm("{ .reg .pred p; setp.geu.f32 p, %1, %2; @p add.u32 %0, %0, %3; }"
          : "+r"(mask)
          : "f"(score[group][i]), "f"(bound), "r"(bit));
    });
    return mask;
  }

  // A tree of selects: indexing by a run-time value would move the tile to local memory.
  DEVICE float at_bit(int bit) const {
    float quad[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float low = bit & 8 ? score[1][i] : score[0][i];
      const float high = bit & 8 ? score[3][i] : score[2][i];
      quad[i] = bit & 16 ? high : low;
    }
    const float even = bit & 2 ? quad[2] : quad[0], odd = bit & 2 ? quad[3] : quad[1];
    return bit & 1 ? odd : even;
  }
};

// Two scores as fp16. Rounding toward zero keeps their order, and keeps finite ones finite.
DEVICE unsigned round_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// A tile as it is counted, in half the registers. A pair's halves are two groups apart, like those
// of a mask. Adding an offset may tie two scores, but never swaps them; even zero turns -0.0 into
// +0.0 and every NaN into one.
struct RoundedTile {
  unsigned pair[2][4];

  RoundedTile() = default;
  DEVICE RoundedTile(const Tile& tile, float offset) {
    for_each_bit([&](int group, int i, unsigned) {
      if (group < 2)
        pair[group][i] =
            round_pair(tile.score[group][i] + offset, tile.score[group + 2][i] + offset);
    });
  }

  // The scores at or above `bound`, the start of a bin. Zero would also take what rounded to -0.0.
  DEVICE unsigned at_least(float bound) const {
    const unsigned bounds = round_pair(bound, bound);
    unsigned mask = 0;
    for_each_bit([&](int group, int i, unsigned bit) {
      if (group >= 2) return;
      unsigned halves;
      asm("set.geu.u32.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(pair[group][i]), "r"(bounds));
      mask |= halves & bit * 0x10001u;
    });
    return mask;
  }
};

// A tile whose loads may still be in flight.
struct PendingTile {
  Quad quad[kGroups];
  unsigned valid;

  DEVICE Tile widened() const {
    Tile tile;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) tile.set(group, widen(quad[group]));
    tile.valid = valid;
    return tile;
  }
};

// A block's share of a row. Slot 0 is aligned for quads; slots from `skip` up to `end` are real.
struct Slice {
  static constexpr bool kInSharedMemory = false;
  const Score* scores;
  int skip, end;
  int origin;  // the position of slot 0

  DEVICE PendingTile fetch(int start) const {
    PendingTile tile;
    const int strip = start + strip_start(), first = start + first_slot();
    if (LIKELY(strip >= skip && strip + kStrip <= end)) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        tile.quad[group] = load_quad(scores + first + 128 * group);
      tile.valid = kWholeMask;
      return tile;
    }
    tile.valid = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      tile.quad[group] = make_quad(kPadding, kPadding, kPadding, kPadding);
    if (strip >= end) return tile;
    int room = end - first;
    asm("" : "+r"(room));  // or the compiler keeps each slot's number in a register
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Score edge[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool real = 128 * group + i < room && (group > 0 || first + i >= skip);
        edge[i] = real ? (scores + first)[128 * group + i] : kPadding;
        tile.valid |= unsigned{real} << (8 * group + i);
      }
      tile.quad[group] = make_quad(edge[0], edge[1], edge[2], edge[3]);
    }
    return tile;
  }

  DEVICE Tile load(int start) const { return fetch(start).widened(); }
  DEVICE float score(int slot) const { return widen(scores[slot]); }
  DEVICE int position(int slot) const { return origin + slot; }
  // In the strips that hold any scores.
  DEVICE int padding() const { return end > 0 ? skip + (-end & kStrip - 1) : 0; }
};

// Part `rank` of a row that is cut every `slots` slots.
DEVICE Slice share_of(Slice row, int rank, int slots) {
  const int start = rank * slots;
  return {row.scores + start, rank == 0 ? row.skip : 0, min(row.end - start, slots),
          row.position(start)};
}

struct alignas(8) Candidate {
  float score;
  int position;
};

// Volatile, or the load is split into its two scores, whose banks then clash.
DEVICE float2 scores_of_pair(const Candidate* pair) {
  float4 both;
  asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(both.x), "=f"(both.y), "=f"(both.z), "=f"(both.w)
               : "r"(shared_address(pair))
               : "memory");
  return {both.x, both.z};
}

// The scores of a slice that passed a bound, in position order, in shared memory. At most a tile.
struct Candidates {
  static constexpr bool kInSharedMemory = true;
  Candidate* list;
  int end;

  DEVICE int padding() const { return -end & kStrip - 1; }

  // Fills the last strip. A barrier must follow.
  DEVICE void pad() const {
    if (threadIdx.x < padding()) list[end + threadIdx.x].score = score_of(-kInfinityKey);
  }

  DEVICE Tile load(int) const {
    Tile tile{};
    if (strip_start() >= end) return tile;
    for_each_bit([&](int group, int i, unsigned bit) {
      const int slot = first_slot() + 128 * group + i;
      if (slot < end) tile.valid |= bit;
      tile.score[group][i] = list[slot].score;
    });
    return tile;
  }

  // The scores alone, in a quarter of the cycles but twice the registers. Eight lanes read at once;
  // four take their second pair first, so that no two share a bank.
  DEVICE Tile fetch(int) const {
    Tile tile{};
    if (strip_start() >= end) return tile;
    const int turned = lane_id() >> 1 & 2;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const Candidate* quad = list + first_slot() + 128 * group;
      const float2 a = scores_of_pair(quad + turned), b = scores_of_pair(quad + (turned ^ 2));
      tile.set(group, turned ? float4{b.x, b.y, a.x, a.y} : float4{a.x, a.y, b.x, b.y});
    }
    return tile;
  }

  DEVICE float score(int slot) const { return list[slot].score; }
  DEVICE int position(int slot) const { return list[slot].position; }
};
