// Converts the keys and queries of each format to bfloat16, which holds all their values exactly.
//
// A fragment is eight consecutive values, as four bfloat16 pairs. A dot product allows any order of
// its terms, so each format permutes a key's values in the way that is cheapest to convert, and
// permutes the queries alike.
#pragma once
#include "scoring/scoring.cuh"

// Four lanes share a vector: lane q loads its 16-byte chunks q, q + 4 and so on.
constexpr int kLaneFragments = kHeadSize / 32, kLaneChunks = kKeyBytes / 64;
constexpr int kChunkFragments = kLaneFragments / kLaneChunks;

DEVICE unsigned multiply_pairs(unsigned a, unsigned b) {
  unsigned product;  // sm_80 has no plain product; adding -0 changes nothing
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
  return product;
}

// A UE8M0 byte as the bits of a bfloat16: 0 is a subnormal, and 255 is NaN.
DEVICE unsigned widen_scale(unsigned byte) { return byte << 7 | ((byte + 1) & 254 ? 0 : 0x40); }

// Moving a narrow float's exponent and mantissa bits into a bfloat16 gives its value times a fixed
// power of two, even for subnormals. One multiplication then removes that factor.
DEVICE unsigned widen_fp8_bytes_1_and_3(unsigned word) {
  const unsigned magnitude = word >> 4 & 0x07f007f0, is_nan = (magnitude + 0x00100010) & 0x08000800;
  return multiply_pairs(magnitude | is_nan * 15 | (word & 0x80008000), 0x7b807b80);  // 2^120
}

DEVICE uint4 widen_fp8(unsigned first, unsigned second) {
  return {widen_fp8_bytes_1_and_3(first << 8), widen_fp8_bytes_1_and_3(first),
          widen_fp8_bytes_1_and_3(second << 8), widen_fp8_bytes_1_and_3(second)};
}

// A scale of at most 2, which is this byte, can be multiplied by 2^126 within bfloat16. That saves
// one of the two multiplications, and gives the same bits.
constexpr unsigned kLargestSmallScale = 128;

// Pairs value i with value i + 4. Each integer multiplication makes two copies of a 4-bit code: one
// places the code's sign bit, and the other its remaining three bits.
template <bool kSmallScale>
DEVICE uint4 widen_mxfp4(unsigned codes, unsigned scale_byte) {
  const unsigned scales =
      (kSmallScale ? (scale_byte + 126) << 7 : widen_scale(scale_byte)) * 0x10001;
  const auto widen = [&](unsigned copies) {
    const unsigned tiny = copies & 0x81c081c0;
    return multiply_pairs(kSmallScale ? tiny : multiply_pairs(tiny, 0x7e807e80), scales);  // 2^126
  };
  return {widen((codes & 0x000f000f) * 0x1040), widen((codes & 0x00f000f0) * 0x104),
          widen((codes >> 8 & 0x000f000f) * 0x1040), widen((codes >> 8 & 0x00f000f0) * 0x104)};
}

// The address of a lane's part of a key. Later keys are at constant offsets, which the load
// instructions add for free.
struct KeyAddress {
  const char *values, *scale;

  DEVICE KeyAddress(const char* page, unsigned key)
      : values(page + (key * kKeyBytes + threadIdx.x % 4 * 16)),
        scale(page + (kScalesStart + 4 * key + (kIsFp8 ? 0 : threadIdx.x % 4))) {}
};

// A lane's share of one key, as it is stored.
struct StoredKey {
  uint4 chunks[kLaneChunks];
  unsigned scale;  // MXFP4's byte for this lane's block, or FP8's word

  DEVICE void load(const KeyAddress& address, int keys_later) {
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i)
      chunks[i] = *reinterpret_cast<const uint4*>(address.values + keys_later * kKeyBytes + 64 * i);
    const char* own = address.scale + 4 * keys_later;
    if constexpr (kIsFp8) scale = *reinterpret_cast<const unsigned*>(own);
    if constexpr (kEncoding == Encoding::kMxfp4) scale = static_cast<unsigned char>(*own);
  }

  template <bool kSmallScale>
  DEVICE uint4 fragment(int index) const {
    const uint4 chunk = chunks[index / kChunkFragments];
    const unsigned words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    if constexpr (kIsFp8) return widen_fp8(words[index % 2 * 2], words[index % 2 * 2 + 1]);
    if constexpr (kEncoding == Encoding::kMxfp4)
      return widen_mxfp4<kSmallScale>(words[index % 4], scale);
    return chunk;
  }

  // The factor by which the key's score is multiplied.
  DEVICE float factor() const { return kIsFp8 ? fp8_scale(__uint_as_float(scale)) : 1.0f; }
};

// The fragment of a query vector that is multiplied by `StoredKey::fragment(index)`. Queries are
// FP8 if the keys are FP8, and bfloat16 otherwise.
DEVICE uint4 query_fragment(const char* queries, long long vector, int index) {
  const int chunk = index / kChunkFragments * 4 + lane_id() % 4;
  const long long fragment =
      vector * (kHeadSize / 8) + chunk * kChunkFragments + index % kChunkFragments;
  if constexpr (kIsFp8) {
    const uint2 bytes = reinterpret_cast<const uint2*>(queries)[fragment];
    return widen_fp8(bytes.x, bytes.y);
  }
  const uint4 pairs = reinterpret_cast<const uint4*>(queries)[fragment];
  if constexpr (kEncoding == Encoding::kMxfp4)
    return {__byte_perm(pairs.x, pairs.z, 0x5410), __byte_perm(pairs.x, pairs.z, 0x7632),
            __byte_perm(pairs.y, pairs.w, 0x5410), __byte_perm(pairs.y, pairs.w, 0x7632)};
  return pairs;
}
