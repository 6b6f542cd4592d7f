// Compacts a batch's scores by laying the rows end to end at their real lengths, and cuts the rows
// into the fewest chunks that fit the scratch buffer (common/chunk.cuh). It runs as one block.
#include "common/scan.cuh"
#include "scoring/scoring.cuh"

// A thread takes kRowsEach rows in each round, so that their loads overlap and few rounds are
// needed.
constexpr int kMaxThreads = 1024, kRowsEach = 4;

struct PlannerArguments {
  ScoringCall call;
  long long room;  // the scratch buffer's size in scores, which is at least the widest row
};

// A 32-way search for the last row in [low, high] that starts no later than `limit`. Row `low` must
// be such a row. One whole warp calls this.
DEVICE int last_within(const long long* starts, int low, int high, long long limit) {
  while (low < high) {
    const int step = (high - low + 31) / 32;
    const long long row = low + step * (lane_id() + 1ll);
    low += step * __popc(__ballot_sync(kAllLanes, row <= high && starts[row] <= limit));
    high = min(high - low, step - 1) + low;
  }
  return low;
}

extern "C" __global__ __launch_bounds__(kMaxThreads) void plan_chunks(
    const __grid_constant__ PlannerArguments arguments) {
  __shared__ int warp_pages[kMaxThreads / 32];
  const ScoringCall& call = arguments.call;
  const auto [plan, starts] = call.compaction;
  let_next_kernel_start();
  wait_for_previous_kernel();

  // Phase 1: a prefix sum over the rows' pages gives each row's start.
  long long total = 0;
  for (long long first = 0; first < call.rows; first += blockDim.x * kRowsEach) {
    const long long row = first + threadIdx.x * kRowsEach;
    int pages[kRowsEach], own = 0;
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const int found = call.row(min(row + i, call.rows - 1ll)).pages;
      own += pages[i] = row + i < call.rows ? found : 0;
    }
    const Scanned round = scan_block(own, warp_pages);
    long long before = total + round.before;
    total += round.total;
#pragma unroll
    for (int i = 0; i < kRowsEach; before += pages[i++])
      if (row + i < call.rows) starts[row + i] = before * kPageTokens;
    __syncthreads();
  }

  // Phase 2: one warp fills each chunk with as many rows as fit.
  if (warp_id() > 0) return;
  starts[call.rows] = total * kPageTokens;
  int* firsts = plan->firsts;
  int chunks = 0;
  for (long long start = 0, first = 0; first < call.rows;) {
    const long long limit = start + arguments.room;
    first = total * kPageTokens <= limit ? call.rows : last_within(starts, first, call.rows, limit);
    if (first < call.rows) start = starts[first];
    firsts[++chunks] = first;
  }
  *plan = {chunks, 0, 0, {0}};
}
