// linear_fp8. A shape is [M, N, K].
#include <algorithm>
#include <cmath>
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

// Hopper's tensor cores cut each term of a float8 sum to this many bits below
// the leading one of the largest term or partial sum.
constexpr int kTensorCoreBits = 13;

// Small whole numbers lose no bit to that, so they keep the bound narrow.
void DescribeFactor(Builder& b, std::string_view field, const Shape& shape) {
  if (b.Has("fractions") || b.Has("nan")) {
    b.Activation(field, shape, kFp8, 448);
    return;
  }
  b.Input(field, shape, kFp8,
          [fill = b.Uniform(-7, 7)](int64_t i) { return std::round(fill(i)); });
}

// With tuned_scales they have the strides that cuBLAS needs.
void DescribeScales(Builder& b, std::string_view field, int64_t rows,
                    bool are_of_squares) {
  const Shape shape = {are_of_squares ? ScaleBlocks(rows) : rows,
                       ScaleBlocks(b.shape()[2])};
  const double size = b.Has("fractions") || b.Has("nan") ? 1e-3 : 0.1;
  const Fill fill = b.Uniform(size / 8, size);
  if (!b.Has("tuned_scales")) {
    b.Input(field, shape, kF32, fill);
    return;
  }
  const Shape strides =
      are_of_squares ? Shape{(shape[1] + 3) / 4 * 4, 1} : Shape{1, rows};
  b.call().Add(field, b.call().Allocate(kF32, shape, strides), fill);
}

void DescribeFp8Product(Builder& b) {
  const int64_t m = b.shape()[0], n = b.shape()[1], k = b.shape()[2];
  DescribeFactor(b, "x", {m, k});
  DescribeScales(b, "x_scale", m, false);
  DescribeFactor(b, "weight", {n, k});
  DescribeScales(b, "weight_scale", n, b.Has("square_blocks"));
  if (b.Has("bias")) b.Weight("bias", {n});
  if (!b.Has("addend")) {
    b.Output("out", {m, n}, b.Dtype());
    return;
  }
  b.OutputOver("out", b.Activation("addend", {m, n}, b.Dtype()), b.Dtype());
}

// The sum over the columns that share their scales.
Approx BlockSum(Row x, Row weight) {
  double sum = 0;
  double largest = 0;
  double magnitude = 0;
  bool are_whole = true;
  for (size_t i = 0; i < x.size(); ++i) {
    const double term = x[i] * weight[i];
    sum += term;
    magnitude += std::abs(term);
    largest = std::max({largest, std::abs(term), std::abs(sum)});
    are_whole = are_whole && term == std::round(term);
  }
  if (are_whole && magnitude < PowerOfTwo(kTensorCoreBits)) return sum;
  return {sum, static_cast<double>(x.size() + 8) * largest *
                   PowerOfTwo(-kTensorCoreBits)};
}

void SolveFp8Product(Call& call) {
  const Array& x = call["x"];
  const Array& weight = call["weight"];
  const Array& weight_scale = call["weight_scale"];
  const Array* bias = call.Find("bias");
  const Array* addend = call.Find("addend");
  const int64_t n = weight.rows(), k = x.width(), blocks = ScaleBlocks(k);
  const int64_t scale_rows = weight_scale.rows() == n ? 1 : kScaleBlock;
  const DataType dtype = call["out"].dtype;
  Values out(x.rows() * n);
  for (int64_t index = 0; index < std::ssize(out); ++index) {
    const int64_t i = index / n, j = index % n;
    Sum sum;
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t first = block * kScaleBlock;
      const int64_t count = std::min(kScaleBlock, k - first);
      sum.Add(BlockSum(Row(x.values).subspan(i * k + first, count),
                       Row(weight.values).subspan(j * k + first, count)) *
              call["x_scale"].values[i * blocks + block] *
              weight_scale.values[j / scale_rows * blocks + block]);
    }
    // The two additions may come in either order.
    Approx total = sum.Total();
    const double of_bias = bias != nullptr ? bias->values[j] : 0;
    const double of_addend = addend != nullptr ? addend->values[index] : 0;
    if (bias != nullptr || addend != nullptr)
      total = MaybeRounded(total, dtype);
    if (bias != nullptr && addend != nullptr) {
      const double between = std::max(std::abs(total.value + of_bias),
                                      std::abs(total.value + of_addend));
      total.error = MaybeRounded({between, total.error}, dtype).error;
    }
    out[index] = total + of_bias + of_addend;
  }
  call.Expect("out", std::move(out));
}

Shape RandomFp8Product(Random& random) {
  if (random.OneIn(2)) {
    return {8 * random.Between(1, 3), 8 * random.Between(1, 20),
            16 * random.Between(1, 20)};
  }
  return {random.Between(0, 12), RandomWidth(random, 150),
          RandomWidth(random, 300)};
}

void AddFp8ProductFamily(std::vector<Family>& families) {
  families.push_back(
      {"",
       "linear_fp8",
       DescribeFp8Product,
       SolveFp8Product,
       "square_blocks,tuned_scales,tuned_scales square_blocks,bias,addend,"
       "addend in_place,bias addend,fractions,f32_weight bias,any_dtypes "
       "addend,nan",
       {{8, 16, 128}, {5, 7, 141}, {8, 136, 272}},
       {{0, 8, 16},
        {8, 0, 16},
        {8, 8, 0},
        {1, 1, 1},
        {1, 130, 16},
        {131, 3, 7}},
       {},
       RandomFp8Product,
       {Quick({16, 264, 656}, kBF16, "tuned_scales square_blocks"),
        // The CPU streams the weight past up to 16 rows.
        Quick({1, 200, 416}, kF32, "bias"),
        Quick({2, 131, 160}, kF32, "square_blocks addend in_place"),
        Quick({4, 7, 256}, kF16, "nan"),
        Quick({6, 100, 288}, kF32, "tuned_scales"),
        Quick({13, 260, 384}, kF32, "square_blocks bias"),
        // Its blocked product takes several rounds, the last of an odd depth.
        Quick({20, 70, 1157}, kF32, "tuned_scales bias addend"),
        Quick({136, 24, 384}, kF32, "tuned_scales"),
        // Hopper's blocks take several tiles, and then parts of one.
        Chosen({270, 264, 272}, kF16, "square_blocks"),
        Quick({17200, 8, 16}, kBF16, "square_blocks"),
        Chosen({3, 34000, 144}, kBF16, "square_blocks fractions"),
        Quick({9, 136, 5008}, kF16, "square_blocks"),
        Chosen({128, 256, 256}, kBF16, "tuned_scales square_blocks addend"),
        Chosen({24, 136, 640}, kF16, "tuned_scales square_blocks bias addend"),
        Chosen({24, 136, 256}, kF32, "tuned_scales square_blocks addend"),
        Chosen({8, 40, 4096}, kF32, "tuned_scales fractions",
               Layout::kPadded)}});
}

const FamilyRegistration kFp8ProductFamily(AddFp8ProductFamily);

}  // namespace
}  // namespace treadle::selftest
