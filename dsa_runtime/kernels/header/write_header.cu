// Writes the header of a rank that takes every n-th row. The other sharded calls already have a
// kernel that reads every row's length, and write their header there.
#define DSA_ANY_ARGUMENTS 1
#include "common/header.cuh"

struct HeaderArguments {
  Indices lengths, row_starts;
  DigestInputs digest;
  Header* header;
  int rows, columns;  // without `lengths`, a window runs to the last column
};

extern "C" __global__ void write_header(const __grid_constant__ HeaderArguments arguments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  arguments.digest.write_header(arguments.header, arguments.rows, [&](int row) {
    const int start = arguments.row_starts ? arguments.row_starts[row] : 0;
    const int length = arguments.lengths ? arguments.lengths[row] : arguments.columns - start;
    return int2{length, length > 0 ? start : 0};
  });
}
