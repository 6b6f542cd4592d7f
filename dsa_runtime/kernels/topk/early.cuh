// Finds a row while the previous kernel still runs.
//
// Working out where a block's scores lie takes longer than loading them. The lengths that it rests
// on are nearly always older than the previous kernel, so they are read before the wait, and again
// after it, beside the first scores. If they differ, the block starts again.
#pragma once
#include "row.cuh"

class EarlyRow {
 public:
  DEVICE EarlyRow(const TopkArguments& arguments, const Score* scores, int index)
      : arguments_(arguments), scores_(scores), index_(index) {
    const Destination& to = arguments.to;
    length_ = entry_of(arguments.lengths), start_ = entry_of(arguments.row_starts);
    own_ = to.table_rows ? entry_of(to.table_rows) : entry_of(to.offsets);
    latest_ = {0x7fffffff, 0, to.maps_pages ? unsigned(index) : 0};
    read();
  }

  // The shuffles and the vote tell the compiler that a warp's lanes agree.
  DEVICE Row find() {
    used_ = {held_by_warp(latest_.length), held_by_warp(latest_.start),
             unsigned(held_by_warp(latest_.own))};
    return row_from(arguments_, scores_, index_, used_);
  }
  // The wait seems to depend on what was worked out, or the assembler would move it before the
  // work.
  DEVICE void wait(const Score* first_load, int sizes) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u64 p, %0, 1; setp.ne.or.s32 p, %1, 1, p; @p griddepcontrol.wait; "
        "}" ::"l"(first_load),
        "r"(sizes)
        : "memory");
    read();
  }
  DEVICE bool is_stale() const {
    return !LIKELY(__all_sync(kAllLanes, latest_.length == used_.length &&
                                             latest_.start == used_.start &&
                                             latest_.own == used_.own));
  }

 private:
  DEVICE const int* entry_of(const Indices& indices) const {
    return indices ? reinterpret_cast<const int*>(indices.data + index_ * indices.stride) : nullptr;
  }

  // From L2, so that no stale line stays in L1.
  DEVICE static void read(const int* entry, int& value) {
    if (entry)
      asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(entry) : "memory");
  }
  DEVICE void read() {
    read(length_, latest_.length), read(start_, latest_.start);
    read(own_, reinterpret_cast<int&>(latest_.own));
  }

  const TopkArguments& arguments_;
  const Score* scores_;
  const int *length_, *start_, *own_;
  int index_;
  RowEntries used_, latest_;
};
