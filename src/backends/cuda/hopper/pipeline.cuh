// How the warps of a block, each in its own role, hand work to each other.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_PIPELINE_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_PIPELINE_CUH_

#include <cstdint>

#include "backends/cuda/native/intrinsics.cuh"
#include "backends/cuda/native/launch.h"

namespace treadle::cuda::hopper {

inline constexpr int kGroupWarps = 4;  // In a warpgroup.
inline constexpr int kGroupThreads = kGroupWarps * kWarp;

TREADLE_DEVICE int Lane() { return static_cast<int>(threadIdx.x % kWarp); }

TREADLE_DEVICE int WarpOfBlock() {
  return Uniform(static_cast<int>(threadIdx.x / kWarp));
}

// The block's dynamic shared memory, for a kernel that has no other.
template <typename Memory>
TREADLE_DEVICE Memory& BlockMemory() {
  static_assert(sizeof(Memory) <= 227 * 1024, "Hopper has no more");
  extern __shared__ __align__(1024) unsigned char block_memory[];
  return *reinterpret_cast<Memory*>(block_memory);
}

// A block has one warpgroup that moves data, and kGroups that compute. Each
// calls one of these first, and the first's spare registers go to the others.
// With one that computes, every thread already has the most registers.
template <int kGroups, int kOfMover = kGroups == 2 ? 40 : 32>
struct Registers {
  static TREADLE_DEVICE void GiveUp() {
    if constexpr (kGroups > 1)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kOfMover));
  }
  static TREADLE_DEVICE void Take() {
    constexpr int kOfBlock = kGroups == 2 ? 504 : 512;
    if constexpr (kGroups > 1) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(
          (kOfBlock - kOfMover) / kGroups));
    }
  }
};

// Lets the tensor cores and the copy engine see this thread's stores to shared
// memory.
TREADLE_DEVICE void FenceSharedStores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Every thread of the cluster calls this. It orders no memory but the barriers.
TREADLE_DEVICE void SyncCluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive.relaxed;\n"
      "barrier.cluster.wait;" ::
          : "memory");
}

// A barrier in shared memory. A phase ends when all have arrived, and all the
// bytes that were announced have been copied.
class Barrier {
 public:
  TREADLE_DEVICE void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()),
                 "r"(arrivals)
                 : "memory");
  }

  TREADLE_DEVICE void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address())
                 : "memory");
  }

  // One arrival for the whole warp. Where the lanes touched the buffer
  // themselves use Arrive(), or compute-sanitizer reports a race.
  TREADLE_DEVICE void ArriveAsWarp() {
    __syncwarp();
    if (Lane() == 0) Arrive();
  }

  // At the same barrier of a block of this cluster.
  TREADLE_DEVICE void ArriveInBlock(int rank) {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  // Arrives once this thread's cp.async copies so far have ended.
  TREADLE_DEVICE void ArriveAfterCopies() {
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
        : "memory");
  }

  TREADLE_DEVICE void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                     address()),
                 "r"(bytes)
                 : "memory");
  }

  // Phases count from 0. Only the parity is kept, so the barrier must not be
  // two phases ahead.
  TREADLE_DEVICE void Wait(uint32_t phase) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(address()),
        "r"(phase % 2)
        : "memory");
  }

  TREADLE_DEVICE bool HasEnded(uint32_t phase) {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred ended;\n"
        "mbarrier.test_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
        "selp.b32 %0, 1, 0, ended; }"
        : "=r"(ended)
        : "r"(address()), "r"(phase % 2)
        : "memory");
    return ended != 0;
  }

  TREADLE_DEVICE uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// The barriers of kStages buffers that are filled and emptied in turn. Each
// side numbers its uses from 0.
template <int kStages>
class Ring {
 public:
  static TREADLE_DEVICE uint32_t Stage(uint32_t use) { return use % kStages; }

  TREADLE_DEVICE void Init(int producers, int consumers) {
    TREADLE_UNROLLED (stage, kStages) {
      full_[stage].Init(producers);
      empty_[stage].Init(consumers);
    }
  }

  TREADLE_DEVICE Barrier& Full(uint32_t use) { return full_[Stage(use)]; }
  TREADLE_DEVICE Barrier& Empty(uint32_t use) { return empty_[Stage(use)]; }

  TREADLE_DEVICE void WaitUntilFull(uint32_t use) {
    Full(use).Wait(use / kStages);
  }
  TREADLE_DEVICE void WaitUntilEmpty(uint32_t use) {
    Empty(use).Wait(use / kStages + 1);
  }

 private:
  Barrier full_[kStages], empty_[kStages];
};

// A place in a ring whose length is known only at run time.
struct Cursor {
  // `count` divides `stages`.
  TREADLE_DEVICE void Advance(int stages, int count = 1) {
    stage += count;
    if (stage < stages) return;
    stage -= stages;
    ++phase;
  }

  int stage = 0;
  uint32_t phase = 0;
};

// Warpgroups take turns to start their products, so that one's exponentials
// run while the tensor cores serve another.
template <int kGroups>
class Turns {
 public:
  TREADLE_DEVICE explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) Pass();
  }

  TREADLE_DEVICE void Wait() const {
    if (kGroups == 1) return;
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(2 * kGroupThreads)
                 : "memory");
  }

  TREADLE_DEVICE void Pass() const {
    if (kGroups == 1) return;
    const int next = group_ == kGroups - 1 ? 0 : group_ + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * kGroupThreads)
                 : "memory");
  }

  // Takes the last turn that was passed, so that the block ends with no
  // barrier half full.
  TREADLE_DEVICE void Finish() const {
    if (group_ == 0) Wait();
  }

 private:
  int group_;
};

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_PIPELINE_CUH_
