// What the kernels of experts share.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_EXPERTS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_EXPERTS_CUH_

#include "backends/cuda/native/activation.cuh"
#include "backends/cuda/native/experts.h"

namespace treadle::cuda {

// Negative if the token's choice is no expert.
TREADLE_DEVICE int ExpertOf(const Choices& choices, int token, int choice) {
  const int64_t id = LoadIndex(choices.ids.At(token, choice), 0);
  return choices.IsExpert(id) ? static_cast<int>(id) : -1;
}

// 1 if there are no weights.
TREADLE_DEVICE float WeightOf(const StridedRows& weights, int token,
                              int choice) {
  return weights ? LoadFloat(weights.At(token, choice), 0) : 1;
}

// The hidden value is active * factor.
struct GatedValue {
  float active, slope, factor;
};

// For SiLU and the tanh form of GELU, which differ only in two numbers.
template <bool kFast>
TREADLE_DEVICE GatedValue SigmoidGated(const ExpertGate& form, float gate,
                                       float up) {
  const bool is_silu = form.activation == Activation::kSilu;
  const float linear = is_silu ? form.options.alpha : kGeluLinear;
  const float cubic = is_silu ? 0 : kGeluCubic;
  const float g = AtMost(gate, form.options.limit);
  // Past this the sigmoid is 0 or 1, and an infinite square would give NaN.
  const float square = fminf(g * g, 1e4F);
  const float sigmoid = TimesSigmoid<kFast>(1, g * fmaf(cubic, square, linear));
  const float active = g * sigmoid;
  return {
      active,
      fmaf(active * (1 - sigmoid), fmaf(3 * cubic, square, linear), sigmoid),
      Factor(up, form.options)};
}

template <bool kFast>
TREADLE_DEVICE GatedValue Gated(const ExpertGate& form, float gate, float up) {
  if (form.activation != Activation::kGeluErf)
    return SigmoidGated<kFast>(form, gate, up);
  const float cdf = NormalCdf(gate);
  return {gate * cdf, fmaf(gate, NormalDensity(gate), cdf), up};
}

// Stores a slot's sums of two outputs. In a gated product they are the gate and
// the up of hidden column `first`. Otherwise they are `first` and `second`.
TREADLE_DEVICE void FinishPair(const GroupedProduct& p, int expert, int slot,
                               int64_t first, int64_t second, float2 sums) {
  const auto finish = [&](int64_t column, float sum) {
    if (p.bias) sum += LoadFloat(p.bias.At(expert, column), 0);
    if (p.out) StoreFloat(p.out.At(slot, column), 0, sum);
    return RoundedTo(p.hidden.dtype, sum);
  };
  if (first >= p.columns()) return;
  if (!p.is_gated) {
    finish(first, sums.x);
    if (second < p.columns()) finish(second, sums.y);
    return;
  }
  const GatedValue x =
      Gated<false>(p.gate, finish(p.gate.GateColumn(first), sums.x),
                   finish(p.gate.UpColumn(first), sums.y));
  StoreFloat(p.hidden.At(slot, first), 0, x.active * x.factor);
}

// A block that finishes `pairs` such pairs covers this many columns.
TREADLE_HOST_DEVICE inline int ColumnsOfPairs(const GroupedProduct& p,
                                              int pairs) {
  return p.is_gated ? pairs : 2 * pairs;
}

// The weight's row that gives one member of a pair. A pair beyond the last
// column gets some other row.
TREADLE_DEVICE int64_t OutputOfPair(const GroupedProduct& p, int64_t first,
                                    int64_t second, bool is_second) {
  const int64_t last = p.columns() - 1;
  if (!p.is_gated) return min(is_second ? second : first, last);
  return is_second ? p.gate.UpColumn(min(first, last))
                   : p.gate.GateColumn(min(first, last));
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_EXPERTS_CUH_
