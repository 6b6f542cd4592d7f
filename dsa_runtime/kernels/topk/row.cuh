// Exact top-k of one row's window, in ascending position order. docs/algorithm.md has more detail.
//
// The row's own length decides how many blocks of the cluster take part, and which path they take:
//   1. Load scores into registers: the whole row if it fits, and otherwise only the candidates that
//      pass a bound estimated from a sample (filter.cuh).
//   2. Build a histogram of those scores, and find the threshold bin, which holds the k-th best
//      (register_select.cuh).
//   3. Rank the threshold bin's scores by (score, position), and write all winners in position
//      order (winners.cuh, bin_entries.cuh, output.cuh).
//
// Why it is exact and repeatable: (score, position) orders a row totally, so the k best are one
// definite set. Atomics only add up counts, set bits, or fill lists that are ranked afterwards, and
// prefix sums decide each output column, so thread timing cannot change a byte. If the sampled
// bound lets too few or too many scores pass, step 2 detects that, and step 3 runs on the whole row
// instead.
#pragma once
#include "common/chunk.cuh"
#include "filter.cuh"
#include "register_select.cuh"
#include "row_schedule.cuh"

struct TopkArguments {
  Destination to;
  const Score* scores;
  long long row_stride;
  Indices lengths, row_starts;
  int* paths;  // optional: receives the Path that each row took
  int rows, cols, k, keep_first, keep_last, prefer_large;
  int capacity;  // candidates that fit the dynamic shared memory
  Schedule schedule;
  Compaction compaction;
};

enum Path { kWhole, kDirectRanked, kDirectRadix, kFilteredRanked, kFilteredRadix, kReread };

extern __shared__ __align__(16) Candidate candidate_list[];

// For a window of at most k positions: writes all of them, and then -1s.
DEVICE void write_whole(Window window, int k, const RowWriter& writer) {
#pragma unroll 1
  for (int first = threadIdx.x; first < k; first += kWriteBatch * kThreads) {
    int index[kWriteBatch];
#pragma unroll
    for (int i = 0, column = first; i < kWriteBatch; ++i, column += kThreads)
      index[i] = column < window.length ? window.first + column : -1;
    writer.map_all(index);
#pragma unroll
    for (int i = 0, column = first; i < kWriteBatch; ++i, column += kThreads)
      if (column < k) writer[column] = index[i];
  }
}

// Writes the `keep_first` and `keep_last` tokens, which take the output's first and last columns.
DEVICE void write_forced(const TopkArguments& arguments, Window window, const RowWriter& writer) {
  const int forced = arguments.keep_first + arguments.keep_last;
#pragma unroll 1
  for (int i = threadIdx.x; i < forced; i += kThreads) {
    const bool last = i >= arguments.keep_first;
    writer[last ? arguments.k - forced + i : i] =
        writer.map(window.first + (last ? window.length - forced + i : i));
  }
}

// The part of the window that is selected by score: everything between the forced tokens.
DEVICE Slice unforced_part(Window window, int keep_first, int forced) {
  const Score* scores = window.scores + keep_first;
  const int skip = reinterpret_cast<unsigned long long>(scores) / sizeof(Score) & 3;
  return {scores - skip, skip, skip + window.length - forced, window.first + keep_first - skip};
}

// The items that each block takes, if `blocks` blocks divide a row evenly into whole warp tiles.
DEVICE int even_share(int items, int blocks) {
  // A division that rounds up. Both numbers are small, so the fast float quotient is exact enough.
  const int warp_tiles = unsigned(items + kWarpTile - 1) / kWarpTile;
  return int(__fdividef(warp_tiles + blocks - 0.5f, blocks)) * kWarpTile;
}

// What a call's index tensors hold for one row.
struct RowEntries {
  int length, start;
  unsigned table_row_or_offset;
};

// Clips the window to the row, and to the positions that the row's page table covers.
DEVICE Row row_from(const TopkArguments& arguments, const Score* scores, int index,
                    RowEntries entries) {
  Window window{scores, 0, min(entries.length, arguments.cols)};
  if (arguments.row_starts) {
    const int start = max(entries.start, -0x7fffffff);
    const int column = min(max(start, 0), arguments.cols), first = max(-start, 0);
    window = {scores + column, first, min(max(entries.length, 0) - first, arguments.cols - column)};
  }
  const RowWriter writer(arguments.to, index, entries.table_row_or_offset);
  if (arguments.to.has_table()) window.length = min(window.length, writer.reach() - window.first);
  return {index, entries.table_row_or_offset, window};
}

DEVICE Row find_row(const TopkArguments& arguments, const Score* scores, int index) {
  const RowEntries entries{arguments.lengths ? arguments.lengths[index] : 0x7fffffff,
                           arguments.row_starts ? arguments.row_starts[index] : 0,
                           RowWriter(arguments.to, index).table_row_or_offset};
  return row_from(arguments, scores, index, entries);
}

// A row whose window was read after the wait for the previous kernel, and so cannot be stale.
// `EarlyRow` (early_row.cuh) is the other kind, with the same interface.
struct FoundRow {
  const Row& row;

  DEVICE const Row& find() const { return row; }
  DEVICE void wait(const Score*, int) const {}
  DEVICE bool is_stale() const { return false; }
};

