// Which rows a launch works on, and where their scores are in the scratch buffer.
//
// Usually a launch takes all rows, and their scores are a matrix. But if the page table is so wide
// that such a matrix might not fit the scratch buffer, the kernels are compiled with DSA_COMPACTED.
// plan_chunks.cu then compacts the scores, by laying the rows end to end at their real lengths, and
// divides the rows into chunks that do fit.
#pragma once
#include "common/device.cuh"

struct ChunkPlan {
  int chunks;
  unsigned started, finished;  // later_chunks.cu counts its tasks here
  int firsts[1];               // each chunk's first row, and then the number of rows
};

struct Compaction {
  ChunkPlan* plan;
  long long* starts;  // [rows + 1]: the number of scores before each row
};

// `count` rows from `first` on.
struct RowSpan {
  int first, count;
  long long start;  // the number of scores before row `first`, if the scores are compacted

  // The rows of the first chunk if the scores are compacted, and otherwise all `rows`.
  DEVICE static RowSpan leading(const Compaction& compaction, int rows) {
    return {0, DSA_COMPACTED ? compaction.plan->firsts[1] : rows, 0};
  }

  // Where the scores of row `first + row` start in the scratch.
  DEVICE long long offset(const Compaction& compaction, unsigned row, long long stride) const {
    return DSA_COMPACTED ? compaction.starts[first + row] - start : row * stride;
  }
};
