// Quantises keys into a cache's pages, and queries for the scorers, after an optional Hadamard
// rotation. encodings.cuh has each key format's arithmetic.
//
// A lane takes eight values of a vector. Every step is exact, or one IEEE operation in the order
// of the format's file in cache/, so the bytes are the CPU's.
#include "common/mapping.cuh"
#include "encodings.cuh"

// `[rows, heads, head size]` floats.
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
  static_assert(kHeadSize == 128 || kHeadSize == 256);
  constexpr float kInverseRoot = kHeadSize == 128 ? 0.08838834764831845f : 0.0625f;
#pragma unroll
  for (int i = 0; i < kEach; ++i) x[i] = widen(narrow(__fmul_rn(x[i], kInverseRoot)));
}

// Every lane of the warp calls this.
DEVICE Quantised<kEncoding> quantise(const Vectors& source, int vector) {
  float x[kEach];
  load(source, vector, x);
  if (source.rotate) rotate(x);
  return {x, source.round_scale != 0};
}

extern "C" __global__ void store_keys(const __grid_constant__ StoreArguments arguments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int token = min(vector_id(), arguments.keys.count - 1);
  const int slot = arguments.slots[token];
  const auto key = quantise(arguments.keys, token);
  if (token != vector_id() || slot < 0 || slot / kPageTokens >= arguments.pages) return;
  char* page = arguments.cache + slot / kPageTokens * arguments.page_stride;
  const int place = slot % kPageTokens;
  key.write_key(page + place * kKeyBytes, page + kScalesStart + 4 * place);
}

extern "C" __global__ void quantise_queries(const __grid_constant__ QueryArguments arguments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Vectors& source = arguments.queries;
  const int vector = min(vector_id(), source.count - 1);
  const int row = vector >> source.head_shift, head = vector - (row << source.head_shift);
  const float weight =
      arguments.weights[row * arguments.weight_row_stride + head * arguments.weight_head_stride];
  const auto query = quantise(source, vector);
  if (vector != vector_id()) return;
  using Operand = decltype(query.operand());
  reinterpret_cast<Operand*>(arguments.out)[1ll * vector * kLanes + part_id()] = query.operand();
  if (part_id() == 0) arguments.out_weights[vector] = weight * query.factor;
}
