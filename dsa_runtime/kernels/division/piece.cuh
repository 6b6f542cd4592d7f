// The part of a row that this rank scores and selects from. It may be all, or nothing.
#pragma once
#include "common/candidates.cuh"

struct alignas(16) RowPiece {
  int start;        // the position of the first key that is scored, at a page's start
  int tokens;       // how many are scored
  int entry;        // where the page table has the first page, counted in its elements
  int leader;       // the first of the rows that read these pages together
  int skip, count;  // the scores to select from, which leaves out the forced tokens
  ListPlace place;  // in what this rank sends
};
