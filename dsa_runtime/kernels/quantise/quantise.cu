// Quantises 128-value vectors to FP8 e4m3 with one scale each, after an optional Hadamard rotation.
//
// Sixteen lanes take a vector. Every step is one IEEE operation, in the order of
// cache/fp8.py, so the bytes are the CPU's.
#include "common/mapping.cuh"
#include "common/pages.cuh"

constexpr int kLanes = 16, kEach = kHeadSize / kLanes;
static_assert(kEach == 8, "a lane writes eight bytes");

// `[rows, heads, 128]` floats.
struct Vectors {
  const char* data;
  long long row_stride, head_stride, step;  // in values
  int count;                                // rows * heads
  int head_shift;                           // log2(heads)
  int aligned;                              // may be read 16 bytes at a time
  int rotate, round_scale;
};

struct StoreArguments {
  Vectors keys;
  Indices slots;
  char* cache;
  long long page_stride, pages;
};

struct QueryArguments {
  Vectors queries;
  char* out;
  float* out_weights;
  const float* weights;
  long long weight_row_stride, weight_head_stride;
};

#if DSA_FLOAT32
using Value = float;
DEVICE float widen(Value value) { return value; }
DEVICE Value narrow(float value) { return value; }
#else
using Value = unsigned short;
DEVICE float widen(Value value) {
  if (DSA_BFLOAT16) return __uint_as_float(unsigned(value) << 16);
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
  return wide;
}
DEVICE Value narrow(float value) {
  Value rounded;
  if (DSA_BFLOAT16) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  else asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  return rounded;
}
#endif

#if DSA_HOPPER
DEVICE unsigned to_fp8_pair(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#else
DEVICE unsigned to_fp8(float value) {
  if (value != value) return 0x7f;
  const float size = fminf(fabsf(value), 448.0f);
  const unsigned bits = __float_as_uint(size);
  const unsigned normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);  // to even
  const unsigned code = size < 0x1p-6f ? __float2uint_rn(size * 0x1p9f) : normal;
  return code | (__float_as_uint(value) >> 24 & 0x80);
}
DEVICE unsigned to_fp8_pair(float low, float high) { return to_fp8(low) | to_fp8(high) << 8; }
#endif

DEVICE int part_id() { return threadIdx.x % kLanes; }
DEVICE int vector_id() { return blockIdx.x * (blockDim.x / kLanes) + threadIdx.x / kLanes; }

DEVICE void load(const Vectors& source, int vector, float (&x)[kEach]) {
  const int row = vector >> source.head_shift, head = vector - (row << source.head_shift);
  const Value* first = reinterpret_cast<const Value*>(source.data) + row * source.row_stride +
                       head * source.head_stride + part_id() * kEach * source.step;
  struct alignas(16) Run { Value values[kEach]; } run;
  if (source.aligned) {
    run = *reinterpret_cast<const Run*>(first);
  } else {
#pragma unroll
    for (int i = 0; i < kEach; ++i) run.values[i] = first[i * source.step];
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) x[i] = widen(run.values[i]);
}

DEVICE void rotate(float (&x)[kEach]) {
#pragma unroll
  for (int distance = 1; distance < kEach; distance *= 2)
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      if (!(i & distance)) {
        const float low = x[i], high = x[i + distance];
        x[i] = low + high, x[i + distance] = low - high;
      }
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      x[i] = __shfl_xor_sync(kAllLanes, x[i], distance) + (part_id() & distance ? -x[i] : x[i]);
#pragma unroll
  for (int i = 0; i < kEach; ++i) x[i] = widen(narrow(__fmul_rn(x[i], 0.08838834764831845f)));
}

struct Quantised {
  uint2 bytes;  // this lane's eight
  float scale;
};

// Every lane of the warp calls this.
DEVICE Quantised quantise(const Vectors& source, int vector) {
  float x[kEach], amax = 1e-4f;
  load(source, vector, x);
  if (source.rotate) rotate(x);
#pragma unroll
  for (int i = 0; i < kEach; ++i) amax = max_or_nan(amax, fabsf(x[i]));
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    amax = max_or_nan(amax, __shfl_xor_sync(kAllLanes, amax, distance));
  float scale = __fdiv_rn(amax, 448.0f);
  if (source.round_scale && scale == scale)
    scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
  unsigned pairs[kEach / 2];
#pragma unroll
  for (int i = 0; i < kEach / 2; ++i)
    pairs[i] = to_fp8_pair(__fdiv_rn(x[2 * i], scale), __fdiv_rn(x[2 * i + 1], scale));
  return {{pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16}, scale};
}

extern "C" __global__ void store_keys(const __grid_constant__ StoreArguments arguments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int token = min(vector_id(), arguments.keys.count - 1);
  const int slot = arguments.slots[token];
  const Quantised key = quantise(arguments.keys, token);
  if (token != vector_id() || slot < 0 || slot / kPageTokens >= arguments.pages) return;
  char* page = arguments.cache + slot / kPageTokens * arguments.page_stride;
  reinterpret_cast<uint2*>(page + slot % kPageTokens * kHeadSize)[part_id()] = key.bytes;
  if (part_id() == 0) reinterpret_cast<float*>(page + kScalesStart)[slot % kPageTokens] = key.scale;
}

extern "C" __global__ void quantise_queries(const __grid_constant__ QueryArguments arguments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Vectors& source = arguments.queries;
  const int vector = min(vector_id(), source.count - 1);
  const int row = vector >> source.head_shift, head = vector - (row << source.head_shift);
  const float weight =
      arguments.weights[row * arguments.weight_row_stride + head * arguments.weight_head_stride];
  const Quantised query = quantise(source, vector);
  if (vector != vector_id()) return;
  reinterpret_cast<uint2*>(arguments.out + 1ll * vector * kHeadSize)[part_id()] = query.bytes;
  if (part_id() == 0) arguments.out_weights[vector] = weight * query.scale;
}
