// Context parallelism, where each rank stores an interleaved slice of every row's keys.
// `find_ranges` runs before a rank's top-k and finds the local columns to select from.
// `pack_candidates` runs after it, and turns the selected local columns into candidates for
// merge.cu. sync/context_parallel.py does the same on the CPU.
#define DSA_ANY_ARGUMENTS 1
#include "common/candidates.cuh"
#include "common/header.cuh"

// This rank's columns of the whole row: runs of `run` columns, the first at `first` and then one
// every `period`.
struct LocalColumns {
  long long first, run, period;

  DEVICE long long count_before(long long column) const {
    const long long past = max(column - first, 0ll);
    return past / period * run + min(past % period, run);
  }
  DEVICE long long whole_column(int local) const {
    return local / int(run) * period + local % int(run) + first;
  }
};

struct RangeArguments {
  Destination to;  // only its page table is used, to clip the windows
  Indices lengths, row_starts, local_lengths;
  DigestInputs digest;
  int* ranges;  // [2, rows]: the first local column to select from, and how many
  RowLists* lists;
  Header* header;
  LocalColumns local;
  int rows, columns, keep_first, keep_last;
  int ranks, list_vectors;
  int first_column, end_column;  // for the header

  DEVICE int length(int row) const { return min(lengths[row], RowWriter(to, row).reach()); }
  DEVICE int start(int row) const { return row_starts ? row_starts[row] : 0; }
};

extern "C" __global__ void find_ranges(const __grid_constant__ RangeArguments arguments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  // The last block has no rows, and only writes the header.
  if (blockIdx.x == gridDim.x - 1) {
    const auto window = [&](int row) {
      const int length = arguments.length(row), start = arguments.start(row);
      return int2{length, length > 0 ? start : 0};
    };
    return arguments.digest.write_header(arguments.header, arguments.rows, window,
                                         {arguments.first_column, arguments.end_column});
  }
  const int row = blockIdx.x * blockDim.x + threadIdx.x, list_size = arguments.list_vectors;
  if (row >= arguments.rows) return;
  const int length = arguments.length(row);
  const long long start = arguments.start(row);
  long long columns = arguments.columns;
  if (arguments.local_lengths) columns = min(columns, max(arguments.local_lengths[row], 0) + 0ll);
  const int begin = min(arguments.local.count_before(start + arguments.keep_first), columns);
  const int end = min(arguments.local.count_before(start + length - arguments.keep_last), columns);
  arguments.ranges[row] = begin, arguments.ranges[arguments.rows + row] = end - begin;
  const int place = 1 + 2 * row * list_size, step = 1 + 2 * arguments.rows * list_size;
  arguments.lists[row] = {length,
                          arguments.ranks,
                          {place, place + list_size},
                          {place + step, place + step + list_size},
                          step};
}

struct PackArguments {
  const char* scores;
  const int* found;   // [rows, count], counted from `begins`
  const int* begins;  // for the same rows as `row_starts` and `lists`
  Indices row_starts;
  int* lists;
  LocalColumns local;
  long long row_stride;  // of `scores`, in entries
  int count, list_words, blocks_per_row;
};

DEVICE float read_score(const char* scores, long long entry) {
  if (DSA_FLOAT32) return reinterpret_cast<const float*>(scores)[entry];
  const unsigned short bits = reinterpret_cast<const unsigned short*>(scores)[entry];
  return DSA_BFLOAT16 ? bf16_to_float(bits) : half_to_float(bits);
}

extern "C" __global__ void pack_candidates(const __grid_constant__ PackArguments arguments) {
  const long long row = blockIdx.x / arguments.blocks_per_row;
  const int entry = blockIdx.x % arguments.blocks_per_row * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (entry >= arguments.list_words) return;
  const int found = entry < arguments.count ? arguments.found[row * arguments.count + entry] : -1;
  const int column = arguments.begins[row] + found;
  const int start = arguments.row_starts ? arguments.row_starts[row] : 0;
  int* list = arguments.lists + 2 * row * arguments.list_words + entry;
  list[0] = found < 0 ? 0 : arguments.local.whole_column(column) - start + 1;
  list[arguments.list_words] =
      found < 0 ? 0
                : candidate_key(read_score(arguments.scores, row * arguments.row_stride + column));
}
