// Score types, their order, and tiles. A tile is the scores that a block holds in registers at one
// time, 16 for each thread. An item is a score's index in the block's slice of the row.
//
// Each warp holds a warp tile of 512 consecutive items, as four segments of 128. A lane holds four
// consecutive items of each segment, so that a warp's vector loads are coalesced. A predicate over
// a thread's 16 scores is one mask, in which bit `8 * segment + i` stands for item i of a segment.
#pragma once
#include "common/device.cuh"

constexpr int kThreads = DSA_THREADS;
constexpr int kWarps = kThreads / 32;
constexpr int kSegments = 4;
constexpr int kWarpTile = 128 * kSegments;
constexpr int kTile = kWarpTile * kWarps;
constexpr unsigned kWholeMask = 0x0f0f0f0fu;

// A key is a signed integer that compares as scores rank: -0.0 becomes 0, and every NaN becomes the
// key just above +inf.
constexpr int kInfinityKey = 0x7f800000;
constexpr int kNanKey = kInfinityKey + 1;

DEVICE int key_of(float score) {
  const int bits = __float_as_int(score), magnitude = bits & 0x7fffffff;
  return magnitude > kInfinityKey ? kNanKey : bits < 0 ? -magnitude : magnitude;
}

DEVICE float score_of(int key) { return __int_as_float(key < 0 ? -key | 0x80000000 : key); }

// A Score4 is four consecutive scores as they are stored, which one instruction loads.
// `load_with_line` also brings their whole 128-byte line into L2. Items outside the window are
// padded with -inf.
#if DSA_FLOAT32
using Score = unsigned;
using Score4 = uint4;
constexpr Score kPadding = 0xff800000u;
DEVICE Score4 make_score4(Score a, Score b, Score c, Score d) { return {a, b, c, d}; }
DEVICE float widen(Score bits) { return __uint_as_float(bits); }
DEVICE float4 widen(Score4 score4) {
  return {widen(score4.x), widen(score4.y), widen(score4.z), widen(score4.w)};
}
DEVICE Score4 load_with_line(const Score* address) {
  Score4 score4;
  asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(score4.x), "=r"(score4.y), "=r"(score4.z), "=r"(score4.w)
               : "l"(address));
  return score4;
}
#else
using Score = unsigned short;
using Score4 = uint2;
#if DSA_BFLOAT16
constexpr Score kPadding = 0xff80;
DEVICE float widen(Score bits) { return bf16_to_float(bits); }
#else
constexpr Score kPadding = 0xfc00;
DEVICE float widen(Score bits) { return half_to_float(bits); }
#endif
DEVICE Score4 make_score4(unsigned a, unsigned b, unsigned c, unsigned d) {
  return {a | b << 16, c | d << 16};
}
DEVICE float4 widen(Score4 score4) {
  return {widen(Score(score4.x)), widen(Score(score4.x >> 16)), widen(Score(score4.y)),
          widen(Score(score4.y >> 16))};
}
DEVICE Score4 load_with_line(const Score* address) {
  Score4 score4;
  asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];"
               : "=r"(score4.x), "=r"(score4.y)
               : "l"(address));
  return score4;
}
#endif

// A tile is read only once, so this streaming load lets L2 evict it first.
DEVICE Score4 load_score4(const Score* address) {
  return __ldcs(reinterpret_cast<const Score4*>(address));
}

DEVICE int warp_tile_start() { return warp_id() * kWarpTile; }
DEVICE int first_item() { return warp_tile_start() + lane_id() * 4; }
DEVICE int item_of_bit(int bit) { return first_item() + (bit >> 3) * 128 + (bit & 3); }

// Calls visit(segment, i, bit) for each of a thread's scores. The loops are unrolled so that the
// scores stay in registers.
template <typename Visit>
DEVICE void for_each_bit(Visit visit) {
#pragma unroll
  for (int segment = 0; segment < kSegments; ++segment)
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(segment, i, 1u << (8 * segment + i));
}

