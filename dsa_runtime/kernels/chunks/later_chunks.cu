// Scores and selects every chunk of rows after the first, in one launch. It runs the scorer's and
// the top-k's own code, so its results are theirs.
//
// The host cannot know how many chunks the real lengths need. Usually one is enough, and then this
// kernel returns at once. Launching a scorer and a top-k for each possible chunk would instead cost
// 5 us a chunk.
//
// Each chunk has a scoring phase and then a selection phase, and each phase has one task for each
// block of the grid. Blocks take tasks in order from an atomic counter, and start a task only when
// all earlier phases have finished. So a block only ever waits for blocks that are running, and the
// kernel cannot deadlock however few blocks are resident.
#include "scoring/pipeline.cuh"
#include "topk/row.cuh"

constexpr int kAllThreads = kThreads + 128;  // the producer warpgroup does not select
static_assert(kThreads == 128 * kWarpgroups);
using MainLayout = ConsumerLayout<DSA_ROWS, DSA_ROW_SETS>;
using Scheduler = PageScheduler<NoSharedPages>;

struct LaterChunkArguments {
  TensorMap cache;
  ScoringCall call;
  TopkArguments topk;
  int read_once;
};

__shared__ unsigned task_taken;

// Release and acquire: a block that has seen a task counted also sees what that task wrote.
DEVICE void count_finished(ChunkPlan& plan) {
  asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(&plan.finished) : "memory");
}
DEVICE unsigned read_finished(const ChunkPlan& plan) {
  unsigned count;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(count) : "l"(&plan.finished) : "memory");
  return count;
}

// Takes the next task and waits until it may start. Returns false if no task is left.
DEVICE bool take_task(const Compaction& compaction) {
  ChunkPlan& plan = *compaction.plan;
  const unsigned phases = 2 * (plan.chunks - 1);
  if (threadIdx.x == 0) {
    const unsigned task = task_taken = atomicAdd(&plan.started, 1), phase = task / gridDim.x;
    if (phase < phases) {
      const int* firsts = plan.firsts + 1 + phase / 2;
      later_span = {firsts[0], firsts[1] - firsts[0], compaction.starts[firsts[0]]};
      while (read_finished(plan) < phase * gridDim.x) {
      }
    }
  }
  __syncwarp();
  sync_block();
  return task_taken / gridDim.x < phases;
}

DEVICE void select_rows(const TopkArguments& arguments, int part) {
#pragma unroll 1
  for (int row = part; row < later_span.count; row += gridDim.x) {
    clear_bins();
    clear_ranking();
    sync_block();
    const Score* scores = arguments.scores + later_span.offset(arguments.compaction, row, 0);
    select_row(arguments, find_row(arguments, scores, later_span.first + row), {1, 0});
    sync_block();
  }
}

extern "C" __global__ __launch_bounds__(kAllThreads, 1) void later_chunks(
    const __grid_constant__ LaterChunkArguments arguments) {
  __shared__ unsigned long long barriers[2 * kStages];
  __shared__ BlockRange range;
  __shared__ bool ended;
  const ScoringCall& call = arguments.call;
  let_next_kernel_start();
  // The plan is complete, since the top-k lets this kernel start only after its own wait.
  const int chunks = __ldcg(&call.compaction.plan->chunks);
  wait_for_previous_kernel();
  if (LIKELY(chunks == 1)) return;

  // The scoring and selection phases use the same dynamic shared memory in turn.
  const unsigned queries = warp_uniform(matrix_address(candidate_list));
  Ring ring = {queries + kWarpgroups * MainLayout::kQueryBytes,
               unsigned(warp_uniform(shared_address(barriers)))};
  Ring::open<kAllThreads>(ring.barriers, 1, [](int) { return MainLayout::kRowSets; });
  if (threadIdx.x < kWarpgroups)
    barrier_init(shared_address(warpgroup_barriers + threadIdx.x), 128);
  if (threadIdx.x == 0) ended = false;
  const int warp = warp_uniform(warp_id()), warpgroup = warp / 4;
  if (warpgroup == kWarpgroups) {
    // The producer warpgroup idles through the consumers' barriers until it is woken, for a scoring
    // task or to exit.
    give_registers<MainLayout>();
    for (;;) {
      while (!sync_block()) {
      }
      if (ended) return;
      if (warp % 4 == 0)
        produce_pages(call, arguments.cache, arguments.read_once, Scheduler{range.uniform()}, ring);
    }
  } else {
    take_registers<MainLayout>();
    ring.join<MainLayout>(warpgroup);
    while (take_task(call.compaction)) {
      const int part = task_taken % gridDim.x;
      if (task_taken / gridDim.x % 2) {
        select_rows(arguments.topk, part);
      } else {
        Scheduler::find<kThreads>(call, part, range);
        fence_proxy_async();
        sync_block(true);
        consume_pages<MainLayout>(call, Scheduler{range.uniform()}, ring, warpgroup,
                                  queries + warpgroup * MainLayout::kQueryBytes);
      }
      sync_block();
      if (threadIdx.x == 0) count_finished(*call.compaction.plan);
    }
    if (threadIdx.x == 0) ended = true;
    sync_block(true);
  }
}
