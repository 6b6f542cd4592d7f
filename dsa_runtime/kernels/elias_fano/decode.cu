// Decodes the rows that ranks have sent, puts them in the batch's order, and maps them.
#include "code.cuh"
#include "common/header.cuh"

struct DecodeArguments {
  Destination to;
  ReceivedRows received;
  RowCode code;
};

extern "C" __global__ __launch_bounds__(1024) void decode_rows(
    const __grid_constant__ DecodeArguments arguments) {
  extern __shared__ unsigned short highs[];  // each column's high part
  __shared__ unsigned warp_totals[32];
  const RowCode& code = arguments.code;
  const bool has_group = threadIdx.x < code.groups;
  wait_for_previous_kernel();
  let_next_kernel_start();

  // Phase 1: load 16 bits of the bitmap, and the group's low bits.
  const RowWriter writer(arguments.to, blockIdx.x);
  const unsigned char* from =
      reinterpret_cast<const unsigned char*>(arguments.received.row(blockIdx.x, code.row_words));
  unsigned bits = has_group ? reinterpret_cast<const unsigned short*>(from)[threadIdx.x] : 0;
  unsigned bytes[kMaxLowBits];
#pragma unroll
  for (int byte = 0; byte < kMaxLowBits; ++byte)
    bytes[byte] = has_group && byte < code.low_bits ? from[code.low_byte_at(byte)] : 0;
  if (arguments.received.differ()) bits = 0;

  // Phase 2: the i-th set bit, at index b, gives column i the high part b - i.
  const Scanned all = scan_block(__popc(bits), warp_totals);
#pragma unroll 1
  for (unsigned column = all.before; bits && column < code.k; bits &= bits - 1, ++column)
    highs[column] = 16 * threadIdx.x + __ffs(bits) - 1 - column;
  __syncthreads();
  if (!has_group) return;

  // Phase 3: join the two parts of each position, map it and write it.
  unsigned long long words[2] = {};
#pragma unroll
  for (int byte = 0; byte < kMaxLowBits; ++byte)
    words[byte / 8] |= (unsigned long long)bytes[byte] << 8 * (byte % 8);
  const int half_bits = 4 * code.low_bits;
  const unsigned long long halves[2] = {words[0], words[0] >> half_bits | words[1] << 64 - half_bits};
  const int count = min(all.total, unsigned(code.k));
  int indices[kGroupSize];
#pragma unroll
  for (int i = 0; i < kGroupSize; ++i) {
    const unsigned low = halves[i / 4] >> i % 4 * code.low_bits & (1u << code.low_bits) - 1;
    indices[i] = code.column(i) < count ? highs[code.column(i)] << code.low_bits | low : -1;
  }
  if (arguments.to.has_table() || arguments.to.offsets) writer.map_all(indices);
#pragma unroll
  for (int i = 0; i < kGroupSize; ++i)
    if (code.column(i) < code.k) writer[code.column(i)] = indices[i];
}
