// Messages between the blocks of a cluster, through each other's shared memory.
//
// A cluster-wide barrier would do, but it waits for the block's stores to global memory and
// empties L1. A mailbox instead counts the bytes that arrive.
#pragma once

#include <cstdint>

#include "common/engine/hardware.cuh"

namespace normkern::cluster {

using Mailbox = uint64_t;

#if __CUDA_ARCH__ >= 900

NORMKERN_DEVICE uint32_t address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

NORMKERN_DEVICE uint32_t address_in(int block, const void* shared) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(address_of(shared)), "r"(block));
  return address;
}

NORMKERN_DEVICE void open(Mailbox* box) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address_of(box)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Every thread calls both, before anything is sent.
NORMKERN_DEVICE void announce_open() { __cluster_barrier_arrive_relaxed(); }
NORMKERN_DEVICE void await_all_open() { __cluster_barrier_wait(); }

// Writes `value` to the place that `shared` has in the block of rank `block`.
NORMKERN_DEVICE void send(float value, int block, float* shared, Mailbox* box) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               :
               : "r"(address_in(block, shared)), "f"(value), "r"(address_in(block, box))
               : "memory");
}

// One thread calls this for each delivery.
NORMKERN_DEVICE void expect(Mailbox* box, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(address_of(box)), "r"(bytes)
               : "memory");
}

// Deliveries to a mailbox count from zero.
NORMKERN_DEVICE void await(Mailbox* box, unsigned delivery) {
  for (uint32_t done = 0; !done;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address_of(box)), "r"(delivery % 2)
        : "memory");
  }
}

#else

// The plan makes no clusters where these are compiled.
NORMKERN_DEVICE void open(Mailbox*) {}
NORMKERN_DEVICE void announce_open() {}
NORMKERN_DEVICE void await_all_open() {}
NORMKERN_DEVICE void send(float, int, float*, Mailbox*) {}
NORMKERN_DEVICE void expect(Mailbox*, int) {}
NORMKERN_DEVICE void await(Mailbox*, unsigned) {}

#endif

}  // namespace normkern::cluster
