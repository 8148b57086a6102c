// The operators of quantised weights, lowered for the back ends.
#ifndef TREADLE_OPS_QUANTIZED_WEIGHT_H_
#define TREADLE_OPS_QUANTIZED_WEIGHT_H_

#include <algorithm>
#include <cstdint>

#include "core/rows.h"
#include "ops/float8.h"
#include "ops/op_list.h"
#include "treadle/ops/quantized_weight.h"

namespace treadle {

enum class WeightFormat { kFloat8, kInt8, kInt4 };

// The rows that share their scales, where each has not its own.
inline constexpr int64_t kScaledRows = 128;
// A stored nibble is the int4 code plus this.
inline constexpr int kInt4Offset = 8;

// In one element of the tensor `weight`.
constexpr int64_t CodesPerElement(DataType dtype) {
  return dtype == DataType::kInt32 ? 8 : 1;
}

constexpr int64_t GroupCount(int64_t k, int64_t group) {
  return group == 0 ? 1 : k / group + (k % group != 0 ? 1 : 0);
}

// W [n, k]. In each operand, strides[0] is between rows and `step` between
// columns, in its own elements.
struct QuantizedWeight {
  WeightFormat format = WeightFormat::kFloat8;
  int64_t n = 0, k = 0;
  int64_t group = 1;   // From 1 to k, which means a whole row.
  int64_t groups = 1;  // In a row.
  bool has_block_scales = false;
  Operand codes, scale;
  Operand zero_point;  // Optional.

  // The row of scale and zero_point that serves a row of W.
  TREADLE_HOST_DEVICE int64_t ScaleRowOf(int64_t row) const {
    return has_block_scales ? row / kScaledRows : row;
  }
};

struct LinearQuantizedProblem {
  Device device;
  QuantizedWeight weight;
  RowShape rows = {};
  Operand x = {}, out = {};
  Vector bias = {};  // Optional.
};

struct DequantizeProblem {
  Device device;
  QuantizedWeight weight;
  Operand out = {};  // With strides as the weight's operands have them.
};

template <typename Args>
QuantizedWeight QuantizedWeightOf(const Args& a) {
  const DataType dtype = TypeOf(*a.weight);
  const int64_t k = a.weight->shape[1] * CodesPerElement(dtype);
  return {
      .format = dtype == DataType::kInt32  ? WeightFormat::kInt4
                : dtype == DataType::kInt8 ? WeightFormat::kInt8
                                           : WeightFormat::kFloat8,
      .n = a.weight->shape[0],
      .k = k,
      .group = std::max<int64_t>(a.group == 0 ? k : std::min(a.group, k), 1),
      .groups = a.scale->shape[1],
      .has_block_scales = a.scale->shape[0] != a.weight->shape[0],
      .codes = MatrixOf(a.weight),
      .scale = MatrixOf(a.scale),
      .zero_point = MatrixOf(a.zero_point)};
}

inline LinearQuantizedProblem Lower(const LinearQuantizedArgs& a) {
  LinearQuantizedProblem p{DeviceOf(*a.out), QuantizedWeightOf(a)};
  BindRows(*a.x, a.x->rank - 1, {{a.x, &p.x}, {a.out, &p.out}}, &p.rows);
  p.bias = VectorOf(a.bias);
  return p;
}

inline DequantizeProblem Lower(const DequantizeArgs& a) {
  return {DeviceOf(*a.out), QuantizedWeightOf(a), MatrixOf(a.out)};
}

using LinearQuantizedOps = OpList<LinearQuantizedArgs>;
using DequantizeOps = OpList<DequantizeArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_QUANTIZED_WEIGHT_H_
