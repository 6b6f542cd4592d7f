// A row of tokens: those of its selected groups, then its tail, then -1, all mapped. A position
// that the table lacks becomes -1. cache/grouping.py has the same in plain torch.
#pragma once
#include "common/mapping.cuh"

// The tokens after the last group that a row sees.
struct Tail {
  int first, count;

  DEVICE int at(int index) const { return index < count ? first + index : -1; }
};

struct Expansion {
  Destination to;
  Indices tokens;  // each row's length; absent if there is no tail
  int size;        // tokens in a group
  int width;       // of `to`
  int unseen;      // 1 if a row does not see the group that it finishes
  int most_tokens;

  DEVICE Tail tail_of(int row) const {
    const int length = tokens ? min(tokens[row], most_tokens) : 0;
    const int first = length > 0 ? (length - unseen) / size * size : 0;
    return {first, length - first};
  }
};
