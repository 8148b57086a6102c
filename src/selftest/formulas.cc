#include "selftest/formulas.h"

#include <algorithm>
#include <numbers>
#include <utility>

namespace treadle::selftest {

Values Exactly(Row values) { return {values.begin(), values.end()}; }

Values Totals(const std::vector<Sum>& sums) {
  Values totals;
  totals.reserve(sums.size());
  for (const Sum& sum : sums) totals.push_back(sum.Total());
  return totals;
}

Approx Rstd(Row x, double eps) {
  Sum squares;
  for (const double value : x) squares.Add(Computed(value * value, 0));
  if (std::isinf(squares.Total().value)) return 0;
  return 1 / Sqrt(squares.Total() /
                      static_cast<double>(std::max<size_t>(x.size(), 1)) +
                  Constant(eps));
}

void DescribeNormScale(Builder& b, int64_t width) {
  if (!b.Has("no_weight") || b.Is("gemma")) b.Weight("weight", {width});
  b.Set("weight_offset", b.Has("offset") ? 1 : 0);
  b.Set("eps", b.Has("eps") ? 0.25 : 1e-6);
}

Values NormScale(const Array* weight, double offset, int64_t width) {
  Values scale(width);
  for (int64_t i = 0; i < width; ++i) {
    scale[i] = Constant(offset) + (weight != nullptr ? weight->values[i] : 1);
  }
  return scale;
}

void Normalize(Row x, Approx rstd, const Values& scale,
               std::optional<DataType> between, std::span<Approx> y) {
  for (size_t i = 0; i < x.size(); ++i) {
    const Approx normal = x[i] * rstd;
    y[i] = (between ? Rounded(normal, *between) : normal) * scale[i];
  }
}

void NormalizeBackward(Row x, Approx rstd, const Values& scale,
                       std::span<Approx> gradient,
                       std::vector<Sum>& grad_weight) {
  Sum projection;
  for (size_t i = 0; i < x.size(); ++i) {
    const Approx term = gradient[i] * (x[i] * rstd);
    grad_weight[i].Add(term);
    projection.Add(term * scale[i]);
  }
  const Approx mean = projection.Total() / static_cast<double>(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    gradient[i] = rstd * (gradient[i] * scale[i] - x[i] * rstd * mean);
  }
}

Approx Softmax(std::span<Approx> scores) {
  double largest = -kInfinity;
  for (const Approx& score : scores) largest = std::max(largest, score.value);
  // A kernel may scale the score and the maximum before it subtracts.
  const Approx shift = Computed(largest, 0);
  Sum sum;
  for (Approx& score : scores) {
    score = Exp(Computed(score.value, score.error) - shift);
    sum.Add(score);
  }
  const Approx inverse = 1 / sum.Total();
  for (Approx& score : scores) score = score * inverse;
  return largest + Log(sum.Total());
}

Activated Silu(Approx x) {
  const Approx sigmoid = Sigmoid(x);
  return {x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))};
}

Activated Swish(Approx x, Approx alpha) {
  const Approx sigmoid = Sigmoid(alpha * x);
  return {x * sigmoid, sigmoid * (1 + alpha * x * (1 - sigmoid))};
}

Activated TanhGelu(Approx x) {
  const Approx k = Constant(std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  const Approx cubic = Constant(0.044715) * x * x;
  const Approx tanh = Tanh(k * x * (1 + cubic));
  const Approx share = 0.5 * (1 + tanh);
  return {x * share, share + 0.5 * x * (1 - tanh * tanh) * k * (1 + 3 * cubic)};
}

Activated ExactGelu(Approx x) {
  const Approx z = x * Constant(1 / std::numbers::sqrt2);
  const Approx share = 0.5 * (1 + Erf(z));
  return {x * share,
          share + z * Exp(-(z * z)) * Constant(std::numbers::inv_sqrtpi)};
}

Activated Activate(const Call& call, Approx gate) {
  if (!call.Flag("gelu")) return Silu(gate);
  return call.Flag("exact") ? ExactGelu(gate) : TanhGelu(gate);
}

void DescribeSiluOptions(Builder& b) {
  // Every dtype holds this limit, so some elements equal it.
  b.Set("limit", b.Has("limit") ? 1.5 : 0);
  b.Set("alpha_minus_one", b.Has("alpha") ? 0.702 : 0);
  b.Set("up_offset", b.Has("up_offset") ? 1 : 0);
}

void DescribeActivation(Builder& b) {
  b.Set("gelu", b.Has("gelu") || b.Has("exact") ? 1 : 0);
  b.SetFlag("exact");
}

std::vector<double> Transposed(Row matrix, int64_t rows, int64_t columns) {
  std::vector<double> result(matrix.size());
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      result[j * rows + i] = matrix[i * columns + j];
    }
  }
  return result;
}

Values Multiply(const Values& a, Row b, int64_t m, int64_t n, int64_t k,
                double term_error) {
  const double relative = SummationError(k) + kUlp + term_error;
  Values product(m * n, Approx(0, static_cast<double>(k) * kUnderflow));
  for (int64_t i = 0; i < m; ++i) {
    Approx* const row = product.data() + i * n;
    for (int64_t p = 0; p < k; ++p) {
      const Approx left = a[i * k + p];
      const double error = left.error + relative * std::abs(left.value);
      const double* const right = b.data() + p * n;
      for (int64_t j = 0; j < n; ++j) {
        row[j].value += left.value * right[j];
        row[j].error += error * std::abs(right[j]);
      }
    }
  }
  return product;
}

Approx Float8Scale(std::span<const Approx> values) {
  double low = 1e-10;
  double high = low;
  for (const Approx& y : values) {
    low = std::max(low, std::abs(y.value) - y.error);
    high = std::max(high, std::abs(y.value) + y.error);
  }
  return Approx((low + high) / 2, (high - low) / 2) / 448;
}

Shape QuantizedShape(const Builder& b) {
  Shape shape = b.shape();
  if (b.Has("block128")) shape.back() = ScaleBlocks(shape.back()) * kScaleBlock;
  return shape;
}

void DescribeQuantized(Builder& b, const Shape& shape) {
  b.Output("out", shape, kFp8);
  if (b.Has("given_scale")) {
    const double scale = b.Has("saturate") ? 1e-3 : 0.03;
    b.Input("scale", {1}, kF32, b.Uniform(scale, 2 * scale));
    return;
  }
  const bool blocks = b.Has("block128");
  b.Set("scale_block", blocks ? kScaleBlock : 0);
  b.Output("scale_out",
           Join(Leading(shape), {blocks ? shape.back() / kScaleBlock : 1}),
           kF32);
}

void ExpectQuantized(Call& call, Values y) {
  const Array* given = call.Find("scale");
  const int64_t block =
      call.Flag("scale_block") ? kScaleBlock : call["out"].width();
  Values scales;
  const int64_t blocks =
      call.Flag("scale_block") ? std::ssize(y) / block : call["out"].rows();
  for (int64_t i = 0; i < blocks; ++i) {
    const std::span<Approx> values = RowOf(y, i, block);
    scales.push_back(given != nullptr ? given->values[0] : Float8Scale(values));
    for (Approx& value : values) value = value / scales.back();
  }
  call.Expect("out", std::move(y));
  call.Expect("scale_out", std::move(scales));
}

}  // namespace treadle::selftest
