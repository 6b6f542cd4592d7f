// Counts each row's positions and finds the largest, for a replay to compare with the row's window.
#include "packing/rice.cuh"

struct SummaryArguments {
  Rows rows;
  int* summary;  // [2, rows]: how many values are 0 or more, and the largest value
};

extern "C" __global__ void __launch_bounds__(kThreads)
    summarise_rows(const __grid_constant__ SummaryArguments arguments) {
  __shared__ unsigned warp_totals[kWarps];
  __shared__ int warp_largest[kWarps];
  wait_for_previous_kernel();
  const Row row = arguments.rows[blockIdx.x];
  int own_count = 0, largest = row[0];
#pragma unroll 8
  for (long long column = threadIdx.x; column < row.k; column += kThreads) {
    const int value = row[column];
    own_count += value >= 0, largest = max(largest, value);
  }
  largest = __reduce_max_sync(kAllLanes, largest);
  if (lane_id() == 0) warp_largest[warp_id()] = largest;
  const int count = sum_block<kThreads>(own_count, warp_totals);
  if (threadIdx.x) return;
  for (const int of_warp : warp_largest) largest = max(largest, of_warp);
  arguments.summary[blockIdx.x] = count, arguments.summary[gridDim.x + blockIdx.x] = largest;
}
