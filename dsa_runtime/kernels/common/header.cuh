// The header that each rank sends with its part of a sharded call, so that the ranks notice when
// their calls differ. sync/header.py explains it, and does the same on the CPU.
#pragma once
#include "common/mapping.cuh"
#include "common/scan.cuh"

struct alignas(16) Header {
  int failed;
  int first_column, end_column;  // of a contiguous slice under context parallelism; otherwise 0
  unsigned digest;               // 0 if the rank was not told the lengths
};

// A bijection in which every input bit affects every output bit.
DEVICE unsigned mix(unsigned bits) {
  bits *= 0x9e3779b1u;
  bits = (bits ^ bits >> 15) * 0x85ebca77u;
  return bits ^ bits >> 13;
}

// What a digest covers besides the windows.
struct DigestInputs {
  Indices tokens;  // each row's length in tokens, if pooled keys are expanded with a tail
  int settings;    // the host's digest of the call's settings

  // The whole block must call this. `window(row)` returns the row's length, and one more number
  // that the ranks must agree on. The rows' terms are added up, so their order does not matter.
  template <typename Window>
  DEVICE void write_header(Header* header, int rows, Window window, int2 columns = {}) const {
    __shared__ unsigned warp_totals[32];
    unsigned sum = 0;
#pragma unroll 1
    for (int row = threadIdx.x; row < rows; row += blockDim.x) {
      const int own_tokens = tokens ? max(tokens[row], 0) : 0;
      const int2 own = window(row);
      sum += mix(mix(mix(mix(row + 1) + max(own.x, 0)) + own.y) + own_tokens);
    }
    sum = sum_block(sum, warp_totals);
    if (threadIdx.x == 0) *header = {0, columns.x, columns.y, max(sum + settings, 1u)};
  }
};

// Where the ranks' headers are in a received buffer, and where to report that they differ.
struct ReceivedHeaders {
  int* mismatch;  // in pinned host memory; null in a group of one
  int ranks;
  int step;  // from one header to the next, in headers

  struct Outcome {
    bool failed, differ;
  };

  // A whole warp must call this. A rank that failed reports that itself, so then nothing differs.
  DEVICE Outcome check(const int* received) const {
    const Header* headers = reinterpret_cast<const Header*>(received);
    const unsigned expected = headers->digest;
    // Every warp of a large launch comes here, so the usual case takes one load and one vote.
    const Header first = headers[min(lane_id(), ranks - 1) * (long long)step];
    const bool usual = ranks <= 32 && !(first.failed | first.end_column | first.digest ^ expected);
    if (LIKELY(__all_sync(kAllLanes, usual))) return {false, false};

    int failed = 0, other_rank = 0;
    unsigned columns = 0, ends = 0;
#pragma unroll 1
    for (int rank = lane_id(); rank < ranks; rank += 32) {
      const Header own = headers[1ll * rank * step];
      failed |= own.failed;
      if (own.digest && own.digest != expected) other_rank = rank;
      columns += own.end_column - own.first_column;
      ends += mix(own.end_column) - mix(own.first_column);
    }
    if (__any_sync(kAllLanes, failed)) return {true, false};
    // If slices cover each column once, every end but the last is another's start, and cancels.
    const bool covered = unsigned(warp_sum(ends)) == mix(warp_sum(columns));
    other_rank = __reduce_max_sync(kAllLanes, other_rank);
    const bool differ = other_rank || !covered;
    if (differ && mismatch && blockIdx.x == 0 && threadIdx.x == 0)
      *mismatch = other_rank ? other_rank : -1;
    return {false, differ};
  }
};

// Rows of `words` int32 each: contiguous ones, or those in the parts of ranks that sent whole rows.
struct ReceivedRows {
  const int* source;
  const int2* places;       // each row's rank and index in it; null if rows went round-robin
  ReceivedHeaders headers;  // of no ranks, if the rows are contiguous

  DEVICE const int* row(int row, int words) const {
    if (!headers.ranks) return source + 1ll * row * words;
    const auto [rank, index] = places ? places[row] : int2{row % headers.ranks, row / headers.ranks};
    return source + 4 * (1ll * rank * headers.step + 1) + 1ll * index * words;
  }

  // A whole warp must call this. A rank that failed has sent empty rows, and the other ranks' rows
  // are still right, so that is not a difference.
  DEVICE bool differ() const { return headers.ranks && headers.check(source).differ; }
};
