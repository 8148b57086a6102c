// linear, gemm and their gradients. CANN would round a 16-bit product before it
// scales it or adds to it, so those products are formed in f32.
#include "backends/ascend/aclnn/product.h"

#include <algorithm>
#include <cstdint>

#include "backends/ascend/aclnn/arithmetic.h"
#include "backends/ascend/aclnn/provider.h"
#include "ops/product.h"

namespace treadle::ascend {
namespace {

constexpr int kMaxBatchRank = 4;

// As [batch..., rows, columns], with no batch axis for a single matrix.
Tensor ViewOf(const GemmProblem& p, const Matrices& matrices, int64_t rows,
              int64_t columns) {
  Tensor view(matrices.data, matrices.dtype, {rows, columns}, p.device);
  const int axes = p.batch.count > 1 ? p.batch.rank : 0;
  view.rank = axes + 2;
  std::copy_n(p.batch.extents, axes, view.shape);
  std::copy_n(matrices.strides, axes, view.strides);
  view.shape[axes] = rows;
  view.strides[axes] = matrices.row_stride;
  view.shape[axes + 1] = columns;
  view.strides[axes + 1] = matrices.step;
  return view;
}

// Shrinks a factor's broadcast batch axes to 1, so that CANN broadcasts it and
// no copy is made.
void KeepOneCopy(Tensor* a, Tensor* b) {
  for (int axis = 0; axis < a->rank - 2; ++axis) {
    if (b->strides[axis] == 0) {
      b->shape[axis] = 1;
    } else if (a->strides[axis] == 0) {
      a->shape[axis] = 1;
    }
  }
}

// Whether one Matmul or Addmm gives the result with a single rounding.
bool IsOneCall(const GemmProblem& p) {
  const bool bias_fits =
      !p.bias || (p.batch.count == 1 && p.bias.dtype == p.out.dtype);
  return p.k > 0 && p.alpha == 1 && !p.c && bias_fits;
}

void Multiply(Sequence& s, const GemmArgs& args) {
  const GemmProblem p = Lower(args);
  if (p.batch.count == 0 || p.m == 0 || p.n == 0) return;
  if (p.batch.rank > kMaxBatchRank) {
    return s.Refuse("more than 4 batch axes do not merge");
  }
  const Tensor out = ViewOf(p, p.out, p.m, p.n);
  if (p.k == 0 && !p.c && !p.bias) return s.Fill(s.Output(out, kF32), 0.0F);
  Tensor a = ViewOf(p, p.a, p.m, p.k);
  Tensor b = ViewOf(p, p.b, p.k, p.n);
  KeepOneCopy(&a, &b);
  const int8_t precision = p.allow_tf32 ? kAllowHf32 : kKeepPrecision;

  const DataType dtype = IsOneCall(p) ? SharedType({&a, &b, &out}) : kF32;
  a = Factor(s, a, dtype);
  b = Factor(s, b, dtype);
  if (IsOneCall(p)) {
    const Tensor result = s.Output(out, dtype);
    if (!p.bias) return s.Call(aclnn::kMatmul, a, b, result, precision);
    return s.Call(aclnn::kAddmm, s.Input(*args.bias, dtype), a, b, 1.0F, 1.0F,
                  result, precision);
  }
  Tensor result = s.TemporaryLike(out, kF32);
  if (p.k > 0) {
    s.Call(aclnn::kMatmul, a, b, result, precision);
    result = Scaled(s, result, p.alpha);
  } else {
    s.Fill(result, 0.0F);
  }
  if (p.c) {
    result = Plus(s, result, s.Input(ViewOf(p, p.c, p.m, p.n), kF32), p.beta);
  }
  if (p.bias) result = Plus(s, result, s.Input(*args.bias, kF32));
  s.Deliver(out, result);
}

// gradient = alpha * left * right, summed over the axes of the batch that the
// gradient's tensor was broadcast along.
void MultiplyAndSum(Sequence& s, const GemmBackwardArgs& a, const Tensor& left,
                    const Tensor& right, const treadle_tensor& gradient) {
  Tensor all(*a.grad_out);
  all.shape[all.rank - 2] = Extent(gradient, -2);
  all.shape[all.rank - 1] = Extent(gradient, -1);
  const bool sums = ElementCount(all) != ElementCount(gradient);
  all = sums ? s.TemporaryLike(all, kF32) : BroadcastTo(gradient, all);
  Multiply(s, {.a = &left,
               .b = &right,
               .out = &all,
               .alpha = sums ? 1 : a.alpha,
               .allow_tf32 = a.allow_tf32});
  if (sums) DeliverSum(s, gradient, all, static_cast<float>(a.alpha));
}

struct Product : AclnnProvider<Product> {
  static void Describe(Sequence& s, const GemmArgs& a) { Multiply(s, a); }

