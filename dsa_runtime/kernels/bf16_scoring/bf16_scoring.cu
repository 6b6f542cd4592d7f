// Indexer scores on the bfloat16 tensor cores, for any key format and 4 to 64 heads, from sm_80 on.
//
// A block takes an equal stretch of pages (scoring/schedule.cuh). For each piece of it:
//   1. The block puts the piece's query rows into shared memory.
//   2. Each warp widens half a page into its registers (widening.cuh), and multiplies those keys
//      by every row (products.cuh). So a key is widened once for all rows.
// A score's bits depend on neither its row's nor its key's place: its dot products are the same
// instruction steps, each lane adds its heads in order, and lanes are added as a symmetric tree.
#include "products.cuh"
#include "scoring/schedule.cuh"

constexpr int kHeads = DSA_HEADS, kThreads = DSA_THREADS, kWarps = kThreads / 32;
constexpr int kTurn = kWarps / 2;  // pages that the block takes at once
// A pass takes whole octets and whole rows, in products of as many octets as the registers hold.
constexpr int kPassRows = kHeads < 8 ? 8 / kHeads : 1, kPassOctets = kPassRows * kHeads / 8;
constexpr int kMostOctets = kHeadSize > 128 ? 1 : 4;
constexpr int kProductOctets = kPassOctets < kMostOctets ? kPassOctets : kMostOctets;
constexpr int kLaneKeys = 2 * kSlices;  // of half a page: `lane / 4`, and 8, 16 and 24 later
// Narrow keys are loaded one turn early. bfloat16 keys would not fit the registers twice.
constexpr bool kLoadsEarly = kEncoding != Encoding::kBf16;

struct StridedPages {
  const char* data;
  long long count, stride;
};

struct Bf16Arguments {
  StridedPages cache;
  ScoringCall call;
};

// For each octet, a pair for each of the four lanes that share a key.
__shared__ float2 weight_pairs[DSA_MOST_VECTORS / 2];

DEVICE void load_queries(const ScoringCall& call, const Piece& piece, unsigned octets) {
  const int vectors = piece.rows * kHeads;
  const long long first = 1ll * piece.first * kHeads;
  // With four heads, half of the last octet may belong to no row.
  for (int octet = warp_id(); 8 * octet < vectors; octet += kWarps) {
    const long long own = first + min(8 * octet + lane_id() / 4, vectors - 1);
    uint4 runs[kLaneRuns];
#pragma unroll
    for (int i = 0; i < kLaneRuns; ++i) runs[i] = query_run(call.queries, own, i);
    const float* weights = call.weights + first + min(8 * octet + 2 * lane_id(), vectors - 2);
    if (lane_id() < 4) weight_pairs[4 * octet + lane_id()] = {weights[0], weights[1]};
#pragma unroll
    for (int i = 0; i < kLaneRuns; ++i) store_run(octets + octet * kOctetBytes, i, runs[i]);
  }
  publish_queries();
}

struct StoredKeys {
  StoredKey keys[kLaneKeys];

  // A page outside the cache is zeros.
  DEVICE void load(const StridedPages& cache, unsigned number, int first_key) {
    if (number >= cache.count) {
      *this = {};
      return;
    }
    const KeyPlace first(cache.data + number * cache.stride, first_key);
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) keys[i].load(first, 8 * i);
  }
};

// Of two lanes `distance` apart, the lower gets the sum of their `a`, and the upper of their `b`.
DEVICE float add_across(float a, float b, int distance) {
  const bool upper = lane_id() & distance;
  return (upper ? b : a) + __shfl_xor_sync(kAllLanes, upper ? a : b, distance);
}

