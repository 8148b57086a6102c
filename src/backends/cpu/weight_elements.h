// Single elements of a quantised weight.
#ifndef TREADLE_BACKENDS_CPU_WEIGHT_ELEMENTS_H_
#define TREADLE_BACKENDS_CPU_WEIGHT_ELEMENTS_H_

#include <cstdint>

#include "backends/cpu/scalar.h"
#include "ops/quantized_weight.h"

namespace treadle::cpu {

inline float GetInt8(const Vector& row, int64_t at) {
  return static_cast<const int8_t*>(row.data)[at];
}

// 0 if the weight has none.
inline float ZeroPointOf(const QuantizedWeight& w, int64_t row, int64_t group) {
  if (!w.zero_point) return 0;
  return GetInt8(w.zero_point,
                 OffsetAt(w.zero_point, w.ScaleRowOf(row), group));
}

inline float WeightAt(const QuantizedWeight& w, int64_t row, int64_t column) {
  const Vector codes = Offset(w.codes, row * w.codes.strides[0]);
  float code = 0;
  if (w.format == WeightFormat::kInt4) {
    const auto word = static_cast<uint32_t>(GetIndex(codes, column / 8));
    code = static_cast<float>(word >> (column % 8 * 4) & 15) - kInt4Offset;
  } else {
    code = w.format == WeightFormat::kInt8 ? GetInt8(codes, column * codes.step)
                                           : Get(codes, column);
  }
  const int64_t group = column / w.group;
  return (code - ZeroPointOf(w, row, group)) *
         Get(Offset(w.scale, w.ScaleRowOf(row) * w.scale.strides[0]), group);
}

}  // namespace treadle::cpu

#endif  // TREADLE_BACKENDS_CPU_WEIGHT_ELEMENTS_H_
