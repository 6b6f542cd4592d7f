// The layout of a key cache's page: the values of all its keys, and then their scales. The cache's
// KeyFormat defines the sizes, and pages.py passes them as macros.
#pragma once

enum class Encoding { kFp8, kFp8ByteScales, kMxfp4, kBf16 };
constexpr Encoding kEncoding = Encoding(DSA_ENCODING);
constexpr bool kIsFp8 = kEncoding == Encoding::kFp8 || kEncoding == Encoding::kFp8ByteScales;

constexpr int kHeadSize = DSA_HEAD_SIZE, kPageTokens = DSA_PAGE_TOKENS;
constexpr int kScalesStart = DSA_SCALES_START, kPageBytes = DSA_PAGE_BYTES;
constexpr int kKeyBytes = kScalesStart / kPageTokens;
