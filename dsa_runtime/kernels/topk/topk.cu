// The top-k kernel: the exact k best of each row's window, in ascending position order. row.cuh has
// the algorithm and why it is exact. This file assigns rows to thread blocks.
//
// If the rows are few or narrow, one cluster takes one row (kAllRows). Otherwise the longest row
// would set the time, so the blocks divide the batch among themselves by its lengths (kScheduled,
// row_schedule.cuh). Large clusters cannot use every multiprocessor. So in a batch of many rows
// that launch takes only the longest rows, and a concurrent second launch without clusters
// takes the others (kOtherRows).
#if DSA_REREADS_THREAD_INDEX
// In a variant that is short of registers, the compiler would compute each thread's addresses once
// and then spill them. A volatile read makes it compute them again.
__device__ __forceinline__ uint2 thread_index() {
  unsigned x;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(x));
  __builtin_assume(x < DSA_THREADS);
  return {x, threadIdx.y};
}
#define threadIdx thread_index()
#endif
#include "early_row.cuh"

// With compacted scores, a row of a later chunk gets the index -1.
DEVICE Row row_at(const TopkArguments& arguments, int index) {
  const RowSpan span = RowSpan::leading(arguments.compaction, arguments.rows);
  const long long offset = span.offset(arguments.compaction, index, arguments.row_stride);
  Row row = find_row(arguments, arguments.scores + offset, index);
  if (DSA_COMPACTED && index >= span.count) row.index = -1;
  return row;
}

// Sorts the rows into classes, in the memory that will later hold the candidates.
DEVICE const ClassMasks& sort_rows(const TopkArguments& arguments, unsigned classes) {
  ClassMasks& masks = *reinterpret_cast<ClassMasks*>(computed_once(candidate_list));
  sort_into_classes(classes, arguments.rows, masks);
  sync_block();
  return masks;
}

DEVICE void set_up_block() {
  clear_bins();
  clear_ranking();
  open_mailboxes();
  sync_block();
  wait_for_mailboxes();
}

// The schedule is computed while the previous kernel still runs, and again in the rare case that
// this kernel changed the lengths. It counts the rows of later chunks too, because otherwise it
// would have to wait for the chunk plan.
DEVICE void select_scheduled_row(const TopkArguments& arguments) {
  struct Scheduled {
    Row row;
    RowTask task;
  };
  __shared__ Scheduled scheduled;
  auto& [row, task] = *computed_once(&scheduled);
  const Schedule& schedule = arguments.schedule;
  unsigned used, latest = read_classes(arguments.lengths, arguments.rows, arguments.cols);
  set_up_block();
  do {
    const ClassMasks& masks = sort_rows(arguments, used = latest);
    // The last warp seldom has lengths to read, so it can look up the row while the others do.
    RowTask own{-1};
    if (warp_uniform(warp_id()) == kWarps - 1)
      own = RowScheduler(schedule, masks, arguments.rows).task_of(blockIdx.x);
    wait_for_previous_kernel();
    if (!schedule.takes_all) let_next_kernel_start();
    latest = read_classes(arguments.lengths, arguments.rows, arguments.cols);
    if (threadIdx.x == kThreads - 1)
      task = own, row = own.row < 0 ? Row{-1} : row_at(arguments, own.row);
  } while (!LIKELY(!__syncthreads_or(latest != used)));
  if (row.index >= 0) select_row(arguments, row, {task.blocks, task.rank});
}

// The second launch need not wait for the scores, since it starts only after the first has waited.
DEVICE void select_unless_taken(const TopkArguments& arguments) {
  const Schedule& schedule = arguments.schedule;
  const int length = min(*arguments.lengths.low_word(blockIdx.x), arguments.cols);
  const Row row = row_at(arguments, blockIdx.x);
  set_up_block();
  bool taken = false;
  if (length > schedule.least_limit) {
    const unsigned classes = read_classes(arguments.lengths, arguments.rows, arguments.cols);
    const ClassMasks& masks = sort_rows(arguments, classes);
    taken = __syncthreads_or(warp_uniform(warp_id()) == 0 &&
                             RowScheduler(schedule, masks, arguments.rows).takes(length));
  }
  if (!taken && row.index >= 0) select_row(arguments, row, {1, 0});
  // The next kernel in the stream waits only for this launch, which must therefore end last.
  if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}

// In a launch of many waves, brings the first tile of a row that starts soon into L2. The block
// that takes that row then waits less for its scores.
DEVICE void prefetch_later_row(const TopkArguments& arguments) {
  const int index = blockIdx.x + 2 * multiprocessor_count();
  if (threadIdx.x != kThreads - 1 || index >= arguments.rows) return;
  const Row row = row_at(arguments, index);
  if (row.index < 0 || row.window.length <= max(arguments.k, kWarpTile)) return;
  prefetch_bytes(
      reinterpret_cast<const void*>(reinterpret_cast<size_t>(row.window.scores) & ~15ull),
      min(row.window.length, kTile) * sizeof(Score) & ~15);
}

DEVICE void select_in_launch(const TopkArguments& arguments) {
  if constexpr (kRole == kScheduled) return select_scheduled_row(arguments);
  if constexpr (kRole == kOtherRows) return select_unless_taken(arguments);
  set_up_block();
  if constexpr (DSA_FINDS_EARLY) {
    EarlyRow row(arguments, arguments.scores + cluster_id() * arguments.row_stride, cluster_id());
    while (!LIKELY(try_to_select(arguments, row, {cluster_size(), cluster_rank()}))) {
    }
    return;
  }
  wait_for_previous_kernel();
  const Row row = row_at(arguments, cluster_id());
  if (DSA_HOPPER && !DSA_CLUSTERS) prefetch_later_row(arguments);
  if (!DSA_COMPACTED || row.index >= 0)
    select_row(arguments, row, {cluster_size(), cluster_rank()});
}

#ifndef DSA_ENTRY  // otherwise another kernel has included this file
extern "C" __global__ void __launch_bounds__(kThreads, DSA_BLOCKS_PER_SM)
    select_topk(const __grid_constant__ TopkArguments arguments) {
  select_in_launch(arguments);
}
#endif
