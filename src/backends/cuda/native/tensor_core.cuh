// Small matrix products whose operands come straight from global memory.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_TENSOR_CORE_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_TENSOR_CORE_CUH_

#include <cstdint>

#include "backends/cuda/native/access.cuh"

namespace treadle::cuda {

// For what is read once, and so should push nothing out of L1.
TREADLE_DEVICE uint4 LoadOnce(const uint16_t* address) {
  uint4 quad;
  asm volatile(
      "ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(quad.x), "=r"(quad.y), "=r"(quad.z), "=r"(quad.w)
      : "l"(address));
  return quad;
}

// The same, or zeros. Under an `if`, the compiler would work out the address
// again for each load.
TREADLE_DEVICE uint4 LoadOnceIf(bool condition, const uint16_t* address) {
  uint4 quad = {};
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted "
      "ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(quad.x), "+r"(quad.y), "+r"(quad.z), "+r"(quad.w)
      : "l"(address), "r"(static_cast<int>(condition)));
  return quad;
}

// sums[16][8] += a[16][16] * b[16][8]. Lane 4 g + c holds four inner elements
// of a's rows g (upper) and g + 8 (lower), and the same four of b's column g.
// It gets columns 2 c and 2 c + 1 of those two rows.
template <DataType kDtype>
TREADLE_DEVICE void MultiplyAdd16(uint2 upper, uint2 lower, uint2 b,
                                  float (&sums)[4]) {
#define TREADLE_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x),    \
        "r"(b.y))
  if constexpr (kDtype == kBF16) {
    TREADLE_MMA("bf16");
  } else {
    TREADLE_MMA("f16");
  }
#undef TREADLE_MMA
}

// The same over an inner axis of 32, with one pack in each lane.
template <DataType kDtype>
TREADLE_DEVICE void MultiplyAdd32(uint4 upper, uint4 lower, uint4 b,
                                  float (&sums)[4]) {
  MultiplyAdd16<kDtype>({upper.x, upper.y}, {lower.x, lower.y}, {b.x, b.y},
                        sums);
  MultiplyAdd16<kDtype>({upper.z, upper.w}, {lower.z, lower.w}, {b.z, b.w},
                        sums);
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_TENSOR_CORE_CUH_
