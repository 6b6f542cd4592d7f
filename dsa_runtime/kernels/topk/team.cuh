// The blocks that work on one row, and the messages between them.
//
// A block stores into its peers' shared memory, and each waits until the bytes that it expects have
// landed. That is one trip across the cluster, where a barrier and a remote read are three.
#pragma once
#include "workspace.cuh"

// The rows that a launch takes; see topk.cu.
enum Role { kAllRows, kLongRows, kOtherRows };
constexpr Role kRole = Role(DSA_ROLE);

// `size` neighbouring blocks of a cluster. Only in the launch for long rows may others precede
// them.
struct Team {
  int size, rank;
  int searches = 0;  // rounds of messages so far

  DEVICE bool shared() const { return DSA_CLUSTERS && size > 1; }
};

#if DSA_CLUSTERS

#define DSA_SPECIAL_REGISTER(function, name)      \
  DEVICE int function() {                         \
    int value;                                    \
    asm("mov.u32 %0, %%" name ";" : "=r"(value)); \
    return value;                                 \
  }
DSA_SPECIAL_REGISTER(cluster_id, "clusterid.x")
DSA_SPECIAL_REGISTER(cluster_rank, "cluster_ctarank")
DSA_SPECIAL_REGISTER(cluster_size, "cluster_nctarank")

// One kind of message. Its rounds cannot overtake each other: a block sends the next only after it
// has had an answer that every peer sent after reading the last.
class Mailbox {
 public:
  DEVICE Mailbox(Message kind, Team team)
      : barrier_(shared_address(&work.mailboxes[kind])),
        first_(kRole == kLongRows ? cluster_rank() - team.rank : 0) {}

  DEVICE void open() const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier_) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // Stores `value` to the copy of `slot` in the team's block `peer`.
  DEVICE void send(int peer, const void* slot, long long value) const {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                     in_block(peer, shared_address(slot))),
                 "l"(value), "r"(in_block(peer, barrier_))
                 : "memory");
  }
  DEVICE void send(int peer, const void* slot, int4 value) const {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(in_block(peer, shared_address(slot))),
        "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(in_block(peer, barrier_))
        : "memory");
  }

  // Once a round, by the whole block.
  DEVICE void expect(int bytes) const {
    if (threadIdx.x == kThreads - 1)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier_),
                   "r"(bytes)
                   : "memory");
  }

  DEVICE void wait(int round) const {
    asm volatile(
        "{ .reg .pred done;"
        "  again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(barrier_),
        "r"(round & 1)
        : "memory");
  }

 private:
  DEVICE unsigned in_block(int peer, unsigned address) const {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(first_ + peer));
    return address;
  }

  unsigned barrier_;
  int first_;  // the team's first block, in the cluster
};

// No message may be sent before every block has opened its mailboxes.
DEVICE void open_mailboxes() {
  if (threadIdx.x < kMessageKinds) Mailbox(Message(threadIdx.x), {}).open();
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void wait_for_mailboxes() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

#else

DEVICE int cluster_id() { return blockIdx.x; }
DEVICE int cluster_rank() { return 0; }
DEVICE int cluster_size() { return 1; }
DEVICE void open_mailboxes() {}
DEVICE void wait_for_mailboxes() {}

#endif
