// Single elements of any dtype, read and written as f32.
#ifndef TREADLE_BACKENDS_CPU_SCALAR_H_
#define TREADLE_BACKENDS_CPU_SCALAR_H_

#include <cstdint>

#include "core/rows.h"

namespace treadle::cpu {

float Get(const Vector& row, int64_t column);

// Rounds to nearest even. Float8 saturates.
void Set(const Vector& row, int64_t column, float value);

// The value as a tensor of this dtype would hold it.
float Rounded(float value, DataType dtype);

// Of int32 or int64.
inline int64_t GetIndex(const Vector& row, int64_t column = 0) {
  const int64_t at = column * row.step;
  return row.dtype == DataType::kInt32 ? static_cast<int32_t*>(row.data)[at]
                                       : static_cast<int64_t*>(row.data)[at];
}

inline void SetIndex(const Vector& element, int64_t value) {
  if (element.dtype == DataType::kInt32) {
    *static_cast<int32_t*>(element.data) = static_cast<int32_t>(value);
  } else {
    *static_cast<int64_t*>(element.data) = value;
  }
}

// The row that starts this many elements later; absent if `row` is.
inline Vector Offset(const Vector& row, int64_t elements) {
  if (!row) return row;
  return {static_cast<char*>(row.data) + elements * SizeOf(row.dtype),
          row.dtype, row.step};
}

// The row from this column on.
inline Vector From(const Vector& row, int64_t column) {
  return Offset(row, column * row.step);
}

// The last axis of a tensor, at these indices of its leading axes.
inline Vector RowAt(const treadle_tensor& tensor, int64_t first, int64_t second,
                    int64_t third = 0) {
  return Offset(VectorOf(&tensor), first * tensor.strides[0] +
                                       second * tensor.strides[1] +
                                       third * tensor.strides[2]);
}

}  // namespace treadle::cpu

#endif  // TREADLE_BACKENDS_CPU_SCALAR_H_
