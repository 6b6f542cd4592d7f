// Indexer scores for FP8 keys on GPUs without wgmma. FP8 converts exactly to FP16, for which every
// GPU since sm_80 has `mma.sync`. An MMA takes an M tile of 16 keys and an N tile of 8 query
// vectors.
//
// Each block takes an equal range of pages (schedule.cuh), and its warps hold the queries in
// registers.
//   - For several rows of a sequence, the block converts each page once, into shared memory. A warp
//     holds 64 query vectors. If there are too few rows for all the warps, the warps also divide a
//     page's keys.
//   - With DSA_ONE_ROW, nothing is shared: each warp loads and converts 16 keys of a page itself.
//
// A score's bits depend on none of these choices: each dot product is the same eight K steps, and
// the heads are added in the same order.
//
// Why bf16_scoring.cu, which can also take FP8 keys, does not replace this kernel: that kernel
// holds the keys in registers and rereads the queries from shared memory. With `portable=True` on
// an H200, it is 8 to 22% slower for a decode step with 64 heads, and 7 to 13% slower for a prefill
// with 32 or 64 heads, though faster for four draft rows with fewer heads. It also groups a
// vector's values into K steps differently, which changes the bits of 2 to 4% of the scores.
#include "schedule.cuh"

constexpr int kHeads = DSA_HEADS;
constexpr int kThreads = DSA_ONE_ROW ? 128 : 256;
constexpr int kBlocksPerSm = !DSA_ONE_ROW ? 1 : kHeads > 32 ? 2 : 4;  // as in launcher.py
constexpr int kWarpRows = DSA_ONE_ROW ? 1 : 64 / kHeads;
constexpr int kNTiles = kWarpRows * kHeads / 8;
constexpr int kSteps = kHeadSize / 16;  // K steps in a dot product

// Converts the FP8 values in bytes 1 and 3 to two FP16 values.
DEVICE unsigned widen_pair(unsigned word) {
  const unsigned magnitude = word >> 1 & 0x3f803f80;  // read as FP16, this is the value / 256
  const unsigned nan = (magnitude + 0x00800080) & 0x40004000;
  unsigned pair;
  asm("mul.rn.f16x2 %0, %1, %2;"
      : "=r"(pair)
      : "r"(magnitude | nan | (word & 0x80008000)), "r"(0x5c005c00));
  return pair;
}

// A lane takes quarter `lane % 4` of a vector, one word for each K step. Keys and queries are
// permuted alike, so the dot products are unchanged.
DEVICE uint2 widen_word(unsigned word) { return {widen_pair(word << 8), widen_pair(word)}; }

// The key of an M tile whose score this lane writes. A lane has the products of two keys: even
// lanes write the first, and odd lanes the second.
DEVICE int own_key(int m_tile) { return 16 * m_tile + lane_id() / 4 + lane_id() % 2 * 8; }

// A lane's part of keys `lane / 4` and `lane / 4 + 8` of an M tile, for `kCount` K steps, and the
// scale of its `own_key`.
template <int kCount>
struct RawKeys {
  struct alignas(16) Words {
    unsigned at[kCount];
  } keys[2];
  float scale;  // as stored: converting it here would wait for a load that is a page ahead

  // A page number outside the cache reads as zeros.
  DEVICE void load(const StridedPages& cache, unsigned number, int m_tile, int first_step) {
    *this = {};
    if (number >= cache.count) return;
    const char* page = cache.data + number * cache.stride;
    const char* own = page + (16 * m_tile + lane_id() / 4) * kHeadSize +
                      4 * (lane_id() % 4 * kSteps + first_step);
    keys[0] = *reinterpret_cast<const Words*>(own);
    keys[1] = *reinterpret_cast<const Words*>(own + 8 * kHeadSize);
    scale = reinterpret_cast<const float*>(page + kScalesStart)[own_key(m_tile)];
  }

  // The MMA's A operand for one K step.
  DEVICE uint4 widened(int step) const {
    const uint2 a = widen_word(keys[0].at[step]), b = widen_word(keys[1].at[step]);
    return {a.x, b.x, a.y, b.y};
  }
};

// A warp's query rows.
struct Queries {
  uint2 vectors[kNTiles][kSteps];
  float2 weights[kNTiles];

