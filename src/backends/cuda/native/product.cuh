// The parts that the native products share.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_PRODUCT_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_PRODUCT_CUH_

#include <cstdint>

#include "backends/cuda/native/teams.cuh"

namespace treadle::cuda {

// Stores alpha * sum + beta * c + bias. The offsets are those of the batch.
TREADLE_DEVICE void FinishElement(const GemmProblem& p, int64_t c_at, int64_t out_at, int64_t row, int64_t column, float sum) {
  sum *= p.alpha;
  if (p.c) sum = fmaf(p.beta, LoadFloat(p.c, c_at + row * p.c.row_stride + column * p.c.step), sum);
  if (p.bias) sum += LoadFloat(p.bias, column * p.bias.step);
  StoreFloat(p.out, out_at + row * p.out.row_stride + column * p.out.step, sum);
}

// Null, or why RunFewRows cannot serve this product.
const char* WhyNotFewRows(const GemmProblem& problem);
treadle_status RunFewRows(const Context& context, const GemmProblem& problem);

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_PRODUCT_CUH_
