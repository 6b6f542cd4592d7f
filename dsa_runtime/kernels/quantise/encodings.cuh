// A lane's eight values of a vector, quantised in each key format.
//
// The whole warp makes a `Quantised` together. It is then written as a key, or becomes a query:
// `operand()` is what a scorer multiplies, and `factor` goes into the head's weight.
#pragma once
#include "common/device.cuh"
#include "common/pages.cuh"

constexpr int kEach = 8, kLanes = kHeadSize / kEach;

DEVICE int part_id() { return threadIdx.x % kLanes; }

// The largest size among the values of `kCount` neighbouring lanes, and `least`.
template <int kCount>
DEVICE float largest(const float (&x)[kEach], float least) {
  float amax = least;
#pragma unroll
  for (int i = 0; i < kEach; ++i) amax = max_or_nan(amax, fabsf(x[i]));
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

DEVICE unsigned to_bf16_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE uint4 to_bf16(const float (&x)[kEach]) {
  return {to_bf16_pair(x[0], x[1]), to_bf16_pair(x[2], x[3]), to_bf16_pair(x[4], x[5]),
          to_bf16_pair(x[6], x[7])};
}

// FP8, with either kind of scale.
template <Encoding encoding>
struct Quantised {
  uint2 bytes;
  float factor;

  DEVICE Quantised(const float (&x)[kEach], bool round_scale) {
    factor = __fdiv_rn(largest<kLanes>(x, 1e-4f), 448.0f);
    if (round_scale && factor == factor)
      factor = __uint_as_float((__float_as_uint(factor) + 0x7fffff) & 0x7f800000);
    unsigned pairs[kEach / 2];
#pragma unroll
    for (int i = 0; i < kEach / 2; ++i)
      pairs[i] = to_fp8_pair(__fdiv_rn(x[2 * i], factor), __fdiv_rn(x[2 * i + 1], factor));
    bytes = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  }

  DEVICE uint2 operand() const { return bytes; }

  DEVICE void write_key(char* values, char* scale) const {
    reinterpret_cast<uint2*>(values)[part_id()] = bytes;
    const unsigned bits = __float_as_uint(factor), four_exponents = (bits >> 23 & 255) * 0x01010101;
    if (part_id() == 0)
      *reinterpret_cast<unsigned*>(scale) = encoding == Encoding::kFp8 ? bits : four_exponents;
  }
};

// Four lanes share a scale. A block with an infinity or a NaN gets the scale that means NaN.
template <>
struct Quantised<Encoding::kMxfp4> {
  static constexpr float factor = 1;
  static constexpr int kBlockLanes = 4, kNan = 255;
  unsigned codes = 0;
  int exponent;

  DEVICE Quantised(const float (&x)[kEach], bool) {
    // amax / 6, rounded up to a power of two. 6 is 1.5 * 4, so a mantissa over 1.5 carries.
    const unsigned amax = __float_as_uint(largest<kBlockLanes>(x, 0));
    exponent = amax < 0x7f800000 ? max(int((amax + 0x3fffff) >> 23) - 2, 1) : kNan;
    if (exponent == kNan) return;
    const float inverse = __uint_as_float((254 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      // Codes are 0.5 apart up to 2, then 1 apart up to 4, then 2 apart. A tie goes to the even.
      const float size = fabsf(x[i]) * inverse;
      const unsigned code = min(min(__float2uint_rn(2 * size), __float2uint_rn(size) + 2),
                                __float2uint_rn(0.5f * size) + 4);
      codes |= (code | (__float_as_uint(x[i]) >> 28 & 8)) << 4 * i;
    }
  }

  DEVICE uint4 operand() const {
    const float scale = __uint_as_float(exponent << 23);  // for kNan, infinity times 0 is NaN
    float x[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int code = codes >> 4 * i & 7;
      const float size = 0.5f * max(max(code, 2 * code - 4), 4 * code - 16) * scale;
      x[i] = codes >> 4 * i & 8 ? -size : size;
    }
    return to_bf16(x);
  }

  DEVICE void write_key(char* values, char* scales) const {
    reinterpret_cast<unsigned*>(values)[part_id()] = codes;
    if (part_id() % kBlockLanes == 0) scales[part_id() / kBlockLanes] = exponent;
  }
};

template <>
struct Quantised<Encoding::kBf16> {
  static constexpr float factor = 1;
  uint4 pairs;

  DEVICE Quantised(const float (&x)[kEach], bool) : pairs(to_bf16(x)) {}
  DEVICE uint4 operand() const { return pairs; }
  DEVICE void write_key(char* values, char*) const {
    reinterpret_cast<uint4*>(values)[part_id()] = pairs;
  }
};
