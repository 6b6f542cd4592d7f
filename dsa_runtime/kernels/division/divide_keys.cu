// Plans in a launch of its own, where score_pieces.cu cannot be used. The first block plans, and
// the others clear what this rank will send.
#include "planning.cuh"

extern "C" __global__ __launch_bounds__(kMostRows) void divide_keys(
    const __grid_constant__ DivisionArguments arguments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x == 0)
    plan_row<kMostRows>(arguments, read_row(arguments.batch), true);
  else
    clear_part(arguments, blockIdx.x - 1, gridDim.x - 1);
}
