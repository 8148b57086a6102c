// The rows of some of an expert's slots, which lie anywhere in their matrix.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_EXPERTS_SLOT_ROWS_H_
#define TREADLE_BACKENDS_CPU_NATIVE_EXPERTS_SLOT_ROWS_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/tasks.h"
#include "ops/experts.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// Rows that are a power of two apart would share a few sets of the cache.
inline int64_t PaddedStride(int64_t width) { return RoundUp(width, 64) + 32; }

struct ListedRows {
  Vector operator[](int64_t i) const { return matrix.At(numbers[i]); }

  // At most `most` of the rows.
  ListedRows Rows(int64_t first, int64_t most) const {
    return {matrix, numbers + first, std::min(most, count - first), width};
  }
  ListedRows Columns(int64_t first, int64_t most) const {
    return {{matrix.At(0, first), matrix.stride},
            numbers,
            count,
            std::min(most, width - first)};
  }

  StridedRows CopiedTo(float* memory) const {
    const StridedRows to{{memory, matrix.dtype, 1}, PaddedStride(width)};
    for (int64_t i = 0; i < count; ++i) CopyRow((*this)[i], to.At(i), width);
    return to;
  }

  StridedRows matrix;
  const int* numbers;
  int64_t count, width;
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_EXPERTS_SLOT_ROWS_H_
