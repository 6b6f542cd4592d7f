// Warp and launch primitives. With DSA_HOPPER=0 launches do not overlap, as on sm_80 and sm_89.
#pragma once

#define DEVICE __device__ __forceinline__
#define LIKELY(condition) __builtin_expect(condition, 1)

constexpr unsigned kAllLanes = 0xffffffffu;

DEVICE int lane_id() { return threadIdx.x & 31; }
DEVICE int warp_id() { return threadIdx.x >> 5; }
DEVICE int warp_sum(int value) { return __reduce_add_sync(kAllLanes, value); }

// Tells the compiler that a warp's lanes agree on a value, and hides how it was made.
DEVICE int held_by_warp(int value) { return __shfl_sync(kAllLanes, value, 0); }

DEVICE unsigned warp_inclusive_sum(unsigned value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    asm volatile(
        "{ .reg .pred p; .reg .b32 below;"
        "  shfl.sync.up.b32 below|p, %0, %1, 0, 0xffffffff;"
        "  @p add.u32 %0, %0, below; }"
        : "+r"(value)
        : "r"(distance));
  return value;
}

// Unlike fmaxf, this keeps a NaN, as torch does.
DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// The first address in a shared buffer at which a swizzled matrix can start.
DEVICE unsigned matrix_address(const void* buffer) {
  return (shared_address(buffer) + 1023) & ~1023u;
}

// In later_chunks.cu, some warps only keep the others company at each barrier, until one is marked.
#ifdef DSA_LATER_CHUNKS
DEVICE bool sync_block(bool marked = false) { return __syncthreads_or(marked); }
#else
DEVICE void sync_block() { __syncthreads(); }
#endif

#if DSA_HOPPER

// Programmatic dependent launch: a kernel may start, and set up its shared memory, while the one
// before it still runs. It touches no global memory before this wait.
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

#else

DEVICE void wait_for_previous_kernel() {}
DEVICE void let_next_kernel_start() {}

#endif
