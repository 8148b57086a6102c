// The parts of the oracle that several families share. They follow the
// operators' contracts, and use nothing of the library.
#ifndef TREADLE_SELFTEST_FORMULAS_H_
#define TREADLE_SELFTEST_FORMULAS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "selftest/builder.h"

namespace treadle::selftest {

using Row = std::span<const double>;
using Values = std::vector<Approx>;

template <typename T>
std::span<T> RowOf(std::vector<T>& values, int64_t row, int64_t width) {
  return std::span(values).subspan(row * width, width);
}

Values Exactly(Row values);
Values Totals(const std::vector<Sum>& sums);

// 1 / sqrt(mean(x^2) + eps).
Approx Rstd(Row x, double eps);
// The weight, its offset and eps. Options: no_weight, offset, eps.
void DescribeNormScale(Builder& b, int64_t width);
// offset + weight, an absent weight being ones.
Values NormScale(const Array* weight, double offset, int64_t width);
// x * rstd * scale, the first product rounded to `between` if that is given.
void Normalize(Row x, Approx rstd, const Values& scale,
               std::optional<DataType> between, std::span<Approx> y);
// Replaces a row's upstream gradient by that of x, and adds to the weight's.
void NormalizeBackward(Row x, Approx rstd, const Values& scale,
                       std::span<Approx> gradient,
                       std::vector<Sum>& grad_weight);

// Replaces scores by their softmax, and returns the log of the sum of their
// exponentials.
Approx Softmax(std::span<Approx> scores);

// An activation's value and derivative.
struct Activated {
  Approx value, slope;
};
Activated Silu(Approx x);
// x * sigmoid(alpha * x).
Activated Swish(Approx x, Approx alpha);
Activated TanhGelu(Approx x);
Activated ExactGelu(Approx x);
// Options: limit, alpha, up_offset.
void DescribeSiluOptions(Builder& b);
// For operators with the flags gelu and exact, which are options too.
void DescribeActivation(Builder& b);
Activated Activate(const Call& call, Approx gate);

std::vector<double> Transposed(Row matrix, int64_t rows, int64_t columns);
// a [m, k] * b [k, n], each term having a further relative error.
Values Multiply(const Values& a, Row b, int64_t m, int64_t n, int64_t k,
                double term_error = 0);

inline constexpr int64_t kScaleBlock = 128;
constexpr int64_t ScaleBlocks(int64_t extent) {
  return (extent + kScaleBlock - 1) / kScaleBlock;
}
// The scale that these values get, of which a NaN does not count.
Approx Float8Scale(std::span<const Approx> values);

// The outputs of a float8 operator. Options: given_scale, saturate, block128.
void DescribeQuantized(Builder& b, const Shape& shape);
// The shape that those options can serve.
Shape QuantizedShape(const Builder& b);
void ExpectQuantized(Call& call, Values y);

}  // namespace treadle::selftest

#endif  // TREADLE_SELFTEST_FORMULAS_H_
