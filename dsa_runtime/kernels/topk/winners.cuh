// Picks the winners in the bin that holds the k-th score, and writes all winners in position order.
#pragma once
#include "histogram.cuh"
#include "common/mapping.cuh"
#include "ordering.cuh"

// Lanes that share the comparisons of one rival: fewer comparisons each, but more shuffles.
constexpr int kLanesPerRival = 2;

// Three instructions; `count += a > b` compiles to five.
DEVICE void count_if_greater(int& count, Rival a, Rival b) {
  asm("{ .reg .pred p; setp.gt.s64 p, %1, %2; @p add.s32 %0, %0, 1; }"
      : "+r"(count)
      : "l"(a), "l"(b));
}

DEVICE void clear_rivals() {
#pragma unroll
  for (int i = 0; i < kHeldTiles; ++i) work.rivals_won[i * kThreads + threadIdx.x] = 0;
  if (threadIdx.x < kMostRivals) work.rivals[threadIdx.x] = Rival{1} << 63;
  if (threadIdx.x == 0) work.own_rival_count = work.rivals_won_before = 0;
}

// Winners pass through the bins' memory, as 16-bit slots, so that the global stores are coalesced
// and every thread has a share of the page look-ups.
DEVICE const unsigned short* winning_slots() {
  return reinterpret_cast<unsigned short*>(work.bins);
}

// Lists the winners of the tile from slot `start` on, after `earlier` others.
DEVICE void list_winners(const Numbering& winners, int start, int earlier) {
  const unsigned first = shared_address(winning_slots() + earlier);
  // The shift is zero. Without it, the assembler works the thread's slot out again for each store.
  const int slot = start + first_slot() + (winners.total >> 31);
  winners.for_each_mark<2>(first, [&](int group, int i, unsigned, unsigned address) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "r"(slot + 128 * group + i) : "memory");
  });
}

