// linear_fp8, lowered.
#ifndef TREADLE_OPS_FP8_PRODUCT_H_
#define TREADLE_OPS_FP8_PRODUCT_H_

#include <cstdint>

#include "ops/float8.h"
#include "ops/op_list.h"
#include "treadle/ops/fp8_product.h"

namespace treadle {

// out [m, n] = x [m, k] * transpose(weight [n, k]) + bias [n] + addend [m, n].
struct Fp8ProductProblem {
  Device device;
  int64_t m = 0, n = 0, k = 0;
  ScaledMatrix x, weight;
  Vector bias;
  Operand addend, out;
};

inline Fp8ProductProblem Lower(const LinearFp8Args& a) {
  const int64_t n = a.weight->shape[0];
  return {.device = DeviceOf(*a.out),
          .m = a.x->shape[0],
          .n = n,
          .k = a.x->shape[1],
          .x = ScaledMatrixOf(a.x, a.x_scale),
          .weight = ScaledMatrixOf(a.weight, a.weight_scale),
          .bias = VectorOf(a.bias),
          .addend = MatrixOf(a.addend),
          .out = MatrixOf(a.out)};
}

using Fp8ProductOps = OpList<LinearFp8Args>;

}  // namespace treadle

#endif  // TREADLE_OPS_FP8_PRODUCT_H_
