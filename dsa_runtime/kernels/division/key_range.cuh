// The range of a row's keys that this rank scores and selects from. It may be the whole row, or
// empty.
#pragma once
#include "common/candidates.cuh"

struct alignas(16) KeyRange {
  int start;        // the position of the first key that is scored, at the start of a page
  int tokens;       // how many keys are scored
  int entry;        // the index of the first page's entry among the page table's elements
  int run_start;    // the first row of the run that reads these pages together
  int skip, count;  // the scores to select from, which leaves out the forced tokens
  ListPlace place;  // of this range's candidates in the send buffer
};
