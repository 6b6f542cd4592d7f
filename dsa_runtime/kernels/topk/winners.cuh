// From a threshold to the output: two ways to settle the threshold's bin, and the ordered write.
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
  work.rivals_won[threadIdx.x] = 0;
  if (threadIdx.x < kMostRivals) work.rivals[threadIdx.x] = Rival{1} << 63;
  if (threadIdx.x == 0) work.own_rival_count = work.rivals_won_before = 0;
}

// Writes a tile's winners from `column` on. They pass through the bins' memory, as 16-bit slots,
// so that the global stores are coalesced and every thread has a share of the page look-ups.
template <typename PositionOf>
DEVICE void write_winners(const Numbering& winners, const RowWriter& writer, int column,
                          PositionOf position_of) {
  const unsigned short* slots = reinterpret_cast<unsigned short*>(work.bins);
  winners.for_each_mark<2>(shared_address(slots), [](int group, int i, unsigned, unsigned address) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "r"(first_slot() + 128 * group + i)
                 : "memory");
  });
  __syncthreads();
  constexpr int kBatch = 2048 / kThreads;  // look-ups in flight: the usual k takes one round
#pragma unroll 1
  for (int first = threadIdx.x; first < winners.total; first += kBatch * kThreads) {
    int index[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      index[i] = position_of(slots[min(first + i * kThreads, winners.total - 1)]) + writer.offset();
    if (writer.to.maps_pages) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) index[i] = writer.paged(index[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i * kThreads < winners.total) writer[column + first + i * kThreads] = index[i];
  }
}

// The usual end: the bin holds few scores, of finite value, and each block holds one tile.
// `tile` holds the values that were counted; `score_of_bit` gives the score behind one.
template <typename ScoreOf, typename PositionOf>
DEVICE void finish_by_ranking(Team team, const Tile& tile, bool holds_scores, Threshold at,
                              bool prefer_large, const RowWriter& writer, int column,
                              ScoreOf score_of_bit, PositionOf position_of) {
  const int lane = lane_id(), warp = warp_id();
  const unsigned flip = prefer_large ? 0 : ~0u;

  // List the bin.
  unsigned above = 0;
  if (holds_scores) {
    above = tile.at_least(score_of(at.high + 1));
    for (unsigned rest = tile.at_least(score_of(at.low)) ^ above; rest;) {
      const int bit = 31 - __clz(rest);
      rest ^= 1u << bit;
      const unsigned place = team.rank * kTile + slot_of_bit(bit);
      work.rivals[at.inside_before + atomicInc(&work.own_rival_count, kMostRivals)] =
          Rival{key_of(score_of_bit(bit))} << 32 | place ^ flip;
    }
  }
  const int warp_above = warp_sum(__popc(above));
  if (lane == 0) work.warp_winners[warp] = warp_above;
  __syncthreads();

#if DSA_CLUSTERS
  // Warp r sends this block's part of the list to block r.
  if (team.shared()) {
    const Mailbox lists(kRivals);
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
      const int slot = (unsigned(rival) ^ flip) - team.rank * kTile;
      if (slot < 0) {
        atomicAdd(&work.rivals_won_before, 1);
      } else if (slot < kTile) {
        const int owner = slot / kChunk;
        atomicOr(&work.rivals_won[owner * 32 + (slot >> 2 & 31)],
                 1u << (slot >> 4 & 24 | slot & 3));
        atomicAdd(&work.warp_winners[owner], 1);
      }
    }
  }
  __syncthreads();

  Numbering winners(above | work.rivals_won[threadIdx.x]);
  winners.read_warp_marks(work.warp_winners);
  write_winners(winners, writer, column + at.above_before + work.rivals_won_before, position_of);
}

// The end that always works: radix passes over integer keys until the range is one key or wins
// whole, then one pass that takes ties by their number in position order. Any length of source.
template <typename Source>
DEVICE void finish_by_radix(Team team, Source source, Threshold at, bool prefer_large,
                            const RowWriter& writer, int column) {
  do {
    at = narrow(team, at, [&](KeyBins bins) {
      for (int start = 0; start + chunk_start() < source.end; start += kTile) {
        const Tile tile = source.load(start);
        for_each_bit([&](int group, int i, unsigned bit) {
          if (tile.valid & bit) bins.count(key_of(tile.score[group][i]));
        });
      }
    });
  } while (at.low < at.high && at.inside > at.need);

  const int first_tie = prefer_large ? at.inside - at.need : 0;
  int ties_seen = at.inside_before - first_tie, turn = 0;  // winning ties are 0 to need - 1
  column += at.above_before + min(max(ties_seen, 0), at.need);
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
    write_winners(winners, writer, column, [&](int slot) { return source.position(start + slot); });
    column += winners.total;
  }
}
