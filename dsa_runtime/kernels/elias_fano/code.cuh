// The Elias-Fano code of one row. sync/elias_fano.py specifies it, and has the same code for the
// CPU. One block takes a row, with a thread for each group of eight columns.
//
// The sizes are constants, which halves the instructions: every shift and offset is an immediate.
#pragma once
#include "common/device.cuh"

constexpr int kColumns = DSA_K, kLowBits = DSA_LOW_BITS;
constexpr int kGroupSize = 8, kGroups = (kColumns + kGroupSize - 1) / kGroupSize;
constexpr int kThreads = (kGroups + 31) / 32 * 32;
constexpr int kRowWords = (kGroups * (2 + kLowBits) + 3) / 4;
constexpr unsigned kLowMask = (1u << kLowBits) - 1;
static_assert(kLowBits <= 15, "a group's low bits must fit four words");

DEVICE bool has_group() { return kGroups == kThreads || threadIdx.x < kGroups; }

// A group's columns are strided, so that a warp reads and writes adjacent columns.
DEVICE int column_of(int member) { return threadIdx.x + member * kGroups; }
DEVICE bool has_column(int member) {
  return (member + 1) * kGroups <= kColumns || column_of(member) < kColumns;
}

// Where byte number `byte` of this thread's low bits is in a coded row.
DEVICE int low_byte_at(int byte) { return (2 + byte) * kGroups + threadIdx.x; }
