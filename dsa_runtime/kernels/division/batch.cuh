// What a division reads of a batch: the rows' lengths and sequences, and no page number.
#pragma once
#include "common/mapping.cuh"

DEVICE int pages_for(int tokens) { return (tokens + DSA_PAGE_TOKENS - 1) / DSA_PAGE_TOKENS; }

struct DividedBatch {
  Indices lengths, table_rows;
  int rows, tables, width, k;
  int ranks, rank;

  struct Row {
    int owner;   // its row of the page table
    int length;  // as far as the table reaches
  };

  DEVICE int owner(int index) const { return table_rows ? table_rows[index] : index; }

  // Past the last there are empty rows. It has no branch, so that several rows' loads overlap.
  DEVICE Row row(int index) const {
    const int real = min(index, rows - 1), length = min(max(lengths[real], 0), width);
    const int own = owner(real) | -(index >= rows);
    return {own, unsigned(own) < tables ? length : 0};
  }

  // A window of at most k tokens is selected whole, without scores.
  DEVICE int pages_to_score(Row row) const { return row.length > k ? pages_for(row.length) : 0; }
};
