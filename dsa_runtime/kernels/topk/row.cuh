// Exact top-k of one row's window, in ascending position order. docs/algorithm.md has the long
// form.
//
// The row's own length decides how many of its team's blocks work, and how:
//   1. Hold the scores in registers: the row itself if it fits, otherwise the candidates that pass
//      a sampled bound (filter.cuh).
//   2. Count them into bins, and find the bin of the k-th (histogram.cuh).
//   3. Settle that bin by (score, position), and write the winners in order (winners.cuh).
//
// (score, position) orders a row totally, so the k best are one definite set. Atomics only add up
// counts or fill lists that are then ranked, and scans decide the output's order, so timing cannot
// change a byte. When the sample misleads, step 2 sees it, and step 3 runs on the row itself.
#pragma once
#include "census.cuh"
#include "common/chunk.cuh"
#include "filter.cuh"
#include "winners.cuh"

struct TopkArguments {
  Destination to;
  const Score* scores;
  long long row_stride;
  Indices lengths, row_starts;
  int* paths;  // optional: receives the Path that each row took
  int rows, cols, k, keep_first, keep_last, prefer_large;
  int capacity;  // candidates that fit the dynamic shared memory
  Launches launches;
  Packing packing;
};

enum Path { kWhole, kHeldRanked, kHeldRadix, kFilteredRanked, kFilteredRadix, kReread };

// Added to the best bin by a block whose candidates overflowed: more than any row's scores.
constexpr int kOverflow = 1 << 25;

extern __shared__ __align__(16) Candidate candidate_list[];

struct Window {
  const Score* scores;  // the first one
  int first;            // its position: 0 unless the window starts before the row
  int length;           // may be negative
};

// The part of a window that lies in the row.
DEVICE Window find_window(const TopkArguments& arguments, const Score* scores, unsigned row) {
  const int length = arguments.lengths ? arguments.lengths[row] : 0x7fffffff;
  if (!arguments.row_starts) return {scores, 0, min(length, arguments.cols)};
  const int start = max(arguments.row_starts[row], -0x7fffffff);
  const int column = min(max(start, 0), arguments.cols), first = max(-start, 0);
  return {scores + column, first, min(max(length, 0) - first, arguments.cols - column)};
}

// Writes a window of at most k positions whole, then -1.
DEVICE void write_whole(Window window, int k, const RowWriter& writer) {
#pragma unroll 1
  for (int i = threadIdx.x; i < k; i += kThreads)
    writer[i] = i < window.length ? writer.map(window.first + i) : -1;
}

// The forced tokens are the first and last of the output too.
DEVICE void write_forced(const TopkArguments& arguments, Window window, const RowWriter& writer) {
  const int forced = arguments.keep_first + arguments.keep_last;
#pragma unroll 1
  for (int i = threadIdx.x; i < forced; i += kThreads) {
    const bool last = i >= arguments.keep_first;
    writer[last ? arguments.k - forced + i : i] =
        writer.map(window.first + (last ? window.length - forced + i : i));
  }
}

// The positions between the forced tokens.
DEVICE Slice open_part(Window window, int keep_first, int forced) {
  const Score* scores = window.scores + keep_first;
  const int skip = reinterpret_cast<unsigned long long>(scores) / sizeof(Score) & 3;
  return {scores - skip, skip, skip + window.length - forced, window.first + keep_first - skip};
}

// Shares are whole strips, and no larger than they must be.
DEVICE int even_share(int slots, int blocks) {
  // Strips over blocks, rounded up. Both are small, so a float quotient rounds down correctly.
  const int strips = unsigned(slots + kStrip - 1) / kStrip;
  return int(__fdividef(strips + blocks - 0.5f, blocks)) * kStrip;
}

struct Row {
  int index;
  unsigned own;  // as in RowWriter
  Window window;
};

DEVICE Row find_row(const TopkArguments& arguments, const Score* scores, int index) {
  Window window = find_window(arguments, scores, index);
  const RowWriter writer(arguments.to, index);
  if (arguments.to.has_table()) window.length = min(window.length, writer.reach() - window.first);
  return {index, writer.own, window};
}

// Filters a block's slice of a row into `candidates`, and returns their distances from the bound.
DEVICE Tile hold_candidates(const TopkArguments& arguments, Slice row, Slice slice, int team_size,
                            int need, Candidates& candidates) {
  const Sample sample(row, team_size);
  count_sample(sample);
  const PendingTile first = slice.fetch(0);  // arrives while the bound is chosen
  const Bound bound = choose_bound(sample, need, arguments.prefer_large);
  if (threadIdx.x == 0) work.bound = bound;
  clear_bins();
  sync_block();
  candidates.end = filter(slice, first, candidates.list, arguments.capacity);
  if (candidates.end > arguments.capacity) {
    if (threadIdx.x == 0) work.bins[bin_at(0)] = kOverflow;
    candidates.end = 0;
  }
  candidates.pad();
  sync_block();
  Tile tile = candidates.load(0);
  // Bins are finest near zero, so count from the bound. Rounding may tie scores, never swap them.
  const float origin = isinf(work.bound.with_ties) ? 0.0f : work.bound.with_ties;
  for_each_bit([&](int group, int i, unsigned) { tile.score[group][i] -= origin; });
  return tile;
}

