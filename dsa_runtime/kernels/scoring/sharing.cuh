// Finds rows whose sequences start with the same pages, so that one reading serves them all.
//
// Nobody says which rows those are, and they need not be neighbours. Every block does this:
//   1. Look up two pages of each row, a deep and a shallow one. Rows that meet on one are a family.
//   2. Cut each family into bundles of as many rows as a block holds. A search finds how many pages
//      a row has in common with its bundle's first row.
//   3. Cut the bundles' common pages evenly among the blocks. What is left of each row is then
//      scored as usual.
// The search assumes that rows share only prefixes. So a block compares every page of its stretch,
// and if any differs, it reads each row's own pages. No score depends on any of this.
#pragma once
#include "schedule.cuh"

// The host looks for sharing only among this many rows, a thread for each.
constexpr int kMostSharingRows = 512;
constexpr int kProbeSlots = 4 * kMostSharingRows;
// Pages in a block's stretch below which we do not look, since there is little to gain.
constexpr int kLeastPagesToLook = 32;
// Pages that each block must be sure to save, to pay for the search and for a second pipeline.
constexpr int kLeastPagesSaved = 12;

struct Sharing {
  int probed[kProbeSlots], readers[kProbeSlots];  // a hash table: page numbers, and their runs
  alignas(16) int family[kMostSharingRows];       // by row: the page on which it met others
  int common[kMostSharingRows];                   // by row: the pages that its bundle scores
  int row_at[kMostSharingRows];                   // by place: bundles lie end to end
  int bundle_rows[kMostSharingRows];              // at the place of a bundle's first row
  int saved;
  Cut cut;
  bool apart;  // this block's pages are not all common
};
__shared__ Sharing sharing;

struct CommonPages {
  static constexpr bool kAny = true;
  DEVICE static int pages(int row) { return sharing.common[row]; }
};

// A barrier must follow.
template <int kThreads>
DEVICE void clear_sharing() {
  for (int i = threadIdx.x; i < kProbeSlots; i += kThreads)
    sharing.probed[i] = -1, sharing.readers[i] = 0;
  if (threadIdx.x < kMostSharingRows)
    sharing.common[threadIdx.x] = sharing.bundle_rows[threadIdx.x] = 0;
  if (threadIdx.x == 0) sharing.saved = 0, sharing.apart = false;
}

// Walks a block's stretch of the bundles' pages, as `Stretch` does.
struct BundleStretch {
  Cut cut;
  int member = 0;  // which row of a bundle is next, if they are scored apart

  DEVICE bool next(const ScoringCall& call, Piece& piece) {
    while (cut.remaining > 0) {
      const int rows = held_by_warp(sharing.bundle_rows[cut.start]);
      const int pages = held_by_warp(reach_at(call, cut.start));
      if (cut.skip >= pages) {
        cut.skip -= pages, cut.start += rows;
        continue;
      }
      const bool apart = held_by_warp(sharing.apart);
      const int place = cut.start + member, end = min(pages, cut.skip + cut.remaining);
      piece = {place, apart ? 1 : rows, held_by_warp(call.owner(call.span().first + row_at(place))),
               cut.skip, min(end, held_by_warp(reach_at(call, place)))};
      if (!apart || ++member == rows)
        cut.remaining -= end - cut.skip, cut.skip = member = 0, cut.start += rows;
      if (piece.first_page < piece.end_page) return true;
    }
    return false;
  }

  DEVICE static int row_at(int place) { return sharing.row_at[place]; }
  DEVICE static int reach_at(const ScoringCall&, int place) {
    return sharing.common[row_at(place)];
  }
};

// A thread's row and its two pages. Their depths are powers of two, so that rows of much the same
// length look at the same ones.
struct Probes {
  ScoringCall::Row row{};
  int depth = 0;  // of the deep one, four times the other's; 0 if the row is too short
  int numbers[2];
  bool reads;  // the row is the first of its run

  DEVICE explicit Probes(const ScoringCall& call) {
    const RowSpan span = call.span();
    if (int(threadIdx.x) >= span.count) return;
    const int index = span.first + threadIdx.x;
    row = call.row(index);
    reads = threadIdx.x % call.tile == 0 || call.owner(index - 1) != row.owner;
    if (row.pages < 8) return;
    depth = 1 << 31 - __clz(row.pages - row.pages / 8);
    numbers[0] = call.page_number(row.owner, depth - 1);
    numbers[1] = call.page_number(row.owner, depth / 4 - 1);
  }
};

// Counts a reader of a page, and returns the page's slot. Which slot that is depends on timing.
DEVICE int count_reader(int number, bool reads) {
  for (int slot = number * 0x9e3779b1u >> 21;; slot = (slot + 1) % kProbeSlots) {
    const int found = atomicCAS(&sharing.probed[slot], -1, number);
    if (found != -1 && found != number) continue;
    atomicAdd(&sharing.readers[slot], reads);
    return slot;
  }
}

