// What a division reads of a batch: the rows' lengths and sequences, and no page number.
#pragma once
#define DSA_ANY_ARGUMENTS 1
#include "common/mapping.cuh"

constexpr int kPageTokens = DSA_PAGE_TOKENS;

DEVICE int pages_for(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

struct DividedBatch {
  Indices lengths, table_rows;
  int rows, tables, width, k;
  int ranks, rank;

  struct Row {
    int owner;   // its row of the page table
    int length;  // as far as the table reaches
  };

  DEVICE int owner(int index) const { return table_rows ? table_rows[index] : index; }

  DEVICE Row row(int index) const {
    if (index >= rows) return {-1, 0};
    const int own = owner(index), length = min(max(lengths[index], 0), width);
    return {own, unsigned(own) < tables ? length : 0};
  }

  // A window of at most k tokens is selected whole, without scores.
  DEVICE int pages_to_score(Row row) const { return row.length > k ? pages_for(row.length) : 0; }
};
