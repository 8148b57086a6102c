// Causal softmax and its gradient, lowered to rows.
#ifndef TREADLE_OPS_SOFTMAX_H_
#define TREADLE_OPS_SOFTMAX_H_

#include <cstdint>
#include <initializer_list>

#include "core/rows.h"
#include "ops/op_list.h"
#include "treadle/ops/softmax.h"

namespace treadle {

struct CausalRows {
  Device device;
  RowShape rows;
  int64_t width = 0;
  int64_t queries = 0;  // The rows of one matrix.
  float scale = 1;

  // How many leading columns of a row take part; at least 1.
  TREADLE_HOST_DEVICE int64_t Visible(int64_t row) const {
    return row % queries + width - queries + 1;
  }
};

struct SoftmaxProblem : CausalRows {
  Operand x, out;
};

// grad_x = scale * out * (grad_out - sum(grad_out * out)).
struct SoftmaxBackwardProblem : CausalRows {
  Operand grad_out, out, grad_x;
};

namespace softmax_internal {

inline void Bind(const treadle_tensor& like, double scale,
                 std::initializer_list<Binding> bindings, CausalRows* p) {
  p->device = DeviceOf(like);
  BindRows(like, like.rank - 1, bindings, &p->rows);
  p->width = Extent(like, -1);
  p->queries = Extent(like, -2);
  p->scale = static_cast<float>(scale);
}

}  // namespace softmax_internal

inline SoftmaxProblem Lower(const CausalSoftmaxArgs& a) {
  SoftmaxProblem p;
  softmax_internal::Bind(*a.x, a.scale, {{a.x, &p.x}, {a.out, &p.out}}, &p);
  return p;
}

inline SoftmaxBackwardProblem Lower(const CausalSoftmaxBackwardArgs& a) {
  SoftmaxBackwardProblem p;
  softmax_internal::Bind(
      *a.out, a.scale,
      {{a.grad_out, &p.grad_out}, {a.out, &p.out}, {a.grad_x, &p.grad_x}}, &p);
  return p;
}

template <>
inline constexpr bool kCanBeBatchInvariant<CausalSoftmaxArgs> = false;

using SoftmaxOps = OpList<CausalSoftmaxArgs>;
using SoftmaxBackwardOps = OpList<CausalSoftmaxBackwardArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_SOFTMAX_H_
