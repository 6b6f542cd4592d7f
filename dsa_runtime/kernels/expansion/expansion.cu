// Expands pooled keys into token indices, where the selection was made earlier: on another rank, in
// another layer, or in a recording.
//
// A row's selected keys come before its -1s. So an output column needs only its own entry and the
// previous one to know whether it belongs to a pooled key, to the tail or to the padding.
#define DSA_ANY_ARGUMENTS 1
#include "expansion.cuh"

// A thread takes kEach columns. More would overlap more page look-ups, but leave fewer blocks to
// fill the GPU. launcher.py has the same sizes.
constexpr int kThreads = 256, kEach = 4;

struct ExpansionArguments {
  Expansion expansion;
  const int* entries;  // contiguous [rows, k]
  int k;
  int blocks_per_row;
};

extern "C" __global__ __launch_bounds__(kThreads) void expand_pooled_keys(
    const __grid_constant__ ExpansionArguments arguments) {
  const Expansion& expansion = arguments.expansion;
  const int row = blockIdx.x / arguments.blocks_per_row, k = arguments.k;
  const unsigned first = blockIdx.x % arguments.blocks_per_row * kThreads * kEach + threadIdx.x;
  const unsigned size = expansion.size;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const RowWriter writer(expansion.to, row);
  const int* entries = arguments.entries + 1ll * row * k;
  const Tail tail = expansion.tail_of(row);
  int indices[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int entry = (first + i * kThreads) / size, within = (first + i * kThreads) % size;
    const int own = entry < k ? entries[entry] : -1;
    const int before = entry == 0 ? 0 : entry <= k ? entries[entry - 1] : -1;
    indices[i] = own >= 0 ? own * size + within : before >= 0 ? tail.at(within) : -1;
  }
  writer.map_all(indices);
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (first + i * kThreads < expansion.width) writer[first + i * kThreads] = indices[i];
}
