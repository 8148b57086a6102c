// Writes a warp's staged rows in float8 too.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_STAGED_FLOAT8_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_STAGED_FLOAT8_CUH_

#include <cstdint>

#include "backends/cuda/hopper/wgmma.cuh"
#include "backends/cuda/native/fp8_rows.cuh"

namespace treadle::cuda::hopper {

// The larger magnitudes of two pairs, with any sign. A NaN does not count.
template <DataType kDtype>
TREADLE_DEVICE uint32_t LargerOfPairs(uint32_t a, uint32_t b) {
  if constexpr (kDtype == kBF16) {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// `staged` is the address of two panels. The first `count` rows go to `row` on,
// as its scale block `block`. Eight lanes take a row, each with one unit of
// both panels.
template <DataType kDtype>
TREADLE_DEVICE void StoreFloat8Rows(uint32_t staged, const ScaledMatrix& to,
                                    int64_t row, int block, int count) {
  using A = Access<kDtype, Layout::kPacks>;
  constexpr int kLanes = kPanelColumns / kPack, kAtOnce = kWarp / kLanes;
  constexpr int kSteps = kWarpRows / kAtOnce;
  const int lane = Lane() % kLanes, first = Lane() / kLanes;
  typename A::Raw units[kSteps][2];
  float amax[kSteps];
  TREADLE_UNROLLED (step, kSteps) {
    const int own = step * kAtOnce + first;
    uint32_t larger = 0;
    TREADLE_UNROLLED (panel, 2) {
      uint32_t* const w = units[step][panel].word;
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "r"(staged + (panel * kWarpRows + own) * kRowBytes +
                         (lane ^ own % kLanes) * 16)
                   : "memory");
      TREADLE_UNROLLED (j, 4) larger = LargerOfPairs<kDtype>(larger, w[j]);
    }
    amax[step] = fmaxf(fabsf(WidenHalf(larger, false, kDtype)),
                       fabsf(WidenHalf(larger, true, kDtype)));
  }
  // The divisions are costly, so each lane does those of one step.
  const float scale = ScaleOfBlock(ReduceOneEach<Max, kLanes>(amax));
  const float gain = 1 / scale;
  if (const int own = lane * kAtOnce + first; lane < kSteps && own < count)
    FloatAt(to.scales, row + own, block) = scale;
  uint8_t* at =
      ByteAt(to.values, row + first, 0) + block * kScaleBlock + lane * kPack;
  TREADLE_UNROLLED (step, kSteps) {
    const float of_row = __shfl_sync(kAllLanes, gain, step, kLanes);
    if (step * kAtOnce + first < count) {
      TREADLE_UNROLLED (panel, 2) {
        StoreNeighbours<A>(to.values, at + panel * kPanelColumns,
                           A::Widen(units[step][panel], to.values), of_row);
      }
    }
    at += kAtOnce * to.values.strides[0];
  }
}

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_STAGED_FLOAT8_CUH_
