// Indexer scores on the FP16 tensor cores, which every GPU since sm_80 has. FP8 widens exactly.
//
// A block takes an equal stretch of pages (schedule.cuh), and its warps hold queries in registers.
//   - For several rows of a sequence, it widens each page once, into shared memory. A warp holds 64
//     query vectors. If there are too few rows for all the warps, they divide a page's keys too.
//   - With DSA_ONE_ROW, nothing is shared: each warp loads and widens 16 keys of a page itself.
// A score's bits depend on none of that: its dot products are the same eight instruction steps, and
// its heads are added in the same order.
#include "schedule.cuh"

constexpr int kHeads = DSA_HEADS;
constexpr int kThreads = DSA_ONE_ROW ? 128 : 256;
constexpr int kBlocksPerSm = !DSA_ONE_ROW ? 1 : kHeads > 32 ? 2 : 4;  // as in launcher.py
constexpr int kWarpRows = DSA_ONE_ROW ? 1 : 64 / kHeads;
constexpr int kOctets = kWarpRows * kHeads / 8;  // of query vectors; an instruction takes one
constexpr int kSteps = kHeadSize / 16;           // instructions in a dot product

struct PlainPages {
  const char* data;
  long long count, stride;
};

struct PortableArguments {
  PlainPages cache;
  ScoringCall call;
};

// The FP8 values in bytes 1 and 3, as two FP16 values.
DEVICE unsigned widen_pair(unsigned word) {
  const unsigned size = word >> 1 & 0x3f803f80;  // as FP16, the value over 256
  const unsigned nan = (size + 0x00800080) & 0x40004000;
  unsigned pair;
  asm("mul.rn.f16x2 %0, %1, %2;"
      : "=r"(pair)
      : "r"(size | nan | (word & 0x80008000)), "r"(0x5c005c00));
  return pair;
}

// A lane takes the quarter `lane % 4` of a vector, a word for each step. Keys and queries are dealt
// out alike, so products pair up.
DEVICE uint2 widen_word(unsigned word) { return {widen_pair(word << 8), widen_pair(word)}; }

// A slice is the 16 keys of a page that one instruction takes.
// Even lanes finish the first of their two keys, and odd lanes the second.
DEVICE int own_key(int slice) { return 16 * slice + lane_id() / 4 + lane_id() % 2 * 8; }

// A lane's words of keys `lane / 4` and 8 later in a slice, for `kCount` steps, and a scale.
template <int kCount>
struct RawKeys {
  struct alignas(16) Words {
    unsigned at[kCount];
  } keys[2];
  float scale;

  // A page outside the cache is zeros.
  DEVICE void load(const PlainPages& cache, unsigned number, int slice, int first_step) {
    *this = {};
    if (number >= cache.count) return;
    const char* page = cache.data + number * cache.stride;
    const char* own =
        page + (16 * slice + lane_id() / 4) * kHeadSize + 4 * (lane_id() % 4 * kSteps + first_step);
    keys[0] = *reinterpret_cast<const Words*>(own);
    keys[1] = *reinterpret_cast<const Words*>(own + 8 * kHeadSize);
    scale = reinterpret_cast<const float*>(page + kScalesStart)[own_key(slice)];
  }

  // One step's operand of the matrix instruction.
  DEVICE uint4 widened(int step) const {
    const uint2 a = widen_word(keys[0].at[step]), b = widen_word(keys[1].at[step]);
    return {a.x, b.x, a.y, b.y};
  }
};

// A warp's query rows.
struct Queries {
  uint2 vectors[kOctets][kSteps];
  float2 weights[kOctets];

  DEVICE void load(const ScoringCall& call, int row, int rows) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const long long first =
          1ll * (row + min(8 * octet / kHeads, rows - 1)) * kHeads + 8 * octet % kHeads;
      struct alignas(16) Words {
        unsigned at[kSteps];
      };
      const char* vector = call.queries + (first + lane_id() / 4) * kHeadSize;
      const Words words = reinterpret_cast<const Words*>(vector)[lane_id() % 4];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) vectors[octet][step] = widen_word(words.at[step]);
      weights[octet] = reinterpret_cast<const float2*>(call.weights + first)[lane_id() % 4];
    }
  }

  // Writes `rows` rows' scores of a slice, this lane's key's at `out`. `keys_of(step)` gives the
  // keys.
  template <typename KeysOf>
  DEVICE void score(KeysOf keys_of, float scale, float* out, long long stride, int rows) const {
    float4 dots[kOctets] = {};  // keys `lane / 4` and 8 later, by two neighbouring vectors
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 keys = keys_of(step);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(dots[octet].x), "+f"(dots[octet].y), "+f"(dots[octet].z), "+f"(dots[octet].w)
            : "r"(keys.x), "r"(keys.y), "r"(keys.z), "r"(keys.w), "r"(vectors[octet][step].x),
              "r"(vectors[octet][step].y));
    }
    const bool odd = lane_id() % 2;
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      float first = 0, second = 0;
#pragma unroll
      for (int octet = row * kHeads / 8; octet < (row + 1) * kHeads / 8; ++octet) {
        first = fmaf(max_or_nan(dots[octet].x, 0), weights[octet].x, first);
        first = fmaf(max_or_nan(dots[octet].y, 0), weights[octet].y, first);
        second = fmaf(max_or_nan(dots[octet].z, 0), weights[octet].x, second);
        second = fmaf(max_or_nan(dots[octet].w, 0), weights[octet].y, second);
      }
      float sum = (odd ? second : first) + __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (row < rows && lane_id() % 4 < 2) out[row * stride] = sum * scale;
    }
  }
};