struct Tile {
  float score[kSegments][4];
  unsigned valid;  // mask of real scores; the rest is padding, unless the warp has no scores

  DEVICE Tile widened() const { return *this; }  // the same interface as PendingTile

  DEVICE void set(int segment, float4 score4) {
    score[segment][0] = score4.x, score[segment][1] = score4.y;
    score[segment][2] = score4.z, score[segment][3] = score4.w;
  }

  // The mask of scores that rank at or above `bound`, which must not be NaN. Padding passes a bound
  // of -inf.
  DEVICE unsigned at_least(float bound) const {
    unsigned mask = 0;
    for_each_bit([&](int segment, int i, unsigned bit) {
      asm("{ .reg .pred p; setp.geu.f32 p, %1, %2; @p add.u32 %0, %0, %3; }"
          : "+r"(mask)
          : "f"(score[segment][i]), "f"(bound), "r"(bit));
    });
    return mask;
  }

  // The score at a mask bit. This is a tree of selects, because indexing by a run-time value would
  // move the tile to local memory.
  DEVICE float at_bit(int bit) const {
    float score4[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float low = bit & 8 ? score[1][i] : score[0][i];
      const float high = bit & 8 ? score[3][i] : score[2][i];
      score4[i] = bit & 16 ? high : low;
    }
    const float even = bit & 2 ? score4[2] : score4[0], odd = bit & 2 ? score4[3] : score4[1];
    return bit & 1 ? odd : even;
  }
};

// Rounds two scores to fp16. Rounding toward zero never swaps two scores, and never overflows to
// infinity.
DEVICE unsigned round_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// A tile rounded to fp16 for the histogram, in half the registers. The two halves of a pair are two
// segments apart, like the two halves of a mask. Adding `offset` may make two scores equal but
// never swaps them. Even an offset of zero is useful: it turns -0.0 into +0.0, and all NaNs into
// one.
struct RoundedTile {
  unsigned pair[2][4];

  RoundedTile() = default;
  DEVICE RoundedTile(const Tile& tile, float offset) {
    for_each_bit([&](int segment, int i, unsigned) {
      if (segment < 2)
        pair[segment][i] =
            round_pair(tile.score[segment][i] + offset, tile.score[segment + 2][i] + offset);
    });
  }

  // The mask of scores at or above `bound`, which is the lower edge of a bin. It must not be zero,
  // because zero would also admit scores that rounded to -0.0.
  DEVICE unsigned at_least(float bound) const {
    const unsigned bounds = round_pair(bound, bound);
    unsigned mask = 0;
    for_each_bit([&](int segment, int i, unsigned bit) {
      if (segment >= 2) return;
      unsigned halves;
      asm("set.geu.u32.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(pair[segment][i]), "r"(bounds));
      mask |= halves & bit * 0x10001u;
    });
    return mask;
  }
};

// A tile whose loads may still be in flight.
struct PendingTile {
  Score4 score4[kSegments];
  unsigned valid;

  DEVICE Tile widened() const {
    Tile tile;
#pragma unroll
    for (int segment = 0; segment < kSegments; ++segment) tile.set(segment, widen(score4[segment]));
    tile.valid = valid;
    return tile;
  }
};

// A block's slice of a row. Item 0 is aligned for a Score4 load, and items [skip, end) are in the
// window.
struct Slice {
  static constexpr bool kInSharedMemory = false;
  const Score* scores;
  int skip, end;
  int origin;  // the position of item 0

