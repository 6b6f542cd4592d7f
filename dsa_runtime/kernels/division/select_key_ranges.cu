// Selects the top k of each of this rank's key ranges (topk/row.cuh), and writes them straight into
// the send buffer.
//
// The host cannot know which rows have a key range here, or how long those are. So every block
// computes the same schedule: it gives each range a subcluster of 1, 2, 4, 8 or 16 blocks according
// to its length, lays the subclusters end to end with the largest first, and finds its own place
// among them. If there are more single-block ranges than blocks, the blocks take them in several
// rounds.
#include "common/scan.cuh"
#include "key_range.cuh"

struct CandidateTarget {
  const float* scores;  // indexed by position in the whole row
  int *positions, *keys;
};
__shared__ CandidateTarget target;

// Receives each position that the top-k writes. If the row is divided among ranks, this also writes
// the position's score as a key, for the merge.
struct CandidateEntry {
  const struct RowWriter& unused;
  int column;

  DEVICE void operator=(int position) const {
    const CandidateTarget to = target;
    to.positions[column] = position + 1;
    if (to.keys && position >= 0) to.keys[column] = candidate_key(__ldg(to.scores + position));
  }
};
#define DSA_ENTRY CandidateEntry
#include "topk/row.cuh"

constexpr int kMaxRows = DSA_MAX_ROWS;
static_assert(kMaxRows <= kThreads, "a thread for each row");
// A range gets at most one block for this many scores. Rounding down to a power of two then leaves
// no block more than one tile. More blocks would add messages and save no loads.
constexpr int kMinScoresPerBlock = kTile / 2;

struct SelectRangesArguments {
  TopkArguments topk;
  const KeyRange* key_ranges;
  int* part;
};

// Reads from L2, because the kernel that wrote the plan may still be running.
DEVICE KeyRange read_key_range(const SelectRangesArguments& arguments, int row) {
  const int4* words = reinterpret_cast<const int4*>(arguments.key_ranges + row);
  const int4 a = __ldcg(words), b = __ldcg(words + 1);
  return {a.x, a.y, a.z, a.w, b.x, b.y, {b.z, b.w}};
}

// One word counts the subclusters of every size, so that one scan serves them all. The count of
// those with 2^n blocks starts at this bit, and has room for 255 blocks in all.
DEVICE int count_bit(int n) { return n * (17 - n) / 2 + (n > 0) * 2; }
DEVICE int count_of(unsigned counts, int n) {
  return counts >> count_bit(n) & (1 << count_bit(n + 1) - count_bit(n)) - 1;
}

// What a block does next.
struct Task {
  Window window;
  int subcluster_size, rank;
};
__shared__ Task task;
__shared__ short later_rows[kMaxRows];  // by round

// Makes a key range the block's next task. One thread calls this, and a barrier must follow.
DEVICE void take_key_range(const SelectRangesArguments& arguments, int row, KeyRange range,
                           int subcluster_size, int rank) {
  const Score* scores = arguments.topk.scores + row * arguments.topk.row_stride;
  target = {reinterpret_cast<const float*>(scores) - range.start,
            arguments.part + 4ll * range.place.positions,
            range.place.keys ? arguments.part + 4ll * range.place.keys : nullptr};
  task = {{scores + range.skip, range.start + range.skip, range.count}, subcluster_size, rank};
}

// Computes the schedule; each thread passes one row's key range. This takes the block's first
// range, lists its later ones, and returns the total number of blocks in all subclusters.
DEVICE int form_subclusters(const SelectRangesArguments& arguments, KeyRange range) {
  __shared__ unsigned warp_shares[32], warp_subclusters[32];
  __shared__ int blocks;
  const unsigned shares = (range.count + kMinScoresPerBlock - 1u) / kMinScoresPerBlock;
  const unsigned total = DSA_CLUSTERS ? sum_block(shares, warp_shares) : 0;
  const unsigned due = total > gridDim.x ? __fdividef(shares * gridDim.x, total + 1) : shares;
  const int n = 31 - __clz(min(max(due, 1u), unsigned(cluster_size())));
  const Scanned subclusters = scan_block(shares ? 1u << count_bit(n) : 0, warp_subclusters);
  if (shares || threadIdx.x == 0) {
    int start = count_of(subclusters.before, n) << n, all = 0, round = 0;
#pragma unroll
    for (int size = 0; size <= 4; ++size) {
      all += count_of(subclusters.total, size) << size;
      if (size > n) start += count_of(subclusters.total, size) << size;
    }
    if (threadIdx.x == 0) blocks = all;
#pragma unroll 1
    for (; start >= gridDim.x; start -= gridDim.x) ++round;
    if (const unsigned rank = blockIdx.x - start; shares && rank < 1 << n) {
      if (round)
        later_rows[round] = threadIdx.x;
      else
        take_key_range(arguments, threadIdx.x, range, 1 << n, rank);
    }
  }
  sync_block();
  return blocks;
}

// The plan is read before the wait for the previous kernel. That is safe because the scorer lets
// this kernel start only after it has written the plan, or has waited for the kernel that did.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    select_key_ranges(const __grid_constant__ SelectRangesArguments arguments) {
  const KeyRange range =
      threadIdx.x < arguments.topk.rows ? read_key_range(arguments, threadIdx.x) : KeyRange{};
  open_mailboxes();
  clear_bins();
  clear_ranking();
  int left = form_subclusters(arguments, range) - blockIdx.x;
  wait_for_mailboxes();
  wait_for_previous_kernel();
#pragma unroll 1
  for (int round = 1; left > 0; ++round) {
    select_row(arguments.topk, {0, 0, task.window}, {task.subcluster_size, task.rank});
    if (LIKELY((left -= gridDim.x) <= 0)) return;
    sync_block();
    clear_bins();
    clear_ranking();
    if (threadIdx.x == 0)
      take_key_range(arguments, later_rows[round], read_key_range(arguments, later_rows[round]), 1,
                     0);
    sync_block();
  }
}
