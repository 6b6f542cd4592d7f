// Exact top-k of each row's window, in ascending position order. row.cuh has the algorithm.
//
// A cluster takes a row. But a batch of many rows has small clusters, which would be slow on a few
// long rows among them. If the buffer is wide enough to hold such rows, two launches share the
// batch and run side by side: first one of large clusters for those rows, then one for the rest.
#include "early.cuh"

DEVICE void select_own_row(const TopkArguments& arguments) {
  const RowSpan span = RowSpan::leading(arguments.packing, arguments.rows);
  const auto row_at = [&](int row) {
    const long long offset = span.offset(arguments.packing, row, arguments.row_stride);
    return find_row(arguments, arguments.scores + offset, row);
  };
  Team team{cluster_size(), cluster_rank()};
  Row row;
  if constexpr (kRole == kAllRows) {
    row = row_at(cluster_id());
  } else {
    // Rows of later chunks count too, or the census would have to wait for the plan.
    Census census(arguments.lengths, arguments.rows, arguments.cols, arguments.launches);
    if constexpr (kRole == kOtherRows) {
      const int length = arguments.lengths[cluster_id()];
      row = row_at(cluster_id());
      if (census.may_be_long(length) && census.count() && census.is_long(length)) return;
    } else {
      if (!census.count()) return;
      const int place = blockIdx.x / census.team_size;
      if (place >= census.long_rows) return;
      team = {census.team_size, int(blockIdx.x) - place * census.team_size};
      row = row_at(census.long_row(place));
    }
  }
  if (!DSA_PACKED || row.index < span.count) select_row(arguments, row, team);
}

DEVICE void select_in_launch(const TopkArguments& arguments) {
  clear_bins();
  clear_rivals();
  open_mailboxes();
  sync_block();
  wait_for_mailboxes();
  if constexpr (DSA_FINDS_EARLY) {
    EarlyRow row(arguments, arguments.scores + cluster_id() * arguments.row_stride, cluster_id());
    while (!LIKELY(try_to_select(arguments, row, {cluster_size(), cluster_rank()}))) {
    }
    return;
  }
  // The launch for the other rows starts only when that for the long ones has waited.
  if (kRole != kOtherRows) wait_for_previous_kernel();
  if (kRole == kLongRows) let_next_kernel_start();
  // What follows waits only for the second launch, so a spare cluster of it outlasts the first.
  if (kRole == kOtherRows && cluster_id() == arguments.rows) return wait_for_previous_kernel();
  select_own_row(arguments);
}

#ifndef DSA_ENTRY  // otherwise another kernel has included this file
extern "C" __global__ void __launch_bounds__(kThreads, DSA_BLOCKS_PER_SM)
    select_topk(const __grid_constant__ TopkArguments arguments) {
  select_in_launch(arguments);
}
#endif
