// The top-k kernel's static shared memory. It is one struct, so that one base address serves every
// access.
#pragma once
#include "tile.cuh"

// The most tiles that a block selects from without filtering. More tiles spare longer rows the
// sampling, but take more registers.
constexpr int kRegisterTiles = DSA_REGISTER_TILES;
// More bins would leave fewer scores in the threshold bin, but take longer to clear and to scan.
constexpr int kBins = 4096;
// Blocks that share a row search in two levels: first for a coarse bin, with a lane for each, and
// then for a bin within it.
constexpr int kCoarseBins = 32;
constexpr int kBinsPerCoarse = kBins / kCoarseBins;
// A sub-bin is one of the fp16 values in a bin.
constexpr int kSubBins = 65536 / kBins;

// A score in the threshold bin: its key in the high word, and in the low word its index in the
// row's blocks, which breaks ties.
using BinEntry = long long;
// The most scores in the threshold bin that are listed, which is as many as fit the bins' memory.
constexpr int kMaxBinEntries = kBins * sizeof(int) / sizeof(BinEntry);
// The most scores of one sub-bin that are ranked by comparing all pairs. That work is quadratic,
// and past this size radix passes cost less.
constexpr int kMaxSubBinEntries = 384;

// What is known so far about the k-th best score. Counts cover all of the row's blocks, except the
// `..._before` counts, which cover only the blocks before this one.
struct alignas(16) Threshold {
  int low, high;  // its key lies in this range, ends included
  int inside;     // scores in the range
  int need;       // how many of the scores in the range win
  int above_before, inside_before;
};

// The value that a score must reach to pass the filter. `without_ties` is one key above
// `with_ties`, so that a long run of equal scores passes in only a part of the row.
struct alignas(16) Bound {
  float with_ties;  // applies in warp tiles that overlap positions [ties_from, ties_to)
  float without_ties;
  int ties_from, ties_to;
};

constexpr int kMaxClusterSize = 16;
enum Message { kCoarseCounts, kBinCounts, kBinEntries, kMessageKinds };

// A count of scores over all of the row's blocks, and over the blocks before this one.
struct alignas(8) ClusterCount {
  int all, before;
};

// A bin's range of keys, and the count of scores in that bin and in all better bins.
struct alignas(16) BinPrefix {
  int2 keys;
  ClusterCount through;
};

struct alignas(16) Workspace {
  union {
    int bins[kBins];
    BinEntry bin_entries[kMaxBinEntries];  // from all blocks, once the threshold bin is known
  };
  Threshold threshold;
  Bound bound;  // reread for each tile: the filter has no spare registers
  BinEntry sub_bin_entries[kMaxSubBinEntries];
#if DSA_CLUSTERS
  BinPrefix bin_prefixes[kBinsPerCoarse + 1];      // all better coarse bins, then each bin
  int peer_bins[kMaxClusterSize][kBinsPerCoarse];  // each block's prefix sums over those bins
  int peer_coarse_bins[2][kMaxClusterSize][kCoarseBins];  // double-buffered by search
  unsigned long long mailboxes[kMessageKinds];
#endif
  int sub_bins[kSubBins];
  int warp_counts[kWarps];
  unsigned own_entry_count, sub_bin_entry_count, entries_won_before;
  unsigned won[(kRegisterTiles + 1) / 2 * kThreads];  // a `WinnerSet`
  int warp_winners[kWarps];
  int warp_marks[2][kWarps];  // double-buffered, so one barrier a tile is enough
};

__shared__ Workspace workspace;
DEVICE Workspace& work() { return *computed_once(&workspace); }
