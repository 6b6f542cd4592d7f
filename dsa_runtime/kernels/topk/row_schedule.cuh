// Divides a batch among a launch's blocks by its rows' lengths, so that the time follows the sum of
// the lengths and not the longest row.
//
// The rows are sorted into classes of length, two for each power of two. One class is chosen as the
// limit for a block, and a longer row is split among 2, 4, 8 or 16 blocks to come within that
// limit. The rows take the launch's blocks in order, from the longest class down. So a row's blocks
// are adjacent, and never straddle two clusters. If the blocks run out, a second launch takes the
// shorter classes.
//
// Every block reads all the lengths and computes the same schedule, with no messages and no global
// memory. So each row is selected exactly once, and the schedule affects only the time.
#pragma once
#include "cluster.cuh"
#include "common/mapping.cuh"

constexpr int kMaxScheduledRows = 1024;  // 32 masks of 32 rows, so that a lane can take each mask
constexpr int kRowsPerThread = kMaxScheduledRows / kThreads;
constexpr int kMaxSplits = 4;  // halvings of a row
static_assert(1 << kMaxSplits == kMaxClusterSize);

// plan.py fills this, and says what each choice trades.
struct Schedule {
  int blocks;       // in the scheduled launch
  int alone;        // the first blocks, each of which starts on a multiprocessor of its own
  int takes_all;    // 0 if it takes only the longest rows, and a second launch the others
  int least_limit;  // a row of up to this length is not split, and goes to any second launch
  int most_shares;  // if not 0, the limit is at least the sum of the lengths divided by this
};

// Class 0 ends at 1,024 scores, and the next ones at 1,536, 2,048, 3,072 and so on. These are a
// float's exponent and the first bit of its mantissa.
constexpr int kFirstClassBits = 2 * (127 + 10);
DEVICE int class_of(int length) {
  return min((__float_as_int(max(length, 1024) - 1) >> 22) + 1 - kFirstClassBits, 31);
}
DEVICE float longest_in(int length_class) {
  return __int_as_float(kFirstClassBits + length_class << 22);
}

// A row's length, good enough for scheduling: of an int64 this reads the low word.
DEVICE int read_length(const Indices& lengths, int row, int cols) {
  return min(load_from_l2(lengths.low_word(row)), cols);
}

// The classes of this thread's rows, a byte for each. A thread without a row must not load: L2
// serves the requests for one line in turn, and those of every warp of the launch would take
// microseconds.
DEVICE unsigned read_classes(const Indices& lengths, int rows, int cols) {
  unsigned classes = 0;
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int row = i * kThreads + threadIdx.x;
    if (row < rows) classes |= class_of(read_length(lengths, row, cols)) << 8 * i;
  }
  return classes;
}

// Bit i of `[m][c]` says whether row 32 m + i is in class c. The padding avoids bank conflicts.
using ClassMasks = unsigned[kMaxScheduledRows / 32][33];

// The whole block must call this, and a barrier must follow.
DEVICE void sort_into_classes(unsigned classes, int rows, ClassMasks& masks) {
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int first = i * kThreads + 32 * warp_id();
    if (first >= rows) break;
    unsigned mask = kAllLanes >> max(first + 32 - rows, 0);
#pragma unroll
    for (int bit = 0; bit < 5; ++bit) {
      const unsigned set = __ballot_sync(kAllLanes, classes >> 8 * i + bit & 1);
      mask &= lane_id() >> bit & 1 ? set : ~set;
    }
    masks[first / 32][lane_id()] = mask;
  }
}

// An item's place among runs that are laid end to end, one for each lane. `through` is the
// inclusive sum of their lengths.
struct Place {
  int lane, offset;

  DEVICE Place(int item, int own_run, int through) {
    const bool before = through <= item;
    lane = __popc(__ballot_sync(kAllLanes, before));
    offset = item - warp_sum(before ? own_run : 0);
  }
};

