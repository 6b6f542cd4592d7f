// The producer and the consumers of the Hopper scorer (block.cuh).
//
// A score's bits never depend on the `ConsumerLayout`, and so not on the batch. Each dot product is
// the same four wgmma K steps. The heads are always summed as four quarters, each in head order,
// and the quarters are then added as (first + second) + (third + fourth).
#pragma once
#include "common/hopper.cuh"
#include "schedule.cuh"

constexpr int kHeads = DSA_HEADS, kWarpgroups = DSA_WARPGROUPS, kStages = DSA_STAGES;
static_assert(kHeadSize == 128, "the matrix instructions have this size");
constexpr int kQuarterHeads = kHeads / 4;
constexpr int kStageBytes = DSA_STAGE_BYTES;  // a page, rounded up to the swizzle's period

// How the consumer warpgroups divide a work item. There are `kRowSets` different sets of `kRows`
// query rows, and every set meets every page. The `kWarpgroupsPerSet` warpgroups that hold the same
// set take pages in turn.
template <int rows, int row_sets>
struct ConsumerLayout {
  static constexpr int kRows = rows, kRowSets = row_sets,
                       kWarpgroupsPerSet = kWarpgroups / row_sets;
  static constexpr int kVectors = kRows * kHeads;  // query vectors that a warpgroup holds
  // A lane gets the products of this many adjacent vectors.
  static constexpr int kLaneVectors = kVectors / 4;
  // The rows and keys of a page whose scores one lane writes. A lane's products are those of keys
  // `lane / 4` and `lane / 4 + 8` of its warp's 16.
  static constexpr int kLaneRows = kRows >= 4 ? kRows / 4 : 1, kLaneKeys = kRows >= 4 ? 2 : 1;
  static constexpr int kQueryBytes = kVectors * kHeadSize;
  static_assert(kWarpgroupsPerSet * kRowSets == kWarpgroups);
  static_assert(kStages % kWarpgroupsPerSet == 0, "a stage always goes to the same warpgroups");

  DEVICE static int first_row() { return lane_id() % 4 * kRows / 4; }
  DEVICE static int first_key() {
    return threadIdx.x % 128 / 32 * 16 + lane_id() / 4 + (kLaneKeys == 1 ? lane_id() % 2 * 8 : 0);
  }
};

// The producer warpgroup gives registers to the consumers, if their products and weights need more
// than an even share.
constexpr int kEvenRegisters = 65536 / (128 * (kWarpgroups + 1)) / 8 * 8, kProducerRegisters = 32;
constexpr int kConsumerRegisters =
    (kEvenRegisters * (kWarpgroups + 1) - kProducerRegisters) / kWarpgroups / 8 * 8;
template <typename Layout>
constexpr bool kLendsRegisters = 3 * Layout::kLaneVectors + 40 > kEvenRegisters;

template <typename Layout>
DEVICE void give_registers() {
  if constexpr (kLendsRegisters<Layout>) give_registers_down_to<kProducerRegisters>();
}
template <typename Layout>
DEVICE void take_registers() {
  if constexpr (kLendsRegisters<Layout>) take_registers_up_to<kConsumerRegisters>();
}

// A cursor in the ring of stages. Each stage has a "full" barrier, on which consumers wait, and an
// "empty" barrier, on which the producer waits.
struct Ring {
  unsigned pages, barriers;
  int stage = 0, parity = 0;
  int ahead = 0;  // for a consumer: the pages to skip before its next turn

  DEVICE unsigned page() const { return pages + stage * kStageBytes; }
  DEVICE unsigned full() const { return barriers + 16 * stage; }
  DEVICE unsigned empty() const { return full() + 8; }
  DEVICE void advance(int stages) {
    stage += stages;
    if (stage >= kStages) stage -= kStages, parity ^= 1;
  }

  // Initialises the barriers of `rings` adjacent rings, where `row_sets_of(ring)` sets of rows read
  // each stage. The whole block must call this, and a block barrier must follow. The lanes of one
  // warp would take turns, at 45 ns for each barrier, so the stages are dealt among the warps.
  template <int kThreads, typename RowSets>
  DEVICE static void open(unsigned barriers, int rings, RowSets row_sets_of) {
    constexpr int kWarps = kThreads / 32;
    for (int i = kWarps - 1 - warp_uniform(warp_id()); i < rings * kStages; i += kWarps) {
      if (lane_id() > 0) continue;
      const Ring place = {0, barriers, i};
      barrier_init(place.full(), 1);
      barrier_init(place.empty(), 4 * row_sets_of(i / kStages));  // an arrival from each warp
      fence_barrier_init();
    }
  }

