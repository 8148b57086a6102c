// Reads and writes the rows of a matrix that becomes float8, eight neighbours
// at a time.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_FP8_ROWS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_FP8_ROWS_CUH_

#include <cstdint>

#include "backends/cuda/native/float8.cuh"
#include "backends/cuda/native/reduce.cuh"
#include "ops/float8.h"

namespace treadle::cuda {

TREADLE_DEVICE float ScaleOfBlock(float amax) {
  return fmaxf(amax, kSmallestAmax) / kFloat8Max;
}

template <typename A, typename I>
TREADLE_DEVICE typename A::Raw LoadNeighbours(const Operand& matrix,
                                              int64_t row, I pack, I width) {
  return LoadNeighbours<A>(A::At(matrix, OffsetAt(matrix, row)), pack, width);
}

TREADLE_DEVICE uint8_t* ByteAt(const Operand& matrix, int64_t row,
                               int64_t column) {
  return static_cast<uint8_t*>(matrix.data) + OffsetAt(matrix, row, column);
}

TREADLE_DEVICE float& FloatAt(const Operand& matrix, int64_t row,
                              int64_t column = 0) {
  return static_cast<float*>(matrix.data)[OffsetAt(matrix, row, column)];
}

// From `to` on, in a row of the matrix.
template <typename A>
TREADLE_DEVICE void StoreNeighbours(const Operand& matrix, uint8_t* to,
                                    Floats values, float gain) {
  TREADLE_UNROLLED (j, kPack) values[j] *= gain;
  if constexpr (A::kPacked) {
    WriteFloat8<A>({to}, 0, kPack, values);
  } else {
    uint2 words;
    WriteFloat8<MixedAccess>({&words}, 0, kPack, values);
    TREADLE_UNROLLED (j, kPack)
      to[j * matrix.step] = (j < 4 ? words.x : words.y) >> j % 4 * 8;
  }
}

// Stores eight neighbours in the matrix's dtype, and returns what it stored.
template <typename A, typename I>
TREADLE_DEVICE Floats StoreRounded(const Operand& matrix, int64_t row, I pack,
                                   I width, const Floats& y) {
  const Vector to = A::At(matrix, OffsetAt(matrix, row));
  if constexpr (A::kPacked) {
    A::Write(to, pack, width, y);
  } else {
    TREADLE_UNROLLED (j, kPack) {
      const I column = pack * kPack + j;
      if (column < width) StoreFloat(to, column * to.step, y[j]);
    }
  }
  return A::Round(y, to);
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_FP8_ROWS_CUH_
