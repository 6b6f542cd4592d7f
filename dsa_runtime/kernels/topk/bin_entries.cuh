// The list of the scores in the threshold bin, and how its best entries are found. Each of a row's
// blocks has the whole list, in an order that depends on timing, and finds the same winners.
#pragma once
#include "workspace.cuh"

// The lanes that share the comparisons of one entry. More lanes make fewer comparisons each, but
// more shuffles.
constexpr int kLanesPerEntry = 2;
// Comparing all pairs is quadratic, so a list that is longer than this is first shortened by a
// histogram. That happens when the k-th best score is far from zero, where fp16 bins are wide.
constexpr int kShortenAbove = 96;

// `count` entries, of which the best `need` win.
struct EntryList {
  BinEntry* entries;
  int count, need;

  // Entries are compared in batches of 32, so this fills the last batch. A barrier must follow.
  DEVICE void pad() const {
    if (threadIdx.x < (-count & 31)) entries[count + threadIdx.x] = BinEntry{1} << 63;
  }
};

// Counts the entries into sub-bins, by the four bits of their fp16 values that the bins leave out.
// Those in a better sub-bin than the `need`-th best entry go to `add_winner`, and those in the same
// sub-bin become the new list. This returns false instead if they are too many to compare.
// `offset` is what the histogram added to each score.
template <typename AddWinner>
DEVICE bool shorten(EntryList& list, float offset, AddWinner add_winner) {
  const auto sub_bin_of = [&](BinEntry entry) -> int {
    const float counted = score_of(entry >> 32) + offset;
    return (round_pair(counted, 0) ^ (counted > 0 ? ~0u : 0)) % kSubBins;  // the best is first
  };
#pragma unroll 1
  for (int i = threadIdx.x; i < list.count; i += kThreads)
    atomicAdd(&work().sub_bins[sub_bin_of(list.entries[i])], 1);
  sync_block();

  const int own = lane_id() < kSubBins ? work().sub_bins[lane_id()] : 0;
  const int through = warp_inclusive_sum(own);
  const int found = __popc(__ballot_sync(kAllLanes, through < list.need));
  const EntryList kept{work().sub_bin_entries, __shfl_sync(kAllLanes, own, found),
                       list.need - __shfl_sync(kAllLanes, through - own, found)};
  if (kept.count > kMaxSubBinEntries) return false;
#pragma unroll 1
  for (int i = threadIdx.x; i < list.count; i += kThreads) {
    const BinEntry entry = list.entries[i];
    if (const int sub_bin = sub_bin_of(entry); sub_bin == found)
      kept.entries[atomicInc(&work().sub_bin_entry_count, kMaxSubBinEntries)] = entry;
    else if (sub_bin < found)
      add_winner(entry);
  }
  kept.pad();
  sync_block();
  list = kept;
  return true;
}

// This takes three instructions, whereas `count += a > b` compiles to five.
DEVICE void count_if_greater(int& count, BinEntry a, BinEntry b) {
  asm("{ .reg .pred p; setp.gt.s64 p, %1, %2; @p add.s32 %0, %0, 1; }"
      : "+r"(count)
      : "l"(a), "l"(b));
}

// Calls add_winner(entry), in one thread, for each entry of a padded list that wins. It returns
// false instead if too many scores are nearly equal. The whole block must call this.
template <typename AddWinner>
DEVICE bool rank_entries(EntryList list, float offset, AddWinner add_winner) {
  if (list.count > kShortenAbove && !shorten(list, offset, add_winner)) return false;
  constexpr int kPerWarp = 32 / kLanesPerEntry;
  const int lane = lane_id();
#pragma unroll 1
  for (int first = warp_id() * kPerWarp; first < list.count; first += kWarps * kPerWarp) {
    const BinEntry entry = list.entries[first + lane / kLanesPerEntry];
    int better = 0;
    __builtin_assume(list.count > 0);  // removes the loop's first test
#pragma unroll 1
    for (int batch = 0; batch < list.count; batch += 32)
#pragma unroll
      for (int i = 0; i < 32; i += 2 * kLanesPerEntry) {
        const BinEntry* pair = &list.entries[batch + i + lane % kLanesPerEntry * 2];
        const longlong2 others = *reinterpret_cast<const longlong2*>(pair);
        count_if_greater(better, others.x, entry), count_if_greater(better, others.y, entry);
      }
#pragma unroll
    for (int distance = 1; distance < kLanesPerEntry; distance *= 2)
      better += __shfl_xor_sync(kAllLanes, better, distance);
    if (better < list.need && lane % kLanesPerEntry == 0) add_winner(entry);
  }
  return true;
}