// Chooses a bound from the sample, and filters this block's slice into `candidates`. If they
// overflow the list, this returns false and leaves the list empty.
DEVICE bool collect_candidates(const TopkArguments& arguments, const Sample& sample, Slice slice,
                               int need, Candidates& candidates) {
  count_sample(sample);
  const PendingTile first = slice.fetch(0);  // this load overlaps choosing the bound
  const Bound bound = choose_bound(sample, need, arguments.prefer_large);
  if (threadIdx.x == 0) work().bound = bound;
  clear_bins();
  sync_block();
  const int count = filter(slice, first, candidates.list, arguments.capacity);
  candidates.end = count > arguments.capacity ? 0 : count;
  candidates.pad();
  sync_block();
  return count <= arguments.capacity;
}

// Selects from one row. The caller has called `clear_bins` and `clear_ranking`. Scores are read
// only after `finder.wait()`. If the window turns out to be stale, this writes nothing and returns
// false.
template <typename Finder>
DEVICE bool try_to_select(const TopkArguments& arguments, Finder& finder, Subcluster subcluster) {
  const Row& row = finder.find();
  const RowWriter writer(arguments.to, row.index, row.table_row_or_offset);
  const int rank = subcluster.rank;
  const auto took = [&](Path path) {
    if (arguments.paths && threadIdx.x == 0 && rank == 0) arguments.paths[row.index] = path;
    return true;
  };

  // Phase 1: divide the row among the blocks.
  const Window window = row.window;
  __builtin_assume(__isGlobal(window.scores));  // `row` may have passed through shared memory
  const int column = kAnyArguments ? arguments.keep_first : 0;
  const int forced = kAnyArguments ? column + arguments.keep_last : 0;
  const int need = arguments.k - forced;
  const Slice unforced = unforced_part(window, column, forced);
  const int tiles = unsigned(unforced.end + kTile - 1) / kTile;
  subcluster.size = min(tiles, subcluster.size);
  const bool filtered = DSA_FILTERS && tiles > kRegisterTiles * subcluster.size;
  const Slice slice = !DSA_CLUSTERS ? unforced
                      : DSA_FILTERS
                          ? share_of(unforced, rank, even_share(unforced.end, subcluster.size))
                          : share_of(unforced, rank, kRegisterTiles * kTile);
  finder.wait(slice.scores + first_item(), slice.end + subcluster.size);

  // Phase 2: write what needs no scores, which is a short window or the forced tokens.
  const bool whole = window.length <= arguments.k;
  if (!LIKELY(!whole && forced == 0 && rank < subcluster.size)) {
    if (finder.is_stale()) return false;
    if (rank == 0 && whole) write_whole(window, arguments.k, writer);
    if (rank == 0 && !whole && forced > 0) write_forced(arguments, window, writer);
    if (whole || forced == 0 || need == 0 || rank >= subcluster.size) return took(kWhole);
  }

  // Phase 3: the fast path, which finds the threshold bin and ranks the scores in it.
  const Choice choice{need, column, bool(arguments.prefer_large), arguments.to, row};
  Candidates candidates{computed_once(candidate_list), 0};
  Threshold at;
  if (filtered) {
    const Sample sample(unforced, subcluster.size);
    if (finder.is_stale()) return false;
    const bool fit = collect_candidates(arguments, sample, slice, need, candidates);
    RegisterSelector<1, Candidates> selector(candidates, !fit);
    // fp16 bins are finest near zero, so the histogram counts each score's distance from the bound.
    const float bound = work().bound.with_ties;
    if (LIKELY(selector.select(subcluster, choice, isinf(bound) ? 0 : 0 - bound, at)))
      return took(kFilteredRanked);
  } else if (DSA_FILTERS && kRegisterTiles > 1 && tiles == 1) {
    // A short row in a wide buffer runs the same code as in a narrow one.
    RegisterSelector<1, Slice> selector(unforced, false);
    if (finder.is_stale()) return false;
    Subcluster one_block{1, 0};
    if (LIKELY(selector.select(one_block, choice, 0, at))) return took(kDirectRanked);
  } else {
    RegisterSelector<kRegisterTiles, Slice> selector(slice, false);
    if (finder.is_stale()) return false;
    if (LIKELY(selector.select(subcluster, choice, 0, at))) return took(kDirectRanked);
  }

  // Phase 4: the fallback, by radix passes. They must read the whole row again if the candidates
  // overflowed, or were fewer than k. In that second case the search ended in the last bin, which
  // is below that of -inf.
  const bool bound_failed = filtered && (at.inside >= kOverflow || at.low < -kInfinityKey);
  if (filtered && !bound_failed) {
    // Unless the bound is infinite, the bins were of distances, so start again from all keys that
    // reach the bound.
    if (!isinf(work().bound.with_ties))
      at = {key_of(work().bound.with_ties), kNanKey, kOverflow, need, 0, 0};
    finish_by_radix(subcluster, candidates, at, choice);
    return took(kFilteredRadix);
  }
  if (bound_failed) at = {-kInfinityKey, kNanKey, kOverflow, need, 0, 0};
  finish_by_radix(subcluster, slice, at, choice);
  return took(bound_failed ? kReread : kDirectRadix);
}

DEVICE void select_row(const TopkArguments& arguments, const Row& row, Subcluster subcluster) {
  FoundRow found{row};
  try_to_select(arguments, found, subcluster);
}
