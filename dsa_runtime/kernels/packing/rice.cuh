// The GPU side of the recordings' codec. recordings/rice.py describes the code and is the CPU side;
// both sides give the same bytes.
//
// One block takes a row, in tiles of kTile columns, so k has no limit. Each thread takes eight
// consecutive columns of a tile. Prefix sums give every gap its bit offset, so no result depends on
// thread timing. The whole block must call the functions here that take `warp_totals`.
#pragma once
#include "common/scan.cuh"

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kColumnsPerThread = 8;  // the low bits of eight gaps fill whole bytes
constexpr int kTile = kThreads * kColumnsPerThread;
constexpr int kCodedBelow = 1 << 24;  // a row with a larger position is stored verbatim
constexpr int kVerbatim = -1;

// One row's entry in a layer's table. A size of 0 means that the row has no code.
struct RowForm {
  int count;  // positions, or kVerbatim
  int width;  // low bits of each gap
  int size;   // bytes of the unary stream

  DEVICE int low_bytes() const { return (count * width + 7) / 8; }
};

struct Row {
  int* data;
  long long column_stride, k;

  DEVICE int& operator[](long long column) const { return data[column * column_stride]; }
};

// An int32 [rows, k] tensor with any strides.
struct Rows {
  int* data;
  long long row_stride, column_stride, k;

  DEVICE Row operator[](long long row) const { return {data + row * row_stride, column_stride, k}; }
};

// A thread's columns from `first` on, and the column before them. Columns outside [0, stop) are -1.
struct ThreadColumns {
  int values[1 + kColumnsPerThread];

  DEVICE ThreadColumns(const Row& row, long long first, long long stop) {
#pragma unroll
    for (int i = -1; i < kColumnsPerThread; ++i)
      values[i + 1] = first + i >= 0 && first + i < stop ? row[first + i] : -1;
  }

  DEVICE int position(int i) const { return values[i + 1]; }
  DEVICE unsigned gap(int i) const { return unsigned(position(i)) - position(i - 1) - 1; }

  DEVICE unsigned unary_bits(int width) const {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i)
      if (position(i) >= 0) bits += (gap(i) >> width) + 1;
    return bits;
  }
};

// Decides how a row is stored.
DEVICE RowForm measure_row(const Row& row, unsigned* warp_totals) {
  // Phase 1: count the positions, and check that they ascend and that -1 comes last.
  const int own_first = threadIdx.x * kColumnsPerThread;
  unsigned own_count = 0;
  bool ascends = true;
  for (long long first = own_first; first < row.k; first += kTile) {
    const ThreadColumns own(row, first, row.k);
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      const int position = own.position(i), before = own.position(i - 1);
      if (position == -1) continue;
      ascends &= position > before && position < kCodedBelow && (before >= 0 || first + i == 0);
      ++own_count;
    }
  }
  const int count = sum_block<kThreads>(own_count, warp_totals);
  if (__syncthreads_or(!ascends)) return {kVerbatim, 0, 0};
  const int skipped = count ? row[count - 1] + 1 - count : 0;
  if (!skipped) return {count, 0, 0};

  // Phase 2: choose the width from the mean gap, and add up the unary bits.
  const int width = 31 - __clz(max(skipped / count, 1));
  unsigned own_bits = 0;
  for (int first = own_first; first < count; first += kTile)
    own_bits += ThreadColumns(row, first, count).unary_bits(width);
  return {count, width, int(sum_block<kThreads>(own_bits, warp_totals) + 7) / 8};
}

// Sets bits in a zeroed stream that other threads also write, with one atomic for each 32-bit word.
// It touches only the words in which it sets a bit.
class BitWriter {
 public:
  // Bit 0 is the lowest bit of byte `start` of `words`.
  DEVICE BitWriter(unsigned* words, long long start)
      : words_(words + start / 4), first_bit_(8 * (start % 4)) {}

  // `bit` must ascend. If `value` crosses into another word, the next call must start in that word.
  DEVICE void put(unsigned bit, unsigned value) {
    bit += first_bit_;
    if (bit / 32 != word_) write_word(), word_ = bit / 32;
    pending_ |= static_cast<unsigned long long>(value) << bit % 32;
  }

  DEVICE void flush() { write_word(), ++word_, write_word(); }

