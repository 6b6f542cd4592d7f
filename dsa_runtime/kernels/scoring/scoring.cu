// Indexer scores on Hopper's FP8 tensor cores, for prefill and decode alike. block.cuh describes
// the algorithm, and pipeline.cuh says why a score's bits do not depend on the batch.
#include "block.cuh"

extern "C" __global__ __launch_bounds__(kThreads, 1) void score_pages(
    const __grid_constant__ ScoringArguments arguments) {
  open_block(arguments);
  wait_for_previous_kernel();
  let_next_kernel_start();
  score_block(arguments, arguments.call, [] {});
}
