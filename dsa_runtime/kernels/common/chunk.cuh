// The rows that one launch takes, and where their scores lie.
//
// With DSA_PACKED, the batch's widest windows might not fit the scratch. Then plan_chunks.cu has
// packed the rows end to end by their real lengths, and cut them into chunks that do fit.
#pragma once
#include "common/device.cuh"

struct ChunkPlan {
  int chunks;
  unsigned started, finished;  // pieces of work, for later_chunks.cu
  int firsts[1];               // each chunk's first row, and then the number of rows
};

struct Packing {
  ChunkPlan* plan;
  long long* starts;  // for each row and for the end, the scores before it
};

// `count` rows from `first` on.
struct RowSpan {
  int first, count;
  long long start;  // the scores before the first, if they are packed

  // The first chunk, or all `rows`.
  DEVICE static RowSpan leading(const Packing& packing, int rows) {
    return {0, DSA_PACKED ? packing.plan->firsts[1] : rows, 0};
  }

  // Where the scores of row `first + row` start in the scratch.
  DEVICE long long offset(const Packing& packing, unsigned row, long long stride) const {
    return DSA_PACKED ? packing.starts[first + row] - start : row * stride;
  }
};
