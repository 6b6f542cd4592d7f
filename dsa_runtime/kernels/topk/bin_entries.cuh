// The list of the scores in the threshold bin, and how its best entries are found. Each of a row's
// blocks has the whole list, in an order that depends on timing, and finds the same winners.
#pragma once
#include "workspace.cuh"

constexpr BinEntry kLowestEntry = BinEntry{1} << 63;
// Entries are compared in batches of this many, so a list is padded to a multiple of it.
constexpr int kEntryBatch = 32;
// The lanes that share the comparisons of one entry. More lanes make fewer comparisons each, but
// more shuffles.
constexpr int kLanesPerEntry = 2;
// Comparing all pairs is quadratic, so a longer list than this is first shortened by a histogram.
// Lists are that long when the k-th best score is far from zero, where fp16 bins are wide.
constexpr int kMaxEntriesToCompare = 96;

// How many entries `work.bin_entries` has, and how many of them win.
struct EntryCounts {
  int listed, need;
};

// Counts the entries into sub-bins, by the four bits of their fp16 values that the bins leave out.
// Those in a better sub-bin than the `need`-th best entry go to `add_winner`, and only those in the
// same sub-bin stay in the list. `offset` is what the histogram added to each score.
template <typename AddWinner>
DEVICE EntryCounts shorten_list(EntryCounts counts, float offset, AddWinner add_winner) {
  static_assert(kMaxBinEntries <= kThreads, "a thread for each entry");
  BinEntry entry;
  int sub_bin = kSubBins, place;
  if (threadIdx.x < counts.listed) {
    entry = work.bin_entries[threadIdx.x];
    const float counted = score_of(entry >> 32) + offset;
    sub_bin = (round_pair(counted, 0) ^ (counted > 0 ? ~0u : 0)) % kSubBins;  // the best is first
    place = atomicAdd(&work.sub_bins[sub_bin], 1);
  }
  sync_block();
  const int own = lane_id() < kSubBins ? work.sub_bins[lane_id()] : 0;
  const int through = warp_inclusive_sum(own);
  const int found = __popc(__ballot_sync(kAllLanes, through < counts.need));
  const int kept = __shfl_sync(kAllLanes, own, found);
  if (sub_bin < found) add_winner(entry);
  if (sub_bin == found) work.bin_entries[place] = entry;
  if (threadIdx.x >= kept && threadIdx.x < counts.listed)
    work.bin_entries[threadIdx.x] = kLowestEntry;
  sync_block();
  return {kept, counts.need - __shfl_sync(kAllLanes, through - own, found)};
}

// This takes three instructions, whereas `count += a > b` compiles to five.
DEVICE void count_if_greater(int& count, BinEntry a, BinEntry b) {
  asm("{ .reg .pred p; setp.gt.s64 p, %1, %2; @p add.s32 %0, %0, 1; }"
      : "+r"(count)
      : "l"(a), "l"(b));
}

// Calls add_winner(entry), in one thread, for each of the list's `need` best entries. The whole
// block must call this.
template <typename AddWinner>
DEVICE void rank_list(EntryCounts counts, float offset, AddWinner add_winner) {
  if (counts.listed > kMaxEntriesToCompare) counts = shorten_list(counts, offset, add_winner);
  constexpr int kPerWarp = 32 / kLanesPerEntry;
  const int lane = lane_id();
#pragma unroll 1
  for (int first = warp_id() * kPerWarp; first < counts.listed; first += kWarps * kPerWarp) {
    const BinEntry entry = work.bin_entries[first + lane / kLanesPerEntry];
    int better = 0;
    __builtin_assume(counts.listed > 0);  // removes the loop's first test
#pragma unroll 1
    for (int batch = 0; batch < counts.listed; batch += kEntryBatch)
#pragma unroll
      for (int i = 0; i < kEntryBatch; i += 2 * kLanesPerEntry) {
        const BinEntry* pair = &work.bin_entries[batch + i + lane % kLanesPerEntry * 2];
        const longlong2 others = *reinterpret_cast<const longlong2*>(pair);
        count_if_greater(better, others.x, entry), count_if_greater(better, others.y, entry);
      }
#pragma unroll
    for (int distance = 1; distance < kLanesPerEntry; distance *= 2)
      better += __shfl_xor_sync(kAllLanes, better, distance);
    if (better < counts.need && lane % kLanesPerEntry == 0) add_winner(entry);
  }
}
