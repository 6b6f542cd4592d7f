// A lower bound on any top-k's time: this kernel reads each row's window once, and selects nothing.
#include "common/device.cuh"

struct FloorArguments {
  const uint4* scores;
  const int* lengths;
  int* out;
  long long row_vectors;
  int scores_per_vector, blocks_per_row;
};

extern "C" __global__ void read_floor(const __grid_constant__ FloorArguments arguments) {
  constexpr int kInFlight = 4;
  const int row = blockIdx.x / arguments.blocks_per_row;
  const int share = blockIdx.x % arguments.blocks_per_row;
  const uint4* scores = arguments.scores + row * arguments.row_vectors;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int vectors = arguments.lengths[row] / arguments.scores_per_vector;
  const int span = kInFlight * blockDim.x;
  unsigned digest = 0;
  for (int i = share * span + threadIdx.x; i < vectors; i += arguments.blocks_per_row * span) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      loaded[j] = scores[min(i + j * int(blockDim.x), vectors - 1)];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      digest += loaded[j].x ^ loaded[j].y ^ loaded[j].z ^ loaded[j].w;
  }
  if (digest == 0x9e3779b1u) arguments.out[row] = 0;  // keeps the loads alive
}
