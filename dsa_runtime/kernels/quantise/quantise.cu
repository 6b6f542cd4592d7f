// Quantises keys into a cache's pages, and queries for the scorers, after an optional Hadamard
// rotation. encodings.cuh has each key format's arithmetic.
//
// Each lane loads eight values of a vector, rotates them with the vector's other lanes, quantises
// them and stores them. Every step is either exact or a single IEEE operation, in the same order as
// in the format's torch code in cache/. The GPU and the CPU therefore write the same bytes.
#include "common/floats.cuh"
#include "common/mapping.cuh"
#include "encodings.cuh"

// A float tensor `[rows, heads, head size]` with any strides.
struct Vectors {
  const char* data;
  long long row_stride, head_stride, step;  // in elements; `step` is the last dimension's
  int count;                                // rows * heads
  int head_shift;                           // log2(heads)
  int aligned;                              // may be read 16 bytes at a time
  Quantiser quantiser;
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

DEVICE int vector_id() {
  return blockIdx.x * (blockDim.x / kLanesPerVector) + threadIdx.x / kLanesPerVector;
}

DEVICE void load(const Vectors& source, int vector, float (&x)[kValuesPerLane]) {
  const int row = vector >> source.head_shift, head = vector - (row << source.head_shift);
  const Value* first = reinterpret_cast<const Value*>(source.data) + row * source.row_stride +
                       head * source.head_stride + lane_in_vector() * kValuesPerLane * source.step;
  struct alignas(16) Loaded {
    Value values[kValuesPerLane];
  } loaded;
  if (source.aligned) {
    loaded = *reinterpret_cast<const Loaded*>(first);
  } else {
#pragma unroll
    for (int i = 0; i < kValuesPerLane; ++i) loaded.values[i] = first[i * source.step];
  }
#pragma unroll
  for (int i = 0; i < kValuesPerLane; ++i) x[i] = widen(loaded.values[i]);
}

// The fast Walsh-Hadamard transform: butterflies within a lane, then across lanes.
DEVICE void rotate(float (&x)[kValuesPerLane], bool round_to_input_dtype) {
#pragma unroll
  for (int distance = 1; distance < kValuesPerLane; distance *= 2)
#pragma unroll
    for (int i = 0; i < kValuesPerLane; ++i)
      if (!(i & distance)) {
        const float low = x[i], high = x[i + distance];
        x[i] = low + high, x[i + distance] = low - high;
      }
#pragma unroll
  for (int distance = 1; distance < kLanesPerVector; distance *= 2)
#pragma unroll
    for (int i = 0; i < kValuesPerLane; ++i)
      x[i] =
          __shfl_xor_sync(kAllLanes, x[i], distance) + (lane_in_vector() & distance ? -x[i] : x[i]);
  static_assert(kHeadSize == 128 || kHeadSize == 256);
  constexpr float kInverseRoot = kHeadSize == 128 ? 0.08838834764831845f : 0.0625f;
#pragma unroll
  for (int i = 0; i < kValuesPerLane; ++i) {
    const float rotated = __fmul_rn(x[i], kInverseRoot);
    x[i] = round_to_input_dtype ? widen(narrow(rotated)) : rotated;
  }
}

// Every lane of the warp must call this. So lanes past the last vector repeat that vector, and
// return before they store anything.
DEVICE Quantised<kEncoding> quantise(const Vectors& source, int vector) {
  float x[kValuesPerLane];
  load(source, vector, x);
  if (source.quantiser.hadamard) rotate(x, source.quantiser.rounds_rotated);
  return {x, source.quantiser};
}

extern "C" __global__ void store_keys(const __grid_constant__ StoreArguments arguments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int token = min(vector_id(), arguments.keys.count - 1);
  const int slot = arguments.slots[token];
  const auto key = quantise(arguments.keys, token);
  if (token != vector_id() || slot < 0 || slot / kPageTokens >= arguments.pages) return;
  char* page = arguments.cache + slot / kPageTokens * arguments.page_stride;
  const int token_in_page = slot % kPageTokens;
  key.write_key(page + token_in_page * kKeyBytes, page + kScalesStart + 4 * token_in_page);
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
  reinterpret_cast<Operand*>(arguments.out)[1ll * vector * kLanesPerVector + lane_in_vector()] =
      query.operand();
  if (lane_in_vector() == 0) arguments.out_weights[vector] = weight * query.factor;
}
