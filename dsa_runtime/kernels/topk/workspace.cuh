// A block's fixed shared memory. One struct, so that one base address serves every access.
#pragma once
#include "tile.cuh"

constexpr int kHeldTiles = DSA_HELD_TILES;  // the most that a block selects from without filtering
constexpr int kBins = 4096;
constexpr int kBands = 32;  // a team picks a band, then a bin of it
constexpr int kBandBins = kBins / kBands;

// The most scores in the threshold's bin that are ranked against each other. That work grows with
// the square; past this, radix passes cost less.
constexpr int kMostRivals = 384;

// A score of the threshold's bin: its key above its place in the team, which breaks ties.
using Rival = long long;

// What is known of the k-th best score. Counts cover the whole team; `..._before` counts cover
// the blocks before this one.
struct alignas(16) Threshold {
  int low, high;  // its key lies in this range, ends included
  int inside;     // scores in the range
  int need;       // how many of those win
  int above_before, inside_before;
};

// What a score must reach to pass the filter. The two differ by one key, to cut a plateau.
struct alignas(16) Bound {
  float with_ties;  // in strips that touch positions from `ties_from` up to `ties_to`
  float without_ties;
  int ties_from, ties_to;
};

constexpr int kLargestTeam = 16;
enum Message { kBandCounts, kBinCounts, kRivals, kMessageKinds };

// Scores in the whole team, and in its blocks before this one.
struct alignas(8) Tally {
  int all, before;
};

// A bin's range of keys, and the scores in it and in all better bins.
struct alignas(16) Step {
  int2 keys;
  Tally through;
};

struct alignas(16) Workspace {
  int bins[kBins];
  Threshold threshold;
  Bound bound;                // read for each tile, since the filter has no registers to spare
  Rival rivals[kMostRivals];  // the whole team's, padded with the lowest there is
#if DSA_CLUSTERS
  Step steps[kBandBins + 1];                // the better bands, and then each bin of the k-th's
  int team_bins[kLargestTeam][kBandBins];   // each block's running counts over that band
  int team_bands[2][kLargestTeam][kBands];  // rounds take turns
  unsigned long long mailboxes[kMessageKinds];
#endif
  int warp_counts[kWarps];
  unsigned own_rival_count, rivals_won_before;
  unsigned rivals_won[kHeldTiles * kThreads];  // each thread's mask, for each tile
  int warp_winners[kHeldTiles * kWarps];
  int warp_marks[2][kWarps];  // two sets take turns, so one barrier a tile is enough
};

__shared__ Workspace work;
