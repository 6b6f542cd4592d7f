// Makes each row's result from the candidates that the ranks sent: the best by (score, position),
// between the forced tokens, in ascending order, and mapped. A block takes a row:
//   1. Count the keys into bins, until few share the bin of the last winner (cutoff.cuh).
//   2. List the candidates that reach that bin, and rank the bin's against each other.
//   3. Number the winners by position (numbering.cuh), and write them.
//
// (score, position) orders the candidates totally, and a winner's column is the number of winners
// before it. So neither the order of the lists nor that of the threads can change a byte.
//
// If the ranks' lengths differ by mistake, the buffer may hold anything. Addresses come from this
// rank's own plan alone, and a position outside the row's window is dropped.
#define DSA_ANY_ARGUMENTS 1
#include "common/mapping.cuh"
#include "cutoff.cuh"
#include "numbering.cuh"

struct MergeArguments {
  Destination to;
  const int* received;
  const RowLists* rows;
  int headers, header_step;  // the buffer's parts, and the words from one to the next
  int k, keep_first, keep_last, prefer_large;
};

// Leaves the winners' indices in `area`, in order, and returns how many there are.
DEVICE int merge_lists(const Lists& lists, int need, const RowWriter& writer) {
  int positions[kEach], indices[kEach];
  find_winners(lists, need, positions);
#pragma unroll
  for (int i = 0; i < kEach; ++i) indices[i] = writer.map_checked(positions[i]);
  const int total = number_positions(positions, lists.position_bits);
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (positions[i] >= 0) area[positions[i]] = indices[i];
  __syncthreads();
  return min(total, need);
}

// Writes `count` columns from `column` on. A thread's look-ups overlap.
template <typename IndexAt>
DEVICE void write_columns(const RowWriter& writer, int column, int count, IndexAt index_at) {
  constexpr int kBatch = 2048 / kThreads;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
    int indices[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) indices[i] = index_at(min(first + i * kThreads, count - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i * kThreads < count) writer[column + first + i * kThreads] = indices[i];
  }
}

extern "C" __global__ __launch_bounds__(kThreads, DSA_BLOCKS_PER_SM) void merge_candidates(
    const __grid_constant__ MergeArguments arguments) {
  clear_bins();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const RowLists row = arguments.rows[blockIdx.x];
  const RowWriter writer(arguments.to, blockIdx.x);
  bool failed = false;
#pragma unroll 1
  for (int i = threadIdx.x; i < arguments.headers; i += kThreads)
    failed |= arguments.received[1ll * i * arguments.header_step] != 0;
  failed = __syncthreads_or(failed);

  // Positions below `head` and from `tail` on are forced.
  const int length = failed ? 0 : max(row.length, 0), head = min(arguments.keep_first, length);
  const int tail = max(length - arguments.keep_last, head);
  const int need = min(arguments.k - arguments.keep_first - arguments.keep_last, tail - head);
  int total = need;
  if (need > 0 && row.count > 0 && row.first.keys) {
    const Lists lists(arguments.received, row, arguments.k, head, tail, arguments.prefer_large);
    total = merge_lists(lists, need, writer);
    write_columns(writer, head, total, [&](int i) { return area[i]; });
  } else {
    const int* answer = arguments.received + 4ll * row.first.positions;
    write_columns(writer, head, total, [&](int i) {
      const int position = row.count ? answer[i] - 1u : head + i;
      return writer.map_checked(position < tail ? position : -1);
    });
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < arguments.k - total; i += kThreads) {
    const int position = i < head ? i : i - head < length - tail ? tail + (i - head) : -1;
    writer[i < head ? i : i + total] = writer.map_checked(position);
  }
}
