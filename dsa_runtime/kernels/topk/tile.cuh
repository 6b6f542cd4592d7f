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

DEVICE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// A Quad is four neighbouring scores as they lie in memory. Padding is -inf.
#if DSA_FLOAT32
using Score = unsigned;
using Quad = uint4;
constexpr Score kPadding = 0xff800000u;
DEVICE Quad make_quad(Score a, Score b, Score c, Score d) { return {a, b, c, d}; }
DEVICE float4 widen(Quad quad) {
  return {__uint_as_float(quad.x), __uint_as_float(quad.y), __uint_as_float(quad.z),
          __uint_as_float(quad.w)};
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
DEVICE float widen(Score bits) { return __uint_as_float(unsigned{bits} << 16); }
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
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Score edge[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int slot = first + 128 * group + i;
        const bool real = slot < end && (group > 0 || slot >= skip);
        edge[i] = real ? scores[slot] : kPadding;
        tile.valid |= unsigned{real} << (8 * group + i);
      }
      tile.quad[group] = make_quad(edge[0], edge[1], edge[2], edge[3]);
    }
    return tile;
  }

  DEVICE Tile load(int start) const { return fetch(start).widened(); }
  DEVICE int position(int slot) const { return origin + slot; }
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

// The scores of a slice that passed a bound, in position order, in shared memory. At most a tile.
struct Candidates {
  Candidate* list;
  int end;

  // Fills the last strip. A barrier must follow.
  DEVICE void pad() const {
    if (threadIdx.x < (-end & kStrip - 1)) list[end + threadIdx.x].score = score_of(-kInfinityKey);
  }

  DEVICE Tile load(int) const {
    Tile tile{};
    if (strip_start() >= end) return tile;
    for_each_bit([&](int group, int i, unsigned bit) {
      const int slot = first_slot() + 128 * group + i;
      if (slot < end) tile.valid |= bit;
      if (i % 2) return;
      const float4 pair = *reinterpret_cast<const float4*>(list + slot);
      tile.score[group][i] = pair.x, tile.score[group][i + 1] = pair.z;
    });
    return tile;
  }

  DEVICE int position(int slot) const { return list[slot].position; }
};
