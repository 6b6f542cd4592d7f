// Indexer scores on the bfloat16 tensor cores, for any key format and 4 to 64 heads, from sm_80 on.
//
// A block takes an equal stretch of pages (scoring/schedule.cuh). For each piece of it:
//   1. The block puts the piece's query rows into shared memory.
//   2. Each warp widens half a page into its registers (widening.cuh), and multiplies those keys
//      by every row. So warps never wait for each other, and a key is widened once for all rows.
// A score's bits depend on neither its row's nor its key's place: its dot products are the same
// instruction steps, each lane adds its heads in order, and lanes are added as a symmetric tree.
#include "scoring/schedule.cuh"
#include "widening.cuh"

constexpr int kHeads = DSA_HEADS, kThreads = DSA_THREADS, kWarps = kThreads / 32;
// An instruction takes an octet of query vectors. A pass takes whole octets and whole rows.
constexpr int kPassRows = kHeads < 8 ? 8 / kHeads : 1, kPassOctets = kPassRows * kHeads / 8;
constexpr int kLaneKeys = 4;  // of half a page: `lane / 4`, and 8, 16 and 24 later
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

// In the order in which lanes read it.
struct Octet {
  uint4 runs[kLaneRuns][32];
  float2 weights[4];
};
static_assert(sizeof(Octet) == DSA_OCTET_BYTES);

DEVICE void load_queries(const ScoringCall& call, const Piece& piece, Octet* octets) {
  const int vectors = piece.rows * kHeads;
  const long long first = 1ll * piece.first * kHeads;
  // With four heads, half of the last octet may belong to no row.
  for (int octet = warp_id(); 8 * octet < vectors; octet += kWarps) {
    const long long own = first + min(8 * octet + lane_id() / 4, vectors - 1);
#pragma unroll
    for (int i = 0; i < kLaneRuns; ++i)
      octets[octet].runs[i][lane_id()] = query_run(call.queries, own, i);
    const float* weights = call.weights + first + min(8 * octet + 2 * lane_id(), vectors - 2);
    if (lane_id() < 4) octets[octet].weights[lane_id()] = {weights[0], weights[1]};
  }
}

struct StoredKeys {
  StoredKey keys[kLaneKeys];

  // A page outside the cache is zeros.
  DEVICE void load(const StridedPages& cache, unsigned number, int first_key) {
    if (number >= cache.count) {
      *this = {};
      return;
    }
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i)
      keys[i].load(cache.data + number * cache.stride, first_key + 8 * i);
  }
};

// Adds the products of 16 keys and 8 query vectors, over 16 of their values.
DEVICE void multiply(float4& dots, uint4 keys, unsigned query_low, unsigned query_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(dots.x), "+f"(dots.y), "+f"(dots.z), "+f"(dots.w)
      : "r"(keys.x), "r"(keys.y), "r"(keys.z), "r"(keys.w), "r"(query_low), "r"(query_high));
}

// Of two lanes `distance` apart, the lower gets the sum of their `a`, and the upper of their `b`.
DEVICE float add_across(float a, float b, int distance) {
  const bool upper = lane_id() & distance;
  return (upper ? b : a) + __shfl_xor_sync(kAllLanes, upper ? a : b, distance);
}

// Half a page, as the operands of the matrix instructions.
struct WideKeys {
  static constexpr int kSlices = kLaneKeys / 2;  // of 16 keys
  uint4 steps[kSlices][kLaneRuns][2];
  float factors[kSlices];  // even lanes finish their first key of a slice, and odd ones the second

