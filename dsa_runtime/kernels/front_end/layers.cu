// The norm and the pooling of models/layers.py, in one launch each. A thread takes one channel.
//
// Each step is a single IEEE operation, in the same order as in the torch code, so a key has the
// same bits with and without gradients.
#include "common/floats.cuh"

// A tensor `[outer, inner, blockDim.x]` with any strides, in elements.
struct Rows {
  const Value* data;
  long long outer_stride, inner_stride, channel_stride;

  DEVICE float at(long long outer, int inner) const {
    return widen(data[outer * outer_stride + inner * inner_stride + threadIdx.x * channel_stride]);
  }
};

struct NormArguments {
  Rows vectors;
  const float* weight;
  Value* out;
  int heads, offset;
  int epsilon_bits;  // a float32
};

struct MeanArguments {
  Rows values, gates;
  float* out;
};

constexpr int kTerms = DSA_TERMS;  // of a sum: the norm's channels, or the mean's tokens

// A block takes one vector, whose size is a power of two.
extern "C" __global__ void rms_norm(const __grid_constant__ NormArguments arguments) {
  __shared__ float squares[kTerms];
  const int channel = threadIdx.x;
  wait_for_previous_kernel();
  const float value =
      arguments.vectors.at(blockIdx.x / arguments.heads, blockIdx.x % arguments.heads);
  squares[channel] = __fmul_rn(value, value);
  for (int half = kTerms / 2; half > 0; half /= 2) {
    __syncthreads();
    if (channel < half) squares[channel] += squares[channel + half];
  }
  __syncthreads();
  const float root = sqrtf(__fdiv_rn(squares[0], kTerms) + __int_as_float(arguments.epsilon_bits));
  arguments.out[1ll * blockIdx.x * kTerms + channel] =
      narrow(value / root * (arguments.weight[channel] + arguments.offset));
}

template <int kCount>
DEVICE float ordered_sum(float* terms) {
  if constexpr (kCount == 1) {
    return terms[0];
  } else {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) terms[i] += terms[kCount / 2 + i];
    if (kCount % 2) terms[kCount / 2] = terms[kCount - 1];
    return ordered_sum<kCount - kCount / 2>(terms);
  }
}

// A block takes one pooled key.
extern "C" __global__ void gated_mean(const __grid_constant__ MeanArguments arguments) {
  const float minus_infinity = __int_as_float(0xff800000);
  float shares[kTerms], terms[kTerms], largest = minus_infinity;
  wait_for_previous_kernel();
#pragma unroll
  for (int token = 0; token < kTerms; ++token)
    largest = max_or_nan(largest, arguments.gates.at(blockIdx.x, token));
#pragma unroll
  for (int token = 0; token < kTerms; ++token) {
    const float gate = arguments.gates.at(blockIdx.x, token);
    const float value = arguments.values.at(blockIdx.x, token);
    // The last step of expf is a product, which must not be fused with the sum of the shares.
    shares[token] = __fmul_rn(expf(gate - largest), 1.0f);
    terms[token] = __fmul_rn(shares[token], gate > minus_infinity ? value : 0.0f);
  }
  arguments.out[1ll * blockIdx.x * blockDim.x + threadIdx.x] =
      ordered_sum<kTerms>(terms) / ordered_sum<kTerms>(shares);
}
