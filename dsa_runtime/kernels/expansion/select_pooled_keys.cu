// The top-k of topk.cu fused with the expansion of pooled keys: as each selected key is written,
// its tokens are mapped and written too.
struct RowWriter;

// Receives each key that the top-k writes.
struct PooledKeyEntry {
  const RowWriter& keys;
  int column;

  __device__ __forceinline__ void operator=(int key) const;
};
#define DSA_ENTRY PooledKeyEntry
#include "topk/topk.cu"
#include "expansion.cuh"

struct PooledArguments {
  TopkArguments topk;  // must be first: `PooledKeyEntry` casts from its Destination
  Expansion expansion;
};

// The keys' and the tokens' page tables have the same rows.
DEVICE RowWriter tokens_writer(const Expansion& expansion, unsigned row, unsigned keys_table_row) {
  const Destination& to = expansion.to;
  return {to, row, to.table_rows ? keys_table_row : to.has_table() ? row : 0};
}

DEVICE void write_token(const RowWriter& tokens, int column, int position) {
  int mapped[] = {position};
  tokens.map_all(mapped);
  tokens.element(column) = mapped[0];
}

DEVICE void PooledKeyEntry::operator=(int key) const {
  keys.element(column) = key;
  if (key < 0) return;
  const Expansion& expansion = reinterpret_cast<const PooledArguments&>(keys.to).expansion;
  const RowWriter tokens = tokens_writer(expansion, keys.row, keys.table_row_or_offset);
#pragma unroll 1
  for (int i = 0; i < expansion.size; ++i)
    write_token(tokens, column * expansion.size + i, key * expansion.size + i);
}

// Writes the tail and the padding, which depend only on the row's length. The block's last threads
// take the first columns, since they are the least likely to have a winner to write.
DEVICE void write_tail(const PooledArguments& arguments, int index) {
  const Expansion& expansion = arguments.expansion;
  const Tail tail = expansion.tail_of(index);
  const Row row = find_row(arguments.topk, nullptr, index);
  const RowWriter tokens = tokens_writer(expansion, index, row.table_row_or_offset);
  const int start = min(max(row.window.length, 0), arguments.topk.k) * expansion.size;
#pragma unroll 1
  for (int i = kThreads - 1 - threadIdx.x; start + i < expansion.width; i += kThreads)
    write_token(tokens, start + i, tail.at(i));
}

extern "C" __global__ void __launch_bounds__(kThreads, DSA_BLOCKS_PER_SM)
    select_pooled_keys(const __grid_constant__ PooledArguments arguments) {
  select_in_launch(arguments.topk);
  // Any block may write a row's tail. A call's last launch has a block or a cluster for each row.
  if constexpr (kRole == kScheduled) {
    if (arguments.topk.schedule.takes_all && blockIdx.x < arguments.topk.rows)
      write_tail(arguments, blockIdx.x);
  } else if (cluster_rank() == 0) {
    write_tail(arguments, cluster_id());
  }
}