// Gives a piece's page numbers and keys, each loaded one page before it is needed.
template <int kCount>
struct PageWalk {
  const PortableArguments& arguments;
  const Piece& piece;
  int slice, first_step, upcoming;
  RawKeys<kCount> keys;

  DEVICE PageWalk(const PortableArguments& arguments, const Piece& piece, int slice, int first_step)
      : arguments(arguments), piece(piece), slice(slice), first_step(first_step) {
    upcoming = number_of(piece.first_page);
    load(piece.first_page);
  }

  DEVICE int number_of(int page) const {
    return page < piece.end_page ? arguments.call.page_number(piece.owner, page) : -1;
  }
  DEVICE void load(int page) {
    keys.load(arguments.cache, upcoming, slice, first_step);
    upcoming = number_of(page + 1);
  }
};

#if DSA_ONE_ROW

DEVICE void score_piece(const PortableArguments& arguments, const Piece& piece) {
  const ScoringCall& call = arguments.call;
  PageWalk<kSteps> walk(arguments, piece, warp_id(), 0);
  Queries queries;
  queries.load(call, piece.first, 1);
  float* out = call.scores + piece.first * call.row_stride + own_key(warp_id());
#pragma unroll 1
  for (int page = piece.first_page; page < piece.end_page; ++page) {
    const RawKeys<kSteps> keys = walk.keys;
    walk.load(page + 1);
    queries.score([&](int step) { return keys.widened(step); }, keys.scale,
                  out + page * kPageTokens, 0, 1);
  }
}

#else

constexpr int kWarps = kThreads / 32, kSlices = kPageTokens / 16;

DEVICE void score_piece(const PortableArguments& arguments, const Piece& piece) {
  __shared__ uint4 wide[2][kSlices][kSteps][32];
  __shared__ float scales[2][kSlices][32];
  const ScoringCall& call = arguments.call;
  const int lane = lane_id(), warp = warp_id();
  // Warps that hold the same rows are neighbours, and so run on different schedulers.
  const int crews = (piece.rows + kWarpRows - 1) / kWarpRows;
  const int crew_log2 = crews <= kWarps / 4 ? 2 : crews <= kWarps / 2 ? 1 : 0;
  const int rows_before = (warp >> crew_log2) * kWarpRows, rows = piece.rows - rows_before;

  // Two warps widen a slice, half of the steps each.
  PageWalk<kSteps / 2> walk(arguments, piece, warp / 2, warp % 2 * kSteps / 2);
  Queries queries;
  if (rows > 0) queries.load(call, piece.first + rows_before, rows);
  float* out = call.scores + (piece.first + rows_before) * call.row_stride;
  __syncthreads();  // the piece before has been scored
#pragma unroll 1
  for (int page = piece.first_page; page < piece.end_page; ++page) {
    const int turn = page % 2;
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i)
      wide[turn][walk.slice][walk.first_step + i][lane] = walk.keys.widened(i);
    if (warp % 2) scales[turn][walk.slice][lane] = walk.keys.scale;
    walk.load(page + 1);
    __syncthreads();
    if (rows <= 0) continue;
#pragma unroll 1
    for (int slice = warp & (1 << crew_log2) - 1; slice < kSlices; slice += 1 << crew_log2)
      queries.score([&](int step) { return wide[turn][slice][step][lane]; },
                    scales[turn][slice][lane], out + page * kPageTokens + own_key(slice),
                    call.row_stride, rows);
  }
}

#endif

extern "C" __global__ __launch_bounds__(kThreads, kBlocksPerSm) void score_pages(
    const __grid_constant__ PortableArguments arguments) {
  __shared__ Cut cut;
  wait_for_previous_kernel();
  Stretch<NothingScored>::find<kThreads>(arguments.call, blockIdx.x, cut);
  Stretch<NothingScored> stretch{cut.held()};
  for (Piece piece; stretch.next(arguments.call, piece);) score_piece(arguments, piece);
}