// The bins and the rivals must be clear.
DEVICE void select_row(const TopkArguments& arguments, Row row, Team team) {
  const int rank = team.rank;
  auto took = [&](Path path) {
    if (arguments.paths && threadIdx.x == 0 && rank == 0) arguments.paths[row.index] = path;
  };

  // What needs no scores.
  const Window window = row.window;
  const RowWriter writer(arguments.to, row.index, row.own);
  if (!LIKELY(window.length > arguments.k)) {
    if (rank == 0) write_whole(window, arguments.k, writer);
    return took(kWhole);
  }
  const int column = kAnyArguments ? arguments.keep_first : 0;
  const int forced = kAnyArguments ? column + arguments.keep_last : 0;
  const int need = arguments.k - forced;
  if (forced > 0) {
    if (rank == 0) write_forced(arguments, window, writer);
    if (need == 0) return took(kWhole);
  }

  const Slice open = open_part(window, column, forced);
  const int tiles = unsigned(open.end + kTile - 1) / kTile;
  team.size = min(tiles, team.size);
  if (rank >= team.size) return;

  // Steps 2 and 3 on what a block holds. False if radix passes have to settle the bin.
  Threshold at;
  const auto rank_held = [&](const auto& held, int end, auto score_of_bit, auto position_of) {
    int start = strip_start();
#pragma unroll
    for (const Tile& tile : held) {
      if (start < end)
        for_each_bit([&](int group, int i, unsigned) {
          if (i % 2 == 0) count_by_value(tile.score[group][i], tile.score[group][i + 1]);
        });
      start += kTile;
    }
    at = find_threshold(team, need, ValueBins{});
    let_next_kernel_start();
    // Padding was counted as -inf, so only the radix passes can settle that bin.
    const bool finite = at.low > -kInfinityKey && at.high < kInfinityKey;
    if (!LIKELY(finite && at.inside <= kMostRivals)) return false;
    finish_by_ranking(team, held, end, at, arguments.prefer_large, writer, column, score_of_bit,
                      position_of);
    return true;
  };

  const bool filtered = DSA_FILTERS && tiles > kHeldTiles * team.size;
  Slice slice;
  Candidates candidates{candidate_list, 0};
  if (kHeldTiles > 1 && !filtered && tiles > team.size) {
    slice = DSA_CLUSTERS ? share_of(open, rank, even_share(open.end, team.size)) : open;
    PendingTile pending[kHeldTiles];
    Tile held[kHeldTiles];
#pragma unroll
    for (int t = 0; t < kHeldTiles; ++t) pending[t] = slice.fetch(t * kTile);
#pragma unroll
    for (int t = 0; t < kHeldTiles; ++t) held[t] = pending[t].widened();
    const bool ranked = rank_held(
        held, slice.end, [](const Tile& tile, int bit) { return tile.at_bit(bit); },
        [&](int slot) { return slice.position(slot); });
    if (LIKELY(ranked)) return took(kHeldRanked);
  } else {
    Tile held[1];
    if (filtered) {
      slice = DSA_CLUSTERS ? share_of(open, rank, even_share(open.end, team.size)) : open;
      held[0] = hold_candidates(arguments, open, slice, team.size, need, candidates);
    } else {
      slice = share_of(open, rank, kTile);
      held[0] = slice.load(0);
    }
    const bool ranked = rank_held(
        held, filtered ? candidates.end : slice.end,
        [&](const Tile& tile, int bit) {
          return filtered ? candidate_list[slot_of_bit(bit)].score : tile.at_bit(bit);
        },
        [&](int slot) { return filtered ? candidates.position(slot) : slice.position(slot); });
    if (LIKELY(ranked)) return took(filtered ? kFilteredRanked : kHeldRanked);
  }

  // Too few candidates end the search at or below the bin of -inf.
  const bool misled = filtered && (at.inside >= kOverflow || at.low <= -kInfinityKey);
  if (filtered && !misled) {
    at = {key_of(work.bound.with_ties), kNanKey, 0, need, 0, 0};
    finish_by_radix(team, candidates, at, arguments.prefer_large, writer, column);
    return took(kFilteredRadix);
  }
  if (misled) at = {-kInfinityKey, kNanKey, 0, need, 0, 0};
  finish_by_radix(team, slice, at, arguments.prefer_large, writer, column);
  took(misled ? kReread : kHeldRadix);
}