  static void Describe(Sequence& s, const LinearArgs& a) {
    DescribeLinear(s, a);
  }

  static void Describe(Sequence& s, const LinearBackwardArgs& a) {
    if (a.grad_x != nullptr) {
      const Tensor weight = Transposed(*a.weight);
      Describe(s, LinearArgs{.x = a.grad_out,
                             .weight = &weight,
                             .out = a.grad_x,
                             .allow_tf32 = a.allow_tf32});
    }
    if (a.grad_weight != nullptr) {
      const Tensor grad_out = AllRows(s, *a.grad_out);
      const Tensor x = AllRows(s, *a.x);
      Multiply(s, {.a = &grad_out,
                   .b = &x,
                   .out = a.grad_weight,
                   .trans_a = 1,
                   .allow_tf32 = a.allow_tf32});
    }
    if (a.grad_bias != nullptr) DeliverSum(s, *a.grad_bias, *a.grad_out);
  }

  static void Describe(Sequence& s, const GemmBackwardArgs& a) {
    const Tensor grad(*a.grad_out);
    const Tensor left = a.trans_a != 0 ? Transposed(*a.a) : Tensor(*a.a);
    const Tensor right = a.trans_b != 0 ? Transposed(*a.b) : Tensor(*a.b);
    if (a.grad_a != nullptr && a.trans_a != 0) {
      MultiplyAndSum(s, a, right, Transposed(grad), *a.grad_a);
    } else if (a.grad_a != nullptr) {
      MultiplyAndSum(s, a, grad, Transposed(right), *a.grad_a);
    }
    if (a.grad_b != nullptr && a.trans_b != 0) {
      MultiplyAndSum(s, a, Transposed(grad), left, *a.grad_b);
    } else if (a.grad_b != nullptr) {
      MultiplyAndSum(s, a, Transposed(left), grad, *a.grad_b);
    }
    if (a.grad_c != nullptr) {
      DeliverSum(s, *a.grad_c, grad, static_cast<float>(a.beta));
    }
    if (a.grad_bias != nullptr) DeliverSum(s, *a.grad_bias, grad);
  }
};

const Registration<
    Product, OpList<LinearArgs, GemmArgs, LinearBackwardArgs, GemmBackwardArgs>>
    kProduct;

}  // namespace

Tensor Factor(Sequence& s, const Tensor& matrices, DataType dtype) {
  return !IsDense(matrices) && IsDense(Transposed(matrices))
             ? Transposed(s.Input(Transposed(matrices), dtype))
             : s.Input(matrices, dtype);
}

Tensor AllRows(Sequence& s, const treadle_tensor& tensor) {
  if (tensor.rank <= 2) return AtLeastMatrix(tensor);
  int64_t rows = 1;
  for (int axis = 0; axis < tensor.rank - 1; ++axis) rows *= tensor.shape[axis];
  return Reshape(s.Input(tensor, TypeOf(tensor)), {rows, Extent(tensor, -1)});
}

void DescribeLinear(Sequence& s, const LinearArgs& a) {
  const Tensor x = AtLeastMatrix(*a.x);
  const Tensor out = AtLeastMatrix(*a.out);
  Multiply(s, {.a = &x,
               .b = a.weight,
               .bias = a.bias,
               .out = &out,
               .trans_b = 1,
               .allow_tf32 = a.allow_tf32});
}

}  // namespace treadle::ascend
