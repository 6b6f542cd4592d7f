// The thread blocks that work on one row, and the messages that they exchange through distributed
// shared memory.
//
// A sender stores directly into its peers' shared memory (`st.async`), and each receiver waits on
// an mbarrier until the bytes that it expects have arrived. That takes one trip across the cluster,
// whereas a cluster barrier followed by a remote read would take three.
#pragma once
#include "common/mbarrier.cuh"
#include "workspace.cuh"

// How a launch's blocks find their rows; see topk.cu.
enum Role { kAllRows, kScheduled, kOtherRows };
constexpr Role kRole = Role(DSA_ROLE);

// The `size` adjacent blocks of a cluster that work on one row, and this block's `rank` among them.
// They start at the cluster's first block, except in a scheduled launch, where several rows may
// share a cluster.
struct Subcluster {
  int size, rank;
  int searches = 0;  // threshold searches so far, which gives the mbarriers' phase

  DEVICE int blocks() const { return DSA_CLUSTERS ? size : 1; }
  DEVICE bool has_peers() const { return blocks() > 1; }
};

#if DSA_CLUSTERS

DSA_SPECIAL_REGISTER(cluster_id, "clusterid.x")
DSA_SPECIAL_REGISTER(cluster_rank, "cluster_ctarank")
DSA_SPECIAL_REGISTER(cluster_size, "cluster_nctarank")

// The mbarrier for one kind of message. A later round cannot overtake an earlier one: a block sends
// again only after it has received a reply, which each peer sends after reading the earlier round.
class Mailbox {
 public:
  DEVICE Mailbox(Message kind, Subcluster subcluster)
      : barrier_(shared_address(&work().mailboxes[kind])),
        first_(kRole == kScheduled ? cluster_rank() - subcluster.rank : 0) {}

  DEVICE void open() const {
    barrier_init(barrier_, 1);
    fence_barrier_init();
  }

  // Stores `value` at `target`'s address in the shared memory of block `peer`.
  DEVICE void send(int peer, const void* target, long long value) const {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                     in_block(peer, shared_address(target))),
                 "l"(value), "r"(in_block(peer, barrier_))
                 : "memory");
  }
  DEVICE void send(int peer, const void* target, int4 value) const {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(in_block(peer, shared_address(target))),
        "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(in_block(peer, barrier_))
        : "memory");
  }

  // Announces how many bytes this block will receive. The whole block calls this once a round.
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
  int first_;  // the cluster rank of the row's first block
};

// Initialises the mbarriers. No block may send before it has called `wait_for_mailboxes`, which
// shows that every block has done this.
DEVICE void open_mailboxes() {
  // The lanes of one warp would take turns, so each mbarrier gets a warp.
  if (const unsigned kind = kWarps - 1 - warp_id(); kind < kMessageKinds && lane_id() == 0)
    Mailbox(Message(kind), {}).open();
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
