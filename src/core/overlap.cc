#include "core/overlap.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

namespace treadle {
namespace {

// The bytes that a view touches, modulo a period: axes that step by whole
// periods add nothing.
struct Columns {
  int64_t begin;
  int64_t length;
};

Columns ColumnsOf(const treadle_tensor& tensor, int64_t period) {
  const int64_t size = SizeOf(TypeOf(tensor));
  Columns columns{
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) % period),
      size};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1 || tensor.strides[axis] * size % period == 0)
      continue;
    const int64_t reach =
        (tensor.shape[axis] - 1) * tensor.strides[axis] * size;
    columns.begin += std::min<int64_t>(reach, 0);
    columns.length += std::abs(reach);
  }
  return columns;
}

bool InterleaveAtAStrideOf(const treadle_tensor& a, const treadle_tensor& b) {
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] == 1 || a.strides[axis] == 0) continue;
    const int64_t period = std::abs(a.strides[axis]) * SizeOf(TypeOf(a));
    const Columns first = ColumnsOf(a, period);
    const Columns second = ColumnsOf(b, period);
    const int64_t gap =
        ((second.begin - first.begin) % period + period) % period;
    if (gap >= first.length && gap + second.length <= period) return true;
  }
  return false;
}

}  // namespace

bool OverlapsItself(const treadle_tensor& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[axis]);
    int64_t reach = 0;  // Of the other axes whose strides are no larger.
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != axis && tensor.shape[other] > 1 &&
          std::abs(tensor.strides[other]) <= stride) {
        reach += (tensor.shape[other] - 1) * std::abs(tensor.strides[other]);
      }
    }
    if (stride <= reach) return true;
  }
  return false;
}

bool Interleave(const treadle_tensor& a, const treadle_tensor& b) {
  return InterleaveAtAStrideOf(a, b) || InterleaveAtAStrideOf(b, a);
}

}  // namespace treadle
