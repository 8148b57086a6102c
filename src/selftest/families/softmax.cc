// The causal softmax. A shape is that of x, less what would make S exceed L.
#include <algorithm>
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

// The columns of a row that are not masked.
int64_t Visible(const Shape& shape, int64_t row) {
  const int64_t queries = shape[shape.size() - 2];
  return row % queries + shape.back() - queries + 1;
}

// Masked columns hold NaN, which spoils the row of a kernel that reads them.
Array& AddMasked(Builder& b, std::string_view field, const View& view,
                 const Fill& fill) {
  return b.call().Add(field, view, [shape = view.shape, fill](int64_t i) {
    const int64_t row = i / shape.back();
    return i - row * shape.back() < Visible(shape, row) ? fill(i) : kNaN;
  });
}

void DescribeSoftmax(Builder& b) {
  Shape shape = b.shape().size() > 1 ? b.shape() : Join({1}, b.shape());
  int64_t& queries = shape[shape.size() - 2];
  queries = std::min(queries, shape.back());
  b.Set("scale", b.Has("negative_scale") ? -0.7 : b.Has("scale") ? 0.088 : 1);
  const View view = b.Place(b.Dtype(), shape);
  const Fill scores = b.Activations(view, 5);
  if (!b.Is("backward")) {
    // As where a padding mask has been added.
    const bool padded = b.Has("minus_infinity");
    AddMasked(b, "x", view, [scores, padded, width = shape.back()](int64_t i) {
      return padded && i % width < width * 3 / 4 ? -kInfinity : scores(i);
    });
    b.OutputOver("out", view, b.Dtype("f32_out"));
    return;
  }
  AddMasked(b, "grad_out", view, scores);
  const Array& out =
      AddMasked(b, "out", b.Place(b.Dtype("f32_out"), shape),
                b.Uniform(0, 2.0 / static_cast<double>(shape.back() + 1)));
  b.OutputOver("grad_x", view, b.Dtype(), &out);
}

void SolveSoftmax(Call& call) {
  Array& x = call["x"];
  const Approx scale = Constant(call.Scalar("scale"));
  Values out(x.values.size());
  for (int64_t row = 0, rows = x.rows(); row < rows; ++row) {
    const Row in = RowOf(x.values, row, x.width());
    const auto scores = RowOf(out, row, x.width()).first(Visible(x.shape, row));
    for (size_t j = 0; j < scores.size(); ++j) scores[j] = in[j] * scale;
    Softmax(scores);
  }
  call.Expect("out", std::move(out));
}

void SolveSoftmaxBackward(Call& call) {
  const Array& out = call["out"];
  const std::vector<double>& upstream = call["grad_out"].values;
  const Approx scale = Constant(call.Scalar("scale"));
  Values grad_x(upstream.size());
  for (int64_t row = 0, rows = out.rows(); row < rows; ++row) {
    const int64_t first = row * out.width();
    const int64_t end = first + Visible(out.shape, row);
    Sum sum;
    for (int64_t i = first; i < end; ++i) {
      sum.Add(Approx(upstream[i]) * out.values[i]);
    }
    const Approx mean = sum.Total();
    for (int64_t i = first; i < end; ++i) {
      const Approx factor = scale * out.values[i];
      grad_x[i] = factor * upstream[i] - factor * mean;
    }
  }
  call.Expect("grad_x", std::move(grad_x));
}

Family WithSquares(Family family) {
  family.boundaries.push_back({2, 33, 33});
  family.boundaries.push_back({130, 136});
  family.large = {{8250, 8, 8}, {36, 128, 128}, {1040, 1040}, {3, 131072}};
  // Rows aligned to 8 bytes, in each of a GPU's kinds of team.
  family.chosen = {
      Quick({5, 132}, kF16, "scale"), Chosen({33, 132, 132}, kBF16, ""),
      Chosen({1060, 1060}, kF16, "in_place"), Chosen({2, 8196}, kBF16, "")};
  return family;
}

void AddSoftmaxFamilies(std::vector<Family>& families) {
  families.push_back(WithSquares(RowFamily(
      "causal_softmax", "", DescribeSoftmax, SolveSoftmax,
      "in_place,scale,negative_scale,minus_infinity,f32_out,any_dtypes,large,"
      "large negative_scale,nan,infinity,subnormal")));
  families.push_back(WithSquares(RowFamily(
      "causal_softmax_backward", "", DescribeSoftmax, SolveSoftmaxBackward,
      "in_place,in_place "
      "crossed,scale,negative_scale,f32_out,any_dtypes,large,nan,infinity,"
      "subnormal")));
}

const FamilyRegistration kSoftmaxFamilies(AddSoftmaxFamilies);

}  // namespace
}  // namespace treadle::selftest
