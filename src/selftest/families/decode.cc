// decode_attention, whose shape is [batch, key heads, queries of each,
// capacity, head size]; embedding, whose shape is the result's; and argmax,
// whose is x's.
#include <algorithm>
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

void DescribeNewToken(Builder& b) {
  const Shape& s = b.shape();
  const int64_t size = s[4];
  const Shape heads = {s[1] * s[2], s[1], s[1]};
  const char* const fields[] = {"query", "key", "value"};
  std::vector<View> fused;
  if (b.Has("fused")) {
    fused = b.PlaceFused(b.Dtype(), {s[0]},
                         {heads[0] * size, heads[1] * size, heads[2] * size});
  }
  for (size_t i = 0; i < heads.size(); ++i) {
    const Shape shape = {s[0], heads[i], size};
    View view = fused.empty() ? b.Place(b.Dtype(), shape, true) : fused[i];
    if (!fused.empty()) {
      view.shape = shape;
      view.strides = {view.strides[0], size, 1};
    }
    b.call().Add(fields[i], view, b.Activations(view, 2));
  }
  b.OutputOver("out", b.call()["query"], b.Dtype("f32_out"));
}

void DescribeAttention(Builder& b) {
  const Shape& s = b.shape();
  const int64_t capacity = s[3];
  DescribeNewToken(b);
  b.Set("scale", b.Has("sharp") ? 4 : b.Has("scale") ? 0.05 : 0);
  const bool spoiled = b.Has("out_of_range");
  b.call().out_of_range = spoiled && s[0] > 0;
  const View view = b.Place(kI32, {s[0]});
  const Array& lengths = b.call().Add(
      "lengths", view,
      [fill = b.Indices(capacity), capacity, spoiled,
       first = b.Has("first_token") ? 0 : capacity - 1](int64_t i) {
        if (spoiled && i % 2 == 0) {
          return static_cast<double>(i % 4 == 0 ? capacity : -1);
        }
        return i == 0 ? static_cast<double>(first) : fill(i);
      });
  if (!spoiled) b.call().CopyToHost("lengths");
  // The caches hold NaN from each sequence's length on.
  for (const char* field : {"key_cache", "value_cache"}) {
    const View cache =
        b.Place(b.Dtype("f32_cache"), {s[0], s[1], capacity, s[4]});
    b.call().Add(
        field, cache, [&lengths, s, fill = b.Uniform(-2, 2)](int64_t i) {
          const int64_t row = i / s[4];
          const double length = lengths.values[row / s[3] / s[1]];
          return static_cast<double>(row % s[3]) < length ? fill(i) : kNaN;
        });
  }
}

// A cache's contents with the new token in its place.
std::vector<double> Appended(const Call& call, const std::string& name) {
  Array& cache = call[name + "_cache"];
  const std::vector<double>& token = call[name].values;
  const std::vector<double>& lengths = call["lengths"].values;
  const int64_t capacity = cache.shape[2];
  const int64_t size = cache.width();
  std::vector<double> values = cache.values;
  for (int64_t i = 0; i < std::ssize(token); ++i) {
    const int64_t head = i / size;
    const auto length = static_cast<int64_t>(lengths[head / cache.shape[1]]);
    if (length < 0 || length >= capacity) continue;
    values[(head * capacity + length) * size + i % size] =
        Round(token[i], cache.dtype);
  }
  cache.expected = Exactly(values);
  return values;
}

void SolveAttention(Call& call) {
  Array& query = call["query"];
  const Shape& cache = call["key_cache"].shape;
  const int64_t group = query.shape[1] / cache[1];
  const int64_t size = cache[3];
  const Approx scale =
      Computed(call.Flag("scale") ? call.Scalar("scale")
                                  : 1 / std::sqrt(static_cast<double>(size)),
               0, 2);
  std::vector<double> keys = Appended(call, "key");
  std::vector<double> values = Appended(call, "value");
  Values out(query.values.size(), kNaN);
  for (int64_t head = 0; head < cache[0] * cache[1]; ++head) {
    const int64_t length =
        static_cast<int64_t>(call["lengths"].values[head / cache[1]]) + 1;
    if (length < 1 || length > cache[2]) continue;
    const auto cached = [&](std::vector<double>& all) {
      return RowOf(all, head, cache[2] * size).first(length * size);
    };
    Values weights =
        Multiply(Exactly(RowOf(query.values, head, group * size)),
                 Transposed(cached(keys), length, size), group, length, size);
    for (Approx& score : weights) score = score * scale;
    for (int64_t i = 0; i < group; ++i) Softmax(RowOf(weights, i, length));
    std::ranges::copy(Multiply(weights, cached(values), group, size, length),
                      RowOf(out, head, group * size).begin());
  }
  call.Expect("out", std::move(out));
}

