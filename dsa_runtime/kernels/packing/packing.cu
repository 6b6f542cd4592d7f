// Packs one layer's rows as the Rice codes of recordings/rice.py, straight into host memory.
//
// A block takes a row, and each thread a run of its columns. The code is built in shared memory,
// so that only the bytes it uses cross the bus, in whole 16-byte pieces. Where the rows go is read
// on the device, so a captured graph follows the ring.
#include "common/device.cuh"

constexpr int kThreads = 256;
constexpr int kCodedBelow = 1 << 24;  // the format's limit on positions
constexpr int kHeaderBytes = 16;

struct PackArguments {
  const int* positions;  // [rows, k]
  const int* step;       // how many rows are wanted, and the ring's row for the first
  char* records;         // this layer's record in the ring's row 0
  long long row_stride;
  long long ring_row_bytes;
  int k;
  int record_bytes;
};

struct RowFacts {
  int count;
  int end;  // one past the last position
  int unordered;
  unsigned warp_bits[kThreads / 32];
};

// Counts the positions of columns [first, stop), and checks that they ascend and that -1 comes last.
DEVICE void survey(const int* row, int first, int stop, RowFacts& facts) {
  int count = 0, last = -1;
  bool ordered = true;
  for (int column = first; column < stop; ++column) {
    const int position = row[column];
    if (position == -1) continue;
    const int before = column ? row[column - 1] : -1;
    ordered &= position > before && position < kCodedBelow && (before >= 0 || !column);
    ++count, last = position;
  }
  if (!ordered) atomicOr(&facts.unordered, 1);
  if (ordered && count) atomicAdd(&facts.count, count), atomicMax(&facts.end, last + 1);
}

DEVICE unsigned gap_at(const int* row, int column) {
  return row[column] - (column ? row[column - 1] : -1) - 1;
}

// The sum of `own` over the threads before this one, and in `total` over all.
DEVICE unsigned sum_before(unsigned own, RowFacts& facts, unsigned& total) {
  unsigned before = warp_inclusive_sum(own);
  if (lane_id() == 31) facts.warp_bits[warp_id()] = before;
  __syncthreads();
  total = 0;
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    if (warp < warp_id()) before += facts.warp_bits[warp];
    total += facts.warp_bits[warp];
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
  __shared__ RowFacts facts;
  const int thread = threadIdx.x, room = arguments.record_bytes - kHeaderBytes;
  for (int piece = thread; piece < room / 16; piece += kThreads) code[piece] = {0, 0, 0, 0};
  if (thread == 0) facts.count = facts.end = facts.unordered = 0;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int number = blockIdx.x;
  if (number >= arguments.step[0]) return;
  __syncthreads();

  const int* row = arguments.positions + number * arguments.row_stride;
  const long long ring_row = arguments.step[1] + number;
  int4* record = reinterpret_cast<int4*>(arguments.records + ring_row * arguments.ring_row_bytes);
  const int each = (arguments.k + kThreads - 1) / kThreads, first = thread * each;
  survey(row, first, min(first + each, arguments.k), facts);
  __syncthreads();
  const int count = facts.count, end = facts.end, skipped = end - count;
  if (facts.unordered || !skipped) {
    if (thread == 0) *record = {facts.unordered ? -1 : count, 0, 0, facts.unordered ? 0 : end};
    return;
  }

  const int width = 31 - __clz(max(skipped / count, 1)), stop = min(first + each, count);
  unsigned own_bits = 0, high_bits;
  for (int column = first; column < stop; ++column) own_bits += (gap_at(row, column) >> width) + 1;
  unsigned bit = sum_before(own_bits, facts, high_bits);
  const int low_bytes = (count * width + 7) / 8, high_bytes = (high_bits + 7) / 8;
  if (low_bytes + high_bytes > room) {
    if (thread == 0) *record = {-1, 0, 0, 0};
    return;
  }

  unsigned* words = reinterpret_cast<unsigned*>(code);
  bit += 8 * low_bytes;
  for (int column = first; column < stop; ++column) {
    const unsigned gap = gap_at(row, column);
    set_bits(words, column * width, gap & ((1u << width) - 1));
    bit += gap >> width;
    set_bits(words, bit++, 1);
  }
  __syncthreads();
  for (int piece = thread; piece * 16 < low_bytes + high_bytes; piece += kThreads)
    record[1 + piece] = code[piece];
  if (thread == 0) *record = {count, width, high_bytes, end};
}
