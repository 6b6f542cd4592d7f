// A compressed layer in device memory, as recordings/rice_gpu.py lays it out.
#pragma once
#include "packing/rice.cuh"

struct DirectoryEntry {
  RowForm form;
  long long low, high, verbatim;  // where the row starts in each stream: bytes, bytes and rows
};

struct LayerStreams {
  const long long* directory;  // [6, rows]: each row's form, and where it ends in each stream
  long long directory_stride;
  char* low;
  char* high;
  int* verbatim;  // [verbatim rows, k]

  DEVICE DirectoryEntry entry(long long row) const {
    const auto field = [&](int number) { return directory[number * directory_stride + row]; };
    const RowForm form{int(field(0)), int(field(1)), int(field(2))};
    return {form, field(3) - form.low_bytes(), field(4) - form.size,
            field(5) - (form.count == kVerbatim)};
  }
};

struct LayerArguments {
  Rows rows;
  LayerStreams layer;
};
