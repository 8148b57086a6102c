#include "selftest/attend.h"

#include <algorithm>

namespace treadle::selftest {

View PlaceHeads(Builder& b, DataType dtype, const Shape& shape,
                bool may_repeat) {
  if (!b.Has("heads_first")) return b.Place(dtype, shape, may_repeat);
  const auto swapped = [](Shape axes) {
    std::swap(axes.end()[-3], axes.end()[-2]);
    return axes;
  };
  View view = b.Place(dtype, swapped(shape), may_repeat);
  view.shape = shape;
  view.strides = swapped(view.strides);
  return view;
}

std::vector<View> PlaceProjections(Builder& b, const std::vector<Shape>& shapes,
                                   bool may_repeat) {
  const Shape tokens = Leading(shapes.back(), 2);
  const auto is_fused = [&](const Shape& shape) {
    return b.Has("fused") && Leading(shape, 2) == tokens;
  };
  Shape widths;
  for (const Shape& shape : shapes) {
    widths.push_back(is_fused(shape) ? shape.end()[-2] * shape.back() : 0);
  }
  std::vector<View> views(shapes.size());
  if (b.Has("fused")) views = b.PlaceFused(b.Dtype(), tokens, widths);
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (is_fused(shapes[i])) {
      views[i].shape = shapes[i];
      views[i].strides = Join(Leading(views[i].strides), {shapes[i].back(), 1});
    } else {
      views[i] = PlaceHeads(b, b.Dtype(), shapes[i], may_repeat);
    }
  }
  return views;
}

void AddIntegers(Builder& b, std::string_view field, const Shape& shape,
                 DataType dtype, const Shape& values) {
  b.call().Add(field, b.Place(dtype, shape),
               [values](int64_t i) { return static_cast<double>(values[i]); });
}

Packing Pack(const Builder& b, const Shape& lengths) {
  Shape starts = {b.Has("margins") ? 3 : 0};
  for (const int64_t length : lengths) starts.push_back(starts.back() + length);
  return {starts, starts.back() + (b.Has("margins") ? 5 : 0)};
}

void SetHint(Builder& b, std::string_view field, const Shape& lengths) {
  if (b.Has("hints") && !lengths.empty())
    b.Set(field, static_cast<double>(std::ranges::max(lengths)));
  if (b.Has("low_hints")) b.Set(field, 1);
}

void SpoilOffsets(Builder& b, Shape& starts) {
  const int64_t wrong[] = {INT32_MIN, INT32_MAX, -1, starts.back() + 70};
  for (size_t i = 0; i < starts.size(); ++i) {
    if (i % 5 < 4) starts[i] = wrong[i % 5];
  }
  b.call().out_of_range = b.call().has_races = true;
}

void DescribeScores(Builder& b, int64_t heads, int64_t keys) {
  if (b.Has("vast_window")) b.Set("window", 0x1p32 + 1);
  if (b.Has("window_of_one")) b.Set("window", 1);
  if (b.Has("window")) {
    b.Set("window",
          static_cast<double>(b.random().Between(keys / 4 + 2, keys / 2 + 2)));
  }
  if (b.Has("softcap")) b.Set("softcap", b.Has("sharp") ? 30 : 2.5);
  if (b.Has("sharp")) b.Set("scale", 4);
  if (b.Has("negative_scale")) b.Set("scale", b.Has("sharp") ? -4 : -0.11);
  if (b.Has("extreme_sinks")) {
    b.call().Add("sinks", b.Place(b.Dtype("f32_sinks"), {heads}),
                 [](int64_t i) { return i % 2 == 0 ? -kInfinity : 120; });
  } else if (b.Has("sinks")) {
    // About as heavy as all the keys together.
    const double size = std::log(static_cast<double>(keys + 1));
    b.Input("sinks", {heads}, b.Dtype("f32_sinks"),
            b.Uniform(size - 2, size + 1));
  }
}

Approx Dot(Row a, Row b) {
  double sum = 0;
  double magnitude = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    sum += a[i] * b[i];
    magnitude += std::abs(a[i] * b[i]);
  }
  return {sum, (SummationError(std::ssize(a)) + kUlp) * magnitude + kUnderflow};
}

void AddMultiple(Approx factor, Row row, int64_t terms,
                 std::span<Approx> sums) {
  const double error =
      factor.error + (SummationError(terms) + kUlp) * std::abs(factor.value);
  for (size_t i = 0; i < row.size(); ++i) {
    sums[i].value += factor.value * row[i];
    sums[i].error += error * std::abs(row[i]);
  }
}

Attender::Attender(const Call& call, bool causal, double key_scale)
    : sinks_(call.Find("sinks")),
      dtype_(call["query"].dtype),
      causal_(causal),
      window_(call.Scalar("window")),
      softcap_(call.Scalar("softcap")) {
  const auto width = static_cast<double>(call["query"].width());
  scale_ = Computed(key_scale * (call.Flag("scale") ? call.Scalar("scale")
                                                    : 1 / std::sqrt(width)),
                    0, 2);
}

bool Attender::Sees(int64_t position, int64_t key) const {
  return !causal_ ||
         (key <= position &&
          (window_ == 0 || static_cast<double>(position - key) < window_));
}

double Attender::Sink(int64_t head) const {
  return sinks_ != nullptr ? sinks_->values[head] : -kInfinity;
}

std::pair<Approx, Approx> Attender::Score(Row query, Row key) const {
  const Approx score = Dot(query, key) * scale_;
  if (softcap_ == 0) return {score, scale_};
  const Approx tanh = Tanh(score / Constant(softcap_));
  return {tanh * Constant(softcap_), (1 - tanh * tanh) * scale_};
}

Approx Attender::AsOperand(Approx factor) const {
  return MaybeRounded(factor, dtype_, std::max(1.0, std::abs(scale_.value)));
}

Approx Attender::Attend(Row query, int64_t head, const std::vector<Row>& keys,
                        const std::vector<Row>& values,
                        std::span<Approx> out) const {
  std::ranges::fill(out, Approx());
  Values weights;
  weights.reserve(keys.size() + 1);
  for (const Row key : keys) weights.push_back(Score(query, key).first);
  if (Sink(head) != -kInfinity) weights.push_back(Computed(Sink(head), 0));
  if (weights.empty()) return -kInfinity;
  const Approx lse = Softmax(weights);
  for (size_t i = 0; i < values.size(); ++i) {
    AddMultiple(AsOperand(weights[i]), values[i], std::ssize(values), out);
  }
  // The denominator may be the sum of the weights before or after rounding.
  if (!keys.empty()) {
    for (Approx& mean : out) mean = MaybeRounded(mean, dtype_);
  }
  return lse;
}

}  // namespace treadle::selftest
