// A block's fixed shared memory. One struct, so that one base address serves every access.
#pragma once
#include "tile.cuh"

constexpr int kBins = 4096;
constexpr int kBands = 32;  // the search picks a band, then a bin of it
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

struct alignas(16) Workspace {
  int bins[kBins];
  int bands[kBands];
  // The team's bands, then one band's bins: [1] sums the blocks before this one, [0] the others.
  int team_counts[2][kBands + kBandBins];
  Threshold threshold;
  Rival own_rivals[kMostRivals], team_rivals[kMostRivals];
  int own_rival_count, rivals_won_before;
  unsigned rivals_won[kThreads];  // each thread's mask
  int warp_winners[kWarps];
  int warp_marks[2][kWarps];  // two sets take turns, so one barrier a tile is enough
};

__shared__ Workspace work;
