// Exact top-k of one row's window, in ascending position order. docs/algorithm.md has the long
// form.
//
// The row's own length decides how many of its team's blocks work, and how:
//   1. Hold the scores in registers: the row itself if it fits, otherwise the candidates that pass
//      a sampled bound (filter.cuh).
//   2. Count them into bins, and find the bin of the k-th (held.cuh).
//   3. Settle that bin by (score, position), and write the winners in order (winners.cuh).
//
// (score, position) orders a row totally, so the k best are one definite set. Atomics only add up
// counts or fill lists that are then ranked, and scans decide the output's order, so timing cannot
// change a byte. When the sample misleads, step 2 sees it, and step 3 runs on the row itself.
#pragma once
#include "census.cuh"
#include "common/chunk.cuh"
#include "filter.cuh"
#include "held.cuh"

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

extern __shared__ __align__(16) Candidate candidate_list[];

struct Window {
  const Score* scores;  // the first one
  int first;            // its position: 0 unless the window starts before the row
  int length;           // may be negative
};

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

// What a call's index tensors hold for one row.
struct RowEntries {
  int length, start;
  unsigned own;
};

// The window is cut to what lies in the row, and to what its page table covers.
DEVICE Row row_from(const TopkArguments& arguments, const Score* scores, int index,
                    RowEntries entries) {
  Window window{scores, 0, min(entries.length, arguments.cols)};
  if (arguments.row_starts) {
    const int start = max(entries.start, -0x7fffffff);
    const int column = min(max(start, 0), arguments.cols), first = max(-start, 0);
    window = {scores + column, first, min(max(entries.length, 0) - first, arguments.cols - column)};
  }
  const RowWriter writer(arguments.to, index, entries.own);
  if (arguments.to.has_table()) window.length = min(window.length, writer.reach() - window.first);
  return {index, entries.own, window};
}

DEVICE Row find_row(const TopkArguments& arguments, const Score* scores, int index) {
  const RowEntries entries{arguments.lengths ? arguments.lengths[index] : 0x7fffffff,
                           arguments.row_starts ? arguments.row_starts[index] : 0,
                           RowWriter(arguments.to, index).own};
  return row_from(arguments, scores, index, entries);
}

// A row that was found after the wait for the previous kernel. early.cuh has the other kind.
struct FoundRow {
  Row row;

  DEVICE Row find() const { return row; }
  DEVICE void wait(const Score*, int) const {}
  DEVICE bool is_stale() const { return false; }
};

// Filters a block's slice of a row into `candidates`. Returns false, and none, if they overflow.
DEVICE bool hold_candidates(const TopkArguments& arguments, const Sample& sample, Slice slice,
                            int need, Candidates& candidates) {
  count_sample(sample);
  const PendingTile first = slice.fetch(0);  // arrives while the bound is chosen
  const Bound bound = choose_bound(sample, need, arguments.prefer_large);
  if (threadIdx.x == 0) work.bound = bound;
  clear_bins();
  sync_block();
  const int count = filter(slice, first, candidates.list, arguments.capacity);
  candidates.end = count > arguments.capacity ? 0 : count;
  candidates.pad();
  sync_block();
  return count <= arguments.capacity;
}

// The bins and the rivals must be clear. Scores are read only after `finder.wait()`. Returns false,
// having written nothing, if the row turns out to be stale.
template <typename Finder>
DEVICE bool try_to_select(const TopkArguments& arguments, Finder& finder, Team team) {
  const Row row = finder.find();
  const RowWriter writer(arguments.to, row.index, row.own);
  const int rank = team.rank;
  const auto took = [&](Path path) {
    if (arguments.paths && threadIdx.x == 0 && rank == 0) arguments.paths[row.index] = path;
    return true;
  };

  // Divide the row.
  const Window window = row.window;
  const int column = kAnyArguments ? arguments.keep_first : 0;
  const int forced = kAnyArguments ? column + arguments.keep_last : 0;
  const int need = arguments.k - forced;
  const Slice open = open_part(window, column, forced);
  const int tiles = unsigned(open.end + kTile - 1) / kTile;
  team.size = min(tiles, team.size);
  const bool filtered = DSA_FILTERS && tiles > kHeldTiles * team.size;
  const Slice slice = !DSA_CLUSTERS ? open
                      : DSA_FILTERS ? share_of(open, rank, even_share(open.end, team.size))
                                    : share_of(open, rank, kHeldTiles * kTile);
  finder.wait(slice.scores + first_slot(), slice.end + team.size);

  // What needs no scores.
  const bool whole = window.length <= arguments.k;
  if (!LIKELY(!whole && forced == 0 && rank < team.size)) {
    if (finder.is_stale()) return false;
    if (rank == 0 && whole) write_whole(window, arguments.k, writer);
    if (rank == 0 && !whole && forced > 0) write_forced(arguments, window, writer);
    if (whole || forced == 0 || need == 0 || rank >= team.size) return took(kWhole);
  }

  const Choice choice{need, column, bool(arguments.prefer_large), writer};
  Candidates candidates{candidate_list, 0};
  Threshold at;
  if (filtered) {
    const Sample sample(open, team.size);
    if (finder.is_stale()) return false;
    const bool fit = hold_candidates(arguments, sample, slice, need, candidates);
    Held<1, Candidates> held(candidates, !fit);
    // Bins are finest near zero, so count from the bound.
    const float bound = work.bound.with_ties;
    if (LIKELY(held.select(team, choice, isinf(bound) ? 0 : 0 - bound, at)))
      return took(kFilteredRanked);
  } else {
    Held<kHeldTiles, Slice> held(slice, false);
    if (finder.is_stale()) return false;
    if (LIKELY(held.select(team, choice, 0, at))) return took(kHeldRanked);
  }

  // Too few candidates end the search in the last bin, which is below that of -inf.
  const bool misled = filtered && (at.inside >= kOverflow || at.low < -kInfinityKey);
  if (filtered && !misled) {
    // The bins counted distances from the bound, unless that is infinite.
    if (!isinf(work.bound.with_ties))
      at = {key_of(work.bound.with_ties), kNanKey, kOverflow, need, 0, 0};
    finish_by_radix(team, candidates, at, choice);
    return took(kFilteredRadix);
  }
  if (misled) at = {-kInfinityKey, kNanKey, kOverflow, need, 0, 0};
  finish_by_radix(team, slice, at, choice);
  return took(misled ? kReread : kHeldRadix);
}

DEVICE void select_row(const TopkArguments& arguments, Row row, Team team) {
  FoundRow found{row};
  try_to_select(arguments, found, team);
}
