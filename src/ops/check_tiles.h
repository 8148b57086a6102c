// The checks of float8 tiles, for every operator that writes them.
#ifndef TREADLE_OPS_CHECK_TILES_H_
#define TREADLE_OPS_CHECK_TILES_H_

#include <algorithm>
#include <cstdint>

#include "ops/check_linear.h"
#include "ops/float8.h"

namespace treadle {

inline constexpr int64_t kMostExtent = INT64_MAX / 4;

// Of a matrix, in tiles.
struct Tiles {
  int64_t down = 0, across = 0;
};

inline bool CountTiles(Checker& c, NamedTensor input, Tiles* tiles) {
  if (!c.Rank(input.name, input.tensor, 2, 2)) return false;
  // An empty matrix may have any other extent.
  if (std::max(input.tensor->shape[0], input.tensor->shape[1]) > kMostExtent) {
    return c.Fail("%s has shape %s, which is too large to pad", input.name,
                  ShapeText(*input.tensor).c_str());
  }
  *tiles = {CeilDiv(input.tensor->shape[0], kScaleBlock),
            CeilDiv(input.tensor->shape[1], kScaleBlock)};
  return true;
}

inline bool CheckPair(Checker& c, NamedTensor values, NamedTensor scales,
                      Tiles tiles, bool has_square_blocks) {
  const int64_t rows = tiles.down * kScaleBlock;
  return c.Together(values.name, values.tensor, scales.name, scales.tensor) &&
         c.Shape(values.name, values.tensor,
                 {rows, tiles.across * kScaleBlock}) &&
         c.Shape(scales.name, scales.tensor,
                 {has_square_blocks ? tiles.down : rows, tiles.across});
}

// `tiles` are those of the matrix before it is transposed.
inline bool CheckTransposed(Checker& c, NamedTensor values, NamedTensor scales,
                            Tiles tiles, bool has_square_blocks = false) {
  has_square_blocks |= scales.tensor != nullptr && scales.tensor->rank == 2 &&
                       scales.tensor->shape[0] == tiles.across;
  return CheckPair(c, values, scales, {tiles.across, tiles.down},
                   has_square_blocks);
}

}  // namespace treadle

#endif  // TREADLE_OPS_CHECK_TILES_H_
