// Decides which scores of the threshold bin win, and writes all winners in position order.
#pragma once
#include "histogram.cuh"
#include "common/mapping.cuh"
#include "tile_scan.cuh"

// The lanes that share the comparisons of one bin entry. More lanes make fewer comparisons each,
// but more shuffles.
constexpr int kLanesPerEntry = 2;

// This takes three instructions, whereas `count += a > b` compiles to five.
DEVICE void count_if_greater(int& count, BinEntry a, BinEntry b) {
  asm("{ .reg .pred p; setp.gt.s64 p, %1, %2; @p add.s32 %0, %0, 1; }"
      : "+r"(count)
      : "l"(a), "l"(b));
}

DEVICE void clear_bin_entries() {
#pragma unroll
  for (int i = 0; i < kRegisterTiles; ++i) work.entries_won[i * kThreads + threadIdx.x] = 0;
  if (threadIdx.x < kMaxBinEntries) work.bin_entries[threadIdx.x] = BinEntry{1} << 63;
  if (threadIdx.x == 0) work.own_entry_count = work.entries_won_before = 0;
}

// Winners are staged as 16-bit item indices in the histogram's memory, so that the global stores
// are coalesced and the page look-ups are spread over all threads.
DEVICE const unsigned short* staged_winners() {
  return reinterpret_cast<unsigned short*>(work.bins);
}

// Stages the winners of the tile that begins at item `start`, after `earlier` others.
DEVICE void stage_winners(const TileScan& winners, int start, int earlier) {
  const unsigned first = shared_address(staged_winners() + earlier);
  // The shift gives zero. Without it, the assembler recomputes the thread's item for each store.
  const int item = start + first_item() + (winners.total >> 31);
  winners.for_each_mark<2>(first, [&](int segment, int i, unsigned, unsigned address) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "r"(item + 128 * segment + i)
                 : "memory");
  });
}

// Maps `total` staged winners, and writes them from output `column` on.
template <typename PositionOf>
DEVICE void write_winners(int total, const RowWriter& writer, int column, PositionOf position_of) {
  const unsigned short* items = staged_winners();
  sync_block();
  constexpr int kBatch = 2048 / kThreads;  // look-ups in flight: k = 2,048 takes one round
#pragma unroll 1
  for (int first = threadIdx.x; first < total; first += kBatch * kThreads) {
    int index[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      index[i] = position_of(items[min(first + i * kThreads, total - 1)]) + writer.offset();
    if (writer.to.maps_pages) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) index[i] = writer.paged(index[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i * kThreads < total) writer[column + first + i * kThreads] = index[i];
  }
}

struct Window {
  const Score* scores;  // the window's first score
  int first;            // that score's position: 0 unless the window starts before the row
  int length;           // may be negative
};

struct Row {
  int index;
  unsigned table_row_or_offset;  // as in RowWriter
  Window window;
};

// How many positions to select between a row's forced tokens, and where to write them.
struct Choice {
  int need, column;
  bool prefer_large;
  const Destination& to;
  const Row& row;  // may be in shared memory, where it takes no registers until the end

  DEVICE RowWriter writer() const { return {to, unsigned(row.index), row.table_row_or_offset}; }
};

// The fast way to finish. It needs a threshold bin of few, finite scores, and `tiles` that hold all
// of the block's `source` as it was counted.
template <typename Source, typename Counted, int kTiles>
DEVICE void finish_by_ranking(Subcluster subcluster, const Source& source,
                              const Counted (&tiles)[kTiles], Threshold at, const Choice& choice) {
  const int end = source.end();
  constexpr int kItems = kTiles * kTile;
  const int lane = lane_id(), warp = warp_id();
  const unsigned flip = choice.prefer_large ? 0 : ~0u;

  // Phase 1: mark the scores above the threshold bin, and list the scores in it.
  unsigned above[kTiles] = {};
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    if (t > 0 && t * kTile >= end) break;
    if (t * kTile + warp_tile_start() < end) {
      above[t] = tiles[t].at_least(score_of(at.high + 1));
      for (unsigned rest = tiles[t].at_least(score_of(at.low)) ^ above[t]; rest;) {
        const int bit = 31 - __clz(rest);
        rest ^= 1u << bit;
        const unsigned index_in_row = subcluster.rank * kItems + t * kTile + item_of_bit(bit);
        work.bin_entries[at.inside_before + atomicInc(&work.own_entry_count, kMaxBinEntries)] =
            BinEntry{key_of(source.score(t, bit))} << 32 | index_in_row ^ flip;
      }
    }
    const int warp_above = warp_sum(__popc(above[t]));
    if (lane == 0) work.warp_winners[t * kWarps + warp] = warp_above;
  }
  sync_block();

#if DSA_CLUSTERS
  // Phase 2: exchange the lists. Warp r sends this block's part to block r.
  if (subcluster.has_peers()) {
    const Mailbox lists(kBinEntries, subcluster);
    const int own = work.own_entry_count;
    lists.expect((at.inside - own) * sizeof(BinEntry));
    if (warp < subcluster.size && warp != subcluster.rank)
#pragma unroll 1
      for (int i = at.inside_before + lane; i < at.inside_before + own; i += 32)
        lists.send(warp, &work.bin_entries[i], work.bin_entries[i]);
    lists.wait(0);
  }
#endif

  // Phase 3: rank the list. An entry wins if fewer than `need` entries are better.
  constexpr int kPerWarp = 32 / kLanesPerEntry;
#pragma unroll 1
  for (int first = warp * kPerWarp; first < at.inside; first += kWarps * kPerWarp) {
    const int index = first + lane / kLanesPerEntry;
    const BinEntry entry = work.bin_entries[index];
    int better = 0;
    __builtin_assume(at.inside > 0);  // removes the loop's first test
#pragma unroll 1
    for (int batch = 0; batch < at.inside; batch += 32)
#pragma unroll
      for (int i = 0; i < 32; i += 2 * kLanesPerEntry) {
        const BinEntry* pair = &work.bin_entries[batch + i + lane % kLanesPerEntry * 2];
        const longlong2 others = *reinterpret_cast<const longlong2*>(pair);
        count_if_greater(better, others.x, entry), count_if_greater(better, others.y, entry);
      }
#pragma unroll
    for (int distance = 1; distance < kLanesPerEntry; distance *= 2)
      better += __shfl_xor_sync(kAllLanes, better, distance);
    if (better < at.need && lane % kLanesPerEntry == 0) {
      const int item = (unsigned(entry) ^ flip) - subcluster.rank * kItems;
      if (item < 0) {
        atomicAdd(&work.entries_won_before, 1);
      } else if (item < kItems) {
        const int owning_warp = item / kWarpTile;
        atomicOr(&work.entries_won[owning_warp * 32 + (item >> 2 & 31)],
                 1u << (item >> 4 & 24 | item & 3));
        atomicAdd(&work.warp_winners[owning_warp], 1);
      }
    }
  }
  sync_block();

  // Phase 4: number the winners in position order, and write them.
  int total = 0;
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    if (t > 0 && t * kTile >= end) break;
    TileScan winners(above[t] | work.entries_won[t * kThreads + threadIdx.x]);
    winners.read_warp_marks(work.warp_winners + t * kWarps);
    stage_winners(winners, t * kTile, total);
    total += winners.total;
  }
  write_winners(total, choice.writer(), choice.column + at.above_before + work.entries_won_before,
                [&](int item) { return source.position(item); });
}

