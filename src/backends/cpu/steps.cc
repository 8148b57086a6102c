// The steps of the composite providers.
#include <algorithm>
#include <cmath>

#include "backends/common/device_steps.h"
#include "backends/cpu/scalar.h"

namespace treadle {

treadle_status RunScaledSum(const Context& /*context*/, const ScaledSum& step) {
  Tensor summed = step.x;
  for (int axis = 0; axis < summed.rank; ++axis) {
    if (step.out.shape[axis] != 1) summed.shape[axis] = 1;
  }
  const auto view = [](Tensor t, const Tensor& like) {
    std::copy_n(like.shape, kMaxRank, t.shape);
    return t;
  };
  const Tensor w = step.weights ? *step.weights : step.x;
  const Tensor x_outer = view(step.x, step.out), w_outer = view(w, step.out),
               w_inner = view(w, summed);
  const int64_t terms = ElementCount(summed);
  for (int64_t i = 0, count = ElementCount(step.out); i < count; ++i) {
    double sum = 0;
    for (int64_t j = 0; j < terms; ++j) {
      float x = cpu::Get({step.x.data, TypeOf(step.x)},
                         OffsetOf(x_outer, i) + OffsetOf(summed, j));
      if (step.weights)
        x *= cpu::Get({w.data}, OffsetOf(w_outer, i) + OffsetOf(w_inner, j));
      sum += x;
    }
    cpu::Set({step.out.data, TypeOf(step.out)}, OffsetOf(step.out, i),
             step.factor * sum);
  }
  return TREADLE_OK;
}

treadle_status RunCrossEntropyRows(const Context& /*context*/,
                                   const CrossEntropyRows& s) {
  for (int64_t row = 0; row < s.rows; ++row) {
    const Vector x = cpu::Offset(s.logits, row * s.row_stride);
    const int64_t target =
        cpu::GetIndex(s.target_shape.Row(s.targets, s.first_row + row));
    if (target == s.ignore_index || target < 0 || target >= s.vocabulary) {
      const float fill = target == s.ignore_index ? 0 : NAN;
      if (s.losses) s.losses[row] = fill;
      for (int64_t i = 0; s.write_gradient && i < s.vocabulary; ++i)
        cpu::Set(x, i, fill);
      continue;
    }
    const auto z = [&](int64_t i) {
      return s.softcap != 0 ? s.softcap * std::tanh(cpu::Get(x, i) / s.softcap)
                            : cpu::Get(x, i);
    };
    float top = -INFINITY;
    for (int64_t i = 0; i < s.vocabulary; ++i) top = std::max(top, z(i));
    double sum = 0;
    for (int64_t i = 0; i < s.vocabulary; ++i) sum += std::exp(z(i) - top);
    if (s.losses) s.losses[row] = std::log(sum) + (top - z(target));
    for (int64_t i = 0; s.write_gradient && i < s.vocabulary; ++i) {
      const float t = s.softcap != 0 ? z(i) / s.softcap : 0;
      cpu::Set(x, i,
               s.gradient_scale * (s.row_weights ? s.row_weights[row] : 1) *
                   (std::exp(z(i) - top) / sum - (i == target)) * (1 - t * t));
    }
  }
  return TREADLE_OK;
}

treadle_status RunLossTotals(const Context& /*context*/,
                             const LossTotals& step) {
  const int64_t rows = step.target_shape.count;
  int64_t divisor = step.mean ? 0 : 1;
  for (int64_t row = 0; step.mean && row < rows; ++row) {
    const Vector target = step.target_shape.Row(step.targets, row);
    if (cpu::GetIndex(target) != step.ignore_index) ++divisor;
  }
  if (step.total != nullptr) {
    double sum = 0;
    for (int64_t row = 0; row < rows; ++row) sum += step.losses[row];
    *step.total = divisor > 0 ? static_cast<float>(sum / divisor) : NAN;
  }
  if (step.factor == nullptr) return TREADLE_OK;
  float largest = 0;
  if (step.upstream_count == 1) {
    largest = step.upstream[0];
  } else {
    for (int64_t i = 0; i < step.upstream_count; ++i) {
      largest = std::fmax(largest, std::abs(step.upstream[i]));
    }
    for (int64_t i = 0; largest != 0 && i < step.upstream_count; ++i) {
      step.upstream[i] /= largest;
    }
  }
  *step.factor = largest / static_cast<float>(std::max<int64_t>(divisor, 1));
  return TREADLE_OK;
}

}  // namespace treadle
