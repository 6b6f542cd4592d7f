// Scores and selects every chunk after the first, in one launch.
//
// The host cannot know how many chunks the real lengths need. Most often it is one, and then this
// kernel ends at once, where a pair of launches for each possible chunk would cost 5 us a pair.
//
// Scoring a chunk and selecting from it are phases, each of one piece for every block. Blocks take
// pieces in order, and start one only when all earlier phases have finished. So a block waits only
// for blocks that are running, however few of them the GPU holds at once.
#include "scoring/pipeline.cuh"
#include "topk/row.cuh"

constexpr int kAllThreads = kThreads + 128;  // the last warpgroup feeds pages, and does not select
static_assert(kThreads == 128 * kWarpgroups);
using OwnPages = Split<DSA_ROWS, DSA_CREWS>;
using Walk = Stretch<NothingScored>;

struct LaterChunkArguments {
  TensorMap cache;
  ScoringCall call;
  TopkArguments topk;
  int read_once;
};

__shared__ unsigned piece_taken;

// What a block wrote before it counted a piece is visible to one that has seen the count.
DEVICE void count_finished(ChunkPlan& plan) {
  asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(&plan.finished) : "memory");
}
DEVICE unsigned read_finished(const ChunkPlan& plan) {
  unsigned count;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(count) : "l"(&plan.finished) : "memory");
  return count;
}

// Returns false if no piece is left. Otherwise it has waited for the piece's turn.
DEVICE bool take_piece(const Packing& packing) {
  ChunkPlan& plan = *packing.plan;
  const unsigned phases = 2 * (plan.chunks - 1);
  if (threadIdx.x == 0) {
    const unsigned piece = piece_taken = atomicAdd(&plan.started, 1), phase = piece / gridDim.x;
    if (phase < phases) {
      const int* firsts = plan.firsts + 1 + phase / 2;
      later_span = {firsts[0], firsts[1] - firsts[0], packing.starts[firsts[0]]};
      while (read_finished(plan) < phase * gridDim.x) {
      }
    }
  }
  __syncwarp();
  sync_block();
  return piece_taken / gridDim.x < phases;
}

DEVICE void select_rows(const TopkArguments& arguments, int part) {
#pragma unroll 1
  for (int row = part; row < later_span.count; row += gridDim.x) {
    clear_bins();
    clear_rivals();
    sync_block();
    const Score* scores = arguments.scores + later_span.offset(arguments.packing, row, 0);
    select_row(arguments, find_row(arguments, scores, later_span.first + row), {1, 0});
    sync_block();
  }
}

extern "C" __global__ __launch_bounds__(kAllThreads, 1) void later_chunks(
    const __grid_constant__ LaterChunkArguments arguments) {
  __shared__ unsigned long long barriers[2 * kStages];
  __shared__ Cut cut;
  __shared__ bool ended;
  const ScoringCall& call = arguments.call;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (LIKELY(call.packing.plan->chunks == 1)) return;

  // The phases use the same dynamic shared memory in turn.
  const unsigned queries = held_by_warp(matrix_address(candidate_list));
  Ring ring = {queries + kWarpgroups * OwnPages::kQueryBytes,
               unsigned(held_by_warp(shared_address(barriers)))};
  ring.open(OwnPages::kCrews);
  if (threadIdx.x < kWarpgroups)
    barrier_init(shared_address(warpgroup_barriers + threadIdx.x), 128);
  if (threadIdx.x == 0) ended = false;
  const int warp = held_by_warp(warp_id()), warpgroup = warp / 4;
  if (warpgroup == kWarpgroups) {
    give_registers<OwnPages>();
    for (;;) {
      while (!sync_block()) {
      }
      if (ended) return;
      if (warp % 4 == 0)
        feed_pages(call, arguments.cache, arguments.read_once, Walk{cut.held()}, ring);
    }
  } else {
    take_registers<OwnPages>();
    ring.join<OwnPages>(warpgroup);
    while (take_piece(call.packing)) {
      const int part = piece_taken % gridDim.x;
      if (piece_taken / gridDim.x % 2) {
        select_rows(arguments.topk, part);
      } else {
        Walk::find<kThreads>(call, part, cut);
        publish_shared();
        sync_block(true);
        score_stretch<OwnPages>(call, Walk{cut.held()}, ring, warpgroup,
                                queries + warpgroup * OwnPages::kQueryBytes);
      }
      sync_block();
      if (threadIdx.x == 0) count_finished(*call.packing.plan);
    }
    if (threadIdx.x == 0) ended = true;
    sync_block(true);
  }
}
