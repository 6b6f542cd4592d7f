// Compresses the positions that one layer of an engine selected, and writes them straight into a
// ring buffer in host memory. One block takes a row.
//
// The code is built in shared memory, so that only the bytes in use cross the bus, in 16-byte
// stores. The ring's current row is read on the device, so a captured graph follows the ring.
#include "packing/rice.cuh"

constexpr int kHeaderBytes = 16;

struct PackArguments {
  int* positions;   // [rows, k]
  const int* step;  // the number of rows to compress, and the ring's row for the first
  char* records;    // this layer's record in the ring's row 0
  long long row_stride;
  long long ring_row_bytes;
  int k;
  int record_bytes;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    pack_rows(const __grid_constant__ PackArguments arguments) {
  extern __shared__ int4 code[];
  __shared__ unsigned warp_totals[kWarps];
  const int thread = threadIdx.x, room = arguments.record_bytes - kHeaderBytes;
  for (int i = thread; i < room / 16; i += kThreads) code[i] = {0, 0, 0, 0};
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int number = blockIdx.x;
  if (number >= arguments.step[0]) return;

  // Phase 1: measure the row. The ring has no room for a verbatim row, or for a longer code than a
  // selection has. Such a row gets a count of -1.
  const Row row{arguments.positions + number * arguments.row_stride, 1, arguments.k};
  const long long ring_row = arguments.step[1] + number;
  int4* record = reinterpret_cast<int4*>(arguments.records + ring_row * arguments.ring_row_bytes);
  const RowForm form = measure_row(row, warp_totals);
  const int code_bytes = form.low_bytes() + form.size;
  if (form.count == kVerbatim || code_bytes > room) {
    if (thread == 0) *record = {kVerbatim, 0, 0, 0};
    return;
  }
  if (thread == 0)
    *record = {form.count, form.width, form.size, form.count ? row[form.count - 1] + 1 : 0};
  if (!form.size) return;

  // Phase 2: set the bits in shared memory, and copy them to the ring.
  unsigned* words = reinterpret_cast<unsigned*>(code);
  encode_row(row, form, BitWriter(words, 0), BitWriter(words, form.low_bytes()), warp_totals);
  __syncthreads();
  for (int i = thread; i * 16 < code_bytes; i += kThreads) record[1 + i] = code[i];
}
