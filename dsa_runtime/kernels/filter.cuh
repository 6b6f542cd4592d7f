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
// Tiles asked into L2 ahead of the loads. They keep memory busy while the sample is ranked.
constexpr int kPrefetchTiles = 2;

// Scores at `key` pass in chunks that touch positions [ties_from, ties_to); higher ones always do.
struct Bound {
  int key, ties_from, ties_to;
};

// `row` is the whole window. Every block of a team takes the same sample, so all get one bound.
DEVICE Bound sample_bound(Slice row, int k, bool prefer_large, int team_size) {
  // A team has more room for candidates, so it can do with a thinner sample.
  const int spacing = team_size >= 8 ? 256 : team_size > 1 ? 128 : 64;
  const int rounds_log2 = 32 - __clz((row.end - 4) / (4 * kThreads) / spacing);
  const int strata_log2 = rounds_log2 + (31 - __clz(kThreads));
  auto for_each_quad = [&](auto visit) {
    // One quad from each stratum, jittered so that no period in the row lines up with the strata.
    auto draw = [&](unsigned stratum) {
      const unsigned jitter = (stratum * stratum + stratum) * 0x9e3779b1u;
      const unsigned fraction = __funnelshift_r(jitter, stratum, strata_log2);
      return load_quad(row.scores + 4 * (1 + __umulhi(fraction, row.end / 4 - 1)));
    };
    if (rounds_log2 == 0) return visit(widen(draw(threadIdx.x)));
    for (int stratum = threadIdx.x; stratum < 1 << strata_log2; stratum += 2 * kThreads) {
      const Quad first = draw(stratum), second = draw(stratum + kThreads);
      visit(widen(first)), visit(widen(second));
    }
  };

  for_each_quad([](float4 quad) { count_by_value(quad.x, quad.y), count_by_value(quad.z, quad.w); });
  const int samples = 4 << strata_log2;
  const float expected = __fdividef(float(k) * samples, row.end);
  const int rank = min(int(expected + kMargin * expected * rsqrtf(expected)) + 4, samples);
  const Team alone{1, 0};
  Threshold at = find_threshold(alone, rank, ValueBins{});

  // All of a bin passes, so a crowded one is split; a plateau of one value is cut by position.
  auto crowded = [&] { return at.inside - at.need > rank / 4 + 2; };
  while (!LIKELY(!crowded() || at.low == at.high))
    at = narrow(alone, at, [&](KeyBins bins) {
      for_each_quad([&](float4 quad) {
        bins.count(key_of(quad.x)), bins.count(key_of(quad.y));
        bins.count(key_of(quad.z)), bins.count(key_of(quad.w));
      });
    });
  Bound bound{min(at.low, kInfinityKey), -0x7fffffff, 0x7fffffff};
  if (crowded() && at.low < kInfinityKey) {
    const int reach = __fdividef(at.need, at.inside) * row.end;
    if (prefer_large) bound.ties_from = row.position(row.end - reach);
    else bound.ties_to = row.position(reach);
  }
  return bound;
}

DEVICE void prefetch_tiles(Slice slice, int start, int tiles) {
  const int from = start + kTile * int(threadIdx.x);
  if (threadIdx.x >= tiles) return;
  // Bulk prefetches take whole 16-byte units, and a slice of 16-bit scores may start inside one.
  const int slots = min(kTile, slice.end - from - 8) & ~7;
  if (slots > 0) {
    const auto address = reinterpret_cast<unsigned long long>(slice.scores + from);
    prefetch_to_l2(reinterpret_cast<const void*>(address + 15 & ~15ull), slots * sizeof(Score));
  }
}

// Lists what passes `bound`, in position order, and returns how many: above `capacity` if they did
// not fit. `pending` is the slice's first tile.
DEVICE int filter(Slice slice, PendingTile pending, Bound bound, Candidate* list, int capacity) {
  const float with_ties = score_of(bound.key), without_ties = score_of(bound.key + 1);
  int count = 0, turn = 0;
  for (int start = 0; start < slice.end; start += kTile) {
    const Tile tile = pending.widened();
    pending = slice.fetch(start + kTile);
    prefetch_tiles(slice, start + (1 + kPrefetchTiles) * kTile, kPrefetchTiles > 0);

    const int chunk = slice.position(start + chunk_start());
    const bool ties = chunk + kChunk > bound.ties_from && chunk < bound.ties_to;
    Numbering passed(tile.at_least(ties ? with_ties : without_ties) & tile.valid);
    passed.across_warps(turn);
    if (count + passed.total > capacity) return capacity + 1;
    const int position = slice.position(start + first_slot());
    passed.for_each_mark<sizeof(Candidate)>(
        shared_address(list + count), [&](int group, int i, unsigned, unsigned address) {
          asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address),
                       "r"(__float_as_int(tile.score[group][i])), "r"(position + 128 * group + i)
                       : "memory");
        });
    count += passed.total;
  }
  return count;
}
