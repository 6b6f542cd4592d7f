// Indexer scores on the bfloat16 tensor cores, for any key format and 4 to 64 heads, from sm_80 on.
// An MMA takes an M tile of 16 keys and N tiles of 8 query vectors.
//
// Each block takes an equal range of pages (scoring/schedule.cuh). For each work item in it:
//   1. The block puts the item's query rows into shared memory.
//   2. Each warp converts half a page to bfloat16 in its registers (widening.cuh), and multiplies
//      those keys by every row (products.cuh). So a key is converted once for all rows.
//
// A score's bits do not depend on where its row or its key is in the batch: each dot product is the
// same K steps, each lane adds its heads in order, and the lanes are added as a symmetric tree.
//
// FP8 keys with 16 or more heads go to kernels/scoring instead, even without wgmma.
// scoring/scoring_portable.cu says why.
#include "products.cuh"
#include "scoring/schedule.cuh"

constexpr int kHeads = DSA_HEADS, kThreads = DSA_THREADS, kWarps = kThreads / 32;
constexpr int kPagesAtOnce = kWarps / 2;  // two warps take each page
// Each pass covers whole query rows and whole N tiles. One product takes as many N tiles as the
// registers can hold.
constexpr int kPassRows = kHeads < 8 ? 8 / kHeads : 1, kPassNTiles = kPassRows * kHeads / 8;
constexpr int kMaxNTiles = kHeadSize > 128 ? 1 : 4;
constexpr int kProductNTiles = kPassNTiles < kMaxNTiles ? kPassNTiles : kMaxNTiles;
constexpr int kLaneKeys = 2 * kMTiles;  // keys `lane / 4` + 0, 8, 16 and 24 of half a page
// FP8 and MXFP4 keys are loaded one iteration ahead. Two sets of bfloat16 keys would not fit the
// registers.
constexpr bool kLoadsEarly = kEncoding != Encoding::kBf16;

// For each N tile, the two head weights of each of the four lanes that share a key.
__shared__ float2 weight_pairs[DSA_MAX_VECTORS / 2];

DEVICE void load_queries(const ScoringCall& call, const WorkItem& item, unsigned n_tiles) {
  const int vectors = item.rows * kHeads;
  const long long first = 1ll * item.first * kHeads;
  // With four heads, half of the last N tile may belong to no row.
  for (int n_tile = warp_id(); 8 * n_tile < vectors; n_tile += kWarps) {
    const long long own = first + min(8 * n_tile + lane_id() / 4, vectors - 1);
    uint4 fragments[kLaneFragments];
#pragma unroll
    for (int i = 0; i < kLaneFragments; ++i) fragments[i] = query_fragment(call.queries, own, i);
    const float* weights = call.weights + first + min(8 * n_tile + 2 * lane_id(), vectors - 2);
    if (lane_id() < 4) weight_pairs[4 * n_tile + lane_id()] = {weights[0], weights[1]};
#pragma unroll
    for (int i = 0; i < kLaneFragments; ++i)
      store_fragment(n_tiles + n_tile * kNTileBytes, i, fragments[i]);
  }
  publish_queries();
}

struct StoredKeys {
  StoredKey keys[kLaneKeys];

  // A page number outside the cache reads as zeros.
  DEVICE void load(const StridedPages& cache, unsigned number, int first_key) {
    if (number >= cache.count) {
      *this = {};
      return;
    }
    const KeyAddress first(cache.data + number * cache.stride, first_key);
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) keys[i].load(first, 8 * i);
  }
};

// Half a page, as the MMAs' A operands.
struct WideKeys {
  KeySteps steps;
  float factors[kMTiles];  // the scale of an M tile's first key in even lanes, its second in odd

  DEVICE explicit WideKeys(const StoredKeys& stored) {
    unsigned largest = 0;
#pragma unroll
    for (const StoredKey& key : stored.keys) largest = max(largest, key.scale);
    if (kEncoding == Encoding::kMxfp4 && __all_sync(kAllLanes, largest <= kLargestSmallScale))
      widen<true>(stored);
    else
      widen<false>(stored);
  }

