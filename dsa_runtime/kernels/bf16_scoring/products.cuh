// Query vectors in shared memory, and their products with keys that are in registers.
//
// On Hopper, wgmma reads the queries directly from shared memory and runs asynchronously. Elsewhere
// `ldmatrix` loads them for `mma.sync`. Both take the keys, and return the products, in the same
// layout.
#pragma once
#include "widening.cuh"
#if DSA_WGMMA
#include "common/hopper.cuh"
#endif

constexpr int kMTiles = 2;  // M tiles of 16 keys that a warp holds
constexpr int kSteps = kHeadSize / 16;
// An N tile is eight query vectors, stored as matrices of 128-byte rows with the 128-byte swizzle.
constexpr int kNTileBytes = 8 * 2 * kHeadSize;

// The offset in an N tile of a vector's 16-byte chunk number `chunk`. A K step takes two chunks.
DEVICE unsigned chunk_offset(unsigned vector, unsigned chunk) {
  return chunk / 8 * 1024 + vector * 128 + (chunk % 8 ^ vector) * 16;
}

// Stores this lane's `query_fragment` number `index` of vector `lane / 4`.
DEVICE void store_fragment(unsigned n_tile, int index, uint4 fragment) {
  const unsigned words[] = {fragment.x, fragment.y, fragment.z, fragment.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned address =
        n_tile + chunk_offset(lane_id() / 4, 4 * index + i) + lane_id() % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(words[i]) : "memory");
  }
}

// `multiply` gives lane l, in `dots[m_tile][4 * j + 2 * i + b]`, the product of the M tile's key `l
// / 4 + 8 i` and vector `2 (l % 4) + b` of N tile j. The whole block must call it together.
using KeySteps = uint4[kMTiles][kSteps];

#if DSA_WGMMA

// Call this between the stores of the queries and the barrier that follows them.
DEVICE void publish_queries() { fence_proxy_async(); }

DEVICE void multiply(float (&dots)[kMTiles][16], const KeySteps& keys, unsigned n_tiles) {
  const unsigned long long first = describe_matrix(n_tiles, kNTileBytes);
  begin_steps();
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
      start_step(dots[m_tile], keys[m_tile][step], first + chunk_offset(0, 2 * step) / 16,
                 step > 0);
  commit_steps();
#pragma unroll
  for (auto& each : dots) finish_product(each);
}

#else

DEVICE void publish_queries() {}

DEVICE void add_step(float* dots, uint4 keys, unsigned query_low, unsigned query_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(dots[0]), "+f"(dots[1]), "+f"(dots[2]), "+f"(dots[3])
      : "r"(keys.x), "r"(keys.y), "r"(keys.z), "r"(keys.w), "r"(query_low), "r"(query_high));
}

template <int kDots>
DEVICE void multiply(float (&dots)[kMTiles][kDots], const KeySteps& keys, unsigned n_tiles) {
#pragma unroll
  for (int n_tile = 0; n_tile < kDots / 4; ++n_tile)
#pragma unroll
    for (int index = 0; index < kLaneFragments; ++index) {
      uint4 fragment;
      const unsigned own = chunk_offset(lane_id() % 8, 4 * index + lane_id() / 8);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(fragment.x), "=r"(fragment.y), "=r"(fragment.z), "=r"(fragment.w)
                   : "r"(n_tiles + n_tile * kNTileBytes + own));
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        add_step(dots[m_tile] + 4 * n_tile, keys[m_tile][2 * index], fragment.x, fragment.y);
        add_step(dots[m_tile] + 4 * n_tile, keys[m_tile][2 * index + 1], fragment.z, fragment.w);
      }
    }
}

#endif