 private:
  DEVICE void write_word() {
    if (const unsigned bits = pending_) atomicOr(words_ + word_, bits);
    pending_ >>= 32;
  }

  unsigned* words_;
  unsigned first_bit_, word_ = 0;
  unsigned long long pending_ = 0;
};

// Writes the code of a row whose `form` has a size.
DEVICE void encode_row(const Row& row, const RowForm& form, BitWriter low, BitWriter high,
                       unsigned* warp_totals) {
  unsigned earlier_bits = 0;
  for (int tile = 0; tile < form.count; tile += kTile) {
    const int first = tile + threadIdx.x * kColumnsPerThread;
    const ThreadColumns own(row, first, form.count);
    __syncthreads();  // the previous sum has been read
    const Scanned bits = scan_block<kThreads>(own.unary_bits(form.width), warp_totals);
    unsigned bit = earlier_bits + bits.before;
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      bit += own.gap(i) >> form.width;
      // A bit is past the size only if another stream has changed the row since it was measured.
      if (own.position(i) < 0 || bit >= 8 * form.size) break;
      low.put((first + i) * form.width, own.gap(i) & ((1u << form.width) - 1));
      high.put(bit++, 1);
    }
    low.flush(), high.flush();
    earlier_bits += bits.total;
  }
}

// A tile's values in shared memory. The padding spreads threads' first columns over all the banks.
struct SharedTile {
  unsigned values[kTile + kTile / 32];

  DEVICE unsigned& operator[](unsigned column) { return values[column + column / 32]; }
};

// Finds where the set bits of a row's unary stream are, from the first to the last.
struct UnaryReader {
  const char* bytes;
  int size;
  int next_byte = 0, ones_before = 0;

  // Writes the offsets of the set bits number [first, stop) to `found`. No barrier follows.
  DEVICE void find_ones(int first, int stop, SharedTile& found, unsigned* warp_totals) {
    for (; next_byte < size; next_byte += 4 * kThreads) {
      const int own_byte = next_byte + 4 * threadIdx.x;
      unsigned bits = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (own_byte + i < size) bits |= (bytes[own_byte + i] & 0xffu) << 8 * i;
      __syncthreads();  // the previous sum and the previous tile have been read
      const Scanned ones = scan_block<kThreads>(__popc(bits), warp_totals);
      for (int number = ones_before + ones.before; bits; bits &= bits - 1, ++number)
        if (number >= first && number < stop)
          found[number - first] = 8 * own_byte + __ffs(bits) - 1;
      if (ones_before + ones.total >= stop) return;  // the next tile starts in these bytes
      ones_before += ones.total;
    }
  }
};

// Writes the `form.count` positions of a row whose form has a size. Whatever the streams hold, this
// reads only `form.low_bytes()` of `low` and `form.size` of `high`, and writes only those columns.
DEVICE void decode_row(const RowForm& form, const char* low, const char* high, const Row& row,
                       SharedTile& shared, unsigned* warp_totals) {
  UnaryReader unary{high, form.size};
  unsigned earlier_sum = 0;
  for (int tile = 0; tile < form.count; tile += kTile) {
    // Phase 1: find each column's set bit. The zeros before it add up the gaps' high parts.
    const int stop = min(tile + kTile, form.count), first = tile + threadIdx.x * kColumnsPerThread;
    unary.find_ones(tile, stop, shared, warp_totals);

    // Phase 2: add up the gaps' low parts.
    const char* next = low + first / kColumnsPerThread * form.width;
    unsigned sums[kColumnsPerThread], sum = 0, bits = 0;
    int bits_held = 0;
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      if (first + i < stop) {
        for (; bits_held < form.width; bits_held += 8) bits |= (*next++ & 0xffu) << bits_held;
        sum += bits & ((1u << form.width) - 1);
        bits >>= form.width, bits_held -= form.width;
      }
      sums[i] = sum;
    }
    __syncthreads();
    const Scanned lows = scan_block<kThreads>(sum, warp_totals);

    // Phase 3: join the parts in shared memory, so that the stores to the row are coalesced.
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      const int column = first + i;
      unsigned& value = shared[column - tile];
      value = ((value - column) << form.width) + earlier_sum + lows.before + sums[i] + column;
    }
    __syncthreads();
    for (int column = tile + threadIdx.x; column < stop; column += kThreads)
      row[column] = shared[column - tile];
    earlier_sum += lows.total;
  }
}
