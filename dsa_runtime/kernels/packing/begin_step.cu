// Runs once before each recorded step. It writes the step's number of rows and its first row in the
// host's ring buffer, which packing.cu reads for every layer. It also writes each row's cache slot,
// token id and position to the ring.
#define DSA_ANY_ARGUMENTS 1
#include "common/mapping.cuh"

struct BeginStepArguments {
  Indices slots, token_ids, positions;
  int* step;   // as packing.cu reads it
  int* facts;  // the ring's [rows, 3]
  long long first;
  int rows;
};

extern "C" __global__ void begin_step(const __grid_constant__ BeginStepArguments arguments) {
  wait_for_previous_kernel();
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row == 0) arguments.step[0] = arguments.rows, arguments.step[1] = arguments.first;
  if (row >= arguments.rows) return;
  int* own = arguments.facts + 3 * (arguments.first + row);
  own[0] = arguments.slots[row], own[1] = arguments.token_ids[row];
  own[2] = arguments.positions[row];
}
