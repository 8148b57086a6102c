// Conversions from and to float8 E4M3.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_FLOAT8_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_FLOAT8_CUH_

#include <cuda_fp8.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "backends/cuda/native/access.cuh"

namespace treadle::cuda {

inline constexpr DataType kFloat8 = DataType::kFloat8E4M3FN;

// The largest magnitude, and at least `most`. A NaN does not count.
TREADLE_DEVICE float Amax(const Floats& y, int first = 0, int count = kPack,
                          float most = 0) {
  TREADLE_UNROLLED (j, count) most = fmaxf(most, fabsf(y[first + j]));
  return most;
}

// The two values in the low or the high half of a word, as f16, which is exact.
TREADLE_DEVICE uint32_t Float8PairToF16(uint32_t word, bool high) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[high]));
#else
  // Moved to f16's places, the bits give the value over 256, subnormals too.
  // Only NaN's carry into the exponent's top bit, which makes them f16's NaN.
  const uint32_t spread = __byte_perm(word, 0, high ? 0x3424 : 0x1404);
  const uint32_t magnitude = spread >> 1 & 0x3f803f80U;
  const uint32_t is_nan = (magnitude + 0x00800080U) & 0x40004000U;
  asm("mul.f16x2 %0, %1, %2;"
      : "=r"(pair)
      : "r"(magnitude | is_nan | (spread & 0x80008000U)), "r"(0x5c005c00U));
#endif
  return pair;
}

TREADLE_DEVICE uint4 Float8PackToF16(uint2 pack) {
  return {Float8PairToF16(pack.x, false), Float8PairToF16(pack.x, true),
          Float8PairToF16(pack.y, false), Float8PairToF16(pack.y, true)};
}

// Rounds to nearest even and saturates, with no instruction for it. The
// toolkit's own way goes through double, and is many times as long.
TREADLE_HOST_DEVICE inline uint32_t RoundToFloat8(float x) {
  constexpr int kDroppedBits = 20;
  constexpr uint32_t kExponent = 0x7f800000, kLeastNormal = 0x3c800000;
  if (x != x) return 0x7f;
  const float magnitude = fminf(fabsf(x), 448);
  const uint32_t power =
      std::max(std::bit_cast<uint32_t>(magnitude) & kExponent, +kLeastNormal);
  // The last place of this sum is float8's.
  const float sum =
      magnitude + std::bit_cast<float>(power + (kDroppedBits << 23));
  return (std::bit_cast<uint32_t>(x) >> 24 & 0x80) |
         (((power - kLeastNormal) >> kDroppedBits) +
          (std::bit_cast<uint32_t>(sum) & 0xff));
}

TREADLE_DEVICE uint32_t Float8Pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
#else
  return RoundToFloat8(low) | RoundToFloat8(high) << 8;
#endif
}

// Rounds to nearest, saturates, and stores a pack in the layout of A.
template <typename A, typename I>
TREADLE_DEVICE void WriteFloat8(const Vector& row, I pack, I width,
                                const Floats& x) {
  uint32_t pairs[kPack / 2];
  TREADLE_UNROLLED (j, kPack / 2) pairs[j] = Float8Pair(x[2 * j], x[2 * j + 1]);
  if constexpr (A::kPacked) {
    if (pack * kPack < width) {
      static_cast<uint2*>(row.data)[pack] = {pairs[0] | pairs[1] << 16,
                                             pairs[2] | pairs[3] << 16};
    }
  } else {
    uint32_t bytes[kPack];
    TREADLE_UNROLLED (j, kPack) bytes[j] = pairs[j / 2] >> j % 2 * 8;
    A::template Scatter<uint8_t>(row, pack, width, bytes);
  }
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_FLOAT8_CUH_
