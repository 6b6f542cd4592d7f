// For choosing candidate blocks: writes the best score in each block of kBlockKeys keys, and each
// row's number of blocks. A NaN counts as the best score.
//
// A row's last block is always chosen, so it does not matter what the scores past the row's length
// hold.
#include "windows.cuh"

constexpr int kThreads = 256;

struct MaximaArguments {
  BlockWindows windows;
  const float* scores;  // rows of whole pages
  float* maxima;
  int* counts;
  long long scores_stride, maxima_stride;  // in entries
  int parts;                               // thread blocks for each row
};

struct alignas(kBlockKeys < 4 ? 4 * kBlockKeys : 16) BlockScores {
  float each[kBlockKeys];
};

extern "C" __global__ __launch_bounds__(kThreads) void block_maxima(
    const __grid_constant__ MaximaArguments arguments) {
  const int row = blockIdx.x / arguments.parts;
  const int first = blockIdx.x % arguments.parts * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int count = blocks_for(arguments.windows.length(row));
  if (first == 0) arguments.counts[row] = count;
  const auto* blocks =
      reinterpret_cast<const BlockScores*>(arguments.scores + row * arguments.scores_stride);
  float* maxima = arguments.maxima + row * arguments.maxima_stride;
  for (int block = first; block < count; block += arguments.parts * kThreads) {
    const BlockScores scores = blocks[block];
    float best = scores.each[0];
#pragma unroll
    for (int i = 1; i < kBlockKeys; ++i) best = max_or_nan(best, scores.each[i]);
    maxima[block] = best;
  }
}