  template <bool kSmallScales>
  DEVICE void widen(const StoredKeys& stored) {
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      const StoredKey &first = stored.keys[2 * m_tile], &second = stored.keys[2 * m_tile + 1];
#pragma unroll
      for (int i = 0; i < kLaneFragments; ++i) {
        const uint4 a = first.fragment<kSmallScales>(i), b = second.fragment<kSmallScales>(i);
        steps[m_tile][2 * i] = {a.x, b.x, a.y, b.y},
                          steps[m_tile][2 * i + 1] = {a.z, b.z, a.w, b.w};
      }
      factors[m_tile] = lane_id() % 2 ? second.factor() : first.factor();
    }
  }

  // For each M tile, sums the heads of this lane and its neighbour, for the key whose score this
  // lane writes.
  DEVICE void add_heads(unsigned n_tiles, const float2* weights, float (&sums)[kMTiles]) const {
    float own[kMTiles][2] = {};
#pragma unroll 1
    for (int first = 0; first < kPassNTiles; first += kProductNTiles) {
      float dots[kMTiles][4 * kProductNTiles] = {};
      multiply(dots, steps, n_tiles + first * kNTileBytes);
#pragma unroll
      for (int n_tile = 0; n_tile < kProductNTiles; ++n_tile) {
        const float2 pair = weights[4 * (first + n_tile)];
#pragma unroll
        for (int i = 0; i < kLaneKeys; ++i) {
          const float* two = dots[i / 2] + 4 * n_tile + i % 2 * 2;
          float& sum = own[i / 2][i % 2];
          sum = fmaf(max_or_nan(two[1], 0), pair.y, fmaf(max_or_nan(two[0], 0), pair.x, sum));
        }
      }
    }
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
      sums[m_tile] = add_across(own[m_tile][0], own[m_tile][1], 1);
  }

  // Scores `rows` rows. `out` is the first row's score for this lane's first key.
  DEVICE void score(unsigned n_tiles, int rows, float* out, long long stride, bool writes) const {
    const int upper = lane_id() / 2 % 2;
    const float2* weights = weight_pairs + lane_id() % 4;
    out += lane_id() % 2 * 8;
#pragma unroll 1
    for (int row = 0; row < rows; row += kPassRows, out += kPassRows * stride) {
      float sums[kMTiles];
      add_heads(n_tiles, weights, sums);
      n_tiles += kPassNTiles * kNTileBytes, weights += 4 * kPassNTiles;
      if constexpr (kPassRows == 1) {
        const float sum = add_across(sums[0], sums[1], 2);
        if (writes) out[16 * upper] = sum * (upper ? factors[1] : factors[0]);
      } else if (writes && row + upper < rows) {  // the upper two lanes have the second row
#pragma unroll
        for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
          out[upper * stride + 16 * m_tile] = sums[m_tile] * factors[m_tile];
      }
    }
  }
};

// Gives the page numbers of a warp's iterations. The lanes look up 32 at once, so that few
// iterations wait for a look-up.
struct PageNumbers {
  int page;
  int uniform = 0, used = 32;

  DEVICE int next(const ScoringCall& call, const WorkItem& item) {
    if (used == 32) {
      const int own = page + lane_id() * kPagesAtOnce;
      uniform = own < item.end_page ? call.page_number(item.table_row, own) : -1;
      page += 32 * kPagesAtOnce, used = 0;
    }
    return __shfl_sync(kAllLanes, uniform, used++);
  }
};

DEVICE void score_item(const StridedArguments& arguments, const WorkItem& item, unsigned n_tiles) {
  const ScoringCall& call = arguments.call;
  const int first_key = warp_id() % 2 * 32 + lane_id() / 4, page_offset = warp_id() / 2;
  PageNumbers numbers{item.first_page + page_offset};
  StoredKeys stored;
  const auto load = [&] { stored.load(arguments.cache, numbers.next(call, item), first_key); };
  if (kLoadsEarly) load();
  __syncthreads();  // the previous work item has been scored
  load_queries(call, item, n_tiles);
  __syncthreads();
  float* out = call.scores + item.first * call.row_stride + page_offset * kPageTokens + first_key;
  // A warp that has no page in the last iteration still takes part, because wgmma needs the whole
  // warpgroup.
#pragma unroll 1
  for (int page = item.first_page; page < item.end_page; page += kPagesAtOnce) {
    if (!kLoadsEarly) load();
    const StoredKeys current = stored;
    if (kLoadsEarly) load();
    const WideKeys keys(current);
    keys.score(n_tiles, item.rows, out + page * kPageTokens, call.row_stride,
               page + page_offset < item.end_page);
  }
}

extern "C" __global__ __launch_bounds__(kThreads, DSA_BLOCKS_PER_SM) void score_as_bf16(
    const __grid_constant__ StridedArguments arguments) {
  extern __shared__ char buffer[];
  __shared__ BlockRange range;
  const unsigned n_tiles = matrix_address(buffer);
  wait_for_previous_kernel();
  PageScheduler<NoSharedPages>::find<kThreads>(arguments.call, blockIdx.x, range);
  PageScheduler<NoSharedPages> scheduler{range.uniform()};
  for (WorkItem item; scheduler.next(arguments.call, item);) score_item(arguments, item, n_tiles);
}
