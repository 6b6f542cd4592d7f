// Copies the keys of each row's blocks end to end into pages of the row's own, and writes the page
// table and the lengths of those. Any scorer then reads them, and gives the bits that it would give
// at the keys' first places.
//
// A thread block fills one page. A key on a page outside the cache is zeros, as for the scorers.
#include "windows.cuh"
#include "common/pages.cuh"

constexpr int kThreads = 128, kKeyPieces = kKeyBytes / 16;
constexpr int kOwnPieces = kPageTokens * kKeyPieces / kThreads;
constexpr bool kHasScales = kPageBytes > kScalesStart;

struct CollectArguments {
  BlockWindows windows;
  Indices table;
  const int* blocks;  // [rows, count], ascending and then -1
  const char* cache;
  char* pages;       // [rows, pages_each, kPageBytes]
  int* own_table;    // [rows, pages_each]
  int* own_lengths;  // [rows]
  long long entry_stride, page_stride;  // in bytes, of `table` and `cache`
  long long blocks_stride;              // in entries
  int cache_pages, count, pages_each;
};

// How many of a block's keys a row of `length` keys sees.
DEVICE int keys_seen(int block, int length) {
  return unsigned(block) < blocks_for(length) ? min(length - block * kBlockKeys, kBlockKeys) : 0;
}

DEVICE void write_length(const CollectArguments& arguments, const int* blocks, int row, int length) {
  __shared__ int warp_totals[kThreads / 32];
  int own = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < arguments.count; i += kThreads) own += keys_seen(blocks[i], length);
  own = warp_sum(own);
  if (lane_id() == 0) warp_totals[warp_id()] = own;
  __syncthreads();
  const int total = warp_sum(lane_id() < kThreads / 32 ? warp_totals[lane_id()] : 0);
  if (threadIdx.x == 0) arguments.own_lengths[row] = total;
}

extern "C" __global__ __launch_bounds__(kThreads) void collect_keys(
    const __grid_constant__ CollectArguments arguments) {
  __shared__ const uint4* sources[kPageTokens];
  const int row = blockIdx.x / arguments.pages_each, page = blockIdx.x % arguments.pages_each;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int* blocks = arguments.blocks + row * arguments.blocks_stride;
  const int column = page * kPageTokens + threadIdx.x, within = column % kBlockKeys;
  const bool has_key = threadIdx.x < kPageTokens && column / kBlockKeys < arguments.count;
  const int block = has_key ? blocks[column / kBlockKeys] : -1;
  const int length = arguments.windows.length(row);
  const bool seen = within < keys_seen(block, length);
  char* target = arguments.pages + 1ll * blockIdx.x * kPageBytes;

  // Find each key.
  const char* source = nullptr;
  const int place = (unsigned(block) * kBlockKeys + within) % kPageTokens;
  if (seen) {
    const char* entries = arguments.table.data + arguments.windows.owner(row) * arguments.table.stride;
    const unsigned number =
        arguments.table.at(entries + block * kBlockKeys / kPageTokens * arguments.entry_stride);
    if (number < arguments.cache_pages) source = arguments.cache + number * arguments.page_stride;
  }
  if (threadIdx.x < kPageTokens)
    sources[threadIdx.x] =
        source ? reinterpret_cast<const uint4*>(source + place * kKeyBytes) : nullptr;
  if (threadIdx.x == 0) arguments.own_table[blockIdx.x] = blockIdx.x;

  // Copy them. A page with none lies past the row's length, and is not read.
  if (__syncthreads_or(seen)) {
    unsigned scale = 0;
    if (kHasScales && source) scale = reinterpret_cast<const unsigned*>(source + kScalesStart)[place];
    uint4 pieces[kOwnPieces];
#pragma unroll
    for (int i = 0; i < kOwnPieces; ++i) {
      const int piece = i * kThreads + threadIdx.x;
      const uint4* key = sources[piece / kKeyPieces];
      pieces[i] = key ? __ldcs(key + piece % kKeyPieces) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kOwnPieces; ++i)
      reinterpret_cast<uint4*>(target)[i * kThreads + threadIdx.x] = pieces[i];
    if (kHasScales && threadIdx.x < kPageTokens)
      reinterpret_cast<unsigned*>(target + kScalesStart)[threadIdx.x] = scale;
  }
  if (page == 0) write_length(arguments, blocks, row, length);
}
