// linear and gemm, lowered to one problem.
#ifndef TREADLE_OPS_PRODUCT_H_
#define TREADLE_OPS_PRODUCT_H_

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/rows.h"
#include "ops/op_list.h"
#include "treadle/ops/product.h"

namespace treadle {

// A matrix for each entry of a batch. `step` is the stride between columns and
// `strides` are the batch's. The stride of an axis of one entry is arbitrary.
struct Matrices : Operand {
  int64_t row_stride = 0;
};

// out [m, n] = alpha * a [m, k] * b [k, n] + beta * c [m, n] + bias [n], for
// each entry of the batch. k may be 0, and a and b then have no data.
struct GemmProblem {
  Device device;
  RowShape batch;
  int64_t m = 0, n = 0, k = 0;
  Matrices a, b, out;
  Matrices c;  // Absent if beta is 0. It may be `out`, or have zero strides.
  Vector bias;
  float alpha = 1;
  float beta = 0;
  bool allow_tf32 = false;
};

// A view with the rank of `like`, whose new axes and axes of one entry have
// stride 0.
inline Tensor BroadcastTo(const treadle_tensor& tensor,
                          const treadle_tensor& like) {
  Tensor view(tensor);
  view.rank = like.rank;
  for (int axis = 0; axis < like.rank; ++axis) {
    const int own = axis - (like.rank - tensor.rank);
    view.shape[axis] = like.shape[axis];
    view.strides[axis] =
        own >= 0 && tensor.shape[own] != 1 ? tensor.strides[own] : 0;
  }
  return view;
}

// A vector as a matrix of one row; any other tensor as it is.
inline Tensor AtLeastMatrix(const treadle_tensor& tensor) {
  Tensor view(tensor);
  if (tensor.rank == 1) {
    view.rank = 2;
    view.shape[1] = tensor.shape[0];
    view.strides[1] = tensor.strides[0];
    view.shape[0] = 1;
  }
  return view;
}

namespace product_internal {

// Turns batch axes into rows while b is shared and the others are evenly
// spaced.
inline void FoldBatchIntoRows(GemmProblem& p) {
  while (p.batch.count > 1) {
    const int axis = p.batch.rank - 1;
    const auto follows = [&](const Matrices& x) {
      return !x || p.m == 1 || x.strides[axis] == p.m * x.row_stride;
    };
    if (p.b.strides[axis] != 0 || !follows(p.a) || !follows(p.c) ||
        !follows(p.out)) {
      return;
    }
    for (Matrices* x : {&p.a, &p.c, &p.out}) {
      if (p.m == 1) x->row_stride = x->strides[axis];
      x->strides[axis] = 0;
    }
    p.m *= p.batch.extents[axis];
    p.batch.count /= p.batch.extents[axis];
    p.batch.extents[axis] = 1;
    p.batch.rank = std::max(axis, 1);
  }
}

inline void SetMatrixStrides(const treadle_tensor& tensor, bool transposed,
                             Matrices* matrices) {
  matrices->row_stride = Stride(tensor, transposed ? -1 : -2);
  matrices->step = Stride(tensor, transposed ? -2 : -1);
}

}  // namespace product_internal

inline GemmProblem Lower(const GemmArgs& args) {
  using product_internal::SetMatrixStrides;
  const treadle_tensor& out = *args.out;
  const bool reads_c = args.c != nullptr && args.beta != 0;
  const Tensor a = BroadcastTo(*args.a, out);
  const Tensor b = BroadcastTo(*args.b, out);
  const Tensor c = reads_c ? BroadcastTo(*args.c, out) : Tensor();
  GemmProblem p;
  p.device = DeviceOf(out);
  BindRows(
      out, out.rank - 2,
      {{&a, &p.a}, {&b, &p.b}, {reads_c ? &c : nullptr, &p.c}, {&out, &p.out}},
      &p.batch);
  p.m = Extent(out, -2);
  p.n = Extent(out, -1);
  p.k = Extent(*args.a, args.trans_a != 0 ? -2 : -1);
  SetMatrixStrides(a, args.trans_a != 0, &p.a);
  SetMatrixStrides(b, args.trans_b != 0, &p.b);
  SetMatrixStrides(out, false, &p.out);
  if (reads_c) SetMatrixStrides(c, false, &p.c);
  p.bias = VectorOf(args.bias);
  p.alpha = static_cast<float>(args.alpha);
  p.beta = reads_c ? static_cast<float>(args.beta) : 0.0F;
  p.allow_tf32 = args.allow_tf32 != 0;
  product_internal::FoldBatchIntoRows(p);
  return p;
}

inline GemmProblem Lower(const LinearArgs& args) {
  const Tensor x = AtLeastMatrix(*args.x);
  const Tensor out = AtLeastMatrix(*args.out);
  return Lower(GemmArgs{.a = &x,
                        .b = args.weight,
                        .bias = args.bias,
                        .out = &out,
                        .trans_b = 1,
                        .allow_tf32 = args.allow_tf32});
}

// Where the result's rows are not dense its columns may be, and this is then
// the problem of the transposed result.
inline GemmProblem WithDenseResultRows(GemmProblem p) {
  if (p.out.step == 1 || p.n <= 1 || p.bias) return p;
  std::swap(p.m, p.n);
  std::swap(p.a, p.b);
  for (Matrices* x : {&p.a, &p.b, &p.c, &p.out})
    std::swap(x->row_stride, x->step);
  return p;
}

using GemmOps = OpList<LinearArgs, GemmArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_PRODUCT_H_
