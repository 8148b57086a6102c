#include "backends/ascend/aclnn/arithmetic.h"

#include <cstdint>
#include <vector>

namespace treadle::ascend {

Tensor Times(Sequence& s, const Tensor& a, const Tensor& b) {
  const Tensor product = s.TemporaryLike(a, TypeOf(a));
  s.Call(aclnn::kMul, a, b, product);
  return product;
}

Tensor Plus(Sequence& s, const Tensor& a, const Tensor& b, float factor) {
  const Tensor sum = s.TemporaryLike(a, TypeOf(a));
  s.Call(aclnn::kAdd, a, b, factor, sum);
  return sum;
}

Tensor Scaled(Sequence& s, const Tensor& a, float factor) {
  if (factor == 1) return a;
  const Tensor product = s.TemporaryLike(a, TypeOf(a));
  s.Call(aclnn::kMuls, a, factor, product);
  return product;
}

void DeliverSum(Sequence& s, const treadle_tensor& output,
                const treadle_tensor& values, float factor) {
  if (ElementCount(values) == 0) return s.Fill(s.Output(output, kF32), 0.0F);
  Tensor kept(values);
  std::vector<int64_t> axes;
  for (int axis = 0; axis < values.rank; ++axis) {
    const int own = axis - (values.rank - output.rank);
    if (values.shape[axis] > 1 && (own < 0 || output.shape[own] == 1)) {
      axes.push_back(axis);
      kept.shape[axis] = 1;
    }
  }
  Tensor sum = s.TemporaryLike(kept, kF32);
  if (axes.empty()) {
    s.Copy(sum, values);
  } else {
    s.Call(aclnn::kReduceSum, s.Input(values, kF32), axes, /*keep axes*/ true,
           kAclFloat32, sum);
  }
  s.Deliver(output, ReshapeLike(Scaled(s, sum, factor), output));
}

}  // namespace treadle::ascend
