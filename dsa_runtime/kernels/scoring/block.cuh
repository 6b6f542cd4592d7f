// One thread block of the Hopper scorer. The kernel is persistent and warp-specialised, and each
// block takes an equal range of pages (schedule.cuh):
//   1. A producer warp fills a ring of stages, each with one page: keys and scales in one TMA copy.
//   2. Each consumer warpgroup keeps a few query rows in shared memory and their weights in
//      registers. It multiplies a page's 64 keys by all heads of those rows, with wgmma.
//   3. That warpgroup then weights and sums the heads, while the others use the tensor cores.
//
// For prefill the consumers hold different rows, so each page that is read serves all of them. For
// decode they hold the same rows and take pages in turn. Pages that several sequences share
// (shared_prefix.cuh) are scored first, in the manner of prefill. The producer fills the ring while
// the block looks for such pages, so looking costs little when there are none.
//
// The scorer does no part of the top-k, because that would slow it: on an H100, by 1 to 9% for a
// histogram of the scores, and by 2 to 13% for the maximum of every 16. Nor does the top-k run
// beside it; docs/algorithm.md says why.
#pragma once
#include "pipeline.cuh"
#if DSA_PREFIX_TILE_ROWS
#include "shared_prefix.cuh"
#endif

constexpr int kThreads = 128 * (kWarpgroups + 1), kProducerWarp = 4 * kWarpgroups;
using MainLayout = ConsumerLayout<DSA_ROWS, DSA_ROW_SETS>;
using PrefixLayout =
    ConsumerLayout<DSA_PREFIX_TILE_ROWS ? DSA_PREFIX_TILE_ROWS / kWarpgroups : DSA_ROWS,
                   kWarpgroups>;
constexpr int kQueryBytes = PrefixLayout::kQueryBytes;  // for one consumer, in either layout

struct ScoringArguments {
  TensorMap cache;
  ScoringCall call;
  int read_once;  // no other row needs these keys, so L2 should evict them before the scores
};

// The ring's uses, each with its own barriers: for all pages if no prefixes are shared, and
// otherwise for the shared prefixes and then for the remaining pages.
enum RingUse { kUnshared, kShared, kRest, kUses };

DEVICE unsigned queries_address() {
  extern __shared__ char buffers[];
  return warp_uniform(matrix_address(buffers));
}

DEVICE unsigned barriers_for(RingUse use) {
  __shared__ unsigned long long barriers[DSA_PREFIX_TILE_ROWS ? kUses : 1][2 * kStages];
  return shared_address(barriers[use]);
}

DEVICE Ring ring_for(RingUse use, unsigned queries) {
  return {queries + kWarpgroups * kQueryBytes, unsigned(warp_uniform(barriers_for(use)))};
}

// The set-up that can precede the wait for the previous kernel.
DEVICE void open_block(const ScoringArguments& arguments) {
  Ring::open<kThreads>(barriers_for(kUnshared), DSA_PREFIX_TILE_ROWS ? kUses : 1, [](int use) {
    return use == kShared ? PrefixLayout::kRowSets : MainLayout::kRowSets;
  });
#if DSA_PREFIX_TILE_ROWS
  clear_sharing<kThreads>();
#endif
  if (threadIdx.x == kThreads - 1) prefetch_map(arguments.cache);
}

// Scores this block's range of `call`. Warps that neither produce nor consume call `when_idle`.
template <typename Idle>
DEVICE void score_block(const ScoringArguments& arguments, const ScoringCall& call,
                        Idle when_idle) {
  __shared__ BlockRange range;
  const unsigned queries = queries_address();
  Ring ring = ring_for(kUnshared, queries);
#if DSA_PREFIX_TILE_ROWS
  using Rest = PageScheduler<SharedPages>;
#else
  using Rest = PageScheduler<NoSharedPages>;
#endif

  // Phase 1: find this block's range of pages.
  PageScheduler<NoSharedPages>::find<kThreads>(call, blockIdx.x, range);
  const int warp = warp_uniform(warp_id()), warpgroup = warp / 4;
  int prefetched = 0;  // pages of the range that the producer has dealt with already
#if DSA_PREFIX_TILE_ROWS
  // Phase 2: look for shared prefixes, while the ring's first pages are on their way.
  bool shares = false;
  if (warp_uniform(range.shortest) >= kMinPagesToLook) {
    if (warp == kProducerWarp) {
      BlockRange start = range.uniform();
      start.remaining = prefetched = kStages;
      produce_pages(call, arguments.cache, arguments.read_once, PageScheduler<NoSharedPages>{start},
                    ring);
    }
    shares = warp_uniform(plan_sharing<kThreads, DSA_PREFIX_TILE_ROWS>(call, range));
  }
#endif

  // Phase 3: the last warpgroup produces and the others consume, first any shared prefixes and then
  // the remaining pages.
  if (warpgroup == kWarpgroups) {
    give_registers<PrefixLayout>();
    if (warp != kProducerWarp) return when_idle();
#if DSA_PREFIX_TILE_ROWS
    if (shares) {
      ring.abandon();
      ring = ring_for(kShared, queries);
      produce_pages(call, arguments.cache, false, PrefixScheduler{sharing.range.uniform()}, ring);
      ring.drain();
      ring = ring_for(kRest, queries), prefetched = 0;
    }
#endif
    Rest rest{range.uniform()};
    rest.range.skip += prefetched, rest.range.remaining -= prefetched;
    produce_pages(call, arguments.cache, arguments.read_once, rest, ring);
  } else {
    take_registers<PrefixLayout>();
    const unsigned own_queries = queries + warpgroup * kQueryBytes;
#if DSA_PREFIX_TILE_ROWS
    if (shares) {
      ring = ring_for(kShared, queries);
      consume_pages<PrefixLayout>(call, PrefixScheduler{sharing.range.uniform()}, ring, warpgroup,
                                  own_queries);
    }
    ring = ring_for(shares ? kRest : kUnshared, queries);
#endif
    ring.join<MainLayout>(warpgroup);
    consume_pages<MainLayout>(call, Rest{range.uniform()}, ring, warpgroup, own_queries);
  }
}
