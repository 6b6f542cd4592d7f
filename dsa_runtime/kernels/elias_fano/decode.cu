// Decodes the rows that ranks have sent, puts them in the batch's order, and maps them.
#include "code.cuh"
#include "common/header.cuh"

struct DecodeArguments {
  Destination to;
  ReceivedRows received;
};

// A block waits for memory twice, so a multiprocessor should hold as many as it can.
extern "C" __global__ __launch_bounds__(kThreads, 1536 / kThreads > 16 ? 16 : 1536 / kThreads)
void decode_rows(const __grid_constant__ DecodeArguments arguments) {
  __shared__ unsigned short highs[kGroupSize * kGroups];  // each column's high part
  __shared__ unsigned warp_totals[32];
  wait_for_previous_kernel();
  let_next_kernel_start();

  // Phase 1: load 16 bits of the bitmap, and the group's low bits.
  const RowWriter writer(arguments.to, blockIdx.x);
  const unsigned char* from =
      reinterpret_cast<const unsigned char*>(arguments.received.row(blockIdx.x, kRowWords));
  unsigned bits = 0, words[5] = {};
  if (has_group()) {
    bits = reinterpret_cast<const unsigned short*>(from)[threadIdx.x];
#pragma unroll
    for (int byte = 0; byte < kLowBits; ++byte)
      words[byte / 4] |= unsigned(from[low_byte_at(byte)]) << 8 * (byte % 4);
  }
  if (arguments.received.differ()) bits = 0;

  // Phase 2: the i-th set bit, at index b, gives column i the high part b - i.
  const Scanned all = scan_block<kThreads>(__popc(bits), warp_totals);
  if (bits && all.total <= kColumns) {
    unsigned column = all.before;
#pragma unroll
    for (int bit = 0; bit < 16; ++bit)
      if (bits >> bit & 1) highs[column] = 16 * threadIdx.x + bit - column, ++column;
  }
  __syncthreads();
  if (!has_group()) return;

  // Phase 3: join the two parts of each position, map it and write it.
  const int count = all.total <= kColumns ? all.total : 0;
  int indices[kGroupSize];
#pragma unroll
  for (int i = 0; i < kGroupSize; ++i) {
    const int first = i * kLowBits;
    const unsigned low = __funnelshift_r(words[first / 32], words[first / 32 + 1], first) & kLowMask;
    indices[i] = column_of(i) < count ? highs[column_of(i)] << kLowBits | low : -1;
  }
  if (arguments.to.has_table() || arguments.to.offsets) writer.map_all(indices);
#pragma unroll
  for (int i = 0; i < kGroupSize; ++i)
    if (has_column(i)) writer[column_of(i)] = indices[i];
}
