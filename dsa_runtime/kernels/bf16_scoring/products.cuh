// Query vectors in shared memory, and their products with keys that are in registers.
//
// Hopper's warpgroup instructions take the queries where they lie, and leave the warps free
// meanwhile. They and `mma.sync` take keys alike and deal out the products alike.
#pragma once
#include "widening.cuh"
#if DSA_WGMMA
#include "common/hopper.cuh"
#endif

constexpr int kSlices = 2;  // of 16 keys, that a warp holds
constexpr int kSteps = kHeadSize / 16;
// An octet is eight vectors, as matrices of 128-byte rows with the 128-byte swizzle.
constexpr int kOctetBytes = 8 * 2 * kHeadSize;

// Of a vector's 16 bytes number `chunk`, in its octet. A step takes two chunks.
DEVICE unsigned chunk_offset(unsigned vector, unsigned chunk) {
  return chunk / 8 * 1024 + vector * 128 + (chunk % 8 ^ vector) * 16;
}

// Stores a lane's `query_run` number `index`, of vector `lane / 4`.
DEVICE void store_run(unsigned octet, int index, uint4 run) {
  const unsigned words[] = {run.x, run.y, run.z, run.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned address = octet + chunk_offset(lane_id() / 4, 4 * index + i) + lane_id() % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(words[i]) : "memory");
  }
}

// `multiply` gives lane l, in `dots[slice][4 * j + 2 * i + b]`, the product of the slice's key
// `l / 4 + 8 i` and vector `2 (l % 4) + b` of octet j. The whole block calls it together.
using KeySteps = uint4[kSlices][kSteps];

#if DSA_WGMMA

// Between the stores and the barrier that follows them.
DEVICE void publish_queries() { publish_shared(); }

DEVICE void multiply(float (&dots)[kSlices][16], const KeySteps& keys, unsigned octets) {
  const unsigned long long first = describe_matrix(octets, kOctetBytes);
  begin_steps();
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      start_step(dots[slice], keys[slice][step], first + chunk_offset(0, 2 * step) / 16, step > 0);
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
DEVICE void multiply(float (&dots)[kSlices][kDots], const KeySteps& keys, unsigned octets) {
#pragma unroll
  for (int octet = 0; octet < kDots / 4; ++octet)
#pragma unroll
    for (int index = 0; index < kLaneRuns; ++index) {
      uint4 run;
      const unsigned own = chunk_offset(lane_id() % 8, 4 * index + lane_id() / 8);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(run.x), "=r"(run.y), "=r"(run.z), "=r"(run.w)
                   : "r"(octets + octet * kOctetBytes + own));
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        add_step(dots[slice] + 4 * octet, keys[slice][2 * index], run.x, run.y);
        add_step(dots[slice] + 4 * octet, keys[slice][2 * index + 1], run.z, run.w);
      }
    }
}

#endif
