// The sizes of a key cache's pages, which the cache's KeyFormat defines (pages.py).
#pragma once

constexpr int kHeadSize = DSA_HEAD_SIZE, kPageTokens = DSA_PAGE_TOKENS;
constexpr int kScalesStart = DSA_SCALES_START, kPageBytes = DSA_PAGE_BYTES;
