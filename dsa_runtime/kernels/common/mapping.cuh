// Index tensors as kernel arguments, and the mapping of selected positions to output indices:
// through a page table to cache slots (PAGED), or by adding a row's offset (RAGGED). mapping.py
// fills these structs.
#pragma once
#include "common/device.cuh"

// Engines pass int32 tensors with contiguous rows and a power-of-two page size, and force no
// tokens. A kernel that is compiled for only that case (DSA_ANY_ARGUMENTS=0) has a shorter
// prologue.
constexpr bool kAnyArguments = DSA_ANY_ARGUMENTS;

// An optional int32 or int64 tensor.
struct Indices {
  const char* data;
  long long stride;  // bytes from one row to the next
  int wide;          // 1 for int64

  DEVICE explicit operator bool() const { return data != nullptr; }

  // Reads one element. An int64 saturates, so that a value outside int32 cannot wrap around into
  // the valid range.
  DEVICE int at(const char* address) const {
    if (!kAnyArguments || !wide) return *reinterpret_cast<const int*>(address);
    int value;
    asm("cvt.sat.s32.s64 %0, %1;"
        : "=r"(value)
        : "l"(*reinterpret_cast<const long long*>(address)));
    return value;
  }
  DEVICE int operator[](unsigned row) const { return at(data + row * stride); }

  // The address of an int32 element, or of an int64 element's low word.
  DEVICE const int* low_word(int row) const {
    return reinterpret_cast<const int*>(data + row * stride);
  }
};

// The output tensor, and the mapping from positions to the indices that are written there.
struct Destination {
  int* out;
  long long row_stride, column_stride;  // of `out`, in entries
  Indices table, table_rows, offsets;
  long long page_stride;  // bytes between a table row's entries
  int tables;
  int reach;       // positions that a row of the table covers
  int page_size;   // 0 without a table
  int page_shift;  // log2(page_size), or -1 if it is no power of two
  int maps_pages;  // 0: the table only limits the windows, and a later kernel maps

  DEVICE bool has_table() const { return page_size != 0; }
};

// One row of a Destination. It is live throughout a kernel, so it is kept to a few registers.
struct RowWriter {
  const Destination& to;
  unsigned row;
  unsigned table_row_or_offset;

  DEVICE RowWriter(const Destination& to, unsigned row)
      : to(to),
        row(row),
        table_row_or_offset(to.table_rows   ? to.table_rows[row]
                            : to.offsets    ? to.offsets[row]
                            : to.maps_pages ? row
                                            : 0) {}
  DEVICE RowWriter(const Destination& to, unsigned row, unsigned table_row_or_offset)
      : to(to), row(row), table_row_or_offset(table_row_or_offset) {}

  // Only positions below this can be mapped.
  DEVICE int reach() const {
    return !to.has_table() ? 0x7fffffff : table_row_or_offset < to.tables ? to.reach : 0;
  }
  DEVICE int offset() const { return to.has_table() ? 0 : table_row_or_offset; }

  DEVICE int& element(int column) const {
    return (to.out + row * to.row_stride)[kAnyArguments ? column * to.column_stride : column];
  }
#ifdef DSA_ENTRY
  // A kernel that does more than store an index names a proxy type in DSA_ENTRY. Its `operator=`
  // receives each index.
  DEVICE DSA_ENTRY operator[](int column) const { return {*this, column}; }
#else
  DEVICE int& operator[](int column) const { return element(column); }
#endif

  DEVICE int map(unsigned position) const {
    return to.maps_pages ? paged(position) : position + offset();
  }

  // Maps positions that have not been checked: one that is negative, or past the end of the page
  // table, becomes -1. There is no branch between the table look-ups, so their latencies overlap.
  template <int kCount>
  DEVICE void map_all(int (&positions)[kCount]) const {
    const unsigned end = reach();
    int mapped[kCount];
    if (to.maps_pages && end) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) mapped[i] = paged(min(positions[i], end - 1));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) mapped[i] = positions[i] + offset();
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) positions[i] = positions[i] < end ? mapped[i] : -1;
  }

  DEVICE int paged(unsigned position) const {
    const unsigned page =
        kAnyArguments && to.page_shift < 0 ? position / to.page_size : position >> to.page_shift;
    const char* pages = to.table.data + table_row_or_offset * to.table.stride;
    const int mapped = to.table.at(pages + page * (kAnyArguments ? to.page_stride : 4));
    return (mapped - page) * to.page_size + position;
  }
};
