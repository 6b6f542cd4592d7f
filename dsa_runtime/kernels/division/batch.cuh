// The part of a batch that the division among ranks depends on: each row's length and sequence. It
// includes no page number, because ranks may keep the same keys in different pages.
#pragma once
#include "common/header.cuh"

DEVICE int pages_for(int tokens) { return (tokens + DSA_PAGE_TOKENS - 1) / DSA_PAGE_TOKENS; }

struct DividedBatch {
  Indices lengths, table_rows;
  DigestInputs digest;
  int rows, tables, width, k;
  int ranks, rank;

  struct Row {
    int table_row;
    int length;  // clipped to what the page table covers
  };

  DEVICE int table_row(int index) const { return table_rows ? table_rows[index] : index; }

  // Rows past the last are empty. There is no branch here, so that the loads of several rows
  // overlap.
  DEVICE Row row(int index) const {
    const int real = min(index, rows - 1), length = min(max(lengths[real], 0), width);
    const int own = table_row(real) | -(index >= rows);
    return {own, unsigned(own) < tables ? length : 0};
  }

  // A window of at most k tokens is selected whole, without scores.
  DEVICE int pages_to_score(Row row) const { return row.length > k ? pages_for(row.length) : 0; }
};
