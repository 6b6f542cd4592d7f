// Encodes rows of ascending positions, which are padded with -1. The code is lossless, so a
// selection's bytes are the same whether or not it was sent this way.
//
// A rank's spare rows may hold anything. A value that the code cannot hold is left out, so that no
// bit is set outside its row.
#include "code.cuh"

struct EncodeArguments {
  const int* positions;
  int* coded;
  long long row_stride, column_stride;  // of `positions`, in entries
  RowCode code;
};

extern "C" __global__ __launch_bounds__(1024) void encode_rows(
    const __grid_constant__ EncodeArguments arguments) {
  extern __shared__ int4 shared[];  // each column's high part, and then the bitmap
  const RowCode& code = arguments.code;
  int* highs = reinterpret_cast<int*>(shared);
  unsigned* bitmap = reinterpret_cast<unsigned*>(highs + kGroupSize * code.groups);
  const bool has_group = threadIdx.x < code.groups;
  if (threadIdx.x < (code.groups + 1) / 2) bitmap[threadIdx.x] = 0;
  wait_for_previous_kernel();
  let_next_kernel_start();

  // Phase 1: split each position, and write the group's low bits.
  const int* from = arguments.positions + blockIdx.x * arguments.row_stride;
  unsigned char* to =
      reinterpret_cast<unsigned char*>(arguments.coded + 1ll * blockIdx.x * code.row_words);
  if (has_group) {
    unsigned positions[kGroupSize];
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i)
      positions[i] = code.column(i) < code.k ? from[code.column(i) * arguments.column_stride] : -1;
    unsigned long long halves[2] = {};
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) {
      const bool fits = positions[i] >> code.low_bits < code.k;
      highs[code.column(i)] = fits ? positions[i] >> code.low_bits : -1;
      const unsigned long long low = fits ? positions[i] & (1u << code.low_bits) - 1 : 0;
      halves[i / 4] |= low << i % 4 * code.low_bits;
    }
    const int half_bits = 4 * code.low_bits;
    const unsigned long long words[2] = {halves[0] | halves[1] << half_bits,
                                         halves[1] >> 64 - half_bits};
#pragma unroll
    for (int byte = 0; byte < kMaxLowBits; ++byte)
      if (byte < code.low_bits) to[code.low_byte_at(byte)] = words[byte / 8] >> 8 * (byte % 8);
  }
  __syncthreads();

  // Phase 2: set the bitmap. A thread now takes eight adjacent columns, whose bits mostly fall in
  // one or two words, and so needs few atomics.
  if (has_group) {
    const int4 first = shared[2 * threadIdx.x], second = shared[2 * threadIdx.x + 1];
    const int own[kGroupSize] = {first.x,  first.y,  first.z,  first.w,
                                 second.x, second.y, second.z, second.w};
    int word = 0;
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) {
      if (own[i] < 0) continue;
      const int bit = own[i] + kGroupSize * threadIdx.x + i;
      if (bits && bit / 32 != word) atomicOr(bitmap + word, bits), bits = 0;
      word = bit / 32, bits |= 1u << bit % 32;
    }
    if (bits) atomicOr(bitmap + word, bits);
  }
  __syncthreads();
  if (has_group)
    reinterpret_cast<unsigned short*>(to)[threadIdx.x] =
        reinterpret_cast<const unsigned short*>(bitmap)[threadIdx.x];
}
