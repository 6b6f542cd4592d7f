// Compresses one layer's selected positions into the Rice codes of recordings/rice.py, and writes
// them straight into a ring buffer in host memory.
//
// A row is stored as the gaps between its ascending positions: the low `width` bits of every gap,
// and then the high bits of every gap in unary. One block takes a row, and each thread a run of its
// columns. A prefix sum gives each gap its bit offset, so the bytes do not depend on thread timing.
//
// The code is built in shared memory, so that only the bytes in use cross the bus, in 16-byte
// stores. The ring's current row is read on the device, so a captured graph follows the ring.
#include "common/device.cuh"

constexpr int kThreads = 256;
constexpr int kCodedBelow = 1 << 24;  // the format's limit on positions
constexpr int kHeaderBytes = 16;

struct PackArguments {
  const int* positions;  // [rows, k]
  const int* step;       // the number of rows to compress, and the ring's row for the first
  char* records;         // this layer's record in the ring's row 0
  long long row_stride;
  long long ring_row_bytes;
  int k;
  int record_bytes;
};

struct RowSummary {
  int count;
  int end;  // one past the last position
  int unordered;
  unsigned warp_bits[kThreads / 32];
};

// Counts the positions of columns [first, stop), and checks that they ascend and that -1 comes
// last.
DEVICE void count_and_check(const int* row, int first, int stop, RowSummary& summary) {
  int count = 0, last = -1;
  bool ordered = true;
  for (int column = first; column < stop; ++column) {
    const int position = row[column];
    if (position == -1) continue;
    const int before = column ? row[column - 1] : -1;
    ordered &= position > before && position < kCodedBelow && (before >= 0 || !column);
    ++count, last = position;
  }
  if (!ordered) atomicOr(&summary.unordered, 1);
  if (ordered && count) atomicAdd(&summary.count, count), atomicMax(&summary.end, last + 1);
}

DEVICE unsigned gap_at(const int* row, int column) {
  return row[column] - (column ? row[column - 1] : -1) - 1;
}

// Returns the sum of `own` over the threads before this one, and sets `total` to the sum over all.
DEVICE unsigned sum_before(unsigned own, RowSummary& summary, unsigned& total) {
  unsigned before = warp_inclusive_sum(own);
  if (lane_id() == 31) summary.warp_bits[warp_id()] = before;
  __syncthreads();
  total = 0;
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    if (warp < warp_id()) before += summary.warp_bits[warp];
    total += summary.warp_bits[warp];
  }
  return before - own;
}

DEVICE void set_bits(unsigned* words, unsigned bit, unsigned value) {
  const unsigned long long both = static_cast<unsigned long long>(value) << (bit & 31);
  if (const unsigned lower = both) atomicOr(words + (bit >> 5), lower);
  if (const unsigned upper = both >> 32) atomicOr(words + (bit >> 5) + 1, upper);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    pack_rows(const __grid_constant__ PackArguments arguments) {
  extern __shared__ int4 code[];
  __shared__ RowSummary summary;
  const int thread = threadIdx.x, room = arguments.record_bytes - kHeaderBytes;
  for (int i = thread; i < room / 16; i += kThreads) code[i] = {0, 0, 0, 0};
  if (thread == 0) summary.count = summary.end = summary.unordered = 0;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int number = blockIdx.x;
  if (number >= arguments.step[0]) return;
  __syncthreads();

  // Phase 1: count and check the row. A row that cannot be coded gets a count of -1, and one
  // without gaps needs only its header.
  const int* row = arguments.positions + number * arguments.row_stride;
  const long long ring_row = arguments.step[1] + number;
  int4* record = reinterpret_cast<int4*>(arguments.records + ring_row * arguments.ring_row_bytes);
  const int each = (arguments.k + kThreads - 1) / kThreads, first = thread * each;
  count_and_check(row, first, min(first + each, arguments.k), summary);
  __syncthreads();
  const int count = summary.count, end = summary.end, skipped = end - count;
  if (summary.unordered || !skipped) {
    if (thread == 0) *record = {summary.unordered ? -1 : count, 0, 0, summary.unordered ? 0 : end};
    return;
  }

  // Phase 2: choose the width from the mean gap, and find where each thread's unary bits start.
  const int width = 31 - __clz(max(skipped / count, 1)), stop = min(first + each, count);
  unsigned own_bits = 0, high_bits;
  for (int column = first; column < stop; ++column) own_bits += (gap_at(row, column) >> width) + 1;
  unsigned bit = sum_before(own_bits, summary, high_bits);
  const int low_bytes = (count * width + 7) / 8, high_bytes = (high_bits + 7) / 8;
  if (low_bytes + high_bytes > room) {
    if (thread == 0) *record = {-1, 0, 0, 0};
    return;
  }

  // Phase 3: set the bits in shared memory, then copy the code and its header to the ring.
  unsigned* words = reinterpret_cast<unsigned*>(code);
  bit += 8 * low_bytes;
  for (int column = first; column < stop; ++column) {
    const unsigned gap = gap_at(row, column);
    set_bits(words, column * width, gap & ((1u << width) - 1));
    bit += gap >> width;
    set_bits(words, bit++, 1);
  }
  __syncthreads();
  for (int i = thread; i * 16 < low_bytes + high_bytes; i += kThreads) record[1 + i] = code[i];
  if (thread == 0) *record = {count, width, high_bytes, end};
}
