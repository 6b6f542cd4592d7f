// One block of the scorer for Hopper.
//
// A block stays on its multiprocessor and takes an equal stretch of pages (schedule.cuh):
//   1. One warp feeds a ring of whole pages, keys and scales in one bulk copy.
//   2. Each warpgroup keeps a few query rows in shared memory and their weights in registers, and
//      multiplies a page's 64 keys by all their heads at once.
//   3. It weights and adds the heads while the other warpgroups use the tensor cores.
// For prefill the warpgroups hold different rows, so a page from L2 serves all of them. For decode
// they hold the same rows and take pages in turn. Pages that several sequences share (sharing.cuh)
// go first, in the manner of prefill. The ring is filled while the warpgroups look for those, so
// looking costs little when there are none.
#pragma once
#include "pipeline.cuh"
#if DSA_BUNDLE_ROWS
#include "sharing.cuh"
#endif

constexpr int kThreads = 128 * (kWarpgroups + 1), kFeeder = 4 * kWarpgroups;  // the feeding warp
using OwnPages = Split<DSA_ROWS, DSA_CREWS>;
using SharedPages = Split<DSA_BUNDLE_ROWS ? DSA_BUNDLE_ROWS / kWarpgroups : DSA_ROWS, kWarpgroups>;
constexpr int kQueryBytes = SharedPages::kQueryBytes;  // a warpgroup's, in either split

struct ScoringArguments {
  TensorMap cache;
  ScoringCall call;
  int read_once;  // no other row needs these keys, so they should leave L2 to the scores
};

// Each use of the ring has its own barriers.
enum Use { kUnshared, kShared, kRest, kUses };

DEVICE unsigned queries_address() {
  extern __shared__ char buffers[];
  return held_by_warp(matrix_address(buffers));
}

DEVICE unsigned barriers_for(Use use) {
  __shared__ unsigned long long barriers[DSA_BUNDLE_ROWS ? kUses : 1][2 * kStages];
  return shared_address(barriers[use]);
}

DEVICE Ring ring_for(Use use, unsigned queries) {
  return {queries + kWarpgroups * kQueryBytes, unsigned(held_by_warp(barriers_for(use)))};
}

// What can be done before the wait for the previous kernel. The rings' fence takes as long as a
// trip to memory, so there is one for all, in a warp that is the last to have rows to read.
DEVICE void open_block(const ScoringArguments& arguments) {
  if (const int stage = lane_id(); warp_id() == kThreads / 32 - 2 && stage < kStages) {
#pragma unroll
    for (int use = 0; use < (DSA_BUNDLE_ROWS ? kUses : 1); ++use) {
      const Ring place = {0, barriers_for(Use(use)), stage};
      barrier_init(place.full(), 1);
      barrier_init(place.free(), 4 * (use == kShared ? SharedPages::kCrews : OwnPages::kCrews));
    }
    publish_shared();
  }
#if DSA_BUNDLE_ROWS
  clear_sharing<kThreads>();
#endif
  if (threadIdx.x == kThreads - 1) prefetch_map(arguments.cache);
}

// Scores the block's stretch of `call`. Warps that have no part in that call `when_idle`.
template <typename Idle>
DEVICE void score_block(const ScoringArguments& arguments, const ScoringCall& call,
                        Idle when_idle) {
  __shared__ Cut cut;
  const unsigned queries = queries_address();
  Ring ring = ring_for(kUnshared, queries);
#if DSA_BUNDLE_ROWS
  using Rest = Stretch<CommonPages>;
#else
  using Rest = Stretch<NothingScored>;
#endif

  Stretch<NothingScored>::find<kThreads>(call, blockIdx.x, cut);
  const int warp = held_by_warp(warp_id()), warpgroup = warp / 4;
  int fed = 0;  // pages of the stretch that are in the ring already
#if DSA_BUNDLE_ROWS
  bool shares = false;
  if (held_by_warp(cut.shortest) >= kLeastPagesToLook) {
    if (warp == kFeeder) {
      Cut start = cut.held();
      start.remaining = fed = kStages;
      feed_pages(call, arguments.cache, arguments.read_once, Stretch<NothingScored>{start}, ring);
    }
    shares = held_by_warp(plan_sharing<kThreads, DSA_BUNDLE_ROWS>(call, cut));
  }
#endif

  if (warpgroup == kWarpgroups) {
    give_registers<SharedPages>();
    if (warp != kFeeder) return when_idle();
#if DSA_BUNDLE_ROWS
    if (shares) {
      ring.abandon(fed);
      ring = ring_for(kShared, queries);
      feed_pages(call, arguments.cache, false, BundleStretch{sharing.cut.held()}, ring);
      ring.drain();
      ring = ring_for(kRest, queries), fed = 0;
    }
#endif
    Rest rest{cut.held()};
    rest.cut.skip += fed, rest.cut.remaining -= fed;
    feed_pages(call, arguments.cache, arguments.read_once, rest, ring);
  } else {
    take_registers<SharedPages>();
    const unsigned own_queries = queries + warpgroup * kQueryBytes;
#if DSA_BUNDLE_ROWS
    if (shares) {
      ring = ring_for(kShared, queries);
      score_stretch<SharedPages>(call, BundleStretch{sharing.cut.held()}, ring, warpgroup,
                                 own_queries);
    }
    ring = ring_for(shares ? kRest : kUnshared, queries);
#endif
    ring.join<OwnPages>(warpgroup);
    score_stretch<OwnPages>(call, Rest{cut.held()}, ring, warpgroup, own_queries);
  }
}
