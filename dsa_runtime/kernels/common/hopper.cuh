// Wrappers for the sm_90a instructions that the scorers use: TMA copies and wgmma.
// Shared memory is addressed by 32-bit offsets.
#pragma once
#include "common/mbarrier.cuh"

struct alignas(64) TensorMap {
  char opaque[128];
};

// Makes this thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The named barrier `id`, at which `threads` of the block's threads meet.
DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// These change a warpgroup's registers per thread. An increase waits until other warpgroups have
// released enough.
template <int kCount>
DEVICE void give_registers_down_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
DEVICE void take_registers_up_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// True in one lane of a converged warp.
DEVICE bool elect_one_lane() {
  int chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

DEVICE unsigned long long l2_policy(bool read_once) {
  unsigned long long policy;
  if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// Starts a TMA copy of box `index` along the map's last dimension. The copy completes on `barrier`.
DEVICE void copy_box(unsigned to, const TensorMap& map, int index, int bytes, unsigned barrier,
                     unsigned long long policy) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %4;"
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, 0, %2}], [%3], %5;" ::"r"(to),
      "l"(&map), "r"(index), "r"(barrier), "r"(bytes), "l"(policy)
      : "memory");
}

DEVICE void copy_16_bytes(unsigned to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE float load_shared(unsigned address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

// The wgmma descriptor of a matrix of 128-byte rows with the 128-byte swizzle. `address` is a
// multiple of 1,024, and `eight_rows` is the distance in bytes from each eight rows to the next
// eight.
DEVICE unsigned long long describe_matrix(unsigned address, unsigned long long eight_rows = 1024) {
  constexpr unsigned long long kSwizzled = 1ull << 62;
  return kSwizzled | eight_rows >> 4 << 32 | address >> 4;
}

// These macros spell out the accumulator operands of a wgmma whose N is 16, 32, 64 or 128.
#define DSA_LIST_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define DSA_LIST_32 DSA_LIST_16 \
  ", %8, %9, %10, %11, %12, %13, %14, %15"
#define DSA_LIST_64 DSA_LIST_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define DSA_LIST_128 DSA_LIST_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define DSA_OUT_16(i) "=f"(d[i]), "=f"(d[i + 1]), "=f"(d[i + 2]), "=f"(d[i + 3]), \
                      "=f"(d[i + 4]), "=f"(d[i + 5]), "=f"(d[i + 6]), "=f"(d[i + 7])
#define DSA_OUT_32(i) DSA_OUT_16(i), DSA_OUT_16(i + 8)
#define DSA_OUT_64(i) DSA_OUT_32(i), DSA_OUT_32(i + 16)
#define DSA_OUT_128(i) DSA_OUT_64(i), DSA_OUT_64(i + 32)
#define DSA_STEP(n, a, b, step, accumulate)                            \
  "add.s64 a, " a ", 2 * " #step "; add.s64 b, " b ", 2 * " #step ";"  \
  "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" DSA_LIST_##n "}, a, b, " #accumulate ", 1, 1;"
#define DSA_PRODUCT(n, a, b)                                                                     \
  DEVICE void start_product(float (&d)[n / 2], unsigned long long left, unsigned long long right) { \
    asm volatile("{ .reg .b64 a, b; wgmma.fence.sync.aligned;"                                   \
                 DSA_STEP(n, a, b, 0, 0) DSA_STEP(n, a, b, 1, 1)                                 \
                 DSA_STEP(n, a, b, 2, 1) DSA_STEP(n, a, b, 3, 1)                                 \
                 "wgmma.commit_group.sync.aligned; }"                                            \
                 : DSA_OUT_##n(0) : "l"(left), "l"(right) : "memory");                           \
  }

// Starts a warpgroup's product of FP8 [64, 128] with the transpose of FP8 [n, 128]. Lane l of warp
// w gets row 16 w + l / 4 + 8 i, column 8 j + 2 (l % 4) + b in d[4 j + 2 i + b].
DSA_PRODUCT(16, "%8", "%9")
DSA_PRODUCT(32, "%16", "%17")
DSA_PRODUCT(64, "%32", "%33")
DSA_PRODUCT(128, "%64", "%65")

// Starts one K step of a bfloat16 product: [64, 16] times the transpose of [32, 16], with the same
// layout of results. `left` is a warp's 16 rows, laid out as for `mma.sync`. Call `begin_steps`
// before a product's steps and `commit_steps` after them.
#define DSA_SUMS(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
DEVICE void start_step(float (&d)[16], uint4 left, unsigned long long right, int adds) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %16, 0;"
               "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" DSA_LIST_32 "},"
               " {%17, %18, %19, %20}, %21, p, 1, 1, 0; }"
               : DSA_SUMS(0), DSA_SUMS(4), DSA_SUMS(8), DSA_SUMS(12)
               : "r"(adds), "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(right));
}
DEVICE void begin_steps() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_steps() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kCount>
DEVICE void finish_product(float (&d)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(d[i]));  // keeps reads below the wait
}
