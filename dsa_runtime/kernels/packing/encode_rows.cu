// The second pass of compressing a layer: writes each row where the layer's directory says. The
// streams `low` and `high` must be zeroed, and be made of whole 32-bit words.
#include "packing/layer.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    encode_rows(const __grid_constant__ LayerArguments arguments) {
  __shared__ unsigned warp_totals[kWarps];
  wait_for_previous_kernel();
  const LayerStreams& layer = arguments.layer;
  const DirectoryEntry entry = layer.entry(blockIdx.x);
  const Row row = arguments.rows[blockIdx.x];
  if (entry.form.size) {
    const BitWriter low(reinterpret_cast<unsigned*>(layer.low), entry.low);
    const BitWriter high(reinterpret_cast<unsigned*>(layer.high), entry.high);
    encode_row(row, entry.form, low, high, warp_totals);
  } else if (entry.form.count == kVerbatim) {
    for (long long column = threadIdx.x; column < row.k; column += kThreads)
      layer.verbatim[entry.verbatim * row.k + column] = row[column];
  }
}