// Half a page, as the operands of the matrix instructions.
struct WideKeys {
  KeySteps steps;
  float factors[kSlices];  // even lanes finish their first key of a slice, and odd ones the second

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
    for (int slice = 0; slice < kSlices; ++slice) {
      const StoredKey &first = stored.keys[2 * slice], &second = stored.keys[2 * slice + 1];
#pragma unroll
      for (int i = 0; i < kLaneRuns; ++i) {
        const uint4 a = first.run<kSmallScales>(i), b = second.run<kSmallScales>(i);
        steps[slice][2 * i] = {a.x, b.x, a.y, b.y}, steps[slice][2 * i + 1] = {a.z, b.z, a.w, b.w};
      }
      factors[slice] = lane_id() % 2 ? second.factor() : first.factor();
    }
  }

  // For each slice, the sum over this lane's and its neighbour's heads, for the key it finishes.
  DEVICE void add_heads(unsigned octets, const float2* weights, float (&sums)[kSlices]) const {
    float own[kSlices][2] = {};
#pragma unroll 1
    for (int first = 0; first < kPassOctets; first += kProductOctets) {
      float dots[kSlices][4 * kProductOctets] = {};
      multiply(dots, steps, octets + first * kOctetBytes);
#pragma unroll
      for (int octet = 0; octet < kProductOctets; ++octet) {
        const float2 pair = weights[4 * (first + octet)];
#pragma unroll
        for (int i = 0; i < kLaneKeys; ++i) {
          const float* two = dots[i / 2] + 4 * octet + i % 2 * 2;
          float& sum = own[i / 2][i % 2];
          sum = fmaf(max_or_nan(two[1], 0), pair.y, fmaf(max_or_nan(two[0], 0), pair.x, sum));
        }
      }
    }
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      sums[slice] = add_across(own[slice][0], own[slice][1], 1);
  }

  // `out` is the first row's score of this lane's first key.
  DEVICE void score(unsigned octets, int rows, float* out, long long stride, bool writes) const {
    const int upper = lane_id() / 2 % 2;
    const float2* weights = weight_pairs + lane_id() % 4;
    out += lane_id() % 2 * 8;
#pragma unroll 1
    for (int row = 0; row < rows; row += kPassRows, out += kPassRows * stride) {
      float sums[kSlices];
      add_heads(octets, weights, sums);
      octets += kPassOctets * kOctetBytes, weights += 4 * kPassOctets;
      if constexpr (kPassRows == 1) {
        const float sum = add_across(sums[0], sums[1], 2);
        if (writes) out[16 * upper] = sum * (upper ? factors[1] : factors[0]);
      } else if (writes && row + upper < rows) {  // the upper two lanes have the second row's heads
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice)
          out[upper * stride + 16 * slice] = sums[slice] * factors[slice];
      }
    }
  }
};

// The numbers of a warp's pages, turn by turn. A lane looks up each, so few turns wait for one.
struct PageNumbers {
  int page;
  int held = 0, used = 32;

  DEVICE int next(const ScoringCall& call, const Piece& piece) {
    if (used == 32) {
      const int own = page + lane_id() * kTurn;
      held = own < piece.end_page ? call.page_number(piece.owner, own) : -1;
      page += 32 * kTurn, used = 0;
    }
    return __shfl_sync(kAllLanes, held, used++);
  }
};

DEVICE void score_piece(const Bf16Arguments& arguments, const Piece& piece, unsigned octets) {
  const ScoringCall& call = arguments.call;
  const int first_key = warp_id() % 2 * 32 + lane_id() / 4, later = warp_id() / 2;
  PageNumbers numbers{piece.first_page + later};
  StoredKeys stored;
  const auto load = [&] { stored.load(arguments.cache, numbers.next(call, piece), first_key); };
  if (kLoadsEarly) load();
  __syncthreads();  // the piece before has been scored
  load_queries(call, piece, octets);
  __syncthreads();
  float* out = call.scores + piece.first * call.row_stride + later * kPageTokens + first_key;
  // A warp without a page in the last turn takes part all the same.
#pragma unroll 1
  for (int page = piece.first_page; page < piece.end_page; page += kTurn) {
    if (!kLoadsEarly) load();
    const StoredKeys current = stored;
    if (kLoadsEarly) load();
    const WideKeys keys(current);
    keys.score(octets, piece.rows, out + page * kPageTokens, call.row_stride,
               page + later < piece.end_page);
  }
}

extern "C" __global__ __launch_bounds__(kThreads, DSA_BLOCKS_PER_SM) void score_as_bf16(
    const __grid_constant__ Bf16Arguments arguments) {
  extern __shared__ char buffer[];
  __shared__ Cut cut;
  const unsigned octets = matrix_address(buffer);
  wait_for_previous_kernel();
  Stretch<NothingScored>::find<kThreads>(arguments.call, blockIdx.x, cut);
  Stretch<NothingScored> stretch{cut.held()};
  for (Piece piece; stretch.next(arguments.call, piece);) score_piece(arguments, piece, octets);
}
