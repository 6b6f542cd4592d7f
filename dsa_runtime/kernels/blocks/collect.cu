// For selection within candidate blocks (runs of keys that an earlier layer chose). Gathers the
// keys of each row's candidate blocks into new pages for that row, and writes a page table and
// lengths for those pages. The bytes are copied unchanged, so any scorer gives the same bits on the
// copy as on the cache.
//
// One thread block fills one page. As in the scorers, a page number outside the cache reads as
// zeros.
#include "windows.cuh"
#include "common/pages.cuh"
#include "common/scan.cuh"

constexpr int kThreads = 128, kChunksPerKey = kKeyBytes / 16;
constexpr int kChunksPerThread = kPageTokens * kChunksPerKey / kThreads;
constexpr bool kHasScales = kPageBytes > kScalesStart;

struct CollectArguments {
  BlockWindows windows;
  Indices table;
  const int* blocks;  // [rows, count], ascending and then -1
  const char* cache;
  char* pages;                          // [rows, pages_each, kPageBytes]
  int* own_table;                       // [rows, pages_each]
  int* own_lengths;                     // [rows]
  long long entry_stride, page_stride;  // in bytes, of `table` and of `cache`
  long long blocks_stride;              // in entries
  int cache_pages, count, pages_each;
};

// How many of a candidate block's keys are inside a window of `length` keys.
DEVICE int keys_seen(int block, int length) {
  return unsigned(block) < blocks_for(length) ? min(length - block * kBlockKeys, kBlockKeys) : 0;
}

DEVICE void write_length(const CollectArguments& arguments, const int* blocks, int row,
                         int length) {
  __shared__ int warp_totals[kThreads / 32];
  int own = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < arguments.count; i += kThreads) own += keys_seen(blocks[i], length);
  const int total = sum_block<kThreads>(own, warp_totals);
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

  // Phase 1: one thread for each key finds the key's address in the cache.
  const char* source = nullptr;
  const int token_in_page = (unsigned(block) * kBlockKeys + within) % kPageTokens;
  if (seen) {
    const char* entries =
        arguments.table.data + arguments.windows.table_row(row) * arguments.table.stride;
    const unsigned number =
        arguments.table.at(entries + block * kBlockKeys / kPageTokens * arguments.entry_stride);
    if (number < arguments.cache_pages) source = arguments.cache + number * arguments.page_stride;
  }
  if (threadIdx.x < kPageTokens)
    sources[threadIdx.x] =
        source ? reinterpret_cast<const uint4*>(source + token_in_page * kKeyBytes) : nullptr;
  if (threadIdx.x == 0) arguments.own_table[blockIdx.x] = blockIdx.x;

  // Phase 2: copy the keys, 16 bytes at a time. A page without any key is past the row's length,
  // and is never read.
  if (__syncthreads_or(seen)) {
    unsigned scale = 0;
    if (kHasScales && source)
      scale = reinterpret_cast<const unsigned*>(source + kScalesStart)[token_in_page];
    uint4 chunks[kChunksPerThread];
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      const int chunk = i * kThreads + threadIdx.x;
      const uint4* key = sources[chunk / kChunksPerKey];
      chunks[i] = key ? __ldcs(key + chunk % kChunksPerKey) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i)
      reinterpret_cast<uint4*>(target)[i * kThreads + threadIdx.x] = chunks[i];
    if (kHasScales && threadIdx.x < kPageTokens)
      reinterpret_cast<unsigned*>(target + kScalesStart)[threadIdx.x] = scale;
  }
  if (page == 0) write_length(arguments, blocks, row, length);
}
