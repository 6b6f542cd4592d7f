// Scores a stretch of pages on Hopper's FP8 tensor cores: a feeding warp, and warpgroups that
// score.
//
// A score's bits never depend on the `Split`. Its dot products are the same four instruction steps,
// and its heads are always added as four runs in order, then (first + second) + (third + fourth).
#pragma once
#include "common/hopper.cuh"
#include "schedule.cuh"

constexpr int kHeads = DSA_HEADS, kWarpgroups = DSA_WARPGROUPS, kStages = DSA_STAGES;
static_assert(kHeadSize == 128, "the matrix instructions have this size");
constexpr int kRun = kHeads / 4;
constexpr int kStageBytes = DSA_STAGE_BYTES;  // a page, padded to the swizzle's period

// How the warpgroups share a piece: `kCrews` crews hold `kRows` different rows each and read every
// page, and the warpgroups of a crew take pages in turn.
template <int rows, int crews>
struct Split {
  static constexpr int kRows = rows, kCrews = crews, kTurn = kWarpgroups / crews;
  static constexpr int kVectors = kRows * kHeads;  // query vectors that a warpgroup holds
  static constexpr int kOwn = kVectors / 4;        // a lane gets this many neighbours' products
  // What one lane writes of a page's scores. Its products are of keys `lane / 4` and 8 later.
  static constexpr int kLaneRows = kRows >= 4 ? kRows / 4 : 1, kLaneKeys = kRows >= 4 ? 2 : 1;
  static constexpr int kQueryBytes = kVectors * kHeadSize;
  static_assert(kTurn * kCrews == kWarpgroups);
  static_assert(kStages % kTurn == 0, "a stage always goes to the same warpgroups");

  DEVICE static int first_row() { return lane_id() % 4 * kRows / 4; }
  DEVICE static int first_key() {
    return threadIdx.x % 128 / 32 * 16 + lane_id() / 4 + (kLaneKeys == 1 ? lane_id() % 2 * 8 : 0);
  }
};

// The feeding warpgroup gives up registers if the products and weights need them.
constexpr int kEvenRegisters = 65536 / (128 * (kWarpgroups + 1)) / 8 * 8, kFeederRegisters = 32;
constexpr int kScorerRegisters =
    (kEvenRegisters * (kWarpgroups + 1) - kFeederRegisters) / kWarpgroups / 8 * 8;
template <typename S>
constexpr bool kLendsRegisters = 3 * S::kOwn + 40 > kEvenRegisters;

template <typename S>
DEVICE void give_registers() {
  if constexpr (kLendsRegisters<S>) give_registers_down_to<kFeederRegisters>();
}
template <typename S>
DEVICE void take_registers() {
  if constexpr (kLendsRegisters<S>) take_registers_up_to<kScorerRegisters>();
}

// A place in the ring. Each stage has a barrier that says it is full, and one that says it is free.
struct Ring {
  unsigned pages, barriers;
  int stage = 0, parity = 0;
  int ahead = 0;  // for a warpgroup that scores: the pages until its turn

  DEVICE unsigned page() const { return pages + stage * kStageBytes; }
  DEVICE unsigned full() const { return barriers + 16 * stage; }
  DEVICE unsigned free() const { return full() + 8; }
  DEVICE void advance(int stages) {
    stage += stages;
    if (stage >= kStages) stage -= kStages, parity ^= 1;
  }

  // The whole block calls this. A barrier must follow.
  DEVICE void open(int crews) const {
    if (threadIdx.x >= kStages) return;
    const Ring place = {pages, barriers, int(threadIdx.x)};
    barrier_init(place.full(), 1);
    barrier_init(place.free(), 4 * crews);  // a lane of each warp that reads it
    publish_shared();
  }

  template <typename S>
  DEVICE void join(int warpgroup) {
    ahead = stage = S::kTurn > 1 ? warpgroup / S::kCrews : 0;
  }

