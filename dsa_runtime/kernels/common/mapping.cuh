// Index arguments, and the PAGED and RAGGED mappings. mapping.py fills these structs.
#pragma once
#include "common/device.cuh"

// Engines pass int32 tensors with dense rows and power-of-two pages, and force no tokens. A kernel
// compiled for only that starts sooner.
constexpr bool kAnyArguments = DSA_ANY_ARGUMENTS;

// An optional int32 or int64 tensor.
struct Indices {
  const char* data;
  long long stride;  // bytes from one row to the next
  int wide;          // int64

  DEVICE explicit operator bool() const { return data != nullptr; }

  // Saturates, so that a wild int64 is cut like a wild int32 and cannot wrap into range.
  DEVICE int at(const char* address) const {
    if (!kAnyArguments || !wide) return *reinterpret_cast<const int*>(address);
    int value;
    asm("cvt.sat.s32.s64 %0, %1;"
        : "=r"(value)
        : "l"(*reinterpret_cast<const long long*>(address)));
    return value;
  }
  DEVICE int operator[](unsigned row) const { return at(data + row * stride); }
};

// Where indices go, and how positions become indices.
struct Destination {
  int* out;
  long long row_stride, column_stride;  // of `out`, in entries
  Indices table, table_rows, offsets;
  long long page_stride;  // bytes from one page's entry to the next
  int tables;
  int reach;       // positions that a row of the table covers
  int page_size;   // 0 without a table
  int page_shift;  // log2(page_size), or -1 if it is no power of two
  int maps_pages;  // 0: a table only bounds the windows, and another kernel maps

  DEVICE bool has_table() const { return page_size != 0; }
};

// One row of a Destination. It lives through the whole kernel, so it keeps few registers.
struct RowWriter {
  const Destination& to;
  unsigned row;
  unsigned own;  // the row's row of the table, or its offset

  DEVICE RowWriter(const Destination& to, unsigned row)
      : to(to),
        row(row),
        own(to.table_rows   ? to.table_rows[row]
            : to.offsets    ? to.offsets[row]
            : to.maps_pages ? row
                            : 0) {}
  DEVICE RowWriter(const Destination& to, unsigned row, unsigned own)
      : to(to), row(row), own(own) {}

  // Only positions below this can be mapped.
  DEVICE int reach() const { return !to.has_table() ? 0x7fffffff : own < to.tables ? to.reach : 0; }
  DEVICE int offset() const { return to.has_table() ? 0 : own; }

  DEVICE int& place(int column) const {
    return (to.out + row * to.row_stride)[kAnyArguments ? column * to.column_stride : column];
  }
#ifdef DSA_ENTRY
  // The kernel has a type of its own, to which an index is assigned.
  DEVICE DSA_ENTRY operator[](int column) const { return {*this, column}; }
#else
  DEVICE int& operator[](int column) const { return place(column); }
#endif

  DEVICE int map(unsigned position) const {
    return to.maps_pages ? paged(position) : position + offset();
  }

  // For positions from elsewhere: one that is negative, or that the table lacks, becomes -1. No
  // branch comes between the look-ups, so they overlap.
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
    const char* pages = to.table.data + own * to.table.stride;
    const int mapped = to.table.at(pages + page * (kAnyArguments ? to.page_stride : 4));
    return (mapped - page) * to.page_size + position;
  }
};
