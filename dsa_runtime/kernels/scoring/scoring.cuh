// The arguments that every scoring kernel takes. launcher.py fills them.
//
// The score of a query row and a key is the sum, over the heads, of weight * max(query . key, 0),
// times the key's scale.
#pragma once
#include "common/chunk.cuh"
#include "common/mapping.cuh"
#include "common/pages.cuh"

static_assert(kPageTokens == 64, "the matrix instructions have this size");

#ifdef DSA_LATER_CHUNKS
__shared__ RowSpan later_span;  // the chunk that this block is working on
#endif

// The methods of this struct take a row's index in the whole batch. All other scoring code counts
// rows from the launch's first row, `span().first`.
struct ScoringCall {
  Indices table, lengths, table_rows;
  Compaction compaction;
  const char* queries;   // [rows, heads, head size], FP8 or bfloat16 as the key format has them
  const float* weights;  // [rows, heads]
  float* scores;
  long long row_stride;    // of `scores`, in entries
  long long entry_stride;  // bytes between the entries of a row of `table`
  int rows;
  int columns;  // of `scores`: whole pages, all of which `table` covers
  int tables;
  int skip_up_to;  // a window no longer than this is not scored
  int tile;        // rows share a read of their pages only within aligned tiles of this many rows

  struct Row {
    int table_row;
    int pages;  // to score
  };

#ifdef DSA_LATER_CHUNKS
  DEVICE RowSpan span() const { return later_span; }
#else
  DEVICE RowSpan span() const { return RowSpan::leading(compaction, rows); }
#endif
  DEVICE int table_row(int index) const { return table_rows ? table_rows[index] : index; }

  DEVICE Row row(int index) const {
    const int own = table_row(index), length = min(lengths[index], columns);
    const bool wanted = length > skip_up_to && unsigned(own) < tables;
    return {own, wanted ? (length + kPageTokens - 1) / kPageTokens : 0};
  }

  DEVICE int page_number(int table_row, int page) const {
    return table.at(table.data + table_row * table.stride + page * entry_stride);
  }
};

// An FP8 key's scale, given the four bytes that its page holds for it. Of a UE8M0 scale only the
// first byte counts: byte e means 2^(e - 127), and 255 means NaN.
DEVICE float fp8_scale(float stored) {
  if constexpr (kEncoding == Encoding::kFp8) return stored;
  const float power = fabsf(__uint_as_float(__float_as_uint(stored) << 23));
  // The shift has turned byte 0 into zero, and byte 255 into infinity, which times zero is NaN.
  return fmaf(power, 0.0f, fmaxf(power, 0x1p-127f));
}

// One level of the sum over heads. For two lanes `distance` apart, returns the sum of their `a` in
// the lower lane, and the sum of their `b` in the upper.
DEVICE float add_across(float a, float b, int distance) {
  const bool upper = lane_id() & distance;
  return (upper ? b : a) + __shfl_xor_sync(kAllLanes, upper ? a : b, distance);
}

// The cache and the arguments of the scorers that read pages with ordinary loads, not with TMA.
struct StridedPages {
  const char* data;
  long long count, stride;
};

struct StridedArguments {
  StridedPages cache;
  ScoringCall call;
};
