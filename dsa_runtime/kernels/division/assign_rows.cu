// Assigns the rows of a large batch to ranks, whole, and copies this rank's rows into a batch of
// their own. indexer/division/balance.py explains the assignment, and computes the same one on
// the CPU.
//
// Rows are assigned in tiles of adjacent rows. Tiles that are shorter and longer than the mean are
// interleaved, so that any part of the resulting order has about the same number of pages, and
// the order is cut into equal parts. Only integer arithmetic on the lengths is used, so all ranks
// agree. Every block computes the whole assignment, with a thread for each tile, and then copies
// one tile.
#include "batch.cuh"

constexpr int kThreads = DSA_MAX_TILES;
static_assert(kThreads == 32 * 32, "a scan takes two steps of a warp");

// Contiguous rows of `size` units each. A unit is 16 bytes for queries, and 4 bytes for weights.
struct RowCopy {
  const void* source;
  void* target;
  int size;
};

struct AssignArguments {
  DividedBatch batch;
  RowCopy queries, weights;
  int* windows;  // [2, this rank's rows]: lengths and table rows
  int2* places;  // for each row of the batch: its rank, and its index among that rank's rows
  Header* header;
  int tile_rows, tiles;
};

struct Sums {
  long long before, total;
};

DEVICE long long sum_through_lane(long long value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const long long below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += below;
  }
  return value;
}

// A 64-bit `scan_block`. The whole block must call this.
DEVICE Sums scan_wide(long long own, long long (&warp_totals)[32]) {
  const long long through = sum_through_lane(own);
  if (lane_id() == 31) warp_totals[warp_id()] = through;
  __syncthreads();
  const long long of_warp = warp_totals[lane_id()];
  const long long warps = sum_through_lane(of_warp);
  return {__shfl_sync(kAllLanes, warps - of_warp, warp_id()) + through - own,
          __shfl_sync(kAllLanes, warps, 31)};
}

struct Assignment {
  int rank, index_in_rank;  // the tile's rank, and its index among that rank's tiles
};

// Assigns tile `threadIdx.x`. The whole block must call this, and a thread without a tile gets rank
// -1.
DEVICE Assignment assign_tile(const AssignArguments& arguments) {
  __shared__ long long warp_totals[2][32], marks[kThreads];  // `marks`: short tiles, then long
  __shared__ short shorts_at[kThreads + 1];  // short tiles before each index of the order
  const DividedBatch& batch = arguments.batch;
  const int tile = threadIdx.x, tiles = arguments.tiles;
  const bool real = tile < tiles;
  // Phase 1: count the pages of each tile, and of the batch.
  long long pages = 0;
#pragma unroll 1
  for (int first = 0; real && first < arguments.tile_rows; first += 4)  // tile_rows % 4 == 0
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pages += batch.pages_to_score(batch.row(tile * arguments.tile_rows + first + i));
  const Sums all = scan_wide(pages, warp_totals[0]);

  // Phase 2: give each tile a mark, which is how far its kind (short or long) has strayed from the
  // mean by the middle of that tile. One scan counts the short tiles, in the low 11 bits, and adds
  // up their pages.
  const long long excess = pages * tiles - all.total;
  const bool is_short = excess <= 0;
  const Sums of_shorts = scan_wide(real && is_short ? pages << 11 | 1 : 0, warp_totals[1]);
  const int shorts = of_shorts.total & 2047, shorts_before = of_shorts.before & 2047;
  const int own_before = is_short ? shorts_before : tile - shorts_before;
  const long long pages_before =
      is_short ? of_shorts.before >> 11 : all.before - (of_shorts.before >> 11);
  const long long mark = llabs(2 * (pages_before * tiles - own_before * all.total) + excess);
  if (real) marks[is_short ? own_before : shorts + own_before] = mark;
  __syncthreads();

  // Phase 3: merge the two kinds by mark. A binary search counts the tiles of the other kind that
  // come first; for equal marks, the short tile does.
  const long long* others = is_short ? marks + shorts : marks;
  int low = 0;
  for (int high = !real ? 0 : is_short ? tiles - shorts : shorts; low < high;) {
    const int middle = (low + high) / 2;
    if (others[middle] < mark + !is_short)
      low = middle + 1;
    else
      high = middle;
  }
  const int order = own_before + low;
  if (real) shorts_at[order] = is_short ? own_before : low;
  if (tile == 0) shorts_at[tiles] = shorts;
  __syncthreads();
  if (!real) return {-1, 0};

  // Phase 4: cut the merged order into equal parts. Within a rank, tiles keep the batch's order.
  const int rank = order * batch.ranks / tiles;
  const int begin = (rank * tiles + batch.ranks - 1) / batch.ranks;
  const int end = ((rank + 1) * tiles + batch.ranks - 1) / batch.ranks;
  const auto among = [](int before, int from, int to) { return min(max(before, from), to) - from; };
  return {rank, among(shorts_before, shorts_at[begin], shorts_at[end]) +
                    among(tile - shorts_before, begin - shorts_at[begin], end - shorts_at[end])};
}

// A thread has `kBatch` loads in flight.
template <typename Unit, int kBatch>
DEVICE void copy_rows(const RowCopy& copy, long long from_row, long long to_row, int rows) {
  const Unit* from = static_cast<const Unit*>(copy.source) + from_row * copy.size;
  Unit* to = static_cast<Unit*>(copy.target) + to_row * copy.size;
  const int count = rows * copy.size;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
    Unit units[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i * kThreads < count) units[i] = from[first + i * kThreads];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i * kThreads < count) to[first + i * kThreads] = units[i];
  }
}

extern "C" __global__ __launch_bounds__(kThreads) void assign_rows(
    const __grid_constant__ AssignArguments arguments) {
  __shared__ int own_tile;
  const DividedBatch& batch = arguments.batch;
  const int tile_rows = arguments.tile_rows, rows_each = (gridDim.x - 1) * tile_rows;
  if (threadIdx.x == 0) own_tile = arguments.tiles;
  let_next_kernel_start();
  wait_for_previous_kernel();

  // The last block has no tile, and only writes the header.
  if (blockIdx.x == gridDim.x - 1)
    return batch.digest.write_header(arguments.header, batch.rows,
                                     [&](int index) { return int2{batch.row(index).length, 0}; });

  // Block b copies the b-th tile of this rank, and writes `places` for the b-th tile of every rank.
  const Assignment assigned = assign_tile(arguments);
  if (assigned.rank >= 0 && assigned.index_in_rank == blockIdx.x) {
    if (assigned.rank == batch.rank) own_tile = threadIdx.x;
    const int first = threadIdx.x * tile_rows;
#pragma unroll 1
    for (int i = 0; i < tile_rows && first + i < batch.rows; ++i)
      arguments.places[first + i] = {assigned.rank, assigned.index_in_rank * tile_rows + i};
  }
  __syncthreads();

  const int first = own_tile * tile_rows, own_first = blockIdx.x * tile_rows;
  const int rows = max(min(batch.rows - first, tile_rows), 0);
  copy_rows<uint4, 4>(arguments.queries, first, own_first, rows);
#pragma unroll 1
  for (int i = kThreads - 1 - threadIdx.x; i < tile_rows; i += kThreads) {
    const DividedBatch::Row row = batch.row(first + i);
    arguments.windows[own_first + i] = row.length;
    arguments.windows[rows_each + own_first + i] = row.table_row;
  }
  copy_rows<float, 1>(arguments.weights, first, own_first, rows);
}
