// What the cases and the oracles of float8 tiles share.
#ifndef TREADLE_SELFTEST_TILES_H_
#define TREADLE_SELFTEST_TILES_H_

#include <cstdint>
#include <vector>

#include "selftest/formulas.h"

namespace treadle::selftest {

constexpr int64_t Padded(int64_t extent) {
  return ScaleBlocks(extent) * kScaleBlock;
}

// `rows` and `width` are those of the matrix before it is transposed.
void DescribeTransposed(Builder& b, const char* field, const char* scale_field,
                        int64_t rows, int64_t width, bool is_square);

struct Part {
  Shape shape;
  Values values;
};

// A matrix of whole tiles, and its transpose.
struct Joined {
  Joined(const std::vector<Part>& parts, bool stacks);

  int64_t rows = 0, width = 0;
  Values y, transposed;
};

// y is whole tiles, and `width` wide.
void ExpectBlocks(Call& call, const char* field, const char* scale_field,
                  Values y, int64_t width);

}  // namespace treadle::selftest

#endif  // TREADLE_SELFTEST_TILES_H_
