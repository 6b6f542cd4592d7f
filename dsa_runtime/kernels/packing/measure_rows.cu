// The first pass of compressing a layer: decides each row's form, and how much of each stream the
// row takes. A prefix sum of those amounts then gives the layer's directory.
#include "packing/rice.cuh"

struct MeasureArguments {
  Rows rows;
  long long* directory;  // [6, rows]
};

extern "C" __global__ void __launch_bounds__(kThreads)
    measure_rows(const __grid_constant__ MeasureArguments arguments) {
  __shared__ unsigned warp_totals[kWarps];
  wait_for_previous_kernel();
  const RowForm form = measure_row(arguments.rows[blockIdx.x], warp_totals);
  if (threadIdx.x) return;
  const int fields[] = {form.count,       form.width, form.size,
                        form.low_bytes(), form.size,  form.count == kVerbatim};
  long long* next = arguments.directory + blockIdx.x;
  for (const int field : fields) *next = field, next += gridDim.x;
}
