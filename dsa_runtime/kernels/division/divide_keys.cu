// Divides a batch's keys among the ranks (planning.cuh) in a launch of its own, for calls that
// cannot use score_key_ranges.cu. The first block plans, and the other blocks clear this rank's
// send buffer.
#include "planning.cuh"

extern "C" __global__ __launch_bounds__(kMaxRows) void divide_keys(
    const __grid_constant__ DivisionArguments arguments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x == 0)
    plan_row<kMaxRows>(arguments, read_row(arguments.batch), true);
  else
    clear_send_buffer(arguments, blockIdx.x - 1, gridDim.x - 1);
}
