// The gradients of linear and gemm, as further products.
#include <cstdint>

#include "backends/common/composite/sequence.h"
#include "ops/product.h"

namespace treadle {
namespace {

Tensor Transposed(const Tensor& matrices, bool transpose = true) {
  return transpose ? matrices.Transpose(matrices.rank - 2, matrices.rank - 1)
                   : matrices;
}

// out = alpha * left * right, summed over the batch axes where out has one
// entry. All three have one rank, and on those axes both factors are whole.
struct SummedProduct {
  Tensor left, right, out;
  double alpha;
  int64_t allow_tf32;

  bool Sums(int axis) const {
    return out.shape[axis] == 1 && left.shape[axis] != 1;
  }

  // A summed axis that continues the inner one just makes that one longer.
  void FoldIntoInnerAxis() {
    const int rank = out.rank;
    int64_t& inner = left.shape[rank - 1];
    for (int axis = rank - 3; axis >= 0; --axis) {
      if (!Sums(axis)) continue;
      if (inner == 1) {
        left.strides[rank - 1] = left.strides[axis];
        right.strides[rank - 2] = right.strides[axis];
      } else if (inner != 0 && left.shape[axis] != 0 &&
                 (left.strides[axis] != inner * left.strides[rank - 1] ||
                  right.strides[axis] != inner * right.strides[rank - 2])) {
        continue;
      }
      inner *= left.shape[axis];
      right.shape[rank - 2] = inner;
      left.shape[axis] = right.shape[axis] = 1;
    }
  }

  treadle_status Run(Sequence& sequence) {
    FoldIntoInnerAxis();
    int64_t terms = 1;
    for (int axis = 0; axis < out.rank - 2; ++axis)
      terms *= Sums(axis) ? left.shape[axis] : 1;
    const bool needs_f32_total = terms > 1 && TypeOf(out) != DataType::kFloat32;
    const Tensor total =
        needs_f32_total ? sequence.TakeLike(out, DataType::kFloat32) : out;
    for (int64_t term = 0; term < terms; ++term) {
      Tensor a = left;
      Tensor b = right;
      int64_t rest = term;
      for (int axis = 0; axis < out.rank - 2; ++axis) {
        if (!Sums(axis)) continue;
        a = a.Slice(axis, rest % left.shape[axis], 1);
        b = b.Slice(axis, rest % left.shape[axis], 1);
        rest /= left.shape[axis];
      }
      TREADLE_RETURN_IF_ERROR(
          sequence.RunGradient(GemmArgs{.a = &a,
                                        .b = &b,
                                        .c = term > 0 ? &total : nullptr,
                                        .out = &total,
                                        .alpha = alpha,
                                        .beta = term > 0 ? 1.0 : 0.0,
                                        .allow_tf32 = allow_tf32}));
    }
    return needs_f32_total ? sequence.Do(ScaledSum{.x = total, .out = out})
                           : TREADLE_OK;
  }
};

treadle_status GemmBackwardSteps(Sequence& sequence,
                                 const GemmBackwardArgs& args) {
  const Tensor grad(*args.grad_out);
  const auto matrices = [&](const treadle_tensor* tensor, int64_t transpose) {
    return Transposed(WithRank(*tensor, grad.rank), transpose != 0);
  };
  if (args.grad_a != nullptr) {
    SummedProduct product{grad, Transposed(matrices(args.b, args.trans_b)),
                          matrices(args.grad_a, args.trans_a), args.alpha,
                          args.allow_tf32};
    TREADLE_RETURN_IF_ERROR(product.Run(sequence));
  }
  if (args.grad_b != nullptr) {
    SummedProduct product{Transposed(matrices(args.a, args.trans_a)), grad,
                          matrices(args.grad_b, args.trans_b), args.alpha,
                          args.allow_tf32};
    TREADLE_RETURN_IF_ERROR(product.Run(sequence));
  }
  if (args.grad_c != nullptr) {
    TREADLE_RETURN_IF_ERROR(
        sequence.Do(ScaledSum{.x = grad,
                              .out = WithRank(*args.grad_c, grad.rank),
                              .factor = static_cast<float>(args.beta)}));
  }
  if (args.grad_bias == nullptr) return TREADLE_OK;
  return sequence.Do(
      ScaledSum{.x = grad, .out = WithRank(*args.grad_bias, grad.rank)});
}

treadle_status LinearBackwardSteps(Sequence& sequence,
                                   const LinearBackwardArgs& args) {
  const Tensor grad_out = AtLeastMatrix(*args.grad_out);
  const Tensor x = AtLeastMatrix(*args.x);
  const Tensor grad_x =
      args.grad_x != nullptr ? AtLeastMatrix(*args.grad_x) : Tensor();
  return GemmBackwardSteps(
      sequence, {.grad_out = &grad_out,
                 .a = &x,
                 .b = args.weight,
                 .grad_a = args.grad_x != nullptr ? &grad_x : nullptr,
                 .grad_b = args.grad_weight,
                 .grad_bias = args.grad_bias,
                 .trans_b = 1,
                 .allow_tf32 = args.allow_tf32});
}

const CompositeRegistration<GemmBackwardArgs, GemmBackwardSteps> kGemmBackward;
const CompositeRegistration<LinearBackwardArgs, LinearBackwardSteps>
    kLinearBackward;

}  // namespace
}  // namespace treadle
