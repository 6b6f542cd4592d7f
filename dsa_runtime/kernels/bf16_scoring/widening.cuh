// Keys and queries of each format as bfloat16, which holds all their values exactly.
//
// A run is eight neighbouring values, as four pairs. A dot product does not care how they pair up,
// so each format pairs them as is cheapest, and deals its queries out alike.
#pragma once
#include "common/device.cuh"
#include "common/pages.cuh"

// Four lanes share a vector: lane q loads its 16-byte pieces q, q + 4 and so on.
constexpr int kLaneRuns = kHeadSize / 32, kLanePieces = kKeyBytes / 64;
constexpr int kPieceRuns = kLaneRuns / kLanePieces;

DEVICE unsigned multiply_pairs(unsigned a, unsigned b) {
  unsigned product;  // sm_80 has no plain product; adding -0 changes nothing
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
  return product;
}

// A UE8M0 byte as the bits of a bfloat16: 0 is a subnormal, and 255 is NaN.
DEVICE unsigned widen_scale(unsigned byte) { return byte << 7 | ((byte + 1) & 254 ? 0 : 0x40); }

// A narrow float whose exponent and mantissa are moved into a bfloat16's keeps its value, but for a
// power of two. That holds for subnormals too.
DEVICE unsigned widen_fp8_bytes_1_and_3(unsigned word) {
  const unsigned size = word >> 4 & 0x07f007f0, is_nan = (size + 0x00100010) & 0x08000800;
  return multiply_pairs(size | is_nan * 15 | (word & 0x80008000), 0x7b807b80);  // 2^120
}

DEVICE uint4 widen_fp8(unsigned first, unsigned second) {
  return {widen_fp8_bytes_1_and_3(first << 8), widen_fp8_bytes_1_and_3(first),
          widen_fp8_bytes_1_and_3(second << 8), widen_fp8_bytes_1_and_3(second)};
}

// A scale up to this one, which is 2, still fits bfloat16 times 2^126. That saves a product, and
// gives the same bits.
constexpr unsigned kLargestSmallScale = 128;

// Pairs value i with value i + 4. The product puts one copy of a code where its sign belongs, and
// one where its other three bits do.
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

// Where a lane's share of a key starts. Later keys are at constant distances, which cost nothing.
struct KeyPlace {
  const char *values, *scale;

  DEVICE KeyPlace(const char* page, unsigned key)
      : values(page + (key * kKeyBytes + threadIdx.x % 4 * 16)),
        scale(page + (kScalesStart + 4 * key + (kIsFp8 ? 0 : threadIdx.x % 4))) {}
};

// A lane's share of one key, as it is stored.
struct StoredKey {
  uint4 pieces[kLanePieces];
  unsigned scale;  // MXFP4's byte for this lane's block, or FP8's word

  DEVICE void load(const KeyPlace& place, int keys_later) {
#pragma unroll
    for (int i = 0; i < kLanePieces; ++i)
      pieces[i] = *reinterpret_cast<const uint4*>(place.values + keys_later * kKeyBytes + 64 * i);
    const char* own = place.scale + 4 * keys_later;
    if constexpr (kIsFp8) scale = *reinterpret_cast<const unsigned*>(own);
    if constexpr (kEncoding == Encoding::kMxfp4) scale = static_cast<unsigned char>(*own);
  }

  template <bool kSmallScale>
  DEVICE uint4 run(int index) const {
    const uint4 piece = pieces[index / kPieceRuns];
    const unsigned words[] = {piece.x, piece.y, piece.z, piece.w};
    if constexpr (kIsFp8) return widen_fp8(words[index % 2 * 2], words[index % 2 * 2 + 1]);
    if constexpr (kEncoding == Encoding::kMxfp4)
      return widen_mxfp4<kSmallScale>(words[index % 4], scale);
    return piece;
  }

  // On the key's score.
  DEVICE float factor() const {
    if constexpr (kEncoding == Encoding::kFp8) return __uint_as_float(scale);
    return kIsFp8 ? __uint_as_float(widen_scale(scale & 255) << 16) : 1.0f;
  }
};

// The run of a query vector that meets `StoredKey::run(index)`. Queries are FP8 beside FP8 keys,
// and bfloat16 otherwise.
DEVICE uint4 query_run(const char* queries, long long vector, int index) {
  const int piece = index / kPieceRuns * 4 + lane_id() % 4;
  const long long run = vector * (kHeadSize / 8) + piece * kPieceRuns + index % kPieceRuns;
  if constexpr (kIsFp8) {
    const uint2 bytes = reinterpret_cast<const uint2*>(queries)[run];
    return widen_fp8(bytes.x, bytes.y);
  }
  const uint4 pairs = reinterpret_cast<const uint4*>(queries)[run];
  if constexpr (kEncoding == Encoding::kMxfp4)
    return {__byte_perm(pairs.x, pairs.z, 0x5410), __byte_perm(pairs.x, pairs.z, 0x7632),
            __byte_perm(pairs.y, pairs.w, 0x5410), __byte_perm(pairs.y, pairs.w, 0x7632)};
  return pairs;
}