  // The feeder waits for the copies into a new ring's first stages, which nobody will score.
  DEVICE void abandon(int stages) {
#pragma unroll 1
    for (stage = 0; stage < stages; ++stage) barrier_wait(full(), 0);
  }

  // The feeder waits until every page has been scored.
  DEVICE void drain() {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i, advance(1)) barrier_wait(free(), parity ^ 1);
  }
};

template <typename Walk>
DEVICE void feed_pages(const ScoringCall& call, const TensorMap& cache, bool read_once,
                       Walk stretch, Ring& ring) {
  const unsigned long long policy = l2_policy(read_once);
  for (Piece piece; stretch.next(call, piece);) {
    const auto look_up = [&](int first) {
      return call.page_number(piece.owner, min(first + lane_id(), piece.end_page - 1));
    };
    int upcoming = look_up(piece.first_page);
    for (int first = piece.first_page; first < piece.end_page; first += 32) {
      const int numbers = upcoming, count = min(32, piece.end_page - first);
      upcoming = look_up(first + 32);
#pragma unroll 1
      for (int i = 0; i < count; ++i, ring.advance(1)) {
        const int number = __shfl_sync(kAllLanes, numbers, i);
        barrier_wait(ring.free(), ring.parity ^ 1);
        if (elected()) copy_box(ring.page(), cache, number, kPageBytes, ring.full(), policy);
      }
    }
  }
}

// A warpgroup meets twice for each load of queries. compute-sanitizer loses track of the block's
// barriers that follow a named one, so a kernel that goes on to select meets in shared memory.
#ifdef DSA_LATER_CHUNKS
__shared__ unsigned long long warpgroup_barriers[kWarpgroups];
DEVICE void sync_warpgroup(int warpgroup, int meeting) {
  barrier_arrive(shared_address(warpgroup_barriers + warpgroup));
  barrier_wait(shared_address(warpgroup_barriers + warpgroup), meeting);
}
#else
DEVICE void sync_warpgroup(int warpgroup, int) { sync_threads(1 + warpgroup, 128); }
#endif

// Loads `rows` query rows; `row_of(i)` is the i-th in the batch. The vectors are placed so that
// lane l gets the products of vectors kOwn * (l % 4) and up: with four rows or more, a lane then
// has whole rows to itself.
template <typename S, typename RowOf>
DEVICE void load_queries(const ScoringCall& call, RowOf row_of, int rows, int warpgroup,
                         unsigned to, float (&weights)[S::kOwn]) {
  const int thread = threadIdx.x % 128, part = thread % 8;
  const auto index_of = [&](int vector) {
    return 1ll * row_of(min(vector / kHeads, rows - 1)) * kHeads + vector % kHeads;
  };
  sync_warpgroup(warpgroup, 0);  // every warp has finished with the last ones
#pragma unroll
  for (int i = 0; i < S::kVectors / 16; ++i) {
    const int column = 16 * i + thread / 8;
    const int vector = column / 2 % 4 * S::kOwn + column / 8 * 2 + column % 2;
    copy_16_bytes(to + column * kHeadSize + 16 * (part ^ column % 8),
                  call.queries + index_of(vector) * kHeadSize + 16 * part);
  }
#pragma unroll
  for (int i = 0; i < S::kOwn; i += 4) {
    const float4 four =
        *reinterpret_cast<const float4*>(call.weights + index_of(thread % 4 * S::kOwn + i));
    weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z, weights[i + 3] = four.w;
  }
  wait_for_copies();
  publish_shared();
  sync_warpgroup(warpgroup, 1);
}

