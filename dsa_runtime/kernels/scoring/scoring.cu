// Indexer scores on Hopper's FP8 tensor cores, for prefill and decode alike.
//
// A block stays on its multiprocessor and takes an equal stretch of pages (schedule.cuh):
//   1. One warp feeds a ring of whole pages, keys and scales in one bulk copy.
//   2. Each warpgroup keeps a few query rows in shared memory and their weights in registers, and
//      multiplies a page's 64 keys by all their heads at once.
//   3. It weights and adds the heads while the other warpgroups use the tensor cores.
// For prefill the warpgroups hold different rows, so a page from L2 serves all of them. For decode
// they hold the same rows and take pages in turn.
//
// A score's bits never depend on that choice. Its dot products are the same four instruction steps,
// and its heads are always added as four runs in order, then (first + second) + (third + fourth).
#include "common/hopper.cuh"
#include "schedule.cuh"

constexpr int kHeads = DSA_HEADS, kRows = DSA_ROWS, kWarpgroups = DSA_WARPGROUPS;
constexpr bool kSplitRows = DSA_SPLIT_ROWS;
constexpr int kStages = DSA_STAGES;
constexpr int kThreads = 128 * (kWarpgroups + 1);
constexpr int kVectors = kRows * kHeads;  // query vectors that a warpgroup holds
constexpr int kOwn = kVectors / 4;        // of which a lane gets this many neighbours' products
constexpr int kRun = kHeads / 4;
constexpr int kStageBytes = DSA_STAGE_BYTES;  // a page, padded to the swizzle's period
constexpr int kTurn = kSplitRows ? 1 : kWarpgroups;  // pages from one of a warpgroup's to its next
static_assert(kStages % kTurn == 0, "a stage always goes to the same warpgroups");

// The feeding warpgroup gives up registers if the products and weights need them.
constexpr int kEvenRegisters = 65536 / kThreads / 8 * 8, kFeederRegisters = 32;
constexpr bool kLendRegisters = 3 * kOwn + 40 > kEvenRegisters;
constexpr int kScorerRegisters =
    (kEvenRegisters * (kWarpgroups + 1) - kFeederRegisters) / kWarpgroups / 8 * 8;

struct ScoringArguments {
  TensorMap cache;
  Problem problem;
  int read_once;  // no other row needs these keys, so they should leave L2 to the scores
};

// These hide how a value was made, or the compiler works it out again for every page.
DEVICE int held_by_warp(int value) { return __shfl_sync(kAllLanes, value, 0); }
DEVICE int held_by_lane(int value) { return __shfl_sync(kAllLanes, value, lane_id()); }

// A place in the ring. Each stage has a barrier that says it is full, and one that says it is free.
struct Ring {
  unsigned pages, barriers;
  int stage, parity = 0;

  DEVICE unsigned page() const { return pages + stage * kStageBytes; }
  DEVICE unsigned full() const { return barriers + 16 * stage; }
  DEVICE unsigned free() const { return full() + 8; }
  DEVICE void advance(int stages) {
    stage += stages;
    if (stage >= kStages) stage -= kStages, parity ^= 1;
  }
};

DEVICE void feed_pages(const ScoringArguments& arguments, Stretch stretch, Ring ring) {
  const Problem& problem = arguments.problem;
  const unsigned long long policy = l2_policy(arguments.read_once);
  for (Piece piece; stretch.next(problem, piece);) {
    const auto look_up = [&](int first) {
      return problem.page_number(piece.owner, min(first + lane_id(), piece.end_page - 1));
    };
    int upcoming = look_up(piece.first_page);
    for (int first = piece.first_page; first < piece.end_page; first += 32) {
      const int numbers = upcoming, count = min(32, piece.end_page - first);
      upcoming = look_up(first + 32);
#pragma unroll 1
      for (int i = 0; i < count; ++i, ring.advance(1)) {
        const int number = __shfl_sync(kAllLanes, numbers, i);
        barrier_wait(ring.free(), ring.parity ^ 1);
        if (elected())
          copy_box(ring.page(), arguments.cache, number, kPageBytes, ring.full(), policy);
      }
    }
  }
}

// Loads `rows` query rows from `row` on. The vectors are placed so that lane l gets the products of
// vectors kOwn * (l % 4) and up: with four rows or more, a lane then has whole rows to itself.
DEVICE void load_queries(const Problem& problem, int row, int rows, int warpgroup, unsigned to,
                         float (&weights)[kOwn]) {
  const int thread = threadIdx.x % 128, chunk = thread % 8;
  const char* queries = problem.queries + 1ll * row * kHeads * kHeadSize;
  sync_threads(1 + warpgroup, 128);  // every warp has finished with the last ones
#pragma unroll
  for (int i = 0; i < kVectors / 16; ++i) {
    const int column = 16 * i + thread / 8;
    const int vector = column / 2 % 4 * kOwn + column / 8 * 2 + column % 2;
    if (vector < rows * kHeads)
      copy_16_bytes(to + column * kHeadSize + 16 * (chunk ^ column % 8),
                    queries + vector * kHeadSize + 16 * chunk);
  }
  const float4* all = reinterpret_cast<const float4*>(problem.weights + 1ll * row * kHeads);
#pragma unroll
  for (int i = 0; i < kOwn; i += 4) {
    const float4 four = all[min(thread % 4 * kOwn + i, rows * kHeads - 4) / 4];
    weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z, weights[i + 3] = four.w;
  }
  wait_for_copies();
  publish_shared();
  sync_threads(1 + warpgroup, 128);
}

