#include "backends/cpu/steps.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/scalar.h"

namespace treadle {

treadle_status RunScaledSum(const Context& context, const ScaledSum& step) {
  cpu::run_scaled_sum(context, step);
  return TREADLE_OK;
}

treadle_status RunCrossEntropyRows(const Context& context,
                                   const CrossEntropyRows& step) {
  cpu::run_cross_entropy_rows(context, step);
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