// Adds up each row's heads, and calls write(row, key, score) for this lane's rows and keys.
template <typename S, typename Write>
DEVICE void add_heads(const float (&dots)[2 * S::kOwn], const float (&weights)[S::kOwn],
                      const float (&scales)[S::kLaneKeys], Write write) {
  constexpr int kRows = S::kRows;
  float runs[2][kRows];
#pragma unroll
  for (int i = 0; i < S::kOwn; ++i)
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      const float positive = max_or_nan(dots[i / 2 * 4 + 2 * key + i % 2], 0);
      float& run = runs[key][i / kRun];
      run = i % kRun ? fmaf(positive, weights[i], run) : __fmul_rn(positive, weights[i]);
    }
  if constexpr (kRows >= 4) {
#pragma unroll
    for (int row = 0; row < S::kLaneRows; ++row)
#pragma unroll
      for (int key = 0; key < 2; ++key) {
        const float* run = runs[key] + 4 * row;
        write(row, 8 * key, ((run[0] + run[1]) + (run[2] + run[3])) * scales[key]);
      }
  } else {
    // Even lanes finish the first key and odd lanes the second.
    const float first = kRows == 2 ? runs[0][0] + runs[0][kRows - 1] : runs[0][0];
    const float second = kRows == 2 ? runs[1][0] + runs[1][kRows - 1] : runs[1][0];
    const bool odd = lane_id() % 2;
    float sum = (odd ? second : first) + __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
    if (kRows == 1) sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (kRows == 2 || lane_id() % 4 < 2) write(0, 0, sum * scales[0]);
  }
}

template <typename S, typename Walk>
DEVICE void score_stretch(const ScoringCall& call, Walk stretch, Ring& ring, int warpgroup,
                          unsigned queries) {
  const int key = S::first_key();
  // The scales are swizzled too, as rows 64 and 65 of the page.
  const unsigned scale_offset = held_by_lane(kScalesStart + (4 * key ^ key / 32 * 16));
  const int rows_before = warpgroup % S::kCrews * S::kRows;
  for (Piece piece; stretch.next(call, piece);) {
    const int place = piece.first + rows_before, rows = min(piece.rows - rows_before, S::kRows);
    int page = piece.first_page + (S::kTurn > 1 ? ring.ahead : 0);
    if (rows <= 0) {
      for (; page < piece.end_page; page += S::kTurn, ring.advance(S::kTurn)) {
        barrier_wait(ring.full(), ring.parity);
        if (elected()) barrier_arrive(ring.free());
      }
    } else if (page < piece.end_page) {
      const RowSpan span = call.span();
      float weights[S::kOwn], *out[S::kLaneRows];
      int reach[S::kLaneRows];
      const auto row_of = [&](int i) { return span.first + Walk::row_at(place + i); };
      load_queries<S>(call, row_of, rows, warpgroup, queries, weights);
#pragma unroll
      for (int i = 0; i < S::kLaneRows; ++i) {
        const int own = place + min(S::first_row() + i, rows - 1);
        reach[i] = held_by_lane(S::first_row() + i < rows ? Walk::reach_at(call, own) : 0);
        out[i] = call.scores + span.offset(call.packing, Walk::row_at(own), call.row_stride) +
                 page * kPageTokens + key;
      }
#pragma unroll 1
      for (; page < piece.end_page; page += S::kTurn, ring.advance(S::kTurn)) {
        float dots[2 * S::kOwn], scales[S::kLaneKeys];
        barrier_wait(ring.full(), ring.parity);
        start_product(dots, describe_matrix(ring.page()), describe_matrix(queries));
#pragma unroll
        for (int i = 0; i < S::kLaneKeys; ++i)
          scales[i] = load_shared(ring.page() + scale_offset + 32 * i);
        finish_product(dots);
        add_heads<S>(dots, weights, scales, [&](int row, int later, float score) {
          if (page < reach[row]) out[row][later] = score;
        });
#pragma unroll
        for (float*& each : out) each += S::kTurn * kPageTokens;
        // No sooner: the stores needed the scales, which shows that their loads are over. A load
        // that is only under way can be overtaken by the copy of the next page.
        if (elected()) barrier_arrive(ring.free());
      }
    }
    ring.ahead = page - piece.end_page;
  }
}
