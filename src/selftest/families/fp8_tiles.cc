// The operators that write float8 tiles. A shape is that of each input.
#include <algorithm>
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

int64_t Padded(int64_t extent) { return ScaleBlocks(extent) * kScaleBlock; }

// Rows and columns differ in size, so that a mix-up of their scales shows.
Array& UnevenMatrix(Builder& b, std::string_view field, double size) {
  Array& x = b.Activation(field, b.shape(), b.Dtype(), size);
  if (std::ranges::count(x.strides, 0) > 0) return x;
  x.fill = [fill = x.fill, width = x.width(), seed = b.random().Next(),
            has_zeros = b.Has("zeros")](int64_t i) {
    if (has_zeros && (i / width % 3 == 0 || i % width % 5 == 0)) return 0.0;
    const auto halvings =
        Hash(seed, i / width) % 4 + Hash(~seed, i % width) % 4;
    return fill(i) * PowerOfTwo(-static_cast<int>(halvings));
  };
  return x;
}

void DescribeTiles(Builder& b, int64_t parts = 1) {
  int64_t rows = Padded(b.shape()[0]);
  int64_t width = parts * Padded(b.shape()[1]);
  const int64_t scale_rows =
      b.Is("cast") && b.Has("square_blocks") ? kScaleBlock : 1;
  if (!b.Has("only_transposed")) {
    b.Output("out", {rows, width}, kFp8);
    b.Output("scale_out", {rows / scale_rows, width / kScaleBlock}, kF32);
    if (b.Has("no_transposed")) return;
  }
  std::swap(rows, width);
  b.Output("transposed", {rows, width}, kFp8);
  b.Output("transposed_scale", {rows / scale_rows, width / kScaleBlock}, kF32);
}

// y is whole tiles, and `width` wide.
void ExpectBlocks(Call& call, const char* field, const char* scale_field,
                  Values y, int64_t width) {
  if (call.Find(field) == nullptr) return;
  const int64_t scale_rows = call.Flag("square_blocks") ? kScaleBlock : 1;
  Values scales;
  Values block(scale_rows * kScaleBlock);
  for (int64_t top = 0; top < std::ssize(y); top += scale_rows * width) {
    for (int64_t left = 0; left < width; left += kScaleBlock) {
      const auto at = [&](int64_t i) -> Approx& {
        return y[top + left + i / kScaleBlock * width + i % kScaleBlock];
      };
      for (int64_t i = 0; i < std::ssize(block); ++i) block[i] = at(i);
      scales.push_back(Float8Scale(block));
      for (int64_t i = 0; i < std::ssize(block); ++i)
        at(i) = at(i) / scales.back();
    }
  }
  call.Expect(field, std::move(y));
  call.Expect(scale_field, std::move(scales));
}

// Each part has the shape of `input`.
void ExpectTiles(Call& call, const Array& input,
                 const std::vector<Values>& parts) {
  const int64_t rows = Padded(input.rows());
  const int64_t width = std::ssize(parts) * Padded(input.width());
  Values y(rows * width);
  Values transposed(y.size());
  for (int64_t part = 0; part < std::ssize(parts); ++part) {
    for (int64_t i = 0; i < input.count(); ++i) {
      const int64_t row = i / input.width();
      const int64_t column = part * Padded(input.width()) + i % input.width();
      y[row * width + column] = transposed[column * rows + row] =
          parts[part][i];
    }
  }
  ExpectBlocks(call, "out", "scale_out", std::move(y), width);
  ExpectBlocks(call, "transposed", "transposed_scale", std::move(transposed),
               rows);
}

void DescribeCastTiles(Builder& b) {
  UnevenMatrix(b, "x", 2);
  b.SetFlag("square_blocks");
  DescribeTiles(b);
}

void SolveCastTiles(Call& call) {
  ExpectTiles(call, call["x"], {Exactly(call["x"].values)});
}