  // Starts the loads of the tile at item `start`. Only a warp tile at an edge of the slice needs
  // bounds checks.
  DEVICE PendingTile fetch(int start) const {
    PendingTile tile;
    const int warp_tile = start + warp_tile_start(), first = start + first_item();
    if (LIKELY(warp_tile >= skip && warp_tile + kWarpTile <= end)) {
#pragma unroll
      for (int segment = 0; segment < kSegments; ++segment)
        tile.score4[segment] = load_score4(scores + first + 128 * segment);
      tile.valid = kWholeMask;
      return tile;
    }
    tile.valid = 0;
#pragma unroll
    for (int segment = 0; segment < kSegments; ++segment)
      tile.score4[segment] = make_score4(kPadding, kPadding, kPadding, kPadding);
    if (warp_tile >= end) return tile;
    int room = end - first;
    asm("" : "+r"(room));  // or the compiler keeps each item's index in a register
#pragma unroll
    for (int segment = 0; segment < kSegments; ++segment) {
      Score edge[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool real = 128 * segment + i < room && (segment > 0 || first + i >= skip);
        edge[i] = real ? (scores + first)[128 * segment + i] : kPadding;
        tile.valid |= unsigned{real} << (8 * segment + i);
      }
      tile.score4[segment] = make_score4(edge[0], edge[1], edge[2], edge[3]);
    }
    return tile;
  }

  DEVICE Tile load(int start) const { return fetch(start).widened(); }
  DEVICE float score(int item) const { return widen(scores[item]); }
  DEVICE int position(int item) const { return origin + item; }
  // The number of padding items in the warp tiles that hold any scores.
  DEVICE int padding() const { return end > 0 ? skip + (-end & kWarpTile - 1) : 0; }
};

// Slice number `rank` of a row that is cut every `items` items.
DEVICE Slice share_of(Slice row, int rank, int items) {
  const int start = rank * items;
  return {row.scores + start, rank == 0 ? row.skip : 0, min(row.end - start, items),
          row.position(start)};
}

struct alignas(8) Candidate {
  float score;
  int position;
};

// The scores of two adjacent candidates. The load is volatile because the compiler would otherwise
// split it in two, with bank conflicts.
DEVICE float2 scores_of_pair(const Candidate* pair) {
  float4 both;
  asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(both.x), "=f"(both.y), "=f"(both.z), "=f"(both.w)
               : "r"(shared_address(pair))
               : "memory");
  return {both.x, both.z};
}

// The scores of a slice that passed the bound, in position order, in shared memory. There is at
// most one tile of them. This has the same interface as Slice.
struct Candidates {
  static constexpr bool kInSharedMemory = true;
  Candidate* list;
  int end;

  DEVICE int padding() const { return -end & kWarpTile - 1; }

  // Pads the last warp tile with -inf. A barrier must follow.
  DEVICE void pad() const {
    if (threadIdx.x < padding()) list[end + threadIdx.x].score = score_of(-kInfinityKey);
  }

  DEVICE Tile load(int) const {
    Tile tile{};
    if (warp_tile_start() >= end) return tile;
    for_each_bit([&](int segment, int i, unsigned bit) {
      const int item = first_item() + 128 * segment + i;
      if (item < end) tile.valid |= bit;
      tile.score[segment][i] = list[item].score;
    });
    return tile;
  }

  // Like `load` without `valid`, in a quarter of the cycles but twice the registers. Shared memory
  // serves eight lanes at once, and four of those read their second pair first, to avoid bank
  // conflicts.
  DEVICE Tile fetch(int) const {
    Tile tile{};
    if (warp_tile_start() >= end) return tile;
    const int swapped = lane_id() >> 1 & 2;
#pragma unroll
    for (int segment = 0; segment < kSegments; ++segment) {
      const Candidate* score4 = list + first_item() + 128 * segment;
      const float2 a = scores_of_pair(score4 + swapped), b = scores_of_pair(score4 + (swapped ^ 2));
      tile.set(segment, swapped ? float4{b.x, b.y, a.x, a.y} : float4{a.x, a.y, b.x, b.y});
    }
    return tile;
  }

  DEVICE float score(int item) const { return list[item].score; }
  DEVICE int position(int item) const { return list[item].position; }
};
