// The arguments that both scoring kernels take. launcher.py fills them.
#pragma once
#include "common/chunk.cuh"
#include "common/mapping.cuh"
#include "common/pages.cuh"

static_assert(kPageTokens == 64, "the matrix instructions have this size");

#ifdef DSA_LATER_CHUNKS
__shared__ RowSpan later_span;  // the chunk that this block is at
#endif

// Its methods count rows from the batch's first; everything else counts them from the launch's.
struct ScoringCall {
  Indices table, lengths, table_rows;
  Packing packing;
  const char* queries;   // FP8 [rows, heads, 128]
  const float* weights;  // [rows, heads]
  float* scores;
  long long row_stride;    // of `scores`, in entries
  long long entry_stride;  // bytes from one page's entry in `table` to the next
  int rows;
  int columns;  // whole pages, all of which `table` covers
  int tables;
  int skip_up_to;  // a window no longer than this is not scored
  int tile;        // only rows of one aligned run of this many read pages together

  struct Row {
    int owner;  // its row of `table`
    int pages;  // to score
  };

#ifdef DSA_LATER_CHUNKS
  DEVICE RowSpan span() const { return later_span; }
#else
  DEVICE RowSpan span() const { return RowSpan::leading(packing, rows); }
#endif
  DEVICE int owner(int index) const { return table_rows ? table_rows[index] : index; }

  DEVICE Row row(int index) const {
    const int own = owner(index), length = min(lengths[index], columns);
    const bool wanted = length > skip_up_to && unsigned(own) < tables;
    return {own, wanted ? (length + kPageTokens - 1) / kPageTokens : 0};
  }

  DEVICE int page_number(int owner, int page) const {
    return table.at(table.data + owner * table.stride + page * entry_stride);
  }
};