  template <typename Layout>
  DEVICE void join(int warpgroup) {
    ahead = stage = Layout::kWarpgroupsPerSet > 1 ? warpgroup / Layout::kRowSets : 0;
  }

  // The producer waits for copies that it has started into a new ring's first stages, which will
  // not be scored.
  DEVICE void abandon() {
    const int stages = parity ? kStages : stage;
#pragma unroll 1
    for (stage = 0; stage < stages; ++stage) barrier_wait(full(), 0);
  }

  // The producer waits until every page has been scored.
  DEVICE void drain() {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i, advance(1)) barrier_wait(empty(), parity ^ 1);
  }
};

// The producer is a ring ahead of the consumers, so it can bring an item's queries into L2 before
// they need them. The item's rows must be adjacent, which those of a shared prefix are not.
DEVICE void prefetch_queries(const ScoringCall& call, WorkItem item) {
  const long long first = 1ll * (call.span().first + item.first) * kHeads;
  prefetch_bytes(call.queries + first * kHeadSize, item.rows * kHeads * kHeadSize);
  prefetch_bytes(call.weights + first, item.rows * kHeads * sizeof(float));
}

// The producer warp's loop. Its lanes look up 32 page numbers at a time, one batch ahead of the
// copies.
template <typename Scheduler>
DEVICE void produce_pages(const ScoringCall& call, const TensorMap& cache, bool read_once,
                          Scheduler scheduler, Ring& ring) {
  const unsigned long long policy = l2_policy(read_once);
  for (WorkItem item; scheduler.next(call, item);) {
    const auto look_up = [&](int first) {
      return call.page_number(item.table_row, min(first + lane_id(), item.end_page - 1));
    };
    int upcoming = look_up(item.first_page);
    if (!DSA_PREFIX_TILE_ROWS && lane_id() == 0) prefetch_queries(call, item);
    for (int first = item.first_page; first < item.end_page; first += 32) {
      const int numbers = upcoming, count = min(32, item.end_page - first);
      upcoming = look_up(first + 32);
#pragma unroll 1
      for (int i = 0; i < count; ++i, ring.advance(1)) {
        const int number = __shfl_sync(kAllLanes, numbers, i);
        barrier_wait(ring.empty(), ring.parity ^ 1);
        if (elect_one_lane()) copy_box(ring.page(), cache, number, kPageBytes, ring.full(), policy);
      }
    }
  }
}

// A warpgroup's barrier, which is used twice for each load of queries. compute-sanitizer loses
// track of block barriers that follow a named barrier, so later_chunks.cu, which goes on to select,
// uses an mbarrier instead.
#ifdef DSA_LATER_CHUNKS
__shared__ unsigned long long warpgroup_barriers[kWarpgroups];
DEVICE void sync_warpgroup(int warpgroup, int parity) {
  barrier_arrive(shared_address(warpgroup_barriers + warpgroup));
  barrier_wait(shared_address(warpgroup_barriers + warpgroup), parity);
}
#else
DEVICE void sync_warpgroup(int warpgroup, int) { sync_threads(1 + warpgroup, 128); }
#endif

// Loads `rows` query rows, where `row_of(i)` is the batch's index of the i-th. The vectors are
// permuted so that lane l gets the products of the vectors from `kLaneVectors * (l % 4)` on. With
// four rows or more, a lane then has whole rows, and sums their heads without shuffles.
template <typename Layout, typename RowOf>
DEVICE void load_queries(const ScoringCall& call, RowOf row_of, int rows, int warpgroup,
                         unsigned to, float (&weights)[Layout::kLaneVectors]) {
  const int thread = threadIdx.x % 128, part = thread % 8;
  const auto index_of = [&](int vector) {
    return 1ll * row_of(min(vector / kHeads, rows - 1)) * kHeads + vector % kHeads;
  };
  sync_warpgroup(warpgroup, 0);  // every warp has finished with the previous queries
#pragma unroll
  for (int i = 0; i < Layout::kVectors / 16; ++i) {
    const int column = 16 * i + thread / 8;
    const int vector = column / 2 % 4 * Layout::kLaneVectors + column / 8 * 2 + column % 2;
    copy_16_bytes(to + column * kHeadSize + 16 * (part ^ column % 8),
                  call.queries + index_of(vector) * kHeadSize + 16 * part);
  }
#pragma unroll
  for (int i = 0; i < Layout::kLaneVectors; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(
        call.weights + index_of(thread % 4 * Layout::kLaneVectors + i));
    weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z, weights[i + 3] = four.w;
  }
  wait_for_copies();
  fence_proxy_async();
  sync_warpgroup(warpgroup, 1);
}

