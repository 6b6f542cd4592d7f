// The candidate lists that ranks exchange when they divide a row's keys among them. A candidate is
// a position and its score. sync/candidates.py describes the buffer.
#pragma once
#include "common/device.cuh"

// Where a list's positions and its keys start in the buffer, in units of int4 (16 bytes).
struct ListPlace {
  int positions;  // stored as position + 1, so that 0 means no candidate
  int keys;       // 0 if the list has no keys, because it is the row's final answer
};

// The lists that hold one row's candidates.
struct alignas(16) RowLists {
  int length;  // of the whole row
  int count;   // 0: the row needs no scores
  ListPlace first, second;
  int step;      // int4s from the second list to the third, and so on
  int in_order;  // whether the positions ascend across the concatenated lists
};

// A score is sent as a key (`candidate_key`), which is never 0. This converts a key to or from its
// order-preserving radix key, which compares as unsigned in the order that scores rank: -0.0 equals
// +0.0, and every NaN is above +inf.
DEVICE unsigned radix_key(unsigned key) { return key ^ unsigned(int(key) >> 31) >> 1; }

// Returns a key's score or the float just below it, and +inf for a NaN. Two different keys may give
// the same value, but never values in the wrong order.
DEVICE float value_of(unsigned key) { return __uint_as_float(~key); }

DEVICE unsigned candidate_key(float score) {
  const unsigned bits = __float_as_uint(score);
  return ~(score > 0 ? bits - 1 : score <= 0 ? bits | 0x80000000 : 0x7f800000);
}