  DEVICE void load(const ScoringCall& call, int row, int rows) {
#pragma unroll
    for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
      const long long first =
          1ll * (row + min(8 * n_tile / kHeads, rows - 1)) * kHeads + 8 * n_tile % kHeads;
      struct alignas(16) Words {
        unsigned at[kSteps];
      };
      const char* vector = call.queries + (first + lane_id() / 4) * kHeadSize;
      const Words words = reinterpret_cast<const Words*>(vector)[lane_id() % 4];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) vectors[n_tile][step] = widen_word(words.at[step]);
      weights[n_tile] = reinterpret_cast<const float2*>(call.weights + first)[lane_id() % 4];
    }
  }

  // Scores one M tile for `rows` rows. `out` is the first row's score for this lane's key, and
  // `keys_of(step)` gives the A operands.
  template <typename KeysOf>
  DEVICE void score(KeysOf keys_of, float scale, float* out, long long stride, int rows) const {
    float4 dots[kNTiles] = {};  // two keys by two adjacent vectors
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 keys = keys_of(step);
#pragma unroll
      for (int n_tile = 0; n_tile < kNTiles; ++n_tile)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(dots[n_tile].x), "+f"(dots[n_tile].y), "+f"(dots[n_tile].z), "+f"(dots[n_tile].w)
            : "r"(keys.x), "r"(keys.y), "r"(keys.z), "r"(keys.w), "r"(vectors[n_tile][step].x),
              "r"(vectors[n_tile][step].y));
    }
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      float first = 0, second = 0;
#pragma unroll
      for (int n_tile = row * kHeads / 8; n_tile < (row + 1) * kHeads / 8; ++n_tile) {
        first = fmaf(max_or_nan(dots[n_tile].x, 0), weights[n_tile].x, first);
        first = fmaf(max_or_nan(dots[n_tile].y, 0), weights[n_tile].y, first);
        second = fmaf(max_or_nan(dots[n_tile].z, 0), weights[n_tile].x, second);
        second = fmaf(max_or_nan(dots[n_tile].w, 0), weights[n_tile].y, second);
      }
      float sum = add_across(first, second, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (row < rows && lane_id() % 4 < 2) out[row * stride] = sum * fp8_scale(scale);
    }
  }
};

// Prefetches a work item's keys one page ahead, and its page numbers two pages ahead.
template <int kCount>
struct PagePrefetcher {
  const StridedArguments& arguments;
  const WorkItem& item;
  int m_tile, first_step, upcoming;
  RawKeys<kCount> keys;

  DEVICE PagePrefetcher(const StridedArguments& arguments, const WorkItem& item, int m_tile,
                        int first_step)
      : arguments(arguments), item(item), m_tile(m_tile), first_step(first_step) {
    upcoming = number_of(item.first_page);
    load(item.first_page);
  }

  DEVICE int number_of(int page) const {
    return page < item.end_page ? arguments.call.page_number(item.table_row, page) : -1;
  }
  DEVICE void load(int page) {
    keys.load(arguments.cache, upcoming, m_tile, first_step);
    upcoming = number_of(page + 1);
  }
};

#if DSA_ONE_ROW

DEVICE void score_item(const StridedArguments& arguments, const WorkItem& item) {
  const ScoringCall& call = arguments.call;
  PagePrefetcher<kSteps> prefetcher(arguments, item, warp_id(), 0);
  Queries queries;
  queries.load(call, item.first, 1);
  float* out = call.scores + item.first * call.row_stride + own_key(warp_id());
#pragma unroll 1
  for (int page = item.first_page; page < item.end_page; ++page) {
    const RawKeys<kSteps> keys = prefetcher.keys;
    prefetcher.load(page + 1);
    queries.score([&](int step) { return keys.widened(step); }, keys.scale,
                  out + page * kPageTokens, 0, 1);
  }
}

#else

constexpr int kWarps = kThreads / 32, kMTiles = kPageTokens / 16;

DEVICE void score_item(const StridedArguments& arguments, const WorkItem& item) {
  __shared__ uint4 wide[2][kMTiles][kSteps][32];
  __shared__ float scales[2][kMTiles][32];
  const ScoringCall& call = arguments.call;
  const int lane = lane_id(), warp = warp_id();
  // Warps that hold the same rows are adjacent, and so run on different warp schedulers.
  const int row_sets = (item.rows + kWarpRows - 1) / kWarpRows;
  const int set_warps_log2 = row_sets <= kWarps / 4 ? 2 : row_sets <= kWarps / 2 ? 1 : 0;
  const int rows_before = (warp >> set_warps_log2) * kWarpRows, rows = item.rows - rows_before;

  // Two warps convert each M tile, half of the K steps each.
  PagePrefetcher<kSteps / 2> prefetcher(arguments, item, warp / 2, warp % 2 * kSteps / 2);
  Queries queries;
  if (rows > 0) queries.load(call, item.first + rows_before, rows);
  float* out = call.scores + (item.first + rows_before) * call.row_stride;
  __syncthreads();  // the previous work item has been scored
#pragma unroll 1
  for (int page = item.first_page; page < item.end_page; ++page) {
    const int buffer = page % 2;
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i)
      wide[buffer][prefetcher.m_tile][prefetcher.first_step + i][lane] = prefetcher.keys.widened(i);
    if (warp % 2) scales[buffer][prefetcher.m_tile][lane] = prefetcher.keys.scale;
    prefetcher.load(page + 1);
    __syncthreads();
    if (rows <= 0) continue;
#pragma unroll 1
    for (int m_tile = warp & (1 << set_warps_log2) - 1; m_tile < kMTiles;
         m_tile += 1 << set_warps_log2)
      queries.score([&](int step) { return wide[buffer][m_tile][step][lane]; },
                    scales[buffer][m_tile][lane], out + page * kPageTokens + own_key(m_tile),
                    call.row_stride, rows);
  }
}

#endif

extern "C" __global__ __launch_bounds__(kThreads, kBlocksPerSm) void score_pages(
    const __grid_constant__ StridedArguments arguments) {
  __shared__ BlockRange range;
  wait_for_previous_kernel();
  PageScheduler<NoSharedPages>::find<kThreads>(arguments.call, blockIdx.x, range);
  PageScheduler<NoSharedPages> scheduler{range.uniform()};
  for (WorkItem item; scheduler.next(arguments.call, item);) score_item(arguments, item);
}
