// Writes the tokens of each row's selected groups, then its tail, then -1, and maps them on the
// way. A position that the table lacks becomes -1. cache/grouping.py has the same in plain torch.
//
// A row's groups come before its -1s. So a column needs only its own entry and the one before it
// to know whether it lies in a group, in the tail or in the padding.
#define DSA_ANY_ARGUMENTS 1
#include "common/mapping.cuh"

constexpr int kThreads = 256, kEach = 4, kGroup = DSA_TOKENS_PER_KEY;

struct ExpansionArguments {
  Destination to;
  const int* entries;  // contiguous [rows, k]
  Indices tokens;      // each row's length; absent if there is no tail
  int k, width;
  int unseen;  // 1 if a row does not see the group that it finishes
  int most_tokens;
  int blocks_per_row;
};

extern "C" __global__ __launch_bounds__(kThreads) void expand_groups(
    const __grid_constant__ ExpansionArguments arguments) {
  const int row = blockIdx.x / arguments.blocks_per_row, k = arguments.k;
  const int first = blockIdx.x % arguments.blocks_per_row * kThreads * kEach + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const RowWriter writer(arguments.to, row);
  const int* entries = arguments.entries + 1ll * row * k;
  const int tokens = arguments.tokens ? min(arguments.tokens[row], arguments.most_tokens) : 0;
  const int tail = tokens > 0 ? (tokens - arguments.unseen) / kGroup * kGroup : 0;
  int indices[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int column = first + i * kThreads, place = column / kGroup, within = column % kGroup;
    const int own = place < k ? entries[place] : -1;
    const int before = place == 0 ? 0 : place <= k ? entries[place - 1] : -1;
    const bool in_tail = before >= 0 && tail + within < tokens;
    indices[i] = own >= 0 ? unsigned(own) * kGroup + within : in_tail ? tail + within : -1;
  }
  if (arguments.to.has_table()) {
#pragma unroll
    for (int& index : indices)
      index = index >= 0 && index < writer.reach() ? writer.paged(index) : -1;
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (first + i * kThreads < arguments.width) writer[first + i * kThreads] = indices[i];
}
