// Warp, conversion and launch primitives that every kernel uses.
#pragma once

#define DEVICE __device__ __forceinline__
#define LIKELY(condition) __builtin_expect(condition, 1)

constexpr unsigned kAllLanes = 0xffffffffu;

// Defines a function that returns the special register `name`.
#define DSA_SPECIAL_REGISTER(function, name)      \
  DEVICE int function() {                         \
    int value;                                    \
    asm("mov.u32 %0, %%" name ";" : "=r"(value)); \
    return value;                                 \
  }
DSA_SPECIAL_REGISTER(multiprocessor_count, "nsmid")

DEVICE int lane_id() { return threadIdx.x & 31; }
DEVICE int warp_id() { return threadIdx.x >> 5; }
DEVICE int warp_sum(int value) { return __reduce_add_sync(kAllLanes, value); }

// Broadcasts lane 0's value. The compiler then knows that the value is warp-uniform, and keeps it
// in a register instead of recomputing it.
DEVICE int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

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

// Unlike fmaxf, this propagates a NaN, as torch does.
DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// The kernels compile without CUDA's headers, so a 16-bit float is passed as its bits.
DEVICE float bf16_to_float(unsigned short bits) { return __uint_as_float(unsigned{bits} << 16); }
DEVICE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Returns a pointer to shared memory unchanged, but so that the compiler keeps it in a register.
// Otherwise it computes the address again near each use, from a special register that is slow to
// read. In a loop that can cost a tenth of the time.
template <typename T>
DEVICE T* computed_once(T* shared) {
  unsigned address;
  asm("mov.u32 %0, %1;" : "=r"(address) : "r"(shared_address(shared)));
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// This load bypasses L1, where a line that was read before the wait for the previous kernel would
// go stale.
DEVICE int load_from_l2(const int* address) {
  int value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// Starts to bring memory into L2, on sm_90 and later. The address and the size are multiples of 16.
DEVICE void prefetch_bytes(const void* from, int bytes) {
#if DSA_HOPPER
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// The first address in a shared buffer that is aligned for a matrix with the 128-byte swizzle.
DEVICE unsigned matrix_address(const void* buffer) {
  return (shared_address(buffer) + 1023) & ~1023u;
}

// A block-wide barrier. In later_chunks.cu the producer warpgroup has no part in the top-k, but
// must still arrive at its barriers. It loops over them until a thread passes `wake_producer`.
#ifdef DSA_LATER_CHUNKS
DEVICE bool sync_block(bool wake_producer = false) { return __syncthreads_or(wake_producer); }
#else
DEVICE void sync_block() { __syncthreads(); }
#endif

// Programmatic dependent launch (PDL): a kernel may start, and set up its shared memory, while the
// previous kernel in the stream still runs. It must call `wait_for_previous_kernel` before it
// writes global memory or trusts what it reads there. sm_80 and sm_89 have no PDL.
#if DSA_HOPPER
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
DEVICE void wait_for_previous_kernel() {}
DEVICE void let_next_kernel_start() {}
#endif
