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
  Operand values;
  Operand scales;
};

}  // namespace treadle

#endif  // TREADLE_OPS_FLOAT8_H_
