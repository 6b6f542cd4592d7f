// Works out a row's window while the previous kernel is still running.
//
// Computing a block's addresses takes longer than loading its scores. The addresses depend on the
// lengths, which the previous kernel almost never writes. So the block reads the lengths before the
// wait, and reads them again afterwards, together with the first scores. If they have changed, the
// block starts again.
#pragma once
#include "row.cuh"

class EarlyRow {
 public:
  DEVICE EarlyRow(const TopkArguments& arguments, const Score* scores, int index)
      : arguments_(arguments), scores_(scores), index_(index) {
    const Destination& to = arguments.to;
    length_ = entry_of(arguments.lengths), start_ = entry_of(arguments.row_starts);
    table_row_or_offset_ = to.table_rows ? entry_of(to.table_rows) : entry_of(to.offsets);
    latest_ = {0x7fffffff, 0, to.maps_pages ? unsigned(index) : 0};
    read();
  }

  // The shuffles here, and the vote in `is_stale`, tell the compiler that the values are
  // warp-uniform.
  DEVICE Row find() {
    used_ = {warp_uniform(latest_.length), warp_uniform(latest_.start),
             unsigned(warp_uniform(latest_.table_row_or_offset))};
    return row_from(arguments_, scores_, index_, used_);
  }
  // Waits for the previous kernel. The wait has a false dependence on the computed addresses,
  // because the assembler would otherwise move it before their computation.
  DEVICE void wait(const Score* first_load, int sizes) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u64 p, %0, 1; setp.ne.or.s32 p, %1, 1, p; @p griddepcontrol.wait; "
        "}" ::"l"(first_load),
        "r"(sizes)
        : "memory");
    read();
  }
  DEVICE bool is_stale() const {
    return !LIKELY(
        __all_sync(kAllLanes, latest_.length == used_.length && latest_.start == used_.start &&
                                  latest_.table_row_or_offset == used_.table_row_or_offset));
  }

 private:
  DEVICE const int* entry_of(const Indices& indices) const {
    return indices ? indices.low_word(index_) : nullptr;
  }

  DEVICE static void read(const int* entry, int& value) {
    if (entry) value = load_from_l2(entry);
  }
  DEVICE void read() {
    read(length_, latest_.length), read(start_, latest_.start);
    read(table_row_or_offset_, reinterpret_cast<int&>(latest_.table_row_or_offset));
  }

  const TopkArguments& arguments_;
  const Score* scores_;
  const int *length_, *start_, *table_row_or_offset_;
  int index_;
  RowEntries used_, latest_;
};
