// Finds the few long rows of a skewed batch, which get a launch of their own (topk.cu).
//
// Every block of both launches reads all the lengths and reaches the same decision. So each row is
// selected exactly once, and the decision affects only the time.
#pragma once
#include "common/mapping.cuh"
#include "cluster.cuh"

constexpr int kRowsPerThread = 1024 / kThreads;  // plan.py allows at most 1,024 rows here
// The unit of estimated time: the scores that a block filters in one step.
constexpr int kUnit = 8192;
// A row is long if it has kLongUnits units for each block that it would get in the usual launch,
// and kTimesTheMean times the mean length. Such a row would delay the batch by more than a second
// launch costs. Lower values would use the second launch where it gains nothing.
constexpr int kLongUnits = 4, kTimesTheMean = 4;

struct Launches {
  int usual_cluster_size;  // blocks for each row in the launch for the others
  int clusters;            // of kMaxClusterSize blocks, in the launch for long rows
};

class LongRowFinder {
 public:
  int long_rows;
  int subcluster_size;  // for each long row: a cluster, or a half or a quarter of one

  // Starts the loads, so that they overlap the block's own.
  DEVICE LongRowFinder(const Indices& lengths, int rows, int cols, Launches launches)
      : rows_(rows), cols_(cols), launches_(launches) {
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i)
      lengths_[i] = row_of(i) < rows ? lengths[row_of(i)] : 0;
  }

  // A quick test that needs no `count`, and is false for most rows.
  DEVICE bool may_be_long(int length) const { return min(length, cols_) > min_long_length(); }
  DEVICE bool is_long(int length) const { return min(length, cols_) > threshold_; }

  // Counts the long rows, and returns whether a launch of their own would be faster. The whole
  // block must call this.
  DEVICE bool count() {
    __shared__ int2 of_warps[kWarps];
    int2 own{};  // the sum and the maximum of the lengths, in warp tiles
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const int warp_tiles = min(max(lengths_[i], 0), cols_) / kWarpTile;
      own.x += warp_tiles, own.y = max(own.y, warp_tiles);
    }
    own = {warp_sum(own.x), __reduce_max_sync(kAllLanes, own.y)};
    if (lane_id() == 0) of_warps[warp_id()] = own;
    sync_block();
    own = lane_id() < kWarps ? of_warps[lane_id()] : int2{};
    const int total = warp_sum(own.x), longest = __reduce_max_sync(kAllLanes, own.y);
    if (LIKELY(longest * rows_ <= kTimesTheMean * total || !may_be_long(longest * kWarpTile)))
      return false;

    // Count the long rows, and give each as many blocks as the launch has room for.
    threshold_ = max(min_long_length(), kTimesTheMean * total / rows_ * kWarpTile);
    long_rows = 0;
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) long_rows += __syncthreads_count(is_long(lengths_[i]));
    const int clusters = launches_.clusters, units = longest / (kUnit / kWarpTile);
    subcluster_size = kMaxClusterSize >> (long_rows > clusters) + (long_rows > 2 * clusters);
    // If the long rows fill most of the GPU, the other rows have to wait for them.
    const auto fills_gpu = [&] {
      return 2 * long_rows * subcluster_size > clusters * kMaxClusterSize;
    };
    if (fills_gpu() && subcluster_size == kMaxClusterSize / 2 && units <= 4 * subcluster_size)
      subcluster_size /= 2;
    const int delay = fills_gpu() ? 6 : 2;  // in units
    return long_rows <= 4 * clusters &&
           (units / subcluster_size + delay) * launches_.usual_cluster_size < units;
  }

  // Returns the `index`-th long row, which must exist. The whole block must call this.
  DEVICE int long_row(int index) const {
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
      if (is_long(lengths_[i]) && before == index) found = row_of(i);
    }
    sync_block();
    return found;
  }

 private:
  DEVICE static int row_of(int i) { return i * kThreads + threadIdx.x; }
  DEVICE int min_long_length() const { return kLongUnits * kUnit * launches_.usual_cluster_size; }

  int lengths_[kRowsPerThread], rows_, cols_, threshold_;
  Launches launches_;
};
