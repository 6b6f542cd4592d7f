// Finds rows whose sequences start with the same pages (a shared prefix), so that one read of those
// pages serves all of the rows.
//
// The caller does not say which rows those are, and they need not be adjacent. Every block does
// this for itself:
//   1. Look up a deep page and a shallow page of each row. Rows that have one of these pages in
//      common form a prefix group.
//   2. Cut each prefix group into prefix tiles of as many rows as a block can hold. A search finds
//      how many pages each row has in common with its tile's first row.
//   3. Divide the tiles' common pages evenly among the blocks. The remaining pages of each row are
//      then scored as usual.
//
// The search assumes that rows share only prefixes. To stay exact when they do not, a block
// compares every page number in its range, and reads each row's own pages if any differs. So none
// of this can change a score.
#pragma once
#include "schedule.cuh"

// The launcher asks for this search only in batches of at most this many rows, since it takes a
// thread for each.
constexpr int kMaxSharingRows = 512;
// Each row probes two pages, so the hash table is at most half full.
constexpr int kProbeSlots = 4 * kMaxSharingRows;
// A block with fewer pages than this does not look, since it has little to gain. On an H100,
// looking where nothing is shared adds up to 2% to an even batch and 5% to a skewed one.
constexpr int kMinPagesToLook = 32;
// The page reads that each block must be sure to save, to pay for the search and for starting the
// ring a second time.
constexpr int kMinPagesSaved = 12;

struct Sharing {
  int probed[kProbeSlots], readers[kProbeSlots];  // a hash table: page number -> runs that read it
  alignas(16) int prefix_group[kMaxSharingRows];  // by row: the page number that names its group
  int common[kMaxSharingRows];                    // by row: the pages that its prefix tile scores
  int row_at[kMaxSharingRows];     // the rows, sorted so that prefix tiles lie end to end
  int tile_rows[kMaxSharingRows];  // at a tile's first index in `row_at`: its size
  int saved;
  BlockRange range;
  bool separately;  // some page in this block's range is not common after all
};
__shared__ Sharing sharing;

struct SharedPages {
  static constexpr bool kAny = true;
  DEVICE static int pages(int row) { return sharing.common[row]; }
};

// A barrier must follow.
template <int kThreads>
DEVICE void clear_sharing() {
  for (int i = threadIdx.x; i < kProbeSlots; i += kThreads)
    sharing.probed[i] = -1, sharing.readers[i] = 0;
  if (threadIdx.x < kMaxSharingRows)
    sharing.common[threadIdx.x] = sharing.tile_rows[threadIdx.x] = 0;
  if (threadIdx.x == 0) sharing.saved = 0, sharing.separately = false;
}

// Iterates over a block's range of the shared pages, with the interface of `PageScheduler`.
struct PrefixScheduler {
  BlockRange range;
  int member = 0;  // the tile's next row, if its rows must be scored separately

  DEVICE bool next(const ScoringCall& call, WorkItem& item) {
    while (range.remaining > 0) {
      const int rows = warp_uniform(sharing.tile_rows[range.start]);
      const int pages = warp_uniform(end_page_at(call, range.start));
      if (range.skip >= pages) {
        range.skip -= pages, range.start += rows;
        continue;
      }
      const bool separately = warp_uniform(sharing.separately);
      const int place = range.start + member, end = min(pages, range.skip + range.remaining);
      item = {place, separately ? 1 : rows,
              warp_uniform(call.table_row(call.span().first + row_at(place))), range.skip,
              min(end, warp_uniform(end_page_at(call, place)))};
      if (!separately || ++member == rows)
        range.remaining -= end - range.skip, range.skip = member = 0, range.start += rows;
      if (item.first_page < item.end_page) return true;
    }
    return false;
  }

  DEVICE static int row_at(int place) { return sharing.row_at[place]; }
  DEVICE static int end_page_at(const ScoringCall&, int place) {
    return sharing.common[row_at(place)];
  }
};

// A thread's row, and the numbers of its deep and shallow pages. Their depths are powers of two, so
// that rows of similar lengths look at the same ones.
struct Probes {
  ScoringCall::Row row{};
  int depth = 0;  // of the deep page, four times the shallow one's; 0 if the row is too short
  int numbers[2];
  bool reads;  // the row is the first of its run

  DEVICE explicit Probes(const ScoringCall& call) {
    const RowSpan span = call.span();
    if (int(threadIdx.x) >= span.count) return;
    const int index = span.first + threadIdx.x;
    row = call.row(index);
    reads = threadIdx.x % call.tile == 0 || call.table_row(index - 1) != row.table_row;
    if (row.pages < 8) return;
    depth = 1 << 31 - __clz(row.pages - row.pages / 8);
    numbers[0] = call.page_number(row.table_row, depth - 1);
    numbers[1] = call.page_number(row.table_row, depth / 4 - 1);
  }
};

// Counts a reader of a page, and returns the page's slot in the hash table. The slot depends on
// timing, but the count does not.
DEVICE int count_reader(int number, bool reads) {
  for (int slot = number * 0x9e3779b1u >> 21;; slot = (slot + 1) % kProbeSlots) {
    const int found = atomicCAS(&sharing.probed[slot], -1, number);
    if (found != -1 && found != number) continue;
    atomicAdd(&sharing.readers[slot], reads);
    return slot;
  }
}

