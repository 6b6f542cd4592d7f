// Divides a batch's keys among the ranks (planning.cuh), and scores this rank's key ranges with the
// Hopper scorer, in one launch.
//
// Every block computes the plan for itself, into its shared memory, from which the scorer then
// reads its lengths and table rows. The first block also writes the plan to global memory, for the
// kernels that follow.
#include "planning.cuh"
#include "scoring/block.cuh"

static_assert(kMaxRows <= kThreads, "a thread for each row");

struct ScoreRangesArguments {
  ScoringArguments scoring;
  DivisionArguments division;
};

extern "C" __global__ __launch_bounds__(kThreads, 1) void score_key_ranges(
    const __grid_constant__ ScoreRangesArguments arguments) {
  __shared__ int2 windows[kMaxRows];  // each key range's `tokens` and `entry`
  open_block(arguments.scoring);
  wait_for_previous_kernel();

  const PlannedRow row = read_row(arguments.division.batch);
  clear_send_buffer(arguments.division, blockIdx.x, gridDim.x);
  const KeyRange range = plan_row<kThreads>(arguments.division, row, blockIdx.x == 0);
  if (threadIdx.x < kMaxRows) windows[threadIdx.x] = {range.tokens, range.entry};
  __syncthreads();

  ScoringCall call = arguments.scoring.call;
  call.lengths = {reinterpret_cast<const char*>(&windows[0].x), sizeof(int2), false};
  call.table_rows = {reinterpret_cast<const char*>(&windows[0].y), sizeof(int2), false};
  // select_key_ranges.cu reads the plan as soon as it starts, so it may start only after a fence.
  score_block(arguments.scoring, call, [] {
    if (blockIdx.x == 0) __threadfence();
    let_next_kernel_start();
  });
}
