// A batch's windows, clipped in the same way as in the scorers. launcher.py fills this struct.
#pragma once
#define DSA_ANY_ARGUMENTS 1
#include "common/mapping.cuh"

constexpr int kBlockKeys = DSA_BLOCK_KEYS;

struct BlockWindows {
  Indices lengths, table_rows;
  int tables;
  int width;

  DEVICE int table_row(int row) const { return table_rows ? table_rows[row] : row; }
  DEVICE int length(int row) const {
    const int given = lengths[row];
    return unsigned(table_row(row)) < tables ? min(max(given, 0), width) : 0;
  }
};

DEVICE int blocks_for(int keys) { return (keys + kBlockKeys - 1) / kBlockKeys; }
