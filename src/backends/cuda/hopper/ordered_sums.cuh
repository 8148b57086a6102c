// How a block adds its terms to OrderedSums, and waits for its turn to.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_ORDERED_SUMS_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_ORDERED_SUMS_CUH_

#include "backends/cuda/hopper/copy.cuh"
#include "backends/cuda/hopper/ordered_sums.h"
#include "backends/cuda/native/counters.cuh"

namespace treadle::cuda::hopper {

// A warpgroup's 64 rows of one panel, on their way through shared memory.
struct alignas(1024) SumsPanel {
  TREADLE_DEVICE void Store(const Sums<kPanelColumns>& sums, int warp,
                            int first_token) {
    TREADLE_UNROLLED (i, sums.kCount / 2)
      PairOf(i, warp, first_token) = {sums[2 * i], sums[2 * i + 1]};
  }

  TREADLE_DEVICE void AddTo(Sums<kPanelColumns>& sums, int warp,
                            int first_token) {
    TREADLE_UNROLLED (i, sums.kCount / 2) {
      const float2 pair = PairOf(i, warp, first_token);
      sums[2 * i] += pair.x;
      sums[2 * i + 1] += pair.y;
    }
  }

  // Starts to read `rows` rows of the sums. It is one arrival at the barrier.
  TREADLE_DEVICE void StartLoad(const float* sums, int rows, Barrier& barrier) {
    if (rows <= 0) return barrier.Arrive();
    barrier.ArriveExpecting(BytesOf(rows));
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1], %2, [%3];" ::"r"(SharedAddress(this)),
        "l"(sums), "r"(BytesOf(rows)), "r"(barrier.address())
        : "memory");
  }

  // Adds its first `rows` rows to the sums, or sets them if it is the first
  // term, and waits until that is done.
  TREADLE_DEVICE void Send(float* sums, int rows, bool is_first) const {
    if (rows <= 0) return;
    const int bytes = BytesOf(rows);
    if (is_first) {
      asm volatile(
          "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(
              sums),
          "r"(SharedAddress(this)), "r"(bytes)
          : "memory");
    } else {
      asm volatile(
          "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], "
          "[%1], %2;" ::"l"(sums),
          "r"(SharedAddress(this)), "r"(bytes)
          : "memory");
    }
    CommitStores();
    WaitUntilStoresHaveEnded();
  }

  float values[kGroupRows][kPanelColumns];

 private:
  static TREADLE_DEVICE int BytesOf(int rows) {
    return min(rows, kGroupRows) * kPanelColumns * sizeof(float);
  }

  // Where this thread has entries 2 i and 2 i + 1 of its sums.
  TREADLE_DEVICE float2& PairOf(int i, int warp, int first_token) {
    const int row = warp * kWarpRows + FirstRowOfLane();
    const int column =
        OrderedSums::PlaceOf(first_token + row, i / 2) + FirstColumnOfLane();
    return *reinterpret_cast<float2*>(&values[row + i % 2 * 8][column]);
  }
};

// Drops a warpgroup's rows from L2 after their last use, which spares writing
// them back.
TREADLE_DEVICE void DiscardSums(const float* panel, int first_token, int end,
                                int warp) {
  const int row = warp * kWarpRows + Lane() / 2;
  if (first_token + row >= end) return;
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(
                   panel + (row * kPanelColumns + Lane() % 2 * 32))
               : "memory");
}

TREADLE_DEVICE void FenceGlobalCopies() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Tells other blocks how many terms this thread has added.
TREADLE_DEVICE void Publish(int* counter, int count) {
  asm volatile("red.release.gpu.global.max.s32 [%0], %1;" ::"l"(counter),
               "r"(count)
               : "memory");
}

// Publishing takes most of a step's time, so the threads that add leave their
// counts here for another. A count that is overwritten is lost, so they publish
// an item's last themselves.
template <int kSlots>
class Outbox {
 public:
  TREADLE_DEVICE void Init() {
    TREADLE_UNROLLED (slot, kSlots) slots_[slot] = 0;
  }

  TREADLE_DEVICE void Leave(int slot, int counter_index, int count) {
    __threadfence_block();
    atomicExch(&slots_[slot], Slot{static_cast<uint32_t>(count)} << 32 |
                                  static_cast<uint32_t>(counter_index));
  }

  TREADLE_DEVICE void PublishOrPause(int* counters) {
    Slot taken[kSlots], any = 0;
    TREADLE_UNROLLED (slot, kSlots) {
      taken[slot] = atomicExch(&slots_[slot], 0);
      any |= taken[slot];
    }
    if (any == 0) return __nanosleep(100);
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    for (const Slot slot : taken) {
      if (slot == 0) continue;
      atomicMax(counters + static_cast<uint32_t>(slot),
                static_cast<int>(slot >> 32));
    }
  }

 private:
  using Slot = AtomicUint64;

  Slot slots_[kSlots];
};

// What a thread has seen of a published count.
class Progress {
 public:
  TREADLE_DEVICE void WaitFor(const int* counter, int count) {
    if (seen_ >= count) return;
    seen_ = AwaitCounter(counter, count);
    FenceGlobalCopies();
  }

 private:
  int seen_ = 0;
};

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_ORDERED_SUMS_CUH_