// Weights and sums each row's heads, and calls write(row, key, score) for this lane's rows and
// keys.
template <typename Layout, typename Write>
DEVICE void add_heads(const float (&dots)[2 * Layout::kLaneVectors],
                      const float (&weights)[Layout::kLaneVectors],
                      const float (&scales)[Layout::kLaneKeys], Write write) {
  constexpr int kRows = Layout::kRows;
  float quarters[2][kRows];
#pragma unroll
  for (int i = 0; i < Layout::kLaneVectors; ++i)
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      const float positive = max_or_nan(dots[i / 2 * 4 + 2 * key + i % 2], 0);
      float& quarter = quarters[key][i / kQuarterHeads];
      quarter =
          i % kQuarterHeads ? fmaf(positive, weights[i], quarter) : __fmul_rn(positive, weights[i]);
    }
  if constexpr (kRows >= 4) {
#pragma unroll
    for (int row = 0; row < Layout::kLaneRows; ++row)
#pragma unroll
      for (int key = 0; key < 2; ++key) {
        const float* quarter = quarters[key] + 4 * row;
        write(row, 8 * key, ((quarter[0] + quarter[1]) + (quarter[2] + quarter[3])) * scales[key]);
      }
  } else {
    // Even lanes finish the first key and odd lanes the second.
    const float first = kRows == 2 ? quarters[0][0] + quarters[0][kRows - 1] : quarters[0][0];
    const float second = kRows == 2 ? quarters[1][0] + quarters[1][kRows - 1] : quarters[1][0];
    float sum = add_across(first, second, 1);
    if (kRows == 1) sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (kRows == 2 || lane_id() % 4 < 2) write(0, 0, sum * scales[0]);
  }
}

// A consumer warpgroup's loop over the block's work items.
template <typename Layout, typename Scheduler>
DEVICE void consume_pages(const ScoringCall& call, Scheduler scheduler, Ring& ring, int warpgroup,
                          unsigned queries) {
  const int key = Layout::first_key();
  // The scales are swizzled too, as rows 64 and 65 of the page.
  const unsigned scale_offset = keep_in_register(kScalesStart + (4 * key ^ key / 32 * 16));
  const int rows_before = warpgroup % Layout::kRowSets * Layout::kRows;
  for (WorkItem item; scheduler.next(call, item);) {
    const int place = item.first + rows_before, rows = min(item.rows - rows_before, Layout::kRows);
    int page = item.first_page + (Layout::kWarpgroupsPerSet > 1 ? ring.ahead : 0);
    if (rows <= 0) {
      // This warpgroup has no rows in the item, but must still release its stages.
      for (; page < item.end_page;
           page += Layout::kWarpgroupsPerSet, ring.advance(Layout::kWarpgroupsPerSet)) {
        barrier_wait(ring.full(), ring.parity);
        if (elect_one_lane()) barrier_arrive(ring.empty());
      }
    } else if (page < item.end_page) {
      const RowSpan span = call.span();
      float weights[Layout::kLaneVectors], *out[Layout::kLaneRows];
      int reach[Layout::kLaneRows];
      const auto row_of = [&](int i) { return span.first + Scheduler::row_at(place + i); };
      load_queries<Layout>(call, row_of, rows, warpgroup, queries, weights);
#pragma unroll
      for (int i = 0; i < Layout::kLaneRows; ++i) {
        const int own = place + min(Layout::first_row() + i, rows - 1);
        reach[i] = keep_in_register(
            Layout::first_row() + i < rows ? Scheduler::end_page_at(call, own) : 0);
        out[i] = call.scores +
                 span.offset(call.compaction, Scheduler::row_at(own), call.row_stride) +
                 page * kPageTokens + key;
      }
#pragma unroll 1
      for (; page < item.end_page;
           page += Layout::kWarpgroupsPerSet, ring.advance(Layout::kWarpgroupsPerSet)) {
        float dots[2 * Layout::kLaneVectors], scales[Layout::kLaneKeys];
        barrier_wait(ring.full(), ring.parity);
        start_product(dots, describe_matrix(ring.page()), describe_matrix(queries));
#pragma unroll
        for (int i = 0; i < Layout::kLaneKeys; ++i)
          scales[i] = fp8_scale(load_shared(ring.page() + scale_offset + 32 * i));
        finish_product(dots);
        add_heads<Layout>(dots, weights, scales, [&](int row, int key_offset, float score) {
          if (page < reach[row]) out[row][key_offset] = score;
        });
#pragma unroll
        for (float*& each : out) each += Layout::kWarpgroupsPerSet * kPageTokens;
        // Release the stage only after the stores. They needed the scales, so the loads of the
        // scales have completed. A load that is still in flight could be overtaken by the copy of
        // the next page.
        if (elect_one_lane()) barrier_arrive(ring.empty());
      }
    }
    ring.ahead = page - item.end_page;
  }
}