Shape RandomAttention(Random& random) {
  return {random.Between(0, 3), random.Between(1, 3), random.Between(1, 9),
          RandomWidth(random, 150), RandomWidth(random, 140)};
}

void DescribeEmbedding(Builder& b) {
  const int64_t rows = b.shape().back() > 4096 ? 2 : 11;
  const Shape ids = Leading(b.shape());
  const bool spoiled = b.Has("out_of_range");
  b.call().out_of_range = spoiled && Product(ids) > 0;
  const View view = b.Place(b.IndexType(), ids, !spoiled);
  b.call().Add("ids", view, b.Indices(rows));
  b.Activation("table", {rows, b.shape().back()}, b.Dtype("f32_weight"));
  b.Output("out", b.shape(), b.Dtype("f32_out"));
}

void SolveEmbedding(Call& call) {
  Array& table = call["table"];
  const std::vector<double>& ids = call["ids"].values;
  Values out(call["out"].count(), kNaN);
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const auto id = static_cast<int64_t>(ids[i]);
    if (id < 0 || id >= table.shape[0]) continue;
    std::ranges::copy(RowOf(table.values, id, table.width()),
                      RowOf(out, i, table.width()).begin());
  }
  call.Expect("out", std::move(out));
}

void DescribeArgmax(Builder& b) {
  const Shape shape =
      Join(Leading(b.shape()), {std::max<int64_t>(b.shape().back(), 1)});
  Array& x = b.Activation("x", shape, b.Dtype());
  if (b.Has("negative")) x.fill = b.Uniform(-9, -1);
  if (b.Has("zeros"))
    x.fill = [](int64_t i) { return i % 3 == 2 ? 0.0 : -0.0; };
  if (b.Has("minus_infinity")) x.fill = [](int64_t) { return -kInfinity; };
  if (b.Has("last")) {
    x.fill = [width = x.width()](int64_t i) { return (i + 1) % width == 0; };
  }
  b.Output("out", Leading(b.shape()), b.IndexType());
}

void SolveArgmax(Call& call) {
  Array& x = call["x"];
  Values out(x.rows());
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const Row row = RowOf(x.values, i, x.width());
    size_t best = 0;
    for (size_t j = 1; j < row.size() && !std::isnan(row[best]); ++j) {
      if (std::isnan(row[j]) || row[j] > row[best]) best = j;
    }
    out[i] = static_cast<double>(best);
  }
  call.Expect("out", std::move(out));
}

void AddDecodeFamilies(std::vector<Family>& families) {
  families.push_back(
      {"decode_attention",
       "",
       DescribeAttention,
       SolveAttention,
       "in_place,scale,sharp,first_token,fused,f32_out,f32_cache,any_dtypes,"
       "out_of_range,small,nan",
       {{3, 2, 2, 9, 64}, {3, 1, 3, 5, 10}, {2, 2, 2, 70, 128}},
       {{0, 2, 2, 4, 64},
        {1, 1, 1, 1, 1},
        {2, 3, 1, 33, 8},
        {5, 3, 3, 40, 64},
        {2, 1, 4, 129, 80},
        {2, 2, 5, 65, 96},
        {1, 1, 7, 257, 128},
        {2, 1, 8, 64, 128},
        {1, 2, 2, 100, 256},
        {1, 1, 17, 31, 32},
        {1, 1, 2, 20, 576},
        {2, 1, 2, 1030, 64}},
       {{1, 1, 2, 3100, 128}, {1, 8, 2, 260, 128}, {300, 2, 2, 6, 64}},
       RandomAttention});
  families.push_back(RowFamily(
      "", "embedding", DescribeEmbedding, SolveEmbedding,
      "int32,f32_weight,f32_out,any_dtypes,out_of_range,out_of_range int32,nan,"
      "infinity,subnormal,subnormal f32_out"));
  // The CUDA kernel has larger blocks at this size.
  families.back().chosen = {Chosen({400, 4096}, kBF16, "")};
  families.push_back(RowFamily(
      "argmax", "", DescribeArgmax, SolveArgmax,
      "int32,negative,zeros,minus_infinity,last,nan,infinity,subnormal"));
}

const FamilyRegistration kDecodeFamilies(AddDecodeFamilies);

}  // namespace
}  // namespace treadle::selftest
