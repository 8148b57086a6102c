#include "selftest/codes.h"

#include <cmath>

namespace treadle::selftest {

int64_t GroupOf(const Builder& b) {
  for (const int64_t group : {32, 64, 96, 128, 256, 24, 7}) {
    if (b.Has("group" + std::to_string(group))) return group;
  }
  return 0;
}

Fill WholeNumbers(Builder& b, double low, double high) {
  return [fill = b.Uniform(low, high + 1)](int64_t i) {
    return std::floor(fill(i));
  };
}

Fill Float8Codes(Builder& b, int64_t k) {
  const uint64_t period = b.Has("nan_weight") ? 3 * k + 1 : 0;
  return [seed = b.random().Next(), period](int64_t i) {
    const uint64_t drawn = Hash(seed, i);
    if (period != 0 && (drawn >> 16) % period == 0) return kNaN;
    return Magnitude(drawn % 0x7f, FormatOf(kFp8)) * (drawn >> 63 ? -1 : 1);
  };
}

Dequantized::Dequantized(const Call& call, const std::string& codes,
                         const std::string& prefix)
    : n(Leading(call[codes].shape).back()),
      k(call[codes].width() * (call[codes].dtype == kI32 ? 8 : 1)),
      values(call[codes].rows() * k) {
  const Array& weight = call[codes];
  const Array& scale = call[prefix + "scale"];
  const Array* zero_point = call.Find(prefix + "zero_point");
  const auto group = static_cast<int64_t>(call.Scalar(prefix + "group"));
  const int64_t scale_rows = Leading(scale.shape).back();
  const auto code_at = [&](int64_t i) {
    if (weight.dtype != kI32) return weight.values[i];
    const auto word = static_cast<int64_t>(weight.values[i / 8]);
    return static_cast<double>((word >> (i % 8 * 4) & 15) - 8);
  };
  for (int64_t row = 0; row < weight.rows(); ++row) {
    const int64_t scale_row =
        scale_rows == n ? row : row / n * scale_rows + row % n / kScaleBlock;
    for (int64_t column = 0; column < k; ++column) {
      const int64_t at =
          scale_row * scale.width() + (group == 0 ? 0 : column / group);
      const double zero = zero_point != nullptr ? zero_point->values[at] : 0;
      values[row * k + column] =
          (code_at(row * k + column) - zero) * scale.values[at];
    }
  }
}

}  // namespace treadle::selftest
