#include "selftest/tiles.h"

#include <algorithm>
#include <utility>

namespace treadle::selftest {

void DescribeTransposed(Builder& b, const char* field, const char* scale_field,
                        int64_t rows, int64_t width, bool is_square) {
  b.Output(field, {width, rows}, kFp8);
  b.Output(scale_field,
           {width / (is_square ? kScaleBlock : 1), rows / kScaleBlock}, kF32);
}

Joined::Joined(const std::vector<Part>& parts, bool stacks) {
  for (const Part& part : parts) {
    rows = (stacks ? rows : 0) + Padded(part.shape[0]);
    width = (stacks ? 0 : width) + Padded(part.shape[1]);
  }
  y = transposed = Values(rows * width);
  int64_t top = 0, left = 0;
  for (const auto& [shape, values] : parts) {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t row = top + i / shape[1], column = left + i % shape[1];
      y[row * width + column] = transposed[column * rows + row] = values[i];
    }
    (stacks ? top : left) += Padded(shape[stacks ? 0 : 1]);
  }
}

void ExpectBlocks(Call& call, const char* field, const char* scale_field,
                  Values y, int64_t width) {
  if (call.Find(field) == nullptr) return;
  const int64_t scale_rows =
      call[scale_field].shape[0] == call[field].shape[0] ? 1 : kScaleBlock;
  Values scales;
  Values block(scale_rows * kScaleBlock);
  for (int64_t top = 0; top < std::ssize(y); top += scale_rows * width) {
    for (int64_t left = 0; left < width; left += kScaleBlock) {
      const auto at = [&](int64_t i) -> Approx& {
        return y[top + left + i / kScaleBlock * width + i % kScaleBlock];
      };
      for (int64_t i = 0; i < std::ssize(block); ++i) block[i] = at(i);
      const bool is_open = std::ranges::any_of(
          block, [](Approx each) { return each.error == AnyValue().error; });
      scales.push_back(is_open ? AnyValue() : Float8Scale(block));
      for (int64_t i = 0; i < std::ssize(block); ++i) {
        at(i) = is_open ? AnyValue() : at(i) / scales.back();
        // A block that may be all zeros has any scale, but finite values.
        at(i).error = std::min(at(i).error, 2 * 448.0);
      }
    }
  }
  call.Expect(field, std::move(y));
  call.Expect(scale_field, std::move(scales));
}

}  // namespace treadle::selftest
