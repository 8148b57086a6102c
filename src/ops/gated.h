// The gated activations and their gradients, each lowered to one problem. Dense
// tensors become one long row, so a kernel must share out columns as well.
#ifndef TREADLE_OPS_GATED_H_
#define TREADLE_OPS_GATED_H_

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/rows.h"
#include "ops/activation.h"
#include "ops/op_list.h"
#include "treadle/ops/gated.h"

namespace treadle {

// out = activation(gate) * value.
struct GatedProblem {
  Device device;
  RowShape rows;
  int64_t width = 0;
  Operand gate, value, out;
  Activation activation = Activation::kSilu;
  SiluOptions options;
};

// Here `out` is optional. Any output may be any input.
struct GatedBackwardProblem : GatedProblem {
  Operand grad_out, grad_gate, grad_value;
};

// Two operands whose columns alternate in one buffer, as GPT-OSS's gate and up
// do. `both` has rows of twice the width, and is absent if they lie otherwise.
struct Alternating {
  Operand both;
  bool gate_is_first = true;
};

inline Alternating AlternatingOf(const RowShape& rows, const Operand& gate,
                                 const Operand& value) {
  const intptr_t gap = reinterpret_cast<intptr_t>(value.data) -
                       reinterpret_cast<intptr_t>(gate.data);
  if (gate.step != 2 || value.step != 2 || gate.dtype != value.dtype ||
      std::abs(gap) != SizeOf(gate.dtype) ||
      !std::equal(gate.strides, gate.strides + rows.rank, value.strides)) {
    return {};
  }
  Alternating alternating{gap > 0 ? gate : value, gap > 0};
  alternating.both.step = 1;
  return alternating;
}

// The kernels for the options are also those that read alternating columns.
// With no options they give the plain SiLU.
inline bool TakesClampedKernel(const GatedProblem& p) {
  return p.options.AreSet() || (p.activation == Activation::kSilu &&
                                AlternatingOf(p.rows, p.gate, p.value).both);
}

namespace gated_internal {

struct Halves {
  Tensor gate, value;
};

inline Halves Split(const treadle_tensor& tensor, int64_t dim) {
  const int axis = static_cast<int>(dim < 0 ? dim + tensor.rank : dim);
  const int64_t half = tensor.shape[axis] / 2;
  const Tensor whole(tensor);
  return {whole.Slice(axis, 0, half), whole.Slice(axis, half, half)};
}

inline GatedProblem Forward(const treadle_tensor* gate,
                            const treadle_tensor* value,
                            const treadle_tensor* out, Activation activation,
                            SiluOptions options = {}) {
  GatedProblem p;
  p.device = DeviceOf(*out);
  p.width = BindElements(
      *out, {{gate, &p.gate}, {value, &p.value}, {out, &p.out}}, &p.rows);
  p.activation = activation;
  p.options = options;
  return p;
}

inline GatedBackwardProblem Backward(const SwigluBackwardArgs& a,
                                     Activation activation,
                                     SiluOptions options = {}) {
  GatedBackwardProblem p;
  p.device = DeviceOf(*a.x);
  p.width = BindElements(*a.grad_x,
                         {{a.gate, &p.gate},
                          {a.x, &p.value},
                          {a.out, &p.out},
                          {a.grad_out, &p.grad_out},
                          {a.grad_gate, &p.grad_gate},
                          {a.grad_x, &p.grad_value}},
                         &p.rows);
  p.activation = activation;
  p.options = options;
  return p;
}

template <typename Args>
GatedProblem ForwardOfHalves(const Args& a, Activation activation) {
  const Halves x = Split(*a.x, a.dim);
  return Forward(&x.gate, &x.value, a.out, activation, SiluOptionsOf(a));
}

template <typename Args>
GatedBackwardProblem BackwardOfHalves(const Args& a, Activation activation) {
  const Halves x = Split(*a.x, a.dim);
  const Halves grad = Split(*a.grad_x, a.dim);
  return Backward({.grad_out = a.grad_out,
                   .x = &x.value,
                   .gate = &x.gate,
                   .grad_x = &grad.value,
                   .grad_gate = &grad.gate,
                   .out = a.out},
                  activation, SiluOptionsOf(a));
}

}  // namespace gated_internal

inline GatedProblem Lower(const SiluAndMulArgs& a) {
  return gated_internal::ForwardOfHalves(a, Activation::kSilu);
}
inline GatedProblem Lower(const GeluAndMulArgs& a) {
  return gated_internal::ForwardOfHalves(a, Gelu(a.exact));
}
inline GatedProblem Lower(const SwigluArgs& a) {
  return gated_internal::Forward(a.gate, a.x, a.out, Activation::kSilu,
                                 SiluOptionsOf(a));
}
inline GatedProblem Lower(const GegluArgs& a) {
  return gated_internal::Forward(a.gate, a.x, a.out, Gelu(a.exact));
}

inline GatedBackwardProblem Lower(const SiluAndMulBackwardArgs& a) {
  return gated_internal::BackwardOfHalves(a, Activation::kSilu);
}
inline GatedBackwardProblem Lower(const GeluAndMulBackwardArgs& a) {
  return gated_internal::BackwardOfHalves(a, Gelu(a.exact));
}
inline GatedBackwardProblem Lower(const SwigluBackwardArgs& a) {
  return gated_internal::Backward(a, Activation::kSilu, SiluOptionsOf(a));
}
inline GatedBackwardProblem Lower(const GegluBackwardArgs& a) {
  return gated_internal::Backward({.grad_out = a.grad_out,
                                   .x = a.x,
                                   .gate = a.gate,
                                   .grad_x = a.grad_x,
                                   .grad_gate = a.grad_gate,
                                   .out = a.out},
                                  Gelu(a.exact));
}

using GatedOps = OpList<SiluAndMulArgs, SwigluArgs, GeluAndMulArgs, GegluArgs>;
using GatedBackwardOps = OpList<SiluAndMulBackwardArgs, SwigluBackwardArgs,
                                GeluAndMulBackwardArgs, GegluBackwardArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_GATED_H_
