// Copies rows to shared memory asynchronously, several rows before their use.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_STAGING_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_STAGING_CUH_

#include <cstdint>

#include "backends/cuda/native/teams.cuh"

namespace treadle::cuda {

inline constexpr int kMostStages = 4;

TREADLE_DEVICE void CopyWordAsync(void* to, const void* from) {
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SharedAddress(to)),
      "l"(from)
      : "memory");
}

// Reads `bytes` of an aligned 16, and fills the rest with zeros.
TREADLE_DEVICE void CopyAsync(uint4* to, const void* from, int bytes = 16) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
      "l"(from), "r"(bytes)
      : "memory");
}

TREADLE_DEVICE void EndStage() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for the oldest of this thread's `stages` stages.
TREADLE_DEVICE void AwaitStage(int stages) {
  if (stages == 4) {
    asm volatile("cp.async.wait_group 3;" ::: "memory");
  } else if (stages == 3) {
    asm volatile("cp.async.wait_group 2;" ::: "memory");
  } else if (stages == 2) {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
  } else {
    asm volatile("cp.async.wait_group 0;" ::: "memory");
  }
}

// A team's copy of a row of 16-bit values: kHeld pieces of 16 bytes a member.
// With packed rows, each member reads only what it copied. An unaligned row
// keeps its misalignment, so it needs room for 7 more columns, and a barrier.
template <typename A, int kHeld>
struct StagedRow {
  static TREADLE_DEVICE void Copy(uint4* image, const Vector& row, int width) {
    const char* first = static_cast<const char*>(row.data) - Misalignment(row);
    const int bytes = 2 * width + Misalignment(row);
    TREADLE_UNROLLED (k, kHeld) {
      const int offset = 16 * OwnPack<A>(k);
      if (offset < bytes)
        CopyAsync(image + threadIdx.x + k * blockDim.x, first + offset,
                  A::kPacked ? 16 : min(bytes - offset, 16));
    }
  }

  static TREADLE_DEVICE typename A::Raw Load(uint4* image, const Vector& row,
                                             int k, int width) {
    if constexpr (A::kPacked) {
      return A::Load({image + threadIdx.x + k * blockDim.x}, 0,
                     width - OwnPack<A>(k) * kPack);
    } else {
      return A::Load({reinterpret_cast<char*>(image) + Misalignment(row)},
                     OwnPack<A>(k), width);
    }
  }

 private:
  static TREADLE_DEVICE int Misalignment(const Vector& row) {
    return A::kPacked
               ? 0
               : static_cast<int>(reinterpret_cast<uintptr_t>(row.data) % 16);
  }
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_STAGING_CUH_