// The way to finish that works for any scores and any length. Radix passes narrow the threshold's
// range until it is one key, or until every score in it wins. A last pass then numbers the ties in
// position order, and takes the first or the last `need` of them.
template <typename Source>
DEVICE void finish_by_radix(Subcluster subcluster, Source source, Threshold at,
                            const Choice& choice) {
  while (at.low < at.high && at.inside > at.need)
    at = narrow(subcluster, at, [&](KeyBins bins) {
      for (int start = 0; start + warp_tile_start() < source.end; start += kTile) {
        const Tile tile = source.load(start);
        for_each_bit([&](int segment, int i, unsigned bit) {
          if (tile.valid & bit) bins.count(key_of(tile.score[segment][i]));
        });
      }
    });

  const int first_tie = choice.prefer_large ? at.inside - at.need : 0;
  int ties_seen = at.inside_before - first_tie, buffer = 0;  // ties 0 to need - 1 win
  int column = choice.column + at.above_before + min(max(ties_seen, 0), at.need);
  for (int start = 0; start < source.end; start += kTile) {
    const Tile tile = source.load(start);
    unsigned won = 0, tied = 0;
    for_each_bit([&](int segment, int i, unsigned bit) {
      const int key = key_of(tile.score[segment][i]);
      if (key > at.high)
        won |= bit;
      else if (key >= at.low)
        tied |= bit;
    });
    TileScan ties(tied & tile.valid);
    ties.across_warps(buffer);
    ties.for_each_mark<1>(ties_seen, [&](int, int, unsigned bit, unsigned number) {
      if (number < at.need) won |= bit;
    });
    ties_seen += ties.total;
    TileScan winners(won & tile.valid);
    winners.across_warps(buffer);
    stage_winners(winners, 0, 0);
    write_winners(winners.total, choice.writer(), column,
                  [&](int item) { return source.position(start + item); });
    column += winners.total;
  }
}
