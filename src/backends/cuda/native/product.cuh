// The parts that the native products share.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_PRODUCT_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_PRODUCT_CUH_

#include <cstdint>

#include "backends/cuda/native/product_few_rows.h"
#include "backends/cuda/native/rows.cuh"
#include "ops/product.h"

namespace treadle::cuda {

inline constexpr int kWarpSlice = 4 * kPack;  // Elements of K in a warp's load.

// beta * c + bias, or -0, which adds nothing. The offsets are those of the
// batch.
TREADLE_DEVICE float Addend(const GemmProblem& p, int64_t c_at, int64_t row,
                            int64_t column) {
  const float bias = p.bias ? LoadFloat(p.bias, column * p.bias.step) : -0.0F;
  return p.c ? fmaf(p.beta,
                    LoadFloat(p.c,
                              c_at + row * p.c.row_stride + column * p.c.step),
                    bias)
             : bias;
}

TREADLE_DEVICE void FinishElement(const GemmProblem& p, int64_t c_at,
                                  int64_t out_at, int64_t row, int64_t column,
                                  float sum) {
  StoreFloat(p.out, out_at + row * p.out.row_stride + column * p.out.step,
             fmaf(p.alpha, sum, Addend(p, c_at, row, column)));
}

// Whether the factors have one 16-bit dtype and a dense inner axis, in aligned
// pieces of 16 bytes.
inline bool HasPackedFactors(const GemmProblem& p) {
  const Vector weight{p.b.data, p.b.dtype, p.b.row_stride};
  return p.a.dtype == p.b.dtype && p.a.dtype != kF32 &&
         Profile(p.k)
             .Add(p.a, {p.a.row_stride})
             .Add(weight, {p.b.step})
             .packed();
}

// For one product of such factors, which IsSmallProduct() accepts.
treadle_status RunSmallProduct(const Context& context,
                               const GemmProblem& problem);
bool IsSmallProduct(const GemmProblem& problem);

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_PRODUCT_CUH_
