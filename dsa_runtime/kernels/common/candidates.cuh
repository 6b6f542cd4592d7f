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
  int step;  // quads from the second list to the third, and so on
  int spare;
};

// Compares as scores rank: -0.0 as +0.0, and every NaN above +inf. Never 0, which stands for none.
DEVICE unsigned candidate_key(float score) {
  const unsigned bits = __float_as_uint(score), magnitude = bits & 0x7fffffff;
  return 0x80000000u + (magnitude > 0x7f800000 ? 0x7f800001 : bits >> 31 ? -magnitude : magnitude);
}
