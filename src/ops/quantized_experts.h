// Experts with quantised weights, as their providers get them.
#ifndef TREADLE_OPS_QUANTIZED_EXPERTS_H_
#define TREADLE_OPS_QUANTIZED_EXPERTS_H_

#include <cstdint>

#include "ops/experts.h"
#include "ops/quantized_weight.h"
#include "treadle/ops/quantized_experts.h"

namespace treadle {

// One weight of every expert, as the arguments give it.
struct StackedCodes {
  // The matrices that it stands for. Only their extents mean anything.
  Tensor Extents() const {
    Tensor extents(*codes);
    extents.shape[2] *= CodesPerElement(TypeOf(*codes));
    return extents;
  }

  const treadle_tensor *codes, *scale, *zero_point;
  int64_t group;
};

template <typename Args>
StackedCodes GateUpCodesOf(const Args& a) {
  return {a.gate_up, a.gate_up_scale, a.gate_up_zero_point, a.gate_up_group};
}
template <typename Args>
StackedCodes DownCodesOf(const Args& a) {
  return {a.down, a.down_scale, a.down_zero_point, a.down_group};
}

// The rows of `count` experts as one matrix. Several must be evenly spaced.
inline Tensor RowsOfExperts(const treadle_tensor& x, int64_t first,
                            int64_t count) {
  Tensor rows = Tensor(x).Slice(0, first, count);
  rows.rank = 2;
  rows.shape[0] = count * x.shape[1];
  rows.shape[1] = x.shape[2];
  rows.strides[0] = x.strides[x.shape[1] == 1 ? 0 : 1];
  rows.strides[1] = x.strides[2];
  return rows;
}

// The same for a weight, which may then be dequantised.
struct CodesOfExperts {
  CodesOfExperts(const StackedCodes& all, int64_t first, int64_t count)
      : codes(RowsOfExperts(*all.codes, first, count)),
        scale(RowsOfExperts(*all.scale, first, count)),
        zero_point(all.zero_point != nullptr
                       ? RowsOfExperts(*all.zero_point, first, count)
                       : Tensor()),
        has_zero_point(all.zero_point != nullptr),
        group(all.group) {}

  DequantizeArgs Into(const treadle_tensor* out) const {
    return {.weight = &codes,
            .scale = &scale,
            .zero_point = has_zero_point ? &zero_point : nullptr,
            .out = out,
            .group = group};
  }

  Tensor codes, scale, zero_point;
  bool has_zero_point;
  int64_t group;
};

struct QuantizedMatrices {
  explicit QuantizedMatrices(const StackedCodes& all)
      : first(QuantizedWeightOf(CodesOfExperts(all, 0, 1).Into(nullptr))),
        codes_bytes(BytesApart(all.codes)),
        scale_bytes(BytesApart(all.scale)),
        zero_point_bytes(BytesApart(all.zero_point)) {}

  TREADLE_HOST_DEVICE QuantizedWeight Of(int64_t expert) const {
    QuantizedWeight w = first;
    w.codes.data = static_cast<char*>(w.codes.data) + expert * codes_bytes;
    w.scale.data = static_cast<char*>(w.scale.data) + expert * scale_bytes;
    if (w.zero_point) {
      w.zero_point.data =
          static_cast<char*>(w.zero_point.data) + expert * zero_point_bytes;
    }
    return w;
  }

  static int64_t BytesApart(const treadle_tensor* x) {
    if (x == nullptr || x->shape[0] == 1 || ElementCount(*x) == 0) return 0;
    return x->strides[0] * SizeOf(TypeOf(*x));
  }

  QuantizedWeight first;
  int64_t codes_bytes, scale_bytes, zero_point_bytes;  // From expert to expert.
};

// The arguments of the plain operator, with these in the weights' place.
template <typename Plain, typename Args>
Plain WithWeights(const Args& a, const Tensor& gate_up, const Tensor& down) {
  Plain plain;
  plain.x = a.x;
  plain.weights = a.weights;
  plain.ids = a.ids;
  plain.gate_up = &gate_up;
  plain.down = &down;
  plain.down_bias = a.down_bias;
  plain.projected = a.projected;
  plain.interleaved = a.interleaved;
  plain.gelu = a.gelu;
  plain.exact = a.exact;
  plain.limit = a.limit;
  plain.alpha_minus_one = a.alpha_minus_one;
  plain.up_offset = a.up_offset;
  return plain;
}

inline ExpertsArgs PlainArgsOf(const ExpertsQuantizedArgs& a,
                               const Tensor& gate_up, const Tensor& down) {
  auto plain = WithWeights<ExpertsArgs>(a, gate_up, down);
  plain.gate_up_bias = a.gate_up_bias;
  plain.out = a.out;
  return plain;
}

inline ExpertsBackwardArgs PlainArgsOf(const ExpertsQuantizedBackwardArgs& a,
                                       const Tensor& gate_up,
                                       const Tensor& down) {
  auto plain = WithWeights<ExpertsBackwardArgs>(a, gate_up, down);
  plain.grad_out = a.grad_out;
  plain.grad_x = a.grad_x;
  plain.grad_weights = a.grad_weights;
  plain.grad_gate_up_bias = a.grad_gate_up_bias;
  plain.grad_down_bias = a.grad_down_bias;
  return plain;
}

// Of its plain weights, only the extents mean anything.
struct QuantizedExpertsProblem : ExpertsProblem {
  QuantizedMatrices gate_up_codes, down_codes;
};

inline QuantizedExpertsProblem Lower(const ExpertsQuantizedArgs& a) {
  const StackedCodes gate_up = GateUpCodesOf(a), down = DownCodesOf(a);
  return {Lower(PlainArgsOf(a, gate_up.Extents(), down.Extents())),
          QuantizedMatrices(gate_up), QuantizedMatrices(down)};
}

using QuantizedExpertsOps = OpList<ExpertsQuantizedArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_QUANTIZED_EXPERTS_H_
