// Merges the candidates that the ranks sent into each row's result: the best by (score, position),
// between the forced tokens, in ascending order, and mapped. One block takes one row:
//   1. List the winners (register_select.cuh, or radix_select.cuh as the fallback).
//   2. Sort them by position (position_sort.cuh), unless the concatenated lists were already
//      sorted.
//   3. Map and write the winners and the forced tokens.
//
// (score, position) orders the candidates totally, and a winner's column is the number of winners
// before it. So the order in which threads run cannot change a byte.
//
// Every row is left empty if the headers say that a rank failed, or that the ranks' calls differ.
// Even from a corrupt buffer nothing is read out of bounds: addresses come from this rank's own
// plan alone, and a position outside the row's window becomes -1.
#include "common/header.cuh"
#include "register_select.cuh"
#include "position_sort.cuh"
#include "radix_select.cuh"

struct MergeArguments {
  Destination to;
  const int* received;
  const RowLists* rows;
  ReceivedHeaders headers;
  int k, keep_first, keep_last, prefer_large;
};

// Steps 1 and 2. Leaves the winning positions below `end` in `winners`, in order, and returns their
// number.
DEVICE int merge_lists(const Lists& lists, int need, int end) {
  int total = LIKELY(lists.warp_tiles <= kRegisterTiles) ? select_in_registers(lists, need) : -1;
  const bool in_order = total >= 0 && lists.row.in_order;
  if (!LIKELY(total >= 0)) total = select_by_radix(lists, need);
  __syncthreads();
  return in_order ? total : sort_winners(total, end);
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void merge_candidates(
    const __grid_constant__ MergeArguments arguments) {
  clear_bins();
  clear_bin_entries();
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const RowLists row = arguments.rows[blockIdx.x];
  const RowWriter writer(arguments.to, blockIdx.x);
  const auto [failed, differ] = arguments.headers.check(arguments.received);

  // Positions below `head` and from `tail` on are forced.
  const int length = failed || differ ? 0 : max(row.length, 0);
  const int head = min(arguments.keep_first, length),
            tail = max(length - arguments.keep_last, head);
  int total = min(arguments.k - arguments.keep_first - arguments.keep_last, tail - head);
  const unsigned* answer =
      reinterpret_cast<const unsigned*>(arguments.received) + 4ll * row.first.positions;
  if (total > 0 && row.first.keys) {
    total = merge_lists({arguments.received, row, arguments.k, bool(arguments.prefer_large)}, total,
                        tail);
    answer = winners;
  }

  // Step 3. A thread has kBatch page look-ups in flight, so that k = 2,048 takes one round.
  constexpr int kBatch = 2048 / kThreads;
#pragma unroll 1
  for (int first = threadIdx.x; first < arguments.k; first += kBatch * kThreads) {
    int indices[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned place = first + i * kThreads - head;
      indices[i] = row.count && place < total ? answer[place] : first + i * kThreads + 1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int past = first + i * kThreads - head - total;
      const unsigned position = past < 0 ? indices[i] - 1u : tail + 0u + past;
      indices[i] = position < length ? position : -1;
    }
    writer.map_all(indices);
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i * kThreads < arguments.k) writer[first + i * kThreads] = indices[i];
  }
}
