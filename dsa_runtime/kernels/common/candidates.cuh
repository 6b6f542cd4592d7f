// What ranks send each other when they divide a row's keys. sync/candidates.py has the format.
#pragma once
#include "common/device.cuh"

// Where a list of candidates starts in a buffer, in quads of four words.
struct ListPlace {
  int positions;  // each plus 1, so that 0 is none
  int keys;       // 0: the list has none, because it is the row's answer
};

// The lists that hold one row's candidates.
struct alignas(16) RowLists {
  int length;  // of the whole row
  int count;   // 0: the row needs no scores
  ListPlace first, second;
  int step;      // quads from the second list to the third, and so on
  int in_order;  // laid end to end, their positions ascend
};

// A score travels as a key, which is never 0. Its rank key compares as scores rank: -0.0 as +0.0,
// and every NaN above +inf. This turns either into the other.
DEVICE unsigned rank_key(unsigned key) { return key ^ unsigned(int(key) >> 31) >> 1; }

// The score, or the float just below it; +inf for a NaN. So it keeps the order, and may tie.
DEVICE float value_of(unsigned key) { return __uint_as_float(~key); }

DEVICE unsigned candidate_key(float score) {
  const unsigned bits = __float_as_uint(score);
  return ~(score > 0 ? bits - 1 : score <= 0 ? bits | 0x80000000 : 0x7f800000);
}
