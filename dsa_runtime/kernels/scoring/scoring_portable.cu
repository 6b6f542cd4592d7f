// Indexer scores on the FP16 tensor cores, which every GPU since sm_80 has. FP8 widens exactly.
//
// A block holds one query row in registers and takes every `parts`-th page of its window, a warp
// to 16 keys. Rows share nothing, so a score cannot depend on the rest of the call.
#include "scoring.cuh"

constexpr int kHeads = DSA_HEADS;
constexpr int kSteps = kHeadSize / 16;  // matrix instructions in a dot product

struct PortableArguments {
  Problem problem;
  const char* cache;
  long long page_stride;
  int pages;
  int parts;  // blocks to a row
};

// The FP8 values in bytes 1 and 3, as two FP16 values.
DEVICE unsigned widen_pair(unsigned word) {
  const unsigned size = word >> 1 & 0x3f803f80;  // as FP16, the value over 256
  const unsigned nan = (size + 0x00800080) & 0x40004000;
  unsigned pair;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(size | nan | (word & 0x80008000)), "r"(0x5c005c00));
  return pair;
}

// This lane's quarter of a vector. Keys and queries are dealt out alike, so products pair up.
struct Fragments {
  unsigned low[kSteps], high[kSteps];

  DEVICE void load(const char* vector) {
    struct alignas(16) Words { unsigned at[kSteps]; };
    const Words words = reinterpret_cast<const Words*>(vector)[lane_id() % 4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      low[step] = widen_pair(words.at[step] << 8), high[step] = widen_pair(words.at[step]);
  }
};

// Dot products of keys `lane / 4` and 8 later with two neighbouring heads of eight.
DEVICE float4 dot_products(const Fragments (&keys)[2], const Fragments& heads) {
  float4 dots = {0, 0, 0, 0};
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(dots.x), "+f"(dots.y), "+f"(dots.z), "+f"(dots.w)
        : "r"(keys[0].low[step]), "r"(keys[1].low[step]), "r"(keys[0].high[step]),
          "r"(keys[1].high[step]), "r"(heads.low[step]), "r"(heads.high[step]));
  return dots;
}

extern "C" __global__ __launch_bounds__(128) void score_pages(
    const __grid_constant__ PortableArguments arguments) {
  wait_for_previous_kernel();
  const Problem& problem = arguments.problem;
  const int index = blockIdx.x / arguments.parts, part = blockIdx.x % arguments.parts;
  const Problem::Row row = problem.row(index);
  if (part >= row.pages) return;

  Fragments queries[kHeads / 8];
  float2 weights[kHeads / 8];
#pragma unroll
  for (int i = 0; i < kHeads / 8; ++i) {
    const long long first = 1ll * index * kHeads + 8 * i;
    queries[i].load(problem.queries + (first + lane_id() / 4) * kHeadSize);
    weights[i] = reinterpret_cast<const float2*>(problem.weights + first)[lane_id() % 4];
  }

  const int token = 16 * warp_id() + lane_id() / 4;
  for (int page = part; page < row.pages; page += arguments.parts) {
    const unsigned number = problem.page_number(row.owner, page);
    const bool exists = number < arguments.pages;  // otherwise its scores are zero
    const char* bytes = arguments.cache + (exists ? number : 0) * arguments.page_stride;
    Fragments keys[2];
    keys[0].load(bytes + token * kHeadSize), keys[1].load(bytes + (token + 8) * kHeadSize);
    float sums[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < kHeads / 8; ++i) {
      const float4 dots = dot_products(keys, queries[i]);
      sums[0] = fmaf(max_or_nan(dots.x, 0), weights[i].x, sums[0]);
      sums[0] = fmaf(max_or_nan(dots.y, 0), weights[i].y, sums[0]);
      sums[1] = fmaf(max_or_nan(dots.z, 0), weights[i].x, sums[1]);
      sums[1] = fmaf(max_or_nan(dots.w, 0), weights[i].y, sums[1]);
    }
    float* scores = problem.scores + index * problem.row_stride + page * kPageTokens;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = sums[half] + __shfl_xor_sync(kAllLanes, sums[half], 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      const float scale = reinterpret_cast<const float*>(bytes + kScalesStart)[token + 8 * half];
      if (lane_id() % 4 == half) scores[token + 8 * half] = exists ? sum * scale : 0;
    }
  }
}
