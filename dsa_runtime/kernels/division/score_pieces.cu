// Divides a batch's keys among the ranks, and scores this rank's pieces, in one launch.
//
// Every block plans for itself, into its shared memory, from where the scorer takes its lengths
// and table rows. The first block also writes the plan out, for the kernels that follow.
#include "planning.cuh"
#include "scoring/block.cuh"

static_assert(kMostRows <= kThreads, "a thread for each row");

struct ScorePiecesArguments {
  ScoringArguments scoring;
  DivisionArguments division;
};

extern "C" __global__ __launch_bounds__(kThreads, 1) void score_pieces(
    const __grid_constant__ ScorePiecesArguments arguments) {
  __shared__ int2 windows[kMostRows];  // each piece's tokens and entry
  open_block(arguments.scoring);
  wait_for_previous_kernel();

  const PlannedRow row = read_row(arguments.division.batch);
  clear_part(arguments.division, blockIdx.x, gridDim.x);
  const RowPiece piece = plan_row<kThreads>(arguments.division, row, blockIdx.x == 0);
  if (threadIdx.x < kMostRows) windows[threadIdx.x] = {piece.tokens, piece.entry};
  __syncthreads();

  ScoringCall call = arguments.scoring.call;
  call.lengths = {reinterpret_cast<const char*>(&windows[0].x), sizeof(int2), false};
  call.table_rows = {reinterpret_cast<const char*>(&windows[0].y), sizeof(int2), false};
  // select_pieces.cu reads the plan as soon as it starts.
  score_block(arguments.scoring, call, [] {
    if (blockIdx.x == 0) __threadfence();
    let_next_kernel_start();
  });
}