// Writes `total` listed winners from `column` on.
template <typename PositionOf>
DEVICE void write_winners(int total, const RowWriter& writer, int column, PositionOf position_of) {
  const unsigned short* slots = winning_slots();
  sync_block();
  constexpr int kBatch = 2048 / kThreads;  // look-ups in flight: the usual k takes one round
#pragma unroll 1
  for (int first = threadIdx.x; first < total; first += kBatch * kThreads) {
    int index[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      index[i] = position_of(slots[min(first + i * kThreads, total - 1)]) + writer.offset();
    if (writer.to.maps_pages) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) index[i] = writer.paged(index[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i * kThreads < total) writer[column + first + i * kThreads] = index[i];
  }
}

// What is to be chosen from the positions between a row's forced tokens, and where it goes.
struct Choice {
  int need, column;
  bool prefer_large;
  RowWriter writer;
};

// The usual end: the bin holds few scores, of finite value, and each block's `tiles` hold all of
// its `source`, as it was counted.
template <typename Source, typename Counted, int kTiles>
DEVICE void finish_by_ranking(Team team, const Source& source, const Counted (&tiles)[kTiles],
                              Threshold at, const Choice& choice) {
  const int end = source.end();
  constexpr int kSlots = kTiles * kTile;
  const int lane = lane_id(), warp = warp_id();
  const unsigned flip = choice.prefer_large ? 0 : ~0u;

  // List the bin.
  unsigned above[kTiles] = {};
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    if (t > 0 && t * kTile >= end) break;
    if (t * kTile + strip_start() < end) {
      above[t] = tiles[t].at_least(score_of(at.high + 1));
      for (unsigned rest = tiles[t].at_least(score_of(at.low)) ^ above[t]; rest;) {
        const int bit = 31 - __clz(rest);
        rest ^= 1u << bit;
        const unsigned place = team.rank * kSlots + t * kTile + slot_of_bit(bit);
        work.rivals[at.inside_before + atomicInc(&work.own_rival_count, kMostRivals)] =
            Rival{key_of(source.score(t, bit))} << 32 | place ^ flip;
      }
    }
    const int warp_above = warp_sum(__popc(above[t]));
    if (lane == 0) work.warp_winners[t * kWarps + warp] = warp_above;
  }
  sync_block();

#if DSA_CLUSTERS
  // Warp r sends this block's part of the list to block r.
  if (team.shared()) {
    const Mailbox lists(kRivals, team);
    const int own = work.own_rival_count;
    lists.expect((at.inside - own) * sizeof(Rival));
    if (warp < team.size && warp != team.rank)
#pragma unroll 1
      for (int i = at.inside_before + lane; i < at.inside_before + own; i += 32)
        lists.send(warp, &work.rivals[i], work.rivals[i]);
    lists.wait(0);
  }
#endif

  // Rank them. A rival wins if fewer than `need` are better.
  constexpr int kPerWarp = 32 / kLanesPerRival;
#pragma unroll 1
  for (int first = warp * kPerWarp; first < at.inside; first += kWarps * kPerWarp) {
    const int index = first + lane / kLanesPerRival;
    const Rival rival = work.rivals[index];
    int better = 0;
    __builtin_assume(at.inside > 0);  // spares the loop its first test
#pragma unroll 1
    for (int batch = 0; batch < at.inside; batch += 32)
#pragma unroll
      for (int i = 0; i < 32; i += 2 * kLanesPerRival) {
        const Rival* pair = &work.rivals[batch + i + lane % kLanesPerRival * 2];
        const longlong2 others = *reinterpret_cast<const longlong2*>(pair);
        count_if_greater(better, others.x, rival), count_if_greater(better, others.y, rival);
      }
#pragma unroll
    for (int distance = 1; distance < kLanesPerRival; distance *= 2)
      better += __shfl_xor_sync(kAllLanes, better, distance);
    if (better < at.need && lane % kLanesPerRival == 0) {
      const int slot = (unsigned(rival) ^ flip) - team.rank * kSlots;
      if (slot < 0) {
        atomicAdd(&work.rivals_won_before, 1);
      } else if (slot < kSlots) {
        const int owner = slot / kStrip;
        atomicOr(&work.rivals_won[owner * 32 + (slot >> 2 & 31)],
                 1u << (slot >> 4 & 24 | slot & 3));
        atomicAdd(&work.warp_winners[owner], 1);
      }
    }
  }
  sync_block();

  int total = 0;
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    if (t > 0 && t * kTile >= end) break;
    Numbering winners(above[t] | work.rivals_won[t * kThreads + threadIdx.x]);
    winners.read_warp_marks(work.warp_winners + t * kWarps);
    list_winners(winners, t * kTile, total);
    total += winners.total;
  }
  write_winners(total, choice.writer, choice.column + at.above_before + work.rivals_won_before,
                [&](int slot) { return source.position(slot); });
}

// The end that always works: radix passes over integer keys until the range is one key or wins
// whole, then one pass that takes ties by their number in position order. Any length of source.
template <typename Source>
DEVICE void finish_by_radix(Team team, Source source, Threshold at, const Choice& choice) {
  while (at.low < at.high && at.inside > at.need)
    at = narrow(team, at, [&](KeyBins bins) {
      for (int start = 0; start + strip_start() < source.end; start += kTile) {
        const Tile tile = source.load(start);
        for_each_bit([&](int group, int i, unsigned bit) {
          if (tile.valid & bit) bins.count(key_of(tile.score[group][i]));
        });
      }
    });

  const int first_tie = choice.prefer_large ? at.inside - at.need : 0;
  int ties_seen = at.inside_before - first_tie, turn = 0;  // winning ties are 0 to need - 1
  int column = choice.column + at.above_before + min(max(ties_seen, 0), at.need);
  for (int start = 0; start < source.end; start += kTile) {
    const Tile tile = source.load(start);
    unsigned won = 0, tied = 0;
    for_each_bit([&](int group, int i, unsigned bit) {
      const int key = key_of(tile.score[group][i]);
      if (key > at.high)
        won |= bit;
      else if (key >= at.low)
        tied |= bit;
    });
    Numbering ties(tied & tile.valid);
    ties.across_warps(turn);
    ties.for_each_mark<1>(ties_seen, [&](int, int, unsigned bit, unsigned number) {
      if (number < at.need) won |= bit;
    });
    ties_seen += ties.total;
    Numbering winners(won & tile.valid);
    winners.across_warps(turn);
    list_winners(winners, 0, 0);
    write_winners(winners.total, choice.writer, column,
                  [&](int slot) { return source.position(start + slot); });
    column += winners.total;
  }
}
