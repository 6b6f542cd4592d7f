// Picks out the few long rows of a skewed batch, which a launch of their own takes.
//
// Blocks of both launches count for themselves, and all come to the same verdict. So every row is
// selected exactly once; which launch does it affects time alone.
#pragma once
#include "common/mapping.cuh"
#include "team.cuh"

constexpr int kRowsPerThread = 1024 / kThreads;  // the host allows no more rows than 1,024
constexpr int kUnit = 8192;                      // scores that a block filters in one step
// A long row has this many units for each block that it would otherwise get, and this many times
// the mean length. Then it would keep the batch waiting for longer than a second launch does.
constexpr int kLongUnits = 4, kTimesTheMean = 4;

struct Launches {
  int usual_team;  // blocks for each row in the launch for the others
  int clusters;    // of kLargestTeam blocks, in the launch for long rows
};

class Census {
 public:
  int long_rows;
  int team_size;  // for each long row: a cluster, or a half or a quarter of one

  // Starts the loads, so that they overlap the block's own.
  DEVICE Census(const Indices& lengths, int rows, int cols, Launches launches)
      : rows_(rows), cols_(cols), launches_(launches) {
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i)
      lengths_[i] = row_of(i) < rows ? lengths[row_of(i)] : 0;
  }

  // False for most rows, before anything is counted.
  DEVICE bool may_be_long(int length) const { return min(length, cols_) > least_long(); }
  DEVICE bool is_long(int length) const { return min(length, cols_) > threshold_; }

  // The whole block calls this. It returns whether the long rows get their own launch.
  DEVICE bool count() {
    __shared__ int2 of_warps[kWarps];
    int2 own{};  // the sum and the largest, in strips
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const int strips = min(max(lengths_[i], 0), cols_) / kStrip;
      own.x += strips, own.y = max(own.y, strips);
    }
    own = {warp_sum(own.x), __reduce_max_sync(kAllLanes, own.y)};
    if (lane_id() == 0) of_warps[warp_id()] = own;
    sync_block();
    own = lane_id() < kWarps ? of_warps[lane_id()] : int2{};
    const int total = warp_sum(own.x), longest = __reduce_max_sync(kAllLanes, own.y);
    if (LIKELY(longest * rows_ <= kTimesTheMean * total || !may_be_long(longest * kStrip)))
      return false;

    threshold_ = max(least_long(), kTimesTheMean * total / rows_ * kStrip);
    long_rows = 0;
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) long_rows += __syncthreads_count(is_long(lengths_[i]));
    const int clusters = launches_.clusters, units = longest / (kUnit / kStrip);
    team_size = kLargestTeam >> (long_rows > clusters) + (long_rows > 2 * clusters);
    // If the long rows fill most of the GPU, the others have to wait for them.
    const auto crowd = [&] { return 2 * long_rows * team_size > clusters * kLargestTeam; };
    if (crowd() && team_size == kLargestTeam / 2 && units <= 4 * team_size) team_size /= 2;
    const int delay = crowd() ? 6 : 2;  // in units
    return long_rows <= 4 * clusters && (units / team_size + delay) * launches_.usual_team < units;
  }

  // Long row number `place`, which must exist. The whole block calls this.
  DEVICE int long_row(int place) const {
    __shared__ int warp_longs[32], found;
    unsigned longs[kRowsPerThread];
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      longs[i] = __ballot_sync(kAllLanes, is_long(lengths_[i]));
      if (lane_id() == 0) warp_longs[row_of(i) / 32] = __popc(longs[i]);
    }
    sync_block();
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (!longs[i]) continue;
      const int before = warp_sum(lane_id() < row_of(i) / 32 ? warp_longs[lane_id()] : 0) +
                         __popc(longs[i] & (1u << lane_id()) - 1);
      if (is_long(lengths_[i]) && before == place) found = row_of(i);
    }
    sync_block();
    return found;
  }

 private:
  DEVICE static int row_of(int i) { return i * kThreads + threadIdx.x; }
  DEVICE int least_long() const { return kLongUnits * kUnit * launches_.usual_team; }

  int lengths_[kRowsPerThread], rows_, cols_, threshold_;
  Launches launches_;
};
