// The layout of a key cache's pages, which the cache's KeyFormat defines (pages.py).
#pragma once

enum class Encoding { kFp8, kFp8ByteScales, kMxfp4, kBf16 };
constexpr Encoding kEncoding = Encoding(DSA_ENCODING);
constexpr bool kIsFp8 = kEncoding == Encoding::kFp8 || kEncoding == Encoding::kFp8ByteScales;

constexpr int kHeadSize = DSA_HEAD_SIZE, kPageTokens = DSA_PAGE_TOKENS;
constexpr int kScalesStart = DSA_SCALES_START, kPageBytes = DSA_PAGE_BYTES;
constexpr int kKeyBytes = kScalesStart / kPageTokens;
