// Decides which scores of the threshold bin win, and has all winners written in position order.
#pragma once
#include "bin_entries.cuh"
#include "histogram.cuh"
#include "output.cuh"

// Zeroes the winners and the counters that `finish_by_ranking` adds to.
DEVICE void clear_ranking() {
#pragma unroll
  for (int i = 0; i < sizeof(work().won) / 4; i += kThreads) work().won[i + threadIdx.x] = 0;
  if (threadIdx.x < kSubBins) work().sub_bins[threadIdx.x] = 0;
  if (threadIdx.x == 0)
    work().own_entry_count = work().sub_bin_entry_count = work().entries_won_before = 0;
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
// of the block's `source` as it was counted, with `offset` added. If too many of the bin's scores
// are nearly equal, this writes nothing and returns false.
template <typename Source, typename Counted, int kTiles>
DEVICE bool finish_by_ranking(Subcluster subcluster, const Source& source,
                              const Counted (&tiles)[kTiles], float offset, Threshold at,
                              const Choice& choice) {
  const int end = source.end();
  constexpr int kItems = kTiles * kTile;
  const unsigned flip = choice.prefer_large ? 0 : ~0u;
  const auto item_of = [&](unsigned entry) -> int {
    return (entry ^ flip) - subcluster.rank * kItems;
  };

  // Phase 1: mark the scores above the threshold bin, and list the scores in it.
  WinnerSet<kTiles> winners;
  const EntryList list{work().bin_entries, at.inside, at.need};
  list.pad();
  // The loop below waits for each score that it loads. Many scores are better loaded side by side,
  // though that takes another barrier.
  const bool loads_later = Source::kRereadsScores && at.inside > 32 * subcluster.blocks();
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    if (t * kTile + warp_tile_start() >= end) break;
    const unsigned above = tiles[t].at_least(score_of(at.high + 1));
    winners.set(t, above);
    for (unsigned rest = tiles[t].at_least(score_of(at.low)) ^ above; rest;) {
      const int bit = 31 - __clz(rest);
      rest ^= 1u << bit;
      const unsigned index_in_row = subcluster.rank * kItems + t * kTile + item_of_bit(bit);
      const int key = loads_later ? 0 : key_of(source.score(t, bit));
      work().bin_entries[at.inside_before + atomicInc(&work().own_entry_count, kMaxBinEntries)] =
          BinEntry{key} << 32 | index_in_row ^ flip;
    }
  }
  if constexpr (kTiles == 1) winners.count();
  sync_block();
  if (loads_later) {
#pragma unroll 1
    for (int i = threadIdx.x; i < work().own_entry_count; i += kThreads) {
      BinEntry& entry = work().bin_entries[at.inside_before + i];
      entry |= BinEntry{key_of(source.score(item_of(entry)))} << 32;
    }
    sync_block();
  }

#if DSA_CLUSTERS
  // Phase 2: exchange the lists. Warp r sends this block's part to block r.
  if (subcluster.has_peers()) {
    const Mailbox lists(kBinEntries, subcluster);
    const int own = work().own_entry_count, warp = warp_id();
    lists.expect((at.inside - own) * sizeof(BinEntry));
    if (warp < subcluster.size && warp != subcluster.rank)
#pragma unroll 1
      for (int i = at.inside_before + lane_id(); i < at.inside_before + own; i += 32)
        lists.send(warp, &work().bin_entries[i], work().bin_entries[i]);
    lists.wait(0);
  }
#endif

  // Phase 3: rank the list, and add the winners that lie in this block.
  const bool ranked = rank_entries(list, offset, [&](BinEntry entry) {
    if (const int item = item_of(entry); item < 0)
      atomicAdd(&work().entries_won_before, 1);
    else if (item < kItems)
      winners.add(item);
  });
  if (!LIKELY(ranked)) return false;
  sync_block();

  // Phase 4: put the winners in position order, and write them.
  const int total = winners.stage(end);
  write_winners(total, choice.writer(), choice.column + at.above_before + work().entries_won_before,
                [&](int item) { return source.position(item); });
  return true;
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
    stage_winners(winners);
    write_winners(winners.total, choice.writer(), column,
                  [&](int item) { return source.position(start + item); });
    column += winners.total;
  }
}