// Step 1: finds each row's prefix group, and returns whether sharing is sure to save time.
DEVICE bool find_prefix_groups(const Probes& probes) {
  const int deep = probes.numbers[0] & 0x3fffffff, shallow = probes.numbers[1] & 0x3fffffff;
  int slots[2], prefix_group = kNoPage;
  if (probes.depth)
    slots[0] = count_reader(deep, probes.reads), slots[1] = count_reader(shallow, probes.reads);
  sync_block();
  if (probes.depth) {
    const bool is_deep = sharing.readers[slots[0]] > 1;
    const int readers = sharing.readers[is_deep ? slots[0] : slots[1]];
    const int pages = is_deep ? probes.depth : probes.depth / 4;
    if (readers > 1) prefix_group = is_deep ? deep : shallow;
    if (readers > 1 && probes.reads) atomicAdd(&sharing.saved, pages - pages / readers);
  }
  if (threadIdx.x < kMaxSharingRows) sharing.prefix_group[threadIdx.x] = prefix_group;
  sync_block();
  return sharing.saved >= kMinPagesSaved * gridDim.x;
}

// Returns the number of pages in two sequences' common prefix, assuming that they share nothing
// after it. The result may be a few pages short, which cost less to read twice than another round
// of this 8-way search.
DEVICE int search_common(const ScoringCall& call, ScoringCall::Row a, ScoringCall::Row b) {
  constexpr int kWays = 8;
  int low = 0, high = min(a.pages, b.pages);
  if (a.table_row == b.table_row) return high;
  while (high - low >= kWays / 2) {
    const int step = (high - low + kWays - 1) / kWays;
    int alike = kWays;
#pragma unroll
    for (int i = kWays - 1; i >= 0; --i) {
      const int page = min(low + step * (i + 1), high) - 1;
      if (call.page_number(a.table_row, page) != call.page_number(b.table_row, page)) alike = i;
    }
    low = min(low + step * alike, high);
    high = min(low + step, high + (alike == kWays)) - 1;
  }
  return low;
}

// Step 2: sorts the rows by prefix group, cuts the groups into tiles, and finds each row's common
// pages.
template <int kPrefixTileRows>
DEVICE void form_prefix_tiles(const ScoringCall& call, const Probes& probes) {
  const RowSpan span = call.span();
  const int row = threadIdx.x,
            prefix_group = row < span.count ? sharing.prefix_group[row] : kNoPage;
  int before = 0, rank_in_group = 0, size = 0;
  if (prefix_group != kNoPage) {
    for (int first = 0; first < span.count; first += 4) {
      const int4 four = *reinterpret_cast<const int4*>(sharing.prefix_group + first);
      const int others[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        before += others[i] < prefix_group, size += others[i] == prefix_group;
        rank_in_group += others[i] == prefix_group && first + i < row;
      }
    }
    sharing.row_at[before + rank_in_group] = row;
    if (rank_in_group % kPrefixTileRows == 0)
      sharing.tile_rows[before + rank_in_group] = min(size - rank_in_group, kPrefixTileRows);
  }
  sync_block();
  if (rank_in_group % kPrefixTileRows) {
    const int first_row =
        sharing.row_at[before + rank_in_group / kPrefixTileRows * kPrefixTileRows];
    const int common = search_common(call, probes.row, call.row(span.first + first_row));
    sharing.common[row] = common;
    atomicMax(&sharing.common[first_row], common);
  }
  sync_block();
}

// Step 3: finds this block's range of the common pages, and checks that they really are common.
template <int kThreads>
DEVICE void divide_prefix_tiles(const ScoringCall& call) {
  const bool leads = threadIdx.x < kMaxSharingRows && sharing.tile_rows[threadIdx.x];
  divide_evenly<kThreads>(blockIdx.x, threadIdx.x,
                          leads ? PrefixScheduler::end_page_at(call, threadIdx.x) : 0,
                          sharing.range);
  bool differs = false;
  PrefixScheduler scheduler{sharing.range.uniform()};
  for (WorkItem item; scheduler.next(call, item);)
    for (int place = item.first + 1 + warp_id(); place < item.first + item.rows;
         place += kThreads / 32) {
      const int table_row = call.table_row(call.span().first + scheduler.row_at(place));
      const int end = min(item.end_page, scheduler.end_page_at(call, place));
#pragma unroll 4
      for (int page = item.first_page + lane_id(); page < end; page += 32)
        differs |= call.page_number(table_row, page) != call.page_number(item.table_row, page);
    }
  if (__syncthreads_or(differs) && threadIdx.x == 0) sharing.separately = true;
}

// Returns whether sharing saves time. If it does, this block's range of the common pages is left in
// `sharing.range`, and its range of the remaining pages in `rest`.
template <int kThreads, int kPrefixTileRows>
DEVICE bool plan_sharing(const ScoringCall& call, BlockRange& rest) {
  const Probes probes(call);
  if (!find_prefix_groups(probes)) return false;
  form_prefix_tiles<kPrefixTileRows>(call, probes);
  divide_prefix_tiles<kThreads>(call);
  PageScheduler<SharedPages>::find<kThreads>(call, blockIdx.x, rest);
  return true;
}
