// Maps positions that are already selected to cache slots, or adds offsets to them. It works in
// place, or copies from another tensor, or reads the rows that the ranks gathered and puts them
// back in the batch's order. A position past the end of the page table becomes -1.
#include "common/header.cuh"

// A thread takes kEach columns, whose page look-ups overlap, so that one block takes a row of
// 2,048. launcher.py has the same sizes.
constexpr int kThreads = 256, kEach = 8;

struct MapArguments {
  Destination to;
  ReceivedRows received;  // with a null source to read the destination
  int k;
  int blocks_per_row;
};

extern "C" __global__ __launch_bounds__(kThreads) void map_positions(
    const __grid_constant__ MapArguments arguments) {
  const int row = blockIdx.x / arguments.blocks_per_row;
  const int first = blockIdx.x % arguments.blocks_per_row * kThreads * kEach + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const RowWriter writer(arguments.to, row);
  const ReceivedRows& received = arguments.received;
  const int* from = received.source ? received.row(row, arguments.k) : &writer[0];
  const long long step = kAnyArguments && !received.source ? arguments.to.column_stride : 1;
  int indices[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int column = first + i * kThreads;
    indices[i] = column < arguments.k ? __ldcs(from + column * step) : -1;
  }
  if (received.differ())
#pragma unroll
    for (int i = 0; i < kEach; ++i) indices[i] = -1;
  if (arguments.to.has_table() || arguments.to.offsets) writer.map_all(indices);
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (first + i * kThreads < arguments.k) writer[first + i * kThreads] = indices[i];
}
