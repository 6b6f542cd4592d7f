// For a row that does not fit the registers: estimate a bound from a sample, then read the row once
// and keep the scores that pass the bound as candidates.
//
// The candidates are always the row's m best by (score, position), for some m. So if at least k
// pass, they contain the answer, whatever the sample was. The caller checks that count.
#pragma once
#include "histogram.cuh"
#include "tile_scan.cuh"

// The bound's rank in the sample is this many standard deviations below the expected rank of the
// k-th best. A larger margin means more candidates, but fewer rows that must be read again. The
// sample is drawn four adjacent scores at a time, so where adjacent scores are alike the margin is
// worth half as much.
constexpr float kMargin = 6.0f;
// In rows of at least this many bytes, each draw brings its whole cache line into L2, where the
// filter will find it. Memory serves whole lines most efficiently, but in a shorter row those lines
// are so much of the row that they delay the bound.
constexpr int kWholeLinesFrom = 384 << 10;

// A stratified sample: one Score4 from each of 2^n equal parts of the row, with jitter so that no
// period in the row lines up with the parts. All of the row's blocks draw the same sample, so all
// get the same bound.
struct Sample {
  Slice row;
  int strata_log2;
  Score4 first;

  DEVICE Sample(Slice row, int subcluster_size) : row(row) {
    // One block samples one score in 64. Several blocks have more room for candidates, so they can
    // use a smaller sample and a looser bound.
    const int spacing_log2 = subcluster_size >= 8 ? 8 : subcluster_size > 1 ? 7 : 6;
    strata_log2 = 32 - __clz((row.end - 4) >> (2 + spacing_log2) | kThreads - 1);
    first = draw(threadIdx.x);
  }

  DEVICE int size() const { return 4 << strata_log2; }

  DEVICE Score4 draw(unsigned stratum) const {
    const unsigned jitter = (stratum * stratum + stratum) * 0x9e3779b1u;
    const unsigned fraction = __funnelshift_r(jitter, stratum, strata_log2);
    const Score* address = row.scores + 4 * (1 + __umulhi(fraction, (row.end >> 2) - 1));
    return row.end * sizeof(Score) >= kWholeLinesFrom
               ? load_with_line(address)
               : __ldcg(reinterpret_cast<const Score4*>(address));
  }

  template <typename Visit>
  DEVICE void for_each_draw(Visit visit) const {
#pragma unroll 1
    for (int stratum = threadIdx.x; stratum < 1 << strata_log2; stratum += kThreads)
      visit(widen(draw(stratum)));
  }
};

// Adds the sample to the histogram. A thread has four loads in flight, so that a long row's sample
// takes few round trips to memory.
DEVICE void count_sample(const Sample& sample) {
  const auto count = [](Score4 drawn) {
    const float4 score4 = widen(drawn);
    count_by_value(score4.x, score4.y), count_by_value(score4.z, score4.w);
  };
  const int strata = 1 << sample.strata_log2;
  Score4 draws[4] = {sample.first};
#pragma unroll 1
  for (int first = 0; first < strata; first += 4 * kThreads) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i > 0 && first + i * kThreads < strata)
        draws[i] = sample.draw(first + i * kThreads + threadIdx.x);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i * kThreads < strata) count(draws[i]);
  }
}

// Chooses the bound. The caller has called `count_sample`.
DEVICE Bound choose_bound(const Sample& sample, int k, bool prefer_large) {
  const Slice& row = sample.row;
  const float expected = __fdividef(float(k) * sample.size(), row.end);
  const int rank = min(int(expected + kMargin * expected * rsqrtf(expected)) + 4, sample.size());
  Subcluster one_block{1, 0};
  Threshold at = find_threshold(one_block, rank, ValueBins{});

  // Every score in the bound's bin passes. So a crowded bin is narrowed by radix passes, and if it
  // is one repeated value, that value passes in only a part of the row.
  auto crowded = [&] { return at.inside - at.need > rank / 4 + 2; };
  while (!LIKELY(!crowded() || at.low == at.high))
    at = narrow(one_block, at, [&](KeyBins bins) {
      sample.for_each_draw([&](float4 score4) {
        bins.count(key_of(score4.x)), bins.count(key_of(score4.y));
        bins.count(key_of(score4.z)), bins.count(key_of(score4.w));
      });
    });
  const int key = min(at.low, kInfinityKey);
  Bound bound{score_of(key), score_of(key + 1), -0x7fffffff, 0x7fffffff};
  if (crowded() && at.low < kInfinityKey) {
    const int reach = __fdividef(at.need, at.inside) * row.end;
    if (prefer_large)
      bound.ties_from = row.position(row.end - reach);
    else
      bound.ties_to = row.position(reach);
  }
  return bound;
}

// Returns zero, but only once all of a tile's loads have arrived. Loads share a scoreboard, so if
// the next tile's loads were issued any sooner, waiting for this tile would wait for the next one
// too.
DEVICE int once_arrived(const PendingTile& tile) {
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < sizeof(tile.score4) / 4; ++i)
    bits ^= reinterpret_cast<const unsigned*>(tile.score4)[i];
  return bits & threadIdx.y;
}

// Lists the scores that pass `work().bound`, in position order, and returns their number, which is
// above `capacity` if they did not fit. `even` is the slice's first tile.
DEVICE int filter(Slice slice, PendingTile even, Candidate* list, int capacity) {
  PendingTile odd;
  int count = 0, buffer = 0, start = 0;
  auto step = [&](const PendingTile& current, PendingTile& next) {
    const Bound bound = work().bound;
    next = Slice{slice.scores, 0, slice.end}.fetch(start + kTile + once_arrived(current));
    const Tile tile = current.widened();
    const int tile_position = slice.position(start + warp_tile_start());
    const bool ties = tile_position + kWarpTile > bound.ties_from && tile_position < bound.ties_to;
    TileScan passed(tile.at_least(ties ? bound.with_ties : bound.without_ties) & tile.valid);
    passed.across_warps(buffer);
    const Candidate* first = list + count;
    count += passed.total;
    if (count > capacity) return false;
    const int position = tile_position + 4 * lane_id();
    passed.for_each_mark<sizeof(Candidate)>(shared_address(first), [&](int segment, int i, unsigned,
                                                                       unsigned address) {
      asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address),
                   "r"(__float_as_int(tile.score[segment][i])), "r"(position + 128 * segment + i)
                   : "memory");
    });
    start += kTile;
    return start < slice.end;
  };
  // Double buffering by swapping the arguments. Copying a tile would wait for its loads.
  while (step(even, odd) && step(odd, even)) {
  }
  return count;
}