// What one lane writes of a page's scores. Its products are of keys `lane / 4` and 8 later.
struct Output {
  static constexpr int kLaneRows = kRows >= 4 ? kRows / 4 : 1;
  static constexpr int kLaneKeys = kRows >= 4 ? 2 : 1;

  DEVICE static int first_row() { return lane_id() % 4 * kRows / 4; }
  DEVICE static int first_key() {
    return threadIdx.x % 128 / 32 * 16 + lane_id() / 4 + (kLaneKeys == 1 ? lane_id() % 2 * 8 : 0);
  }
};

// Adds up each row's heads, and writes `rows` rows' scores from `out` on.
DEVICE void write_scores(const float (&dots)[2 * kOwn], const float (&weights)[kOwn],
                         const float (&scales)[Output::kLaneKeys], float* out, long long row_stride,
                         int rows) {
  float runs[2][kRows];
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      const float positive = max_or_nan(dots[i / 2 * 4 + 2 * key + i % 2], 0);
      float& run = runs[key][i / kRun];
      run = i % kRun ? fmaf(positive, weights[i], run) : __fmul_rn(positive, weights[i]);
    }
  if constexpr (kRows >= 4) {
#pragma unroll
    for (int row = 0; row < Output::kLaneRows; ++row)
#pragma unroll
      for (int key = 0; key < 2; ++key) {
        const float* run = runs[key] + 4 * row;
        const float sum = (run[0] + run[1]) + (run[2] + run[3]);
        const float score = sum * scales[key % Output::kLaneKeys];
        if (row < rows) out[row * row_stride + 8 * key] = score;
      }
  } else {
    // Even lanes finish the first key and odd lanes the second.
    const float first = kRows == 2 ? runs[0][0] + runs[0][kRows - 1] : runs[0][0];
    const float second = kRows == 2 ? runs[1][0] + runs[1][kRows - 1] : runs[1][0];
    const bool odd = lane_id() % 2;
    float sum = (odd ? second : first) + __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
    if (kRows == 1) sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (rows > 0 && (kRows == 2 || lane_id() % 4 < 2)) *out = sum * scales[0];
  }
}

DEVICE void score_stretch(const Problem& problem, Stretch stretch, Ring ring, int warpgroup,
                          unsigned queries) {
  const int key = Output::first_key();
  // The scales are swizzled too, as rows 64 and 65 of the page.
  const unsigned scale_offset = held_by_lane(kScalesStart + (4 * key ^ key / 32 * 16));
  const int rows_before = kSplitRows ? warpgroup * kRows : 0;
  int ahead = ring.stage = kSplitRows ? 0 : warpgroup;  // pages until this warpgroup's turn
  for (Piece piece; stretch.next(problem, piece);) {
    const int row = piece.row + rows_before, rows = min(piece.rows - rows_before, kRows);
    int page = piece.first_page + ahead;
    if (rows <= 0) {
      for (; page < piece.end_page; page += kTurn, ring.advance(kTurn)) {
        barrier_wait(ring.full(), ring.parity);
        if (elected()) barrier_arrive(ring.free());
      }
    } else if (page < piece.end_page) {
      float weights[kOwn];
      load_queries(problem, row, rows, warpgroup, queries, weights);
      const int own_rows = held_by_lane(rows - Output::first_row());
      float* out = problem.scores + (row + Output::first_row()) * problem.row_stride +
                   page * kPageTokens + key;
#pragma unroll 1
      for (; page < piece.end_page;
           page += kTurn, ring.advance(kTurn), out += kTurn * kPageTokens) {
        float dots[2 * kOwn], scales[Output::kLaneKeys];
        barrier_wait(ring.full(), ring.parity);
        start_product(dots, describe_matrix(ring.page()), describe_matrix(queries));
#pragma unroll
        for (int i = 0; i < Output::kLaneKeys; ++i)
          scales[i] = load_shared(ring.page() + scale_offset + 32 * i);
        finish_product(dots);
        write_scores(dots, weights, scales, out, problem.row_stride, own_rows);
        // No sooner: the stores needed the scales, which shows that their loads are over. A load
        // that is only under way can be overtaken by the copy of the next page.
        if (elected()) barrier_arrive(ring.free());
      }
    }
    ahead = page - piece.end_page;
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void score_pages(
    const __grid_constant__ ScoringArguments arguments) {
  extern __shared__ char buffers[];
  __shared__ unsigned long long barriers[2 * kStages];
  const unsigned queries = held_by_warp((shared_address(buffers) + 1023) & ~1023u);
  const Ring ring = {queries + kWarpgroups * kVectors * kHeadSize,
                     unsigned(held_by_warp(shared_address(barriers))), 0};
  if (threadIdx.x < kStages) {
    const Ring place = {ring.pages, ring.barriers, int(threadIdx.x)};
    barrier_init(place.full(), 1);
    barrier_init(place.free(), 4 * kWarpgroups / kTurn);  // a lane of each warp that reads it
    publish_shared();
  }
  if (threadIdx.x == kThreads - 1) prefetch_map(arguments.cache);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const Stretch stretch = find_stretch<kThreads>(arguments.problem);
  const int warp = held_by_warp(warp_id()), warpgroup = warp / 4;
  if (warpgroup == kWarpgroups) {
    if constexpr (kLendRegisters) give_registers_down_to<kFeederRegisters>();
    if (warp % 4 == 0) feed_pages(arguments, stretch, ring);
  } else {
    if constexpr (kLendRegisters) take_registers_up_to<kScorerRegisters>();
    score_stretch(arguments.problem, stretch, ring, warpgroup,
                  queries + warpgroup * kVectors * kHeadSize);
  }
}
