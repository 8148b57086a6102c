// What the families that read or write float8 share.
#ifndef TREADLE_OPS_FLOAT8_H_
#define TREADLE_OPS_FLOAT8_H_

#include <cstdint>

#include "core/rows.h"

namespace treadle {

inline constexpr float kFloat8Max = 448.0F;
inline constexpr float kSmallestAmax = 1e-10F;
inline constexpr int kScaleBlock = 128;  // In columns.

// Of a tensor that may be null. `strides[0]` is 0 if it has only one row.
inline Operand MatrixOf(const treadle_tensor* tensor) {
  Operand matrix{VectorOf(tensor)};
  if (tensor != nullptr && tensor->rank == 2 && tensor->shape[0] > 1)
    matrix.strides[0] = tensor->strides[0];
  return matrix;
}

// In elements from the matrix's data.
TREADLE_HOST_DEVICE inline int64_t OffsetAt(const Operand& matrix, int64_t row,
                                            int64_t column = 0) {
  return row * matrix.strides[0] + column * matrix.step;
}

struct ScaledMatrix {
  TREADLE_HOST_DEVICE int64_t ScaleRowOf(int64_t row) const {
    return has_square_blocks ? row / kScaleBlock : row;
  }

  // Whether the values' rows are dense, and start at multiples of 16 bytes.
  bool HasAlignedRows() const {
    return values.step == 1 &&
           (reinterpret_cast<uintptr_t>(values.data) | values.strides[0]) %
                   16 ==
               0;
  }

  Operand values;
  Operand scales;
  bool has_square_blocks = false;  // Whether 128 rows share their scales.
};

// Of tensors that may be null.
inline ScaledMatrix ScaledMatrixOf(const treadle_tensor* values,
                                   const treadle_tensor* scales) {
  return {MatrixOf(values), MatrixOf(scales),
          values != nullptr && scales->shape[0] != values->shape[0]};
}

}  // namespace treadle

#endif  // TREADLE_OPS_FLOAT8_H_