// What a block does in a scheduled launch.
struct RowTask {
  int row;  // -1 if it has nothing to do
  int blocks, rank;
};

// One whole warp computes the schedule, with a lane for each class from the longest down.
class RowScheduler {
 public:
  // Chooses the lowest limit for which the launch has enough blocks.
  DEVICE RowScheduler(const Schedule& schedule, const ClassMasks& masks, int rows)
      : schedule_(schedule), masks_(masks), used_masks_((rows + 31) / 32) {
    const int lane = lane_id();
#pragma unroll 4
    for (int m = 0; m < used_masks_; ++m) count_ += __popc(masks[m][31 - lane]);

    // Each lane counts the blocks that the rows would take if its class were the limit.
    const int longer = warp_inclusive_sum(count_) - count_;
    int blocks = schedule.takes_all ? rows : longer;
#pragma unroll
    for (int n = 0; n < kMaxSplits; ++n)
      blocks += __shfl_sync(kAllLanes, longer, max(lane - 2 * n, 0)) << n;
    const int limit = longest_in(31 - lane), warp_tiles = limit / kWarpTile;
    const int total = warp_sum(count_ * warp_tiles);
    const bool allowed = blocks <= schedule.blocks && limit >= schedule.least_limit &&
                         (!schedule.most_shares || warp_tiles * schedule.most_shares >= total);
    limit_lane_ = 31 - __clz(__ballot_sync(kAllLanes, allowed) | 1);

    // The launch takes whole classes, from the longest down, for as long as it has blocks.
    const int own_blocks = count_ << splits(lane);
    through_ = warp_inclusive_sum(own_blocks);
    taken_ = through_ <= schedule.blocks && (schedule.takes_all || limit > schedule.least_limit);
    blocks_taken_ = warp_sum(taken_ ? own_blocks : 0);
  }

  // Whether the scheduled launch takes the rows of this length.
  DEVICE bool takes(int length) const {
    return __shfl_sync(kAllLanes, taken_, 31 - class_of(length));
  }

  DEVICE RowTask task_of(int block) const {
    // A block after the first `alone` shares a multiprocessor with one of those, and delays it. So
    // the rows there are split further, as far as idle blocks allow.
    const int lane = lane_id(), alone = schedule_.alone, past = block - alone;
    const bool fits = blocks_taken_ - alone << lane % 8 <= schedule_.blocks - alone;
    const int more =
        __popc(__ballot_sync(kAllLanes, past >= 0 && fits) >> 1 & (1 << kMaxSplits) - 1);
    const int place = alone + (past >> more);
    if (place >= blocks_taken_) return {-1};

    // Find the class at that place, and then the row among those of the class.
    const Place in_class(place, count_ << splits(lane), through_);
    const int n = splits(in_class.lane);
    const unsigned own_mask = lane < used_masks_ ? masks_[lane][31 - in_class.lane] : 0;
    const Place in_mask(in_class.offset >> n, __popc(own_mask),
                        warp_inclusive_sum(__popc(own_mask)));
    const unsigned through = __shfl_sync(kAllLanes, own_mask, in_mask.lane) << 31 - lane;
    const int bit = __popc(__ballot_sync(kAllLanes, __popc(through) <= in_mask.offset));
    const int rank = (in_class.offset & (1 << n) - 1) << more | past & (1 << more) - 1;
    if (rank >= kMaxClusterSize) return {-1};
    return {32 * in_mask.lane + bit, 1 << min(n + more, kMaxSplits), rank};
  }

 private:
  // How many times the rows of a lane's class are halved.
  DEVICE int splits(int lane) const { return min(max(limit_lane_ - lane + 1, 0) / 2, kMaxSplits); }

  const Schedule& schedule_;
  const ClassMasks& masks_;
  int used_masks_, limit_lane_, blocks_taken_;
  // These describe this lane's class: its rows, the blocks that it and all longer classes need, and
  // whether the launch takes it.
  int count_ = 0, through_;
  bool taken_;
};
