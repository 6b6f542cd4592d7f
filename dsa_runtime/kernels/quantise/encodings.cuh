// The quantisation arithmetic of each key format.
//
// `Quantised<encoding>` holds one lane's eight values of a key or query vector. All lanes of a warp
// must construct it together, because the scale needs a maximum across lanes. For a key,
// `write_key` stores the values and the scale in a cache page. For a query, `operand()` is what the
// scorer multiplies, and `factor` is the scale that the caller folds into the head's weight.
#pragma once
#include "common/device.cuh"
#include "common/pages.cuh"

constexpr int kValuesPerLane = 8, kLanesPerVector = kHeadSize / kValuesPerLane;

// The choices within a format. `Quantiser` in launcher.py explains each field.
struct Quantiser {
  int hadamard, rounds_rotated, power_of_two, reciprocal, ties_to_zero;
  int least_amax_bits;  // a float32
};

// This lane's index among the lanes that share a vector.
DEVICE int lane_in_vector() { return threadIdx.x % kLanesPerVector; }

// The largest magnitude among the values of `kCount` adjacent lanes, but at least `floor`.
template <int kCount>
DEVICE float warp_amax(const float (&x)[kValuesPerLane], float floor) {
  float amax = floor;
#pragma unroll
  for (int i = 0; i < kValuesPerLane; ++i) amax = max_or_nan(amax, fabsf(x[i]));
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2)
    amax = max_or_nan(amax, __shfl_xor_sync(kAllLanes, amax, distance));
  return amax;
}

#if DSA_HOPPER
DEVICE unsigned to_fp8_pair(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#else
// sm_80 has no FP8 conversion. This gives the same byte: round to nearest even, and saturate.
DEVICE unsigned to_fp8(float value) {
  if (value != value) return 0x7f;
  const float magnitude = fminf(fabsf(value), 448.0f);
  const unsigned bits = __float_as_uint(magnitude);
  const unsigned normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const unsigned code = magnitude < 0x1p-6f ? __float2uint_rn(magnitude * 0x1p9f) : normal;
  return code | (__float_as_uint(value) >> 24 & 0x80);
}
DEVICE unsigned to_fp8_pair(float low, float high) { return to_fp8(low) | to_fp8(high) << 8; }
#endif

DEVICE unsigned to_bf16_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE uint4 to_bf16(const float (&x)[kValuesPerLane]) {
  return {to_bf16_pair(x[0], x[1]), to_bf16_pair(x[2], x[3]), to_bf16_pair(x[4], x[5]),
          to_bf16_pair(x[6], x[7])};
}

// FP8 e4m3 with one scale a vector, stored as a float32 or as four copies of its exponent byte.
template <Encoding encoding>
struct Quantised {
  uint2 bytes;
  float factor;

  DEVICE Quantised(const float (&x)[kValuesPerLane], const Quantiser& how) {
    factor = __fdiv_rn(warp_amax<kLanesPerVector>(x, __int_as_float(how.least_amax_bits)), 448.0f);
    if (how.power_of_two && factor == factor)  // round up to a power of two, unless it is NaN
      factor = __uint_as_float((__float_as_uint(factor) + 0x7fffff) & 0x7f800000);
    float scaled[kValuesPerLane];
    if (how.reciprocal) {
      const float inverse = __fdiv_rn(1.0f, factor);
#pragma unroll
      for (int i = 0; i < kValuesPerLane; ++i) scaled[i] = __fmul_rn(x[i], inverse);
    } else {
#pragma unroll
      for (int i = 0; i < kValuesPerLane; ++i) scaled[i] = __fdiv_rn(x[i], factor);
    }
    unsigned pairs[kValuesPerLane / 2];
#pragma unroll
    for (int i = 0; i < kValuesPerLane / 2; ++i)
      pairs[i] = to_fp8_pair(scaled[2 * i], scaled[2 * i + 1]);
    bytes = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  }

  DEVICE uint2 operand() const { return bytes; }

  DEVICE void write_key(char* values, char* scale) const {
    reinterpret_cast<uint2*>(values)[lane_in_vector()] = bytes;
    const unsigned bits = __float_as_uint(factor), four_exponents = (bits >> 23 & 255) * 0x01010101;
    if (lane_in_vector() == 0)
      *reinterpret_cast<unsigned*>(scale) = encoding == Encoding::kFp8 ? bits : four_exponents;
  }
};

// The integer nearest to `value`, which is not negative.
DEVICE unsigned nearest(float value, const Quantiser& how) {
  return how.ties_to_zero ? __float2uint_ru(value - 0.5f) : __float2uint_rn(value);
}

// MXFP4: each block of 32 values (four lanes) has one UE8M0 scale. A block that contains an
// infinity or a NaN gets scale 255, which means NaN.
template <>
struct Quantised<Encoding::kMxfp4> {
  static constexpr float factor = 1;
  static constexpr int kBlockLanes = 4, kNan = 255;
  unsigned codes = 0;
  int exponent;

  DEVICE Quantised(const float (&x)[kValuesPerLane], const Quantiser& how) {
    // The scale is amax / 6, rounded up to a power of two. 6 is 1.5 * 4, so the addition carries
    // into the exponent when the mantissa is over 1.5.
    const float least_amax = __int_as_float(how.least_amax_bits);
    const unsigned amax = __float_as_uint(warp_amax<kBlockLanes>(x, least_amax));
    exponent = amax < 0x7f800000 ? max(int((amax + 0x3fffff) >> 23) - 2, 1) : kNan;
    if (exponent == kNan) return;
    const float inverse = __uint_as_float((254 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < kValuesPerLane; ++i) {
      // E2M1 values are 0.5 apart up to 2, 1 apart up to 4, then 2 apart.
      const float magnitude = fabsf(x[i]) * inverse;
      const unsigned code = min(min(nearest(2 * magnitude, how), nearest(magnitude, how) + 2),
                                nearest(0.5f * magnitude, how) + 4);
      codes |= (code | (__float_as_uint(x[i]) >> 28 & 8)) << 4 * i;
    }
  }

  // The dequantised values as bfloat16, which holds them exactly.
  DEVICE uint4 operand() const {
    const float scale = __uint_as_float(exponent << 23);  // for kNan, infinity times 0 is NaN
    float x[kValuesPerLane];
#pragma unroll
    for (int i = 0; i < kValuesPerLane; ++i) {
      const int code = codes >> 4 * i & 7;
      const float magnitude = 0.5f * max(max(code, 2 * code - 4), 4 * code - 16) * scale;
      x[i] = codes >> 4 * i & 8 ? -magnitude : magnitude;
    }
    return to_bf16(x);
  }

  DEVICE void write_key(char* values, char* scales) const {
    reinterpret_cast<unsigned*>(values)[lane_in_vector()] = codes;
    if (lane_in_vector() % kBlockLanes == 0) scales[lane_in_vector() / kBlockLanes] = exponent;
  }
};

template <>
struct Quantised<Encoding::kBf16> {
  static constexpr float factor = 1;
  uint4 pairs;

  DEVICE Quantised(const float (&x)[kValuesPerLane], const Quantiser&) : pairs(to_bf16(x)) {}
  DEVICE uint4 operand() const { return pairs; }
  DEVICE void write_key(char* values, char*) const {
    reinterpret_cast<uint4*>(values)[lane_in_vector()] = pairs;
  }
};
