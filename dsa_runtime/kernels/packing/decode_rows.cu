// Decompresses consecutive rows of a layer. Every address comes from the layer's table, which was
// checked against the streams' lengths when its file was read, and none from the streams' bytes.
#include "packing/layer.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    decode_rows(const __grid_constant__ LayerArguments arguments) {
  __shared__ unsigned warp_totals[kWarps];
  __shared__ SharedTile tile;
  wait_for_previous_kernel();
  const LayerStreams& layer = arguments.layer;
  const DirectoryEntry entry = layer.entry(blockIdx.x);
  const RowForm& form = entry.form;
  const Row row = arguments.rows[blockIdx.x];
  if (form.size)
    decode_row(form, layer.low + entry.low, layer.high + entry.high, row, tile, warp_totals);

  // The columns that have no code: a verbatim row, the positions of a whole window, and padding.
  const int coded = form.size ? form.count : 0;
  for (long long column = coded + threadIdx.x; column < row.k; column += kThreads) {
    if (form.count == kVerbatim)
      row[column] = layer.verbatim[entry.verbatim * row.k + column];
    else
      row[column] = column < form.count ? column : -1;
  }
}