// Step 1. Returns whether sharing is sure to pay.
DEVICE bool find_families(const Probes& probes) {
  const int deep = probes.numbers[0] & 0x3fffffff, shallow = probes.numbers[1] & 0x3fffffff;
  int slots[2], family = kNoPage;
  if (probes.depth)
    slots[0] = count_reader(deep, probes.reads), slots[1] = count_reader(shallow, probes.reads);
  sync_block();
  if (probes.depth) {
    const bool is_deep = sharing.readers[slots[0]] > 1;
    const int readers = sharing.readers[is_deep ? slots[0] : slots[1]];
    const int pages = is_deep ? probes.depth : probes.depth / 4;
    if (readers > 1) family = is_deep ? deep : shallow;
    if (readers > 1 && probes.reads) atomicAdd(&sharing.saved, pages - pages / readers);
  }
  if (threadIdx.x < kMostSharingRows) sharing.family[threadIdx.x] = family;
  sync_block();
  return sharing.saved >= kLeastPagesSaved * gridDim.x;
}

// The length of two sequences' common prefix, if they share nothing after it. It may fall short by
// a few pages, which cost less to read twice than another round of the search.
DEVICE int search_common(const ScoringCall& call, ScoringCall::Row a, ScoringCall::Row b) {
  constexpr int kWays = 8;
  int low = 0, high = min(a.pages, b.pages);
  if (a.owner == b.owner) return high;
  while (high - low >= kWays / 2) {
    const int step = (high - low + kWays - 1) / kWays;
    int alike = kWays;
#pragma unroll
    for (int i = kWays - 1; i >= 0; --i) {
      const int page = min(low + step * (i + 1), high) - 1;
      if (call.page_number(a.owner, page) != call.page_number(b.owner, page)) alike = i;
    }
    low = min(low + step * alike, high);
    high = min(low + step, high + (alike == kWays)) - 1;
  }
  return low;
}

// Step 2.
template <int kBundleRows>
DEVICE void form_bundles(const ScoringCall& call, const Probes& probes) {
  const RowSpan span = call.span();
  const int row = threadIdx.x, family = row < span.count ? sharing.family[row] : kNoPage;
  int before = 0, elder = 0, size = 0;
  if (family != kNoPage) {
    for (int first = 0; first < span.count; first += 4) {
      const int4 four = *reinterpret_cast<const int4*>(sharing.family + first);
      const int others[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        before += others[i] < family, size += others[i] == family;
        elder += others[i] == family && first + i < row;
      }
    }
    sharing.row_at[before + elder] = row;
    if (elder % kBundleRows == 0)
      sharing.bundle_rows[before + elder] = min(size - elder, kBundleRows);
  }
  sync_block();
  if (elder % kBundleRows) {
    const int leader = sharing.row_at[before + elder / kBundleRows * kBundleRows];
    const int common = search_common(call, probes.row, call.row(span.first + leader));
    sharing.common[row] = common;
    atomicMax(&sharing.common[leader], common);
  }
  sync_block();
}

// Step 3, and the comparison.
template <int kThreads>
DEVICE void cut_bundles(const ScoringCall& call) {
  const bool leads = threadIdx.x < kMostSharingRows && sharing.bundle_rows[threadIdx.x];
  cut_evenly<kThreads>(blockIdx.x, threadIdx.x,
                       leads ? BundleStretch::reach_at(call, threadIdx.x) : 0, sharing.cut);
  bool differs = false;
  BundleStretch stretch{sharing.cut.held()};
  for (Piece piece; stretch.next(call, piece);)
    for (int place = piece.first + 1 + warp_id(); place < piece.first + piece.rows;
         place += kThreads / 32) {
      const int owner = call.owner(call.span().first + stretch.row_at(place));
      const int end = min(piece.end_page, stretch.reach_at(call, place));
#pragma unroll 4
      for (int page = piece.first_page + lane_id(); page < end; page += 32)
        differs |= call.page_number(owner, page) != call.page_number(piece.owner, page);
    }
  if (__syncthreads_or(differs) && threadIdx.x == 0) sharing.apart = true;
}

// Returns whether sharing pays. If so, it leaves a block's stretch of common pages in
// `sharing.cut`, and that of the others in `rest`.
template <int kThreads, int kBundleRows>
DEVICE bool plan_sharing(const ScoringCall& call, Cut& rest) {
  const Probes probes(call);
  if (!find_families(probes)) return false;
  form_bundles<kBundleRows>(call, probes);
  cut_bundles<kThreads>(call);
  Stretch<CommonPages>::find<kThreads>(call, blockIdx.x, rest);
  return true;
}
