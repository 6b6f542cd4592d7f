// Selects among scores that a team holds in registers: counts them, finds the bin of the k-th, and
// settles that bin by ranking.
#pragma once
#include "winners.cuh"

// Added to the best bin by a block whose candidates overflowed: more than any row's scores.
constexpr int kOverflow = 1 << 25;

// A block's `source`, of at most kTiles tiles.
template <int kTiles, typename Source>
class Held {
 public:
  // Starts the loads.
  DEVICE Held(Source source, bool overflowed) : source_(source), overflowed_(overflowed) {
#pragma unroll
    for (int t = 0; t < kAhead; ++t) {
      if (t > 0 && t * kTile >= end()) break;
      pending_[t] = source_.fetch(t * kTile);
    }
  }

  DEVICE int end() const { return source_.end; }
  DEVICE int position(int slot) const { return source_.position(slot); }
  DEVICE float score(int tile, int bit) const {
    return kKeepsScores ? pending_[tile % kAhead].widened().at_bit(bit)
                        : source_.score(tile * kTile + slot_of_bit(bit));
  }

  // Counts the scores plus `offset`. Returns false if radix passes have to settle bin `at`.
  DEVICE bool select(Team& team, const Choice& choice, float offset, Threshold& at) {
    if (overflowed_ && threadIdx.x == 0) work.bins[bin_at(0)] = kOverflow;
    // Padding will be counted as -inf.
    if (threadIdx.x == kThreads - 1) atomicSub(&work.bins[kMinusInfinityBin], source_.padding());
    RoundedTile rounded[kTiles];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      if (t * kTile + strip_start() >= end()) break;
      rounded[t] = RoundedTile(pending_[t % kAhead].widened(), offset);
      if (t + kAhead < kTiles) pending_[t % kAhead] = source_.fetch((t + kAhead) * kTile);
      count_tile(rounded[t]);
    }
    at = find_threshold(team, choice.need, ValueBins{});
    let_next_kernel_start();

    // Rounded tiles cannot tell padding from -inf, nor the two bins at zero apart.
    const bool finite = at.low > -kInfinityKey && at.high < kInfinityKey;
    if (!LIKELY(at.inside <= kMostRivals && finite && at.low != 0 && at.high != -1)) return false;
    if constexpr (kKeepsScoresAlone) {
      const Tile tiles[] = {pending_[0].widened()};
      finish_by_ranking(team, *this, tiles, at, choice);
    } else {
      finish_by_ranking(team, *this, rounded, at, choice);
    }
    return true;
  }

 private:
  // Tiles whose loads are in flight at once: they may take half of a thread's registers.
  static constexpr int kRoom = 2048 / (DSA_BLOCKS_PER_SM * kThreads);
  static constexpr int kAhead = kTiles < kRoom ? kTiles : kRoom;
  // With no room for both, a single tile is kept as it is, and several are kept rounded. Then the
  // few scores of the k-th's bin are read again.
  static constexpr bool kKeepsScoresAlone = !DSA_FILTERS && kTiles == 1 && kRoom == 1;
  static constexpr bool kKeepsScores =
      kKeepsScoresAlone || !Source::kInSharedMemory && kTiles < kRoom;

  Source source_;
  bool overflowed_;
  decltype(source_.fetch(0)) pending_[kAhead];
};
