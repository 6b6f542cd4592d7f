// Puts a block's selected items in position order, and writes them to the output.
//
// The items are first staged as 16-bit indices in the histogram's memory, so that the global stores
// are coalesced and the page look-ups are spread over all threads.
#pragma once
#include "common/mapping.cuh"
#include "tile_scan.cuh"

DEVICE const unsigned short* staged_winners() {
  return reinterpret_cast<unsigned short*>(work().bins);
}

// Stages the winners of one tile.
DEVICE void stage_winners(const TileScan& winners) {
  // The shift gives zero. Without it, the assembler recomputes the thread's item for each store.
  const int item = first_item() + (winners.total >> 31);
  winners.for_each_mark<2>(
      shared_address(staged_winners()), [&](int segment, int i, unsigned, unsigned address) {
        asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "r"(item + 128 * segment + i)
                     : "memory");
      });
}

// The set of selected items in a slice of kTiles tiles. `work().won` must be zero at first. A warp
// calls `set` for each tile in which it has scores, then any thread may `add` items, and then the
// whole block calls `stage`. Barriers must separate these three steps.
//
// This is a bitmap in position order. Each thread stages consecutive items, so one prefix sum
// serves all tiles, and the time follows the number of winners and not the number of scores.
template <int kTiles>
class WinnerSet {
 public:
  // Two adjacent lanes have one byte of each segment, and each of them stores two of those bytes.
  DEVICE void set(int tile, unsigned mask) const {
    const bool odd = lane_id() & 1;
    const unsigned other = __shfl_xor_sync(kAllLanes, mask, 1);
    const unsigned bytes = odd ? (mask * 16 + other) >> 16 : other * 16 + mask;
    char* own = reinterpret_cast<char*>(work().won) + tile * kTile / 8 +
                (warp_tile_start() / 8 + lane_id() / 2 + 32 * odd);
    own[0] = bytes, own[16] = bytes >> 8;
  }

  DEVICE void add(int item) const { atomicOr(&work().won[item >> 5], 1u << (item & 31)); }

  // Returns the number of winners. The slice has `end` items.
  DEVICE int stage(int end) const {
    // A thread takes a word for every two tiles, or half of a word if there is only one tile.
    constexpr int kWords = (kTiles + 1) / 2;
    const int tiles = unsigned(end + kTile - 1) / kTile, words = kWords > 1 ? (tiles + 1) / 2 : 1;
    const int first = threadIdx.x * (tiles == 1 ? 16 : 32 * words);
    unsigned won[kWords], count = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      won[i] = tiles == 1 && i == 0 ? reinterpret_cast<unsigned short*>(work().won)[threadIdx.x]
               : i < words          ? work().won[threadIdx.x * words + i]
                                    : 0;
      count += __popc(won[i]);
    }
    const Scanned winners = scan_block<kThreads>(count, work().warp_counts);
    unsigned address = shared_address(staged_winners() + winners.before + count);
#pragma unroll
    for (int i = kWords - 1; i >= 0; --i)
#pragma unroll 1
      while (won[i])
        stage_last(won[i], first + 32 * i, address), stage_last(won[i], first + 32 * i, address);
    return winners.total;
  }

 private:
  // Clears the highest of `bits`, if any is set, and stores its item just before `address`.
  DEVICE static void stage_last(unsigned& bits, int first, unsigned& address) {
    asm volatile(
        "{ .reg .pred any; .reg .b32 bit, below, item;"
        "  setp.ne.u32 any, %0, 0; bfind.u32 bit, %0; add.u32 item, %2, bit;"
        "  bmsk.clamp.b32 below, 0, bit; and.b32 %0, %0, below;"
        "  @any add.u32 %1, %1, -2; @any st.shared.u16 [%1], item; }"
        : "+r"(bits), "+r"(address)
        : "r"(first)
        : "memory");
  }
};

// In a single tile, a quarter or more of the items usually win. It is then quicker for each thread
// to keep its own mask (tile.cuh), and `work().won` holds only the items that are added to it.
template <>
class WinnerSet<1> {
 public:
  DEVICE void set(int, unsigned mask) { mask_ = mask; }

  // Every warp calls this after `set`, even one that has no scores.
  DEVICE void count() const {
    const int of_warp = warp_sum(__popc(mask_));
    if (lane_id() == 0) work().warp_winners[warp_id()] = of_warp;
  }

  DEVICE void add(int item) const {
    const int warp = item / kWarpTile;
    atomicOr(&work().won[warp * 32 + (item >> 2 & 31)], 1u << (item >> 4 & 24 | item & 3));
    atomicAdd(&work().warp_winners[warp], 1);
  }

  DEVICE int stage(int) const {
    TileScan winners(mask_ | work().won[threadIdx.x]);
    winners.read_warp_marks(work().warp_winners);
    stage_winners(winners);
    return winners.total;
  }

 private:
  unsigned mask_ = 0;
};

// The page look-ups that a thread has in flight. With these, k = 2,048 takes one round.
constexpr int kWriteBatch = 2048 / kThreads;

// Maps `total` staged winners, and writes them from output `column` on.
template <typename PositionOf>
DEVICE void write_winners(int total, const RowWriter& writer, int column, PositionOf position_of) {
  const unsigned short* items = staged_winners();
  sync_block();
#pragma unroll 1
  for (int first = threadIdx.x; first < total; first += kWriteBatch * kThreads) {
    int index[kWriteBatch];
#pragma unroll
    for (int i = 0; i < kWriteBatch; ++i)
      index[i] = position_of(items[min(first + i * kThreads, total - 1)]) + writer.offset();
    if (writer.to.maps_pages) {
#pragma unroll
      for (int& each : index) each = writer.paged(each);
    }
#pragma unroll
    for (int i = 0; i < kWriteBatch; ++i)
      if (first + i * kThreads < total) writer[column + first + i * kThreads] = index[i];
  }
}
