// Long rows: guess a bound from a sample, then read the row once and keep what passes it.
//
// What passes is always the row's m best scores for some m, ties in their order. So if at least k
// pass, they hold the answer, whatever the sample was. The caller checks that count.
#pragma once
#include "histogram.cuh"
#include "ordering.cuh"

// Deviations from the k-th's expected rank in the sample to the bound's rank. More means more
// candidates, and fewer rows that must be read again. Samples are runs of four, so on rows whose
// neighbours are alike the margin is worth half as much.
constexpr float kMargin = 6.0f;
// In rows of this many bytes, a sample brings its whole line into L2, where the filter will find
// it. Memory serves whole lines best, but in a shorter row they are so much of it that the bound is
// late.
constexpr int kWholeLinesFrom = 384 << 10;

// One quad from each of 2^n equal strata of a row, jittered so that no period in the row lines up
// with the strata. Every block of a team takes the same sample, so all get one bound.
struct Sample {
  Slice row;
  int strata_log2;
  Quad first;

  DEVICE Sample(Slice row, int team_size) : row(row) {
    // One score in 64. A team has more room for candidates, so it can do with fewer.
    const int spacing_log2 = team_size >= 8 ? 8 : team_size > 1 ? 7 : 6;
    strata_log2 = 32 - __clz((row.end - 4) >> (2 + spacing_log2) | kThreads - 1);
    first = draw(threadIdx.x);
  }

  DEVICE int size() const { return 4 << strata_log2; }

  DEVICE Quad draw(unsigned stratum) const {
    const unsigned jitter = (stratum * stratum + stratum) * 0x9e3779b1u;
    const unsigned fraction = __funnelshift_r(jitter, stratum, strata_log2);
    const Score* address = row.scores + 4 * (1 + __umulhi(fraction, (row.end >> 2) - 1));
    return row.end * sizeof(Score) >= kWholeLinesFrom
               ? load_with_line(address)
               : __ldcg(reinterpret_cast<const Quad*>(address));
  }

  template <typename Visit>
  DEVICE void for_each_quad(Visit visit) const {
#pragma unroll 1
    for (int stratum = threadIdx.x; stratum < 1 << strata_log2; stratum += kThreads)
      visit(widen(draw(stratum)));
  }
};

// Later draws go four at a time, so that a long row's sample takes few trips to memory.
DEVICE void count_sample(const Sample& sample) {
  const auto count = [](Quad drawn) {
    const float4 quad = widen(drawn);
    count_by_value(quad.x, quad.y), count_by_value(quad.z, quad.w);
  };
  const int strata = 1 << sample.strata_log2;
  Quad quads[4] = {sample.first};
#pragma unroll 1
  for (int first = 0; first < strata; first += 4 * kThreads) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i > 0 && first + i * kThreads < strata)
        quads[i] = sample.draw(first + i * kThreads + threadIdx.x);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i * kThreads < strata) count(quads[i]);
  }
}

// The sample must have been counted.
DEVICE Bound choose_bound(const Sample& sample, int k, bool prefer_large) {
  const Slice& row = sample.row;
  const float expected = __fdividef(float(k) * sample.size(), row.end);
  const int rank = min(int(expected + kMargin * expected * rsqrtf(expected)) + 4, sample.size());
  Team alone{1, 0};
  Threshold at = find_threshold(alone, rank, ValueBins{});

  // All of a bin passes, so a crowded one is split; a plateau of one value is cut by position.
  auto crowded = [&] { return at.inside - at.need > rank / 4 + 2; };
  while (!LIKELY(!crowded() || at.low == at.high))
    at = narrow(alone, at, [&](KeyBins bins) {
      sample.for_each_quad([&](float4 quad) {
        bins.count(key_of(quad.x)), bins.count(key_of(quad.y));
        bins.count(key_of(quad.z)), bins.count(key_of(quad.w));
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

// Zero, but not before all of a tile has arrived. Loads share a scoreboard, so if the next tile's
// were issued any sooner, waiting for this tile would wait for that one too.
DEVICE int once_arrived(const PendingTile& tile) {
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < sizeof(tile.quad) / 4; ++i)
    bits ^= reinterpret_cast<const unsigned*>(tile.quad)[i];
  return bits & threadIdx.y;
}

// Lists what passes `work.bound`, in position order, and returns how many: above `capacity` if they
// did not fit. `even` is the slice's first tile.
DEVICE int filter(Slice slice, PendingTile even, Candidate* list, int capacity) {
  PendingTile odd;
  int count = 0, turn = 0, start = 0;
  auto step = [&](const PendingTile& current, PendingTile& next) {
    const Bound bound = work.bound;
    next = Slice{slice.scores, 0, slice.end}.fetch(start + kTile + once_arrived(current));
    const Tile tile = current.widened();
    const int strip = slice.position(start + strip_start());
    const bool ties = strip + kStrip > bound.ties_from && strip < bound.ties_to;
    Numbering passed(tile.at_least(ties ? bound.with_ties : bound.without_ties) & tile.valid);
    passed.across_warps(turn);
    const Candidate* first = list + count;
    count += passed.total;
    if (count > capacity) return false;
    const int position = strip + 4 * lane_id();
    passed.for_each_mark<sizeof(Candidate)>(
        shared_address(first), [&](int group, int i, unsigned, unsigned address) {
          asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address),
                       "r"(__float_as_int(tile.score[group][i])), "r"(position + 128 * group + i)
                       : "memory");
        });
    start += kTile;
    return start < slice.end;
  };
  // The tiles take turns by name, so none is copied, which would wait for its loads.
  while (step(even, odd) && step(odd, even)) {
  }
  return count;
}
