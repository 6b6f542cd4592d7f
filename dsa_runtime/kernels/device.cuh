// Warp, cluster and launch primitives. With DSA_HOPPER=0 a cluster is always one block and
// launches do not overlap, so the same kernels run on sm_80 and sm_89.
#pragma once

#define DEVICE __device__ __forceinline__
#define LIKELY(condition) __builtin_expect(condition, 1)

constexpr unsigned kAllLanes = 0xffffffffu;

DEVICE int lane_id() { return threadIdx.x & 31; }
DEVICE int warp_id() { return threadIdx.x >> 5; }
DEVICE int warp_sum(int value) { return __reduce_add_sync(kAllLanes, value); }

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

DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

#if DSA_HOPPER

#define DSA_SPECIAL_REGISTER(function, name)   \
  DEVICE int function() {                      \
    int value;                                 \
    asm("mov.u32 %0, %%" name ";" : "=r"(value)); \
    return value;                              \
  }
DSA_SPECIAL_REGISTER(cluster_id, "clusterid.x")
DSA_SPECIAL_REGISTER(cluster_rank, "cluster_ctarank")
DSA_SPECIAL_REGISTER(cluster_size, "cluster_nctarank")

// Blocks that have exited count as arrived.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// After this, each block sees what the others wrote to their own shared memory. The default
// release also drains global memory, which is slow; CUDA 12.8 can restrict it.
DEVICE void cluster_sync() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive();
#else
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
  cluster_wait();
}

// The block `rank`'s copy of a shared variable.
template <typename T>
DEVICE const T& in_block(int rank, const T& variable) {
  return *static_cast<const T*>(__cluster_map_shared_rank(&variable, rank));
}

// Programmatic dependent launch: a kernel may start, and set up its shared memory, while the one
// before it still runs. It touches no global memory before this wait.
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

DEVICE void prefetch_to_l2(const void* aligned, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(aligned), "r"(bytes));
}

#else

DEVICE int cluster_id() { return blockIdx.x; }
DEVICE int cluster_rank() { return 0; }
DEVICE int cluster_size() { return 1; }
DEVICE void cluster_arrive() {}
DEVICE void cluster_wait() {}
DEVICE void cluster_sync() { __syncthreads(); }
template <typename T>
DEVICE const T& in_block(int, const T& variable) { return variable; }
DEVICE void wait_for_previous_kernel() {}
DEVICE void let_next_kernel_start() {}
DEVICE void prefetch_to_l2(const void*, int) {}

#endif

// The blocks that work on one row: the first `size` of a cluster, or one block by itself.
struct Team {
  int size, rank;

  DEVICE bool shared() const { return DSA_HOPPER && size > 1; }
  DEVICE void sync() const { shared() ? cluster_sync() : __syncthreads(); }
};
