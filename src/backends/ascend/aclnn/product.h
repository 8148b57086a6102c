// What the plain, the grouped and the quantised products share.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_PRODUCT_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_PRODUCT_H_

#include <cstdint>

#include "backends/ascend/aclnn/sequence.h"

struct treadle_linear_args;

namespace treadle::ascend {

// How a plain product treats f32 factors.
inline constexpr int8_t kKeepPrecision = 0;
inline constexpr int8_t kAllowHf32 = 1;

// The longest last axis of a factor in a grouped or a quantised product.
inline constexpr int64_t kLongestInnerAxis = 65535;

// The dtype of the bias that those products take with factors of `dtype`.
constexpr DataType BiasTypeFor(DataType dtype) {
  return dtype == DataType::kBFloat16 ? kF32 : dtype;
}

inline Tensor Transposed(const treadle_tensor& tensor) {
  return Tensor(tensor).Transpose(tensor.rank - 2, tensor.rank - 1);
}

// Dense matrices, or the transpose of such, which CANN multiplies as it lies.
Tensor Factor(Sequence& s, const Tensor& matrices, DataType dtype);

// A tensor of any rank as one matrix.
Tensor AllRows(Sequence& s, const treadle_tensor& tensor);

void DescribeLinear(Sequence& s, const treadle_linear_args& a);

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_PRODUCT_H_
