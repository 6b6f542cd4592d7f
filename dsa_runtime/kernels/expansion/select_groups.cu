// The top-k of topk.cu, which also expands and maps each key as it writes it.
struct RowWriter;

struct GroupEntry {
  const RowWriter& keys;
  int column;

  __device__ __forceinline__ void operator=(int key) const;
};
#define DSA_ENTRY GroupEntry
#include "expansion.cuh"
#include "topk/topk.cu"

struct GroupArguments {
  TopkArguments topk;  // first, and so is its Destination
  Expansion expansion;
};

// Both page tables have the same rows.
DEVICE RowWriter tokens_writer(const Expansion& expansion, unsigned row, unsigned keys_own) {
  const Destination& to = expansion.to;
  return {to, row, to.table_rows ? keys_own : to.has_table() ? row : 0};
}

DEVICE void write_token(const RowWriter& tokens, int column, int position) {
  int mapped[] = {position};
  tokens.map_all(mapped);
  tokens.place(column) = mapped[0];
}

DEVICE void GroupEntry::operator=(int key) const {
  keys.place(column) = key;
  if (key < 0) return;
  const Expansion& expansion = reinterpret_cast<const GroupArguments&>(keys.to).expansion;
  const RowWriter tokens = tokens_writer(expansion, keys.row, keys.own);
#pragma unroll 1
  for (int i = 0; i < expansion.size; ++i)
    write_token(tokens, column * expansion.size + i, key * expansion.size + i);
}

// What follows a row's groups depends on its length alone. The last threads go first, since they
// are the least likely to have a winner to write.
DEVICE void write_rest(const GroupArguments& arguments, int index) {
  const Expansion& expansion = arguments.expansion;
  const Tail tail = expansion.tail_of(index);
  const Row row = find_row(arguments.topk, nullptr, index);
  const RowWriter tokens = tokens_writer(expansion, index, row.own);
  const int start = min(max(row.window.length, 0), arguments.topk.k) * expansion.size;
#pragma unroll 1
  for (int i = kThreads - 1 - threadIdx.x; start + i < expansion.width; i += kThreads)
    write_token(tokens, start + i, tail.at(i));
}

extern "C" __global__ void __launch_bounds__(kThreads, DSA_BLOCKS_PER_SM)
    select_groups(const __grid_constant__ GroupArguments arguments) {
  select_in_launch(arguments.topk);
  if (kRole != kLongRows && cluster_rank() == 0 && cluster_id() < arguments.topk.rows)
    write_rest(arguments, cluster_id());
}
