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
};

extern "C" __global__ __launch_bounds__(kThreads) void encode_rows(
    const __grid_constant__ EncodeArguments arguments) {
  __shared__ alignas(16) int highs[kGroupSize * kGroups];  // each column's high part, or -1
  __shared__ unsigned bitmap[(kGroups + 1) / 2];
  if (threadIdx.x < (kGroups + 1) / 2) bitmap[threadIdx.x] = 0;
  wait_for_previous_kernel();
  let_next_kernel_start();

  // Phase 1: split each position, and write the group's low bits.
  const int* from = arguments.positions + blockIdx.x * arguments.row_stride;
  unsigned char* to =
      reinterpret_cast<unsigned char*>(arguments.coded + 1ll * blockIdx.x * kRowWords);
  if (has_group()) {
    unsigned positions[kGroupSize], words[5] = {};
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i)
      positions[i] = has_column(i) ? __ldcs(from + column_of(i) * arguments.column_stride) : -1;
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) {
      const bool fits = positions[i] < unsigned(kColumns) << kLowBits;
      highs[column_of(i)] = fits ? positions[i] >> kLowBits : -1;
      const unsigned low = fits ? positions[i] & kLowMask : 0, first = i * kLowBits;
      words[first / 32] |= low << first % 32;
      if (first % 32 + kLowBits > 32) words[first / 32 + 1] |= low >> 32 - first % 32;
    }
#pragma unroll
    for (int byte = 0; byte < kLowBits; ++byte)
      to[low_byte_at(byte)] = words[byte / 4] >> 8 * (byte % 4);
  }
  __syncthreads();

  // Phase 2: set the bitmap. A thread now takes eight adjacent columns. Their bits are mostly
  // within 32 of the first one's, and are then set with two atomics.
  if (has_group()) {
    const int4* vectors = reinterpret_cast<const int4*>(highs) + 2 * threadIdx.x;
    const int4 first = vectors[0], second = vectors[1];
    const int own[kGroupSize] = {first.x,  first.y,  first.z,  first.w,
                                 second.x, second.y, second.z, second.w};
    const unsigned start = own[0] + kGroupSize * threadIdx.x;
    unsigned bits = 0, farthest = 0, signs = 0;
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) {
      const unsigned distance = own[i] - own[0] + i;
      bits |= 1u << distance % 32, farthest |= distance, signs |= own[i];
    }
    if (farthest < 32 && int(signs) >= 0) {
      atomicOr(bitmap + start / 32, bits << start % 32);
      if (const unsigned rest = __funnelshift_l(bits, 0, start))
        atomicOr(bitmap + start / 32 + 1, rest);
    } else {
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) {
        const unsigned bit = own[i] + kGroupSize * threadIdx.x + i;
        if (own[i] >= 0) atomicOr(bitmap + bit / 32, 1u << bit % 32);
      }
    }
  }
  __syncthreads();
  if (has_group())
    reinterpret_cast<unsigned short*>(to)[threadIdx.x] =
        reinterpret_cast<const unsigned short*>(bitmap)[threadIdx.x];
}
