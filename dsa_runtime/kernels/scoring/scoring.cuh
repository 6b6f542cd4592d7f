// The arguments that both scoring kernels take. launcher.py fills them.
#pragma once
#include "common/mapping.cuh"
#include "common/pages.cuh"

static_assert(kHeadSize == 128 && kPageTokens == 64, "the matrix instructions have these sizes");

struct Problem {
  Indices table, lengths, table_rows;
  const char* queries;   // FP8 [rows, heads, 128]
  const float* weights;  // [rows, heads]
  float* scores;
  long long row_stride;    // of `scores`, in entries
  long long entry_stride;  // bytes from one page's entry in `table` to the next
  int rows;
  int columns;  // whole pages, all of which `table` covers
  int tables;
  int skip_up_to;  // a window no longer than this is not scored
  int tile;        // only rows of one aligned run of this many may share a page's reading

  struct Row {
    int owner;  // its row of `table`
    int pages;  // to score
  };

  DEVICE Row row(int index) const {
    const int owner = table_rows ? table_rows[index] : index;
    const int length = min(lengths[index], columns);
    const bool wanted = length > skip_up_to && unsigned(owner) < tables;
    return {owner, wanted ? (length + kPageTokens - 1) / kPageTokens : 0};
  }

  DEVICE int page_number(int owner, int page) const {
    return table.at(table.data + owner * table.stride + page * entry_stride);
  }
};
