// Tensors seen as rows: the form in which kernels get their operands.
#ifndef TREADLE_CORE_ROWS_H_
#define TREADLE_CORE_ROWS_H_

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>

#include "core/tensor.h"

namespace treadle {

// One row, such as a weight. `data` is null if the tensor is absent.
struct Vector {
  void* data = nullptr;
  DataType dtype = DataType::kFloat32;
  int64_t step = 1;  // Elements between columns; 1 if there is only one.

  TREADLE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

// Rows that a RowShape enumerates.
struct Operand : Vector {
  int64_t strides[kMaxRank] = {};
};

// The leading axes that a problem's operands share, merged where all allow it.
// The rank is at least 1, and is 1 for most calls.
struct RowShape {
  int rank = 1;
  int64_t count = 1;
  int64_t extents[kMaxRank] = {1};

  // Where a row starts, in elements from the operand's data.
  TREADLE_HOST_DEVICE int64_t Offset(const Operand& operand,
                                     int64_t row) const {
    int64_t offset = 0;
    for (int axis = rank - 1; axis > 0; --axis) {
      offset += row % extents[axis] * operand.strides[axis];
      row /= extents[axis];
    }
    return offset + row * operand.strides[0];
  }

  // One row of an operand, which is absent if the operand is.
  Vector Row(const Operand& operand, int64_t row) const {
    if (!operand) return operand;
    return {static_cast<char*>(operand.data) +
                Offset(operand, row) * SizeOf(operand.dtype),
            operand.dtype, operand.step};
  }
};

// The last axis of a tensor that may be null.
inline Vector VectorOf(const treadle_tensor* tensor) {
  if (tensor == nullptr) return {};
  const bool has_columns = tensor->rank > 0 && Extent(*tensor, -1) > 1;
  return {tensor->data, TypeOf(*tensor), has_columns ? Stride(*tensor, -1) : 1};
}

// A tensor, which may be null, and the operand that it is to fill.
struct Binding {
  const treadle_tensor* tensor;
  Operand* operand;
};

// Takes the first `axes` axes of `like` and of each tensor as rows, in their
// row-major order. A tensor's next axis, if it has one, holds its columns.
inline void BindRows(const treadle_tensor& like, int axes,
                     std::initializer_list<Binding> bindings, RowShape* rows) {
  int rank = 0;
  rows->count = 1;
  rows->extents[0] = 1;
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t extent = like.shape[axis];
    if (extent == 1) continue;
    rows->count *= extent;
    bool merges = rank > 0;
    for (const auto& [tensor, operand] : bindings) {
      merges = merges &&
               (tensor == nullptr ||
                operand->strides[rank - 1] == tensor->strides[axis] * extent);
    }
    if (!merges) rows->extents[rank++] = 1;
    rows->extents[rank - 1] *= extent;
    for (const auto& [tensor, operand] : bindings) {
      if (tensor != nullptr) operand->strides[rank - 1] = tensor->strides[axis];
    }
  }
  rows->rank = std::max(rank, 1);
  for (const auto& [tensor, operand] : bindings) {
    if (tensor == nullptr) continue;
    operand->data = tensor->data;
    operand->dtype = TypeOf(*tensor);
    const bool has_columns = tensor->rank > axes && tensor->shape[axes] > 1;
    operand->step = has_columns ? tensor->strides[axes] : 1;
  }
}

// For tensors of one shape whose elements are independent: orders the axes as
// `like` lies in memory and makes rows as long as they can be, so dense tensors
// become one row. Returns the width.
inline int64_t BindElements(const treadle_tensor& like,
                            std::initializer_list<Binding> bindings,
                            RowShape* rows) {
  int order[kMaxRank];
  int count = 0;
  for (int axis = 0; axis < like.rank; ++axis) {
    if (like.shape[axis] == 1) continue;
    int at = count++;
    for (; at > 0 &&
           std::abs(like.strides[order[at - 1]]) < std::abs(like.strides[axis]);
         --at) {
      order[at] = order[at - 1];
    }
    order[at] = axis;
  }
  int rank = 0;
  for (int i = 0; i < count; ++i) {
    const int axis = order[i];
    bool merges = rank > 0;
    for (const auto& [tensor, operand] : bindings) {
      merges = merges && (tensor == nullptr ||
                          operand->strides[rank - 1] ==
                              tensor->strides[axis] * like.shape[axis]);
    }
    if (!merges) rows->extents[rank++] = 1;
    rows->extents[rank - 1] *= like.shape[axis];
    for (const auto& [tensor, operand] : bindings) {
      if (tensor != nullptr) operand->strides[rank - 1] = tensor->strides[axis];
    }
  }
  const int64_t width = rank > 0 ? rows->extents[rank - 1] : 1;
  for (const auto& [tensor, operand] : bindings) {
    if (tensor == nullptr) continue;
    operand->data = tensor->data;
    operand->dtype = TypeOf(*tensor);
    operand->step = rank > 0 ? operand->strides[rank - 1] : 1;
    if (rank <= 1) operand->strides[0] = 0;
  }
  if (rank <= 1) rows->extents[0] = 1;
  rows->rank = std::max(rank - 1, 1);
  rows->count = 1;
  for (int axis = 0; axis < rows->rank; ++axis) {
    rows->count *= rows->extents[axis];
  }
  return width;
}

}  // namespace treadle

#endif  // TREADLE_CORE_ROWS_H_
