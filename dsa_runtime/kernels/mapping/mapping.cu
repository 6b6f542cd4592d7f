// Maps positions that are already selected, in place. A position that the table lacks becomes -1.
#define DSA_ANY_ARGUMENTS 1
#include "common/mapping.cuh"

struct MapArguments {
  Destination to;
  int k;
  int blocks_per_row;
};

extern "C" __global__ void map_positions(const __grid_constant__ MapArguments arguments) {
  const int row = blockIdx.x / arguments.blocks_per_row;
  const int column = blockIdx.x % arguments.blocks_per_row * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (column >= arguments.k) return;
  const RowWriter writer(arguments.to, row);
  const int position = writer[column];
  writer[column] = position >= 0 && position < writer.reach() ? writer.map(position) : -1;
}
