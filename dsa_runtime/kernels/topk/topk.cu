// The top-k kernel: the exact k best of each row's window, in ascending position order. row.cuh has
// the algorithm and why it is exact. This file assigns rows to thread blocks.
//
// Usually one cluster takes one row. But a batch of many rows gets small clusters, which would be
// slow on a few long rows among short ones. So if the score buffer is wide enough to hold such
// rows, two launches divide the batch and run concurrently: the first has large clusters and takes
// the long rows (long_rows.cuh), and the second takes the rest.
#include "early_row.cuh"

// Finds the row that this block works on in this launch, if there is one, and selects from it.
DEVICE void select_own_row(const TopkArguments& arguments) {
  const RowSpan span = RowSpan::leading(arguments.compaction, arguments.rows);
  const auto row_at = [&](int row) {
    const long long offset = span.offset(arguments.compaction, row, arguments.row_stride);
    return find_row(arguments, arguments.scores + offset, row);
  };
  Subcluster subcluster{cluster_size(), cluster_rank()};
  Row row;
  if constexpr (kRole == kAllRows) {
    row = row_at(cluster_id());
  } else {
    // The rows of later chunks are counted too. Otherwise this would have to wait for the chunk
    // plan.
    LongRowFinder lengths(arguments.lengths, arguments.rows, arguments.cols, arguments.launches);
    if constexpr (kRole == kOtherRows) {
      const int own_length = arguments.lengths[cluster_id()];
      row = row_at(cluster_id());
      if (lengths.may_be_long(own_length) && lengths.count() && lengths.is_long(own_length)) return;
    } else {
      if (!lengths.count()) return;
      const int long_index = blockIdx.x / lengths.subcluster_size;
      if (long_index >= lengths.long_rows) return;
      subcluster = {lengths.subcluster_size,
                    int(blockIdx.x) - long_index * lengths.subcluster_size};
      row = row_at(lengths.long_row(long_index));
    }
  }
  if (!DSA_COMPACTED || row.index < span.count) select_row(arguments, row, subcluster);
}

DEVICE void select_in_launch(const TopkArguments& arguments) {
  clear_bins();
  clear_bin_entries();
  open_mailboxes();
  sync_block();
  wait_for_mailboxes();
  if constexpr (DSA_FINDS_EARLY) {
    EarlyRow row(arguments, arguments.scores + cluster_id() * arguments.row_stride, cluster_id());
    while (!LIKELY(try_to_select(arguments, row, {cluster_size(), cluster_rank()}))) {
    }
    return;
  }
  // The second launch does not wait here. It can start only after the first has waited, so the
  // scores are complete by then.
  if (kRole != kOtherRows) wait_for_previous_kernel();
  if (kRole == kLongRows) let_next_kernel_start();
  // The next kernel in the stream waits only for the second launch. That launch has one spare
  // cluster, which waits for the first launch to end.
  if (kRole == kOtherRows && cluster_id() == arguments.rows) return wait_for_previous_kernel();
  select_own_row(arguments);
}

#ifndef DSA_ENTRY  // otherwise another kernel has included this file
extern "C" __global__ void __launch_bounds__(kThreads, DSA_BLOCKS_PER_SM)
    select_topk(const __grid_constant__ TopkArguments arguments) {
  select_in_launch(arguments);
}
#endif
