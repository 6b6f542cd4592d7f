// The fast path, for scores that fit the blocks' registers: build the histogram, find the threshold
// bin, and rank the scores in that bin.
#pragma once
#include "winners.cuh"

// A block whose candidates overflowed adds this to its best bin, which tells all blocks of the row.
// It is more than any row's number of scores.
constexpr int kOverflow = 1 << 25;

// Selects from a block's `source`, a Slice or Candidates of at most kTiles tiles.
template <int kTiles, typename Source>
class RegisterSelector {
  // kAhead tiles have their loads in flight at once. More would hide more latency, but they may
  // take only half of a thread's registers, which is kRoom tiles.
  static constexpr int kRoom = 2048 / (DSA_BLOCKS_PER_SM * kThreads);
  static constexpr int kAhead = kTiles < kRoom ? kTiles : kRoom;
  // If the registers cannot hold both the exact and the rounded scores, a single tile is kept
  // exact, and several tiles are kept rounded. In that last case the few scores of the threshold
  // bin are read from memory again.
  static constexpr bool kKeepsScoresAlone = !DSA_FILTERS && kTiles == 1 && kRoom == 1;
  static constexpr bool kKeepsScores =
      kKeepsScoresAlone || !Source::kInSharedMemory && kTiles < kRoom;
  // A row that is found early is selected in a loop. The compiler takes a register that is set only
  // on some paths to be live throughout that loop, and would then spill.
  static constexpr bool kSetsUnusedTiles = DSA_FINDS_EARLY && DSA_FILTERS;

 public:
  // Whether an exact score must be read from global memory again.
  static constexpr bool kRereadsScores = !kKeepsScores && !Source::kInSharedMemory;

  // Starts the loads.
  DEVICE RegisterSelector(Source source, bool overflowed)
      : source_(source), overflowed_(overflowed) {
#pragma unroll
    for (int t = 0; t < kAhead; ++t) {
      if (!kSetsUnusedTiles && t > 0 && t * kTile >= end()) break;
      pending_[t] = source_.fetch(t * kTile);
    }
  }

  DEVICE int end() const { return source_.end; }
  DEVICE int position(int item) const { return source_.position(item); }
  DEVICE float score(int item) const { return source_.score(item); }
  DEVICE float score(int tile, int bit) const {
    return kKeepsScores ? pending_[tile % kAhead].widened().at_bit(bit)
                        : score(tile * kTile + item_of_bit(bit));
  }

  // Selects by a histogram of the scores plus `offset`. If ranking cannot settle the threshold bin,
  // this writes nothing and returns false, and the caller must run radix passes from `at`.
  DEVICE bool select(Subcluster& subcluster, const Choice& choice, float offset, Threshold& at) {
    if (overflowed_ && threadIdx.x == 0) work().bins[bin_at(0)] = kOverflow;
    // Padding will be counted as -inf, so subtract it from that bin.
    if (threadIdx.x == kThreads - 1) atomicSub(&work().bins[kMinusInfinityBin], source_.padding());
    RoundedTile rounded[kTiles];
    if (kSetsUnusedTiles) {
#pragma unroll
      for (RoundedTile& each : rounded) each = {};
    }
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      if (t * kTile + warp_tile_start() >= end()) break;
      rounded[t] = RoundedTile(pending_[t % kAhead].widened(), offset);
      if (t + kAhead < kTiles) pending_[t % kAhead] = source_.fetch((t + kAhead) * kTile);
      count_tile(rounded[t]);
    }
    at = find_threshold(subcluster, choice.need, ValueBins{});
    let_next_kernel_start();

    // Ranking needs a small bin. It also cannot take the bins of infinities, NaN or zero, because a
    // rounded tile cannot tell padding from -inf, or the two bins next to zero from each other.
    const bool finite = at.low > -kInfinityKey && at.high < kInfinityKey;
    if (!LIKELY(at.inside <= kMaxBinEntries && finite && at.low != 0 && at.high != -1))
      return false;
    if constexpr (kKeepsScoresAlone) {
      const Tile tiles[] = {pending_[0].widened()};
      return finish_by_ranking(subcluster, *this, tiles, offset, at, choice);
    } else {
      return finish_by_ranking(subcluster, *this, rounded, offset, at, choice);
    }
  }

 private:
  Source source_;
  bool overflowed_;
  decltype(source_.fetch(0)) pending_[kAhead];
};
