// Adds up sums of which several blocks each have a part, in a fixed order and
// with no waiting: each stores its own, and the last to do so reads them all.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_PART_SUMS_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_PART_SUMS_CUH_

#include "backends/cuda/hopper/wgmma.cuh"

namespace treadle::cuda::hopper {

// What one warp shares with the same warp of the other parts.
struct PartSums {
  // Returns whether this warp is the last, whose `sums` are then the totals.
  template <typename... Each>
  TREADLE_DEVICE bool Total(Each&... sums) const {
    float4* own = OfLane(part);
    ((sums.StoreTo(own), own += sums.kCount / 4 * kWarp), ...);
    __syncwarp();
    int earlier = 0;
    if (Lane() == 0) {
      asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
                   : "=r"(earlier)
                   : "l"(counter)
                   : "memory");
    }
    if (Uniform(earlier) < parts - 1) return false;
    __syncwarp();
    // The first two parts may be added in either order.
    const int kept = part < 2 ? part : -1;
    if (kept < 0) ((sums = {}), ...);
#pragma unroll 1
    for (int other = 0; other < parts; ++other) {
      if (other == kept) continue;
      const float4* theirs = OfLane(other);
      ((sums.AddFrom(theirs), theirs += sums.kCount / 4 * kWarp), ...);
    }
    return true;
  }

  float* first;  // Of part 0.
  int64_t part_stride;
  int* counter;  // Starts at 0.
  int part, parts;

 private:
  TREADLE_DEVICE float4* OfLane(int index) const {
    return reinterpret_cast<float4*>(first + index * part_stride) + Lane();
  }
};

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_PART_SUMS_CUH_
