// The Elias-Fano code of one row. sync/elias_fano.py specifies it, and has the same code for the
// CPU. One block takes a row, with a thread for each group of eight columns.
#pragma once
#include "common/device.cuh"

constexpr int kGroupSize = 8;
// Four positions' low bits must fit one 64-bit word with room to shift.
constexpr int kMaxLowBits = 15;

struct RowCode {
  int k, low_bits, groups;
  int row_words;

  // A group's columns are strided, so that a warp reads and writes adjacent columns.
  DEVICE int column(int member) const { return threadIdx.x + member * groups; }

  // Where byte number `byte` of this thread's low bits is in a coded row.
  DEVICE int low_byte_at(int byte) const { return (2 + byte) * groups + threadIdx.x; }
};