void DescribeNormTiles(Builder& b) {
  const Array& x = UnevenMatrix(b, "x", 2);
  DescribeNormScale(b, x.width());
  b.Output("rstd_out", {x.rows(), 1}, kF32);
  DescribeTiles(b);
}

void SolveNormTiles(Call& call) {
  Array& x = call["x"];
  const Values scale =
      NormScale(call.Find("weight"), call.Scalar("weight_offset"), x.width());
  Values y(x.count());
  Values rstd(x.rows());
  for (int64_t i = 0; i < x.rows(); ++i) {
    const Row row = RowOf(x.values, i, x.width());
    rstd[i] = Rstd(row, call.Scalar("eps"));
    Normalize(row, rstd[i], scale, std::nullopt, RowOf(y, i, x.width()));
  }
  call.Expect("rstd_out", std::move(rstd));
  ExpectTiles(call, x, {y});
}

void DescribeGatedTiles(Builder& b) {
  const bool is_gradient = b.Is("gradients");
  if (is_gradient) b.Activation("grad_out", b.shape(), b.Dtype(), 1);
  b.Activation("gate", b.shape(), b.Dtype(), 3);
  UnevenMatrix(b, "up", 2);
  DescribeActivation(b);
  DescribeTiles(b, is_gradient ? 2 : 1);
}

void SolveGatedTiles(Call& call) {
  const Array& gates = call["gate"];
  const Row ups = call["up"].values;
  const Array* grad_out = call.Find("grad_out");
  std::vector<Values> parts(grad_out != nullptr ? 2 : 1);
  for (size_t i = 0; i < ups.size(); ++i) {
    const Activated gate = Activate(call, gates.values[i]);
    if (grad_out == nullptr) {
      parts[0].push_back(gate.value * ups[i]);
      continue;
    }
    const Approx grad = grad_out->values[i];
    parts[0].push_back(grad * ups[i] * gate.slope);
    parts[1].push_back(grad * gate.value);
  }
  ExpectTiles(call, gates, parts);
}

Shape RandomMatrix(Random& random) {
  return {random.OneIn(4) ? random.Between(120, 140) : random.Between(0, 20),
          RandomWidth(random, 200)};
}

// The chosen cases have several tiles along both axes.
Family TileFamily(std::string_view ops, void (*describe)(Builder&),
                  void (*solve)(Call&), std::string_view option_sets,
                  const char* options) {
  return {"",
          ops,
          describe,
          solve,
          option_sets,
          {{24, 128}, {11, 37}},
          {{0, 8}, {3, 0}, {1, 1}, {128, 128}, {129, 8}, {1, 136}, {3, 1160}},
          {},
          RandomMatrix,
          {Quick({140, 264}, kBF16, ""), Chosen({263, 136}, kF16, options),
           Chosen({135, 200}, kF32, options, Layout::kPadded),
           Chosen({130, 131}, kBF16, "nan", Layout::kRagged),
           Chosen({130, 136}, kBF16, "nan")}};
}

void AddTileFamilies(std::vector<Family>& families) {
  families.push_back(
      TileFamily("cast_fp8_tiles", DescribeCastTiles, SolveCastTiles,
                 "square_blocks,only_transposed,no_transposed,square_blocks "
                 "only_transposed,zeros,large,subnormal,nan,square_blocks nan",
                 "square_blocks"));
  families.push_back(
      TileFamily("rms_norm_fp8_tiles", DescribeNormTiles, SolveNormTiles,
                 "no_transposed,only_transposed,no_weight,offset "
                 "eps,f32_weight,any_dtypes,zeros,large,nan",
                 "offset"));
  families.push_back(TileFamily(
      "gated_fp8_tiles gated_gradients_fp8_tiles", DescribeGatedTiles,
      SolveGatedTiles,
      "gelu,exact,no_transposed,only_transposed,any_dtypes,zeros,nan", "gelu"));
}

const FamilyRegistration kTileFamilies(AddTileFamilies);

}  // namespace
}  // namespace treadle::selftest
