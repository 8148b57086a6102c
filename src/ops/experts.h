// Routing and experts, as their providers get them. A slot is one of a token's
// choices, and has the number token * top_k + choice.
#ifndef TREADLE_OPS_EXPERTS_H_
#define TREADLE_OPS_EXPERTS_H_

#include <cstdint>

#include "core/rows.h"
#include "ops/activation.h"
#include "ops/op_list.h"
#include "treadle/ops/experts.h"

namespace treadle {

// A matrix of floats or of indices, which is absent if it has no data.
struct StridedRows : Vector {
  TREADLE_HOST_DEVICE Vector At(int64_t row, int64_t column = 0) const {
    if (data == nullptr) return *this;
    const int size = dtype == DataType::kInt64 ? 8
                     : dtype == DataType::kFloat32 || dtype == DataType::kInt32
                         ? 4
                         : 2;
    return {static_cast<char*>(data) + (row * stride + column * step) * size,
            dtype, step};
  }

  int64_t stride = 0;
};

// For each expert a matrix, with a row for each output.
struct ExpertMatrices : StridedRows {
  TREADLE_HOST_DEVICE StridedRows Of(int64_t expert) const {
    return {StridedRows{*this, expert_stride}.At(expert), stride};
  }
  ExpertMatrices Transposed() const {
    return {{{data, dtype, stride}, step}, expert_stride, inputs, outputs};
  }

  int64_t expert_stride = 0;
  int64_t outputs = 0, inputs = 0;
};

inline StridedRows StridedRowsOf(const treadle_tensor* tensor) {
  if (tensor == nullptr) return {};
  return {VectorOf(tensor), Extent(*tensor, -2) > 1 ? Stride(*tensor, -2) : 0};
}

inline ExpertMatrices ExpertMatricesOf(const treadle_tensor* tensor) {
  if (tensor == nullptr) return {};
  return {StridedRowsOf(tensor), tensor->shape[0] > 1 ? tensor->strides[0] : 0,
          tensor->shape[1], tensor->shape[2]};
}

// The backward has the gradient of the weights in their place.
struct RouteProblem {
  static constexpr float kLeastSigmoidSum = 1e-20F;

  Device device;
  int64_t tokens = 0;
  int experts = 0, top_k = 0;
  StridedRows logits, weights, ids;
  bool is_sigmoid = false, renormalizes = false;
  float scale = 1;
  Vector bias = {};
  int groups = 1, top_groups = 1;
  StridedRows grad_logits = {};
};

template <typename Args>
RouteProblem RoutingOf(const Args& a, const treadle_tensor* weights) {
  return {DeviceOf(*a.logits),
          a.logits->shape[0],
          static_cast<int>(a.logits->shape[1]),
          static_cast<int>(a.ids->shape[1]),
          StridedRowsOf(a.logits),
          StridedRowsOf(weights),
          StridedRowsOf(a.ids),
          a.sigmoid != 0,
          a.renormalize != 0,
          static_cast<float>(a.scale)};
}

inline RouteProblem Lower(const RouteArgs& a) {
  RouteProblem p = RoutingOf(a, a.weights);
  p.bias = VectorOf(a.bias);
  p.groups = static_cast<int>(a.groups);
  p.top_groups = static_cast<int>(a.top_groups);
  return p;
}

inline RouteProblem Lower(const RouteBackwardArgs& a) {
  RouteProblem p = RoutingOf(a, a.grad_weights);
  p.grad_logits = StridedRowsOf(a.grad_logits);
  return p;
}

// Each token's experts and their weights.
struct Choices {
  TREADLE_HOST_DEVICE int slots() const { return tokens * top_k; }
  TREADLE_HOST_DEVICE bool IsExpert(int64_t id) const {
    return id >= 0 && id < experts;
  }
  // A slot's element of a matrix that is shaped as `ids` is.
  TREADLE_HOST_DEVICE Vector OfSlot(const StridedRows& x, int slot) const {
    return x.At(slot / top_k, slot % top_k);
  }

  int tokens = 0, top_k = 0, experts = 0;
  StridedRows ids, weights;
};

// How gate and up lie in a row, and what makes a hidden row of them.
struct ExpertGate {
  TREADLE_HOST_DEVICE int64_t GateColumn(int64_t i) const {
    return is_interleaved ? 2 * i : i;
  }
  TREADLE_HOST_DEVICE int64_t UpColumn(int64_t i) const {
    return is_interleaved ? 2 * i + 1 : inner + i;
  }
  TREADLE_HOST_DEVICE Vector Gate(const StridedRows& x, int64_t row) const {
    return Half(x.At(row));
  }
  TREADLE_HOST_DEVICE Vector Up(const StridedRows& x, int64_t row) const {
    return Half(x.At(row, UpColumn(0)));
  }
  TREADLE_HOST_DEVICE Vector Half(Vector first) const {
    if (is_interleaved) first.step *= 2;
    return first;
  }

  int64_t inner = 0;
  bool is_interleaved = false;
  Activation activation = Activation::kSilu;
  SiluOptions options = {};
};

// What the forward and the backward both take.
struct ExpertsBlock {
  Device device;
  DataType dtype = {};
  int64_t width = 0;
  Choices choices;
  ExpertGate gate;
  StridedRows x, down_bias, projected;
  ExpertMatrices gate_up, down;
};

struct ExpertsProblem : ExpertsBlock {
  StridedRows gate_up_bias, out;
};

struct ExpertsBackwardProblem : ExpertsBlock {
  StridedRows grad_out, grad_x, grad_weights, grad_gate_up_bias, grad_down_bias;
  ExpertMatrices grad_gate_up, grad_down;
};

template <typename Args>
ExpertsBlock ExpertsBlockOf(const Args& a) {
  return {
      DeviceOf(*a.x),
      TypeOf(*a.x),
      a.x->shape[1],
      {static_cast<int>(a.x->shape[0]), static_cast<int>(a.ids->shape[1]),
       static_cast<int>(a.down->shape[0]), StridedRowsOf(a.ids),
       StridedRowsOf(a.weights)},
      {a.down->shape[2], a.interleaved != 0, ActivationOf(a), SiluOptionsOf(a)},
      StridedRowsOf(a.x),
      StridedRowsOf(a.down_bias),
      StridedRowsOf(a.projected),
      ExpertMatricesOf(a.gate_up),
      ExpertMatricesOf(a.down)};
}

inline ExpertsProblem Lower(const ExpertsArgs& a) {
  return {ExpertsBlockOf(a), StridedRowsOf(a.gate_up_bias),
          StridedRowsOf(a.out)};
}

inline ExpertsBackwardProblem Lower(const ExpertsBackwardArgs& a) {
  return {ExpertsBlockOf(a),
          StridedRowsOf(a.grad_out),
          StridedRowsOf(a.grad_x),
          StridedRowsOf(a.grad_weights),
          StridedRowsOf(a.grad_gate_up_bias),
          StridedRowsOf(a.grad_down_bias),
          ExpertMatricesOf(a.grad_gate_up),
          ExpertMatricesOf(a.grad_down)};
}

using RouteOps = OpList<RouteArgs, RouteBackwardArgs>;
using ExpertsOps = OpList<ExpertsArgs, ExpertsBackwardArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_EXPERTS_H_
