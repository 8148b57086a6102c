// linear_quantized, its gradient and dequantize. A shape is [batch..., M, N,
// K], and int4 rounds K up to whole words.
#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "selftest/codes.h"

namespace treadle::selftest {
namespace {

// The weight is int4 unless an option says otherwise. Returns K.
int64_t DescribeQuantizedWeight(Builder& b, int64_t n, int64_t k) {
  // Were codes and x both to repeat, all terms of a sum would be equal, and
  // their roundings would not cancel as the bound assumes.
  const auto add_codes = [&](int64_t width, DataType dtype, Fill fill) {
    b.call().Add("weight", b.Place(dtype, {n, width}, b.Is("dequantize")),
                 std::move(fill));
  };
  double largest = 8;
  if (b.Has("fp8")) {
    largest = 448;
    add_codes(k, kFp8, Float8Codes(b, k));
  } else if (b.Has("int8")) {
    largest = 128;
    add_codes(k, kI8, WholeNumbers(b, -128, 127));
  } else {
    k = (k + 7) / 8 * 8;
    add_codes(k / 8, kI32, WholeNumbers(b, INT32_MIN, INT32_MAX));
  }
  const int64_t group = GroupOf(b);
  b.Set("group", static_cast<double>(group));
  const Shape shape = {b.Has("block_scales") ? ScaleBlocks(n) : n,
                       group == 0 ? 1 : (k + group - 1) / group};
  const DataType dtype = b.Dtype("f32_scale");
  const Fill scales = b.Uniform(-1 / largest, 2 / largest);
  if (b.Has("one_scale")) {
    b.call().Add("scale", b.call().Allocate(dtype, shape, {0, 0}), scales);
  } else {
    b.Input("scale", shape, dtype, scales);
  }
  if (b.Has("zero_point") && !b.Has("fp8")) {
    b.Input("zero_point", shape, kI8,
            WholeNumbers(b, -largest, std::min(largest, 127.0)));
  }
  return k;
}

void DescribeQuantizedProduct(Builder& b) {
  const Shape rows = b.Has("vector") ? Shape{} : Leading(b.shape(), 2);
  const int64_t n = Leading(b.shape()).back();
  const int64_t k = DescribeQuantizedWeight(b, n, b.shape().back());
  if (b.Is("dequantize")) {
    b.Output("out", {n, k}, b.Dtype("f32_out"));
  } else if (b.Is("backward")) {
    b.Activation("grad_out", Join(rows, {n}), b.Dtype(), 1);
    if (!b.Has("bias") || !b.Has("only_bias"))
      b.Output("grad_x", Join(rows, {k}), b.Dtype("f32_out"));
    if (b.Has("bias")) b.Output("grad_bias", {n}, b.Dtype("f32_out"));
  } else {
    b.Activation("x", Join(rows, {k}), b.Dtype(), 1);
    if (b.Has("bias")) b.Weight("bias", {n});
    b.Output("out", Join(rows, {n}), b.Dtype("f32_out"));
  }
}

// rows * weight [k, n], where each weight may have been rounded to the dtype of
// the rows.
Values MultiplyRounded(const Array& rows, Row weight, int64_t n) {
  const Format format = FormatOf(rows.dtype);
  const double rounding = PowerOfTwo(-format.fraction_bits - 1);
  Values product = Multiply(Exactly(rows.values), weight, rows.rows(), n,
                            rows.width(), rounding + kUlp);
  for (int64_t i = 0; i < rows.rows(); ++i) {
    double magnitude = 0;
    for (const double x :
         Row(rows.values).subspan(i * rows.width(), rows.width()))
      magnitude += std::abs(x);
    // The rounding of a subnormal weight is not relative to it.
    for (Approx& sum : RowOf(product, i, n))
      sum.error += magnitude * rounding * PowerOfTwo(format.min_exponent);
  }
  return product;
}

void SolveLinearQuantized(Call& call) {
  const Dequantized w(call);
  Values out = MultiplyRounded(call["x"], Transposed(w.values, w.n, w.k), w.n);
  if (const Array* bias = call.Find("bias")) {
    for (int64_t i = 0; i < std::ssize(out); ++i) {
      Sum sum;
      sum.Add(out[i]);
      sum.Add(bias->values[i % w.n]);
      out[i] = sum.Total();
    }
  }
  call.Expect("out", std::move(out));
}

void SolveLinearQuantizedBackward(Call& call) {
  const Dequantized w(call);
  const Array& grad_out = call["grad_out"];
  call.Expect("grad_x", MultiplyRounded(grad_out, w.values, w.k));
  std::vector<Sum> grad_bias(w.n);
  for (int64_t i = 0; i < grad_out.count(); ++i)
    grad_bias[i % w.n].Add(grad_out.values[i]);
  call.Expect("grad_bias", Totals(grad_bias));
}

void SolveDequantize(Call& call) {
  Values out = Exactly(Dequantized(call).values);
  for (Approx& weight : out) weight = Computed(weight.value, 0);
  call.Expect("out", std::move(out));
}

Shape RandomQuantizedProduct(Random& random) {
  const Shape batch = RandomExtents(random, random.OneIn(4) ? 2 : 0);
  return Join(batch,
              {random.Between(0, batch.empty() && random.OneIn(2) ? 40 : 4),
               RandomWidth(random, 150),
               random.OneIn(2) ? 32 * random.Between(0, 20)
                               : RandomWidth(random, 400)});
}

// Each format with each tuned group, on each number of rows that has a kernel
// of its own. An f32 result keeps the rounding of the sums from hiding a fault.
std::vector<Case> TunedQuantizedProducts() {
  std::vector<Case> cases;
  size_t turn = 0;
  for (const int64_t m : {1, 2, 3, 8, 11, 16, 30, 64, 140}) {
    for (const char* format :
         {"", "zero_point", "int8", "int8 zero_point", "fp8"}) {
      constexpr const char* kGroups[] = {"group32", "group64", "group128",
                                         "f32_scale"};
      const int64_t n = m <= 16 ? 72 : 40;
      const int64_t k = (m <= 16 ? 1024 : 256) + (turn % 7 < 2 ? 0 : 128);
      std::string options = std::string(kGroups[turn % 4]) + ' ' + format;
      if (options.back() == ' ') options.pop_back();
      cases.push_back(Chosen({m, n, k}, kFloatTypes[turn % 3], options));
      cases.back().quick = turn++ % 4 == 0;
    }
  }
  cases.insert(
      cases.end(),
      {Quick({1, 264, 576}, kBF16, "group64 bias"),
       Chosen({1, 37, 14336}, kBF16, "group128"),
       Chosen({5, 16, 8192}, kF16, "group32 zero_point f32_out"),
       Chosen({1, 2130, 2080}, kBF16, "int8 group128 zero_point"),
       Chosen({13, 24, 4384}, kF16, "group128 zero_point bias"),
       Chosen({4, 4500, 128}, kBF16, "group128 bias"),
       Chosen({1, 300, 640}, kBF16, "fp8 group128 block_scales f32_scale"),
       Chosen({20, 300, 272}, kF16, "fp8 group128 block_scales nan_weight"),
       Chosen({270, 136, 256}, kBF16, "group128 zero_point bias"),
       Chosen({7, 40, 512}, kBF16, "int8 group128", Layout::kPadded),
       // The CPU's look-up of int4: a last tile and a last group that are
       // short.
       Quick({1, 39, 576}, kBF16, "group128 zero_point f32_out"),
       Chosen({2, 13, 192}, kBF16, "group64 zero_point f32_out"),
       Chosen({2, 10, 320}, kBF16, "group64 infinity"),
       Chosen({7, 35, 192}, kF32, "zero_point large"),
       // Hopper's kernel of few rows: each width of its teams, and their rings.
       Quick({9, 8500, 160}, kF16, "group128 zero_point bias"),
       Quick({16, 70, 6688}, kBF16, "int8 group256 zero_point f32_out"),
       Quick({27, 2200, 1312}, kBF16, "group128 zero_point"),
       Chosen({32, 2200, 800}, kF16, "int8 bias"),
       Chosen({18, 2200, 640}, kBF16, "fp8 group128 block_scales nan_weight"),
       Chosen({2, 4300, 3328}, kF16, "fp8 group128 f32_scale bias")});
  return cases;
}

Family QuantizedWeightFamily(std::string_view op, void (*solve)(Call&),
                             std::vector<Case> chosen) {
  return {"",
          op,
          DescribeQuantizedProduct,
          solve,
          "group32,group64 zero_point,group128 bias,group256 f32_scale,"
          "group24 zero_point,group7,int8,int8 group32 zero_point,"
          "int8 group7 block_scales zero_point,fp8,fp8 one_scale f32_scale,"
          "fp8 group128 block_scales,fp8 group24 nan_weight,fp8 nan_weight,"
          "vector bias,bias only_bias,f32_out group32,any_dtypes bias group64,"
          "large group32,small group32,nan group64,infinity group32",
          {{3, 24, 256}, {5, 7, 41}, {2, 9, 136, 160}},
          {{0, 8, 16},
           {3, 0, 16},
           {3, 8, 0},
           {40, 8, 0},
           {1, 1, 1},
           {1, 130, 16},
           {131, 3, 7},
           {2, 1, 2, 2, 8, 64}},
          {},
          RandomQuantizedProduct,
          std::move(chosen)};
}

void AddQuantizedWeightFamilies(std::vector<Family>& families) {
  // On the CPU the composites take these, whose rows are unevenly spaced, and
  // split their weights in two.
  const std::vector<Case> in_parts = {
      Chosen({2, 2, 1030, 1040}, kBF16, "group24 zero_point block_scales bias",
             Layout::kPadded),
      Chosen({2, 2, 1030, 1030}, kF32, "int8", Layout::kTransposed)};
  std::vector<Case> products = TunedQuantizedProducts();
  products.insert(products.end(), in_parts.begin(), in_parts.end());
  families.push_back(QuantizedWeightFamily("linear_quantized",
                                           SolveLinearQuantized, products));
  families.push_back(QuantizedWeightFamily(
      "linear_quantized_backward", SolveLinearQuantizedBackward, in_parts));
  families.push_back(QuantizedWeightFamily(
      "dequantize", SolveDequantize,
      {Chosen({1, 70, 4224}, kBF16, "group128 zero_point"),
       Chosen({1, 300, 528}, kF16, "fp8 group128 block_scales")}));
}

const FamilyRegistration kQuantizedWeightFamilies(AddQuantizedWeightFamilies);

}  // namespace
}  // namespace treadle::selftest