  DEVICE explicit WideKeys(const StoredKeys& stored) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const StoredKey &first = stored.keys[2 * slice], &second = stored.keys[2 * slice + 1];
#pragma unroll
      for (int i = 0; i < kLaneRuns; ++i) {
        const uint4 a = first.run(i), b = second.run(i);
        steps[slice][i][0] = {a.x, b.x, a.y, b.y}, steps[slice][i][1] = {a.z, b.z, a.w, b.w};
      }
      factors[slice] = lane_id() % 2 ? second.factor() : first.factor();
    }
  }

  // For each slice, the sum over this lane's and its neighbour's heads, of the key that it finishes.
  DEVICE void add_heads(const Octet* octets, float (&sums)[kSlices]) const {
    float2 own[kSlices] = {};
#pragma unroll 2
    for (int octet = 0; octet < kPassOctets; ++octet) {
      float4 dots[kSlices] = {};
#pragma unroll
      for (int i = 0; i < kLaneRuns; ++i) {
        const uint4 query = octets[octet].runs[i][lane_id()];
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          multiply(dots[slice], steps[slice][i][0], query.x, query.y);
          multiply(dots[slice], steps[slice][i][1], query.z, query.w);
        }
      }
      const float2 weights = octets[octet].weights[lane_id() % 4];
      const auto add = [&](float sum, float first, float second) {
        return fmaf(max_or_nan(second, 0), weights.y, fmaf(max_or_nan(first, 0), weights.x, sum));
      };
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        own[slice] = {add(own[slice].x, dots[slice].x, dots[slice].y),
                      add(own[slice].y, dots[slice].z, dots[slice].w)};
    }
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      sums[slice] = add_across(own[slice].x, own[slice].y, 1);
  }

  // `out` is the first row's score of this lane's first key.
  DEVICE void score(const Octet* octets, int rows, float* out, long long stride) const {
    const int upper = lane_id() / 2 % 2;
    out += lane_id() % 2 * 8;
#pragma unroll 1
    for (int row = 0; row < rows; row += kPassRows, octets += kPassOctets) {
      float sums[kSlices];
      add_heads(octets, sums);
      if constexpr (kPassRows == 1) {
        const float factor = upper ? factors[1] : factors[0];
        out[row * stride + 16 * upper] = add_across(sums[0], sums[1], 2) * factor;
      } else if (row + upper < rows) {  // the upper two lanes have the second row's heads
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice)
          out[(row + upper) * stride + 16 * slice] = sums[slice] * factors[slice];
      }
    }
  }
};

DEVICE void score_piece(const Bf16Arguments& arguments, const Piece& piece, Octet* octets) {
  constexpr int kTurn = kWarps / 2;  // pages that the block takes at once
  const ScoringCall& call = arguments.call;
  const int first_key = warp_id() % 2 * 32 + lane_id() / 4;
  const auto number_of = [&](int page) {
    return page < piece.end_page ? call.page_number(piece.owner, page) : -1;
  };
  int page = piece.first_page + warp_id() / 2, upcoming = number_of(page);
  StoredKeys stored;
  const auto load = [&](int page) {
    stored.load(arguments.cache, upcoming, first_key);
    upcoming = number_of(page + kTurn);
  };
  if (kLoadsEarly) load(page);
  __syncthreads();  // the piece before has been scored
  load_queries(call, piece, octets);
  __syncthreads();
  float* out = call.scores + piece.first * call.row_stride + first_key;
#pragma unroll 1
  for (; page < piece.end_page; page += kTurn) {
    if (!kLoadsEarly) load(page);
    const WideKeys keys(stored);
    if (kLoadsEarly) load(page + kTurn);
    keys.score(octets, piece.rows, out + page * kPageTokens, call.row_stride);
  }
}

extern "C" __global__ __launch_bounds__(kThreads, DSA_BLOCKS_PER_SM) void score_as_bf16(
    const __grid_constant__ Bf16Arguments arguments) {
  extern __shared__ Octet octets[];
  __shared__ Cut cut;
  wait_for_previous_kernel();
  Stretch<NothingScored>::find<kThreads>(arguments.call, blockIdx.x, cut);
  Stretch<NothingScored> stretch{cut.held()};
  for (Piece piece; stretch.next(arguments.call, piece);) score_piece(arguments, piece, octets);
}
