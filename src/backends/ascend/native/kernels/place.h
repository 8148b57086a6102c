// Finds a tile, and its operands in global memory.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_PLACE_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_PLACE_H_

#include "backends/ascend/native/kernels/region.h"

namespace treadle::ascend::native {

AICORE inline bool IsGiven(const Strip& strip) { return strip.address != 0; }
AICORE inline bool IsGiven(const Matrix& matrix) {
  return IsGiven(matrix.first);
}

AICORE inline int BytesOf(int32_t dtype) {
  if (dtype == TREADLE_INT64) return 8;
  return dtype == TREADLE_FLOAT16 || dtype == TREADLE_BFLOAT16 ? 2 : 4;
}

// An absent strip stays absent.
AICORE inline Strip Offset(Strip strip, int64_t rows, int64_t columns) {
  if (IsGiven(strip)) {
    strip.address += (rows * strip.stride + columns) * BytesOf(strip.dtype);
  }
  return strip;
}

template <typename T>
AICORE inline T ReadScalar(uint64_t address) {
  return *reinterpret_cast<__gm__ T*>(address);
}

// One chunk of one tile.
class Place {
 public:
  AICORE Place(const Tiling& tiling, int64_t tile, int64_t chunk = 0)
      : tiling_(&tiling),
        run_(tile / tiling.tiles_per_run),
        row_(tile % tiling.tiles_per_run * tiling.height),
        column_(chunk * tiling.pitch) {}

  AICORE int64_t row() const { return row_; }
  AICORE int64_t column() const { return column_; }

  AICORE Place Chunk(int64_t chunk) const {
    Place place = *this;
    place.column_ = chunk * tiling_->pitch;
    return place;
  }

  AICORE Region region() const {
    return Region(Min<int64_t>(tiling_->height, tiling_->rows - row_),
                  Min<int64_t>(tiling_->pitch, tiling_->width - column_),
                  tiling_->pitch);
  }

  AICORE Strip RunOf(const Matrix& matrix, const OuterAxes& axes) const {
    int64_t offset = 0;
    int64_t rest = run_;
    for (int axis = axes.rank - 1; axis >= 0; --axis) {
      offset += rest % axes.extents[axis] * matrix.outer_strides[axis];
      rest /= axes.extents[axis];
    }
    return Offset(matrix.first, 0, offset);
  }

  AICORE Strip In(const Strip& run) const { return Offset(run, row_, column_); }
  AICORE Strip In(const Matrix& matrix, const OuterAxes& axes) const {
    return In(RunOf(matrix, axes));
  }
  // In a matrix that has two columns for each of the tiling's.
  AICORE Strip InPairs(const Matrix& matrix, const OuterAxes& axes) const {
    return Offset(RunOf(matrix, axes), row_, 2 * column_);
  }

 private:
  const Tiling* tiling_;
  int64_t run_, row_, column_;
};

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_PLACE_H_
