// The expansion of selected pooled keys into a row of token indices: the tokens of each selected
// key, then the tail, then -1s, all mapped. A position past the end of the page table becomes -1.
// cache/grouping.py does the same in plain torch.
#pragma once
#include "common/mapping.cuh"

// The tail: the tokens after the last pooled key that a row can see. They are always selected.
struct Tail {
  int first, count;

  DEVICE int at(int index) const { return index < count ? first + index : -1; }
};

struct Expansion {
  Destination to;
  Indices tokens;  // each row's length in tokens; absent if there is no tail
  int size;        // tokens in a pooled key
  int width;       // of `to`
  int unseen;      // 1 if a row cannot see the pooled key that its own token completes
  int max_tokens;

  DEVICE Tail tail_of(int row) const {
    const int length = tokens ? min(tokens[row], max_tokens) : 0;
    const int first = length > 0 ? (length - unseen) / size * size : 0;
    return {first, length - first};
  }
};
