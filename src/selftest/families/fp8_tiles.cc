// The operators that write float8 tiles. A shape is that of each input.
#include <algorithm>
#include <string>
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

int64_t Padded(int64_t extent) { return ScaleBlocks(extent) * kScaleBlock; }

// Rows and columns differ in size, so that a mix-up of their scales shows.
Array& UnevenMatrix(Builder& b, std::string_view field, const Shape& shape,
                    double size) {
  Array& x = b.Activation(field, shape, b.Dtype(), size);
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

// `rows` and `width` are those of the matrix before it is transposed.
void DescribeTransposed(Builder& b, const char* field, const char* scale_field,
                        int64_t rows, int64_t width, bool is_square) {
  b.Output(field, {width, rows}, kFp8);
  b.Output(scale_field,
           {width / (is_square ? kScaleBlock : 1), rows / kScaleBlock}, kF32);
}

// Of whole tiles.
void DescribeTiles(Builder& b, int64_t rows, int64_t width) {
  const bool is_square = b.Is("cast") && b.Has("square_blocks");
  if (!b.Has("only_transposed")) {
    b.Output("out", {rows, width}, kFp8);
    b.Output("scale_out",
             {rows / (is_square ? kScaleBlock : 1), width / kScaleBlock}, kF32);
    if (b.Has("no_transposed")) return;
  }
  DescribeTransposed(b, "transposed", "transposed_scale", rows, width,
                     is_square || b.Has("square_transposed"));
}

// y is whole tiles, and `width` wide.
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
      scales.push_back(Float8Scale(block));
      for (int64_t i = 0; i < std::ssize(block); ++i)
        at(i) = at(i) / scales.back();
    }
  }
  call.Expect(field, std::move(y));
  call.Expect(scale_field, std::move(scales));
}

struct Part {
  const Array& like;
  Values values;
};

// A matrix of whole tiles, and its transpose.
struct Joined {
  Joined(const std::vector<Part>& parts, bool stacks) {
    for (const Part& part : parts) {
      rows = (stacks ? rows : 0) + Padded(part.like.shape[0]);
      width = (stacks ? 0 : width) + Padded(part.like.shape[1]);
    }
    y = transposed = Values(rows * width);
    int64_t top = 0, left = 0;
    for (const auto& [like, values] : parts) {
      for (int64_t i = 0; i < like.count(); ++i) {
        const int64_t row = top + i / like.width();
        const int64_t column = left + i % like.width();
        y[row * width + column] = transposed[column * rows + row] = values[i];
      }
      (stacks ? top : left) += Padded(like.shape[stacks ? 0 : 1]);
    }
  }

  int64_t rows = 0, width = 0;
  Values y, transposed;
};

void ExpectTiles(Call& call, const std::vector<Part>& parts) {
  const Joined all(parts, call.Flag("below"));
  ExpectBlocks(call, "out", "scale_out", all.y, all.width);
  ExpectBlocks(call, "transposed", "transposed_scale", all.transposed,
               all.rows);
}

void DescribeCastTiles(Builder& b) {
  UnevenMatrix(b, "x", b.shape(), 2);
  b.SetFlag("square_blocks");
  b.SetFlag("below");
  Shape joined = {Padded(b.shape()[0]), Padded(b.shape()[1])};
  if (b.Has("others")) {
    const int axis = b.Has("below") ? 0 : 1;
    for (const int64_t extent : {136, 0, 5}) {
      Shape shape = b.shape();
      shape[axis] = extent;
      UnevenMatrix(b, "others", shape, 8);
      joined[axis] += Padded(extent);
    }
    b.Set("count", 3);
  }
  DescribeTiles(b, joined[0], joined[1]);
}

void SolveCastTiles(Call& call) {
  std::vector<Part> parts = {{call["x"], Exactly(call["x"].values)}};
  for (const Array* other : call.List("others"))
    parts.push_back({*other, Exactly(other->values)});
  ExpectTiles(call, parts);
}

void DescribeNormTiles(Builder& b) {
  const Array& x = UnevenMatrix(b, "x", b.shape(), 2);
  DescribeNormScale(b, x.width());
  if (b.Has("given_rstd")) {
    b.Input("rstd", {x.rows(), 1}, kF32, b.Uniform(0.5, 2));
  } else {
    b.Output("rstd_out", {x.rows(), 1}, kF32);
  }
  DescribeTiles(b, Padded(b.shape()[0]), Padded(b.shape()[1]));
}

void SolveNormTiles(Call& call) {
  Array& x = call["x"];
  const Values scale =
      NormScale(call.Find("weight"), call.Scalar("weight_offset"), x.width());
  Values y(x.count());
  Values rstd(x.rows());
  const Array* given = call.Find("rstd");
  for (int64_t i = 0; i < x.rows(); ++i) {
    const Row row = RowOf(x.values, i, x.width());
    rstd[i] =
        given != nullptr ? given->values[i] : Rstd(row, call.Scalar("eps"));
    Normalize(row, rstd[i], scale, std::nullopt, RowOf(y, i, x.width()));
  }
  call.Expect("rstd_out", std::move(rstd));
  ExpectTiles(call, {{x, y}});
}

void DescribeGatedTiles(Builder& b) {
  const bool is_gradient = b.Is("gradients");
  if (is_gradient) b.Activation("grad_out", b.shape(), b.Dtype(), 1);
  b.Activation("gate", b.shape(), b.Dtype(), 3);
  UnevenMatrix(b, "up", b.shape(), 2);
  DescribeActivation(b);
  const int64_t rows = Padded(b.shape()[0]), width = Padded(b.shape()[1]);
  DescribeTiles(b, rows, (is_gradient ? 2 : 1) * width);
  if (is_gradient && b.Has("hidden")) {
    DescribeTransposed(b, "hidden_transposed", "hidden_transposed_scale", rows,
                       width, !b.Has("square_transposed"));
  }
}

void SolveGatedTiles(Call& call) {
  const Array& gates = call["gate"];
  const Row ups = call["up"].values;
  const Array* grad_out = call.Find("grad_out");
  Values hidden, grad_gate, grad_up;
  for (size_t i = 0; i < ups.size(); ++i) {
    const Activated gate = Activate(call, gates.values[i]);
    hidden.push_back(gate.value * ups[i]);
    if (grad_out == nullptr) continue;
    const Approx grad = grad_out->values[i];
    grad_gate.push_back(grad * ups[i] * gate.slope);
    grad_up.push_back(grad * gate.value);
  }
  if (grad_out == nullptr) return ExpectTiles(call, {{gates, hidden}});
  ExpectTiles(call, {{gates, grad_gate}, {gates, grad_up}});
  const Joined whole({{gates, hidden}}, false);
  ExpectBlocks(call, "hidden_transposed", "hidden_transposed_scale",
               whole.transposed, whole.rows);
}

// The shape's width becomes whole heads of queries, and there are fewer of
// keys.
void DescribeRotaryGradientTiles(Builder& b) {
  const int64_t rows = b.shape()[0], width = b.shape()[1];
  const int64_t size = b.Has("head_128") ? 128 : b.Has("head_16") ? 16 : 64;
  const int64_t heads = (width + size - 1) / size;
  const Shape query = {rows, heads * size},
              key = {rows, (heads + 1) / 2 * size};
  UnevenMatrix(b, "grad_query", query, 2);
  UnevenMatrix(b, "grad_key", key, 2);
  UnevenMatrix(b, "grad_value", b.shape(), 2);
  const Shape table = {b.Has("shared_tables") ? 5 : rows, size};
  for (const char* field : {"cos", "sin"})
    b.Input(field, table, b.Dtype(), b.Uniform(-1, 1));
  DescribeTiles(b, Padded(rows),
                Padded(query[1]) + Padded(key[1]) + Padded(width));
  if (b.Has("no_norms")) return;
  b.Activation("query", query, b.Dtype());
  b.Activation("key", key, b.Dtype());
  for (const char* field : {"q_weight", "k_weight"}) b.Weight(field, {size});
  for (const char* field : {"grad_q_weight", "grad_k_weight"})
    b.Output(field, {size}, b.Dtype("f32_weight"));
  b.Set("eps", b.Has("eps") ? 0.25 : 1e-6);
}

Part HeadGradients(Call& call, const std::string& side,
                   const std::string& weight) {
  const Array& grad = call["grad_" + side];
  const Array& cos = call["cos"];
  const int64_t size = cos.width(), half = size / 2;
  Values y(grad.count());
  std::vector<Sum> sums(size);
  for (int64_t head = 0; head < grad.count() / size; ++head) {
    const int64_t table = head * size / grad.width() % cos.rows() * size;
    const std::span<Approx> own = RowOf(y, head, size);
    for (int64_t j = 0; j < half; ++j) {
      const Approx low = grad.values[head * size + j],
                   high = grad.values[head * size + half + j];
      const double c = cos.values[table + j], s = call["sin"].values[table + j];
      own[j] = low * c + high * s;
      own[half + j] = high * c - low * s;
    }
    if (call.Find(side) == nullptr) continue;
    const Row x = RowOf(call[side].values, head, size);
    NormalizeBackward(x, Rstd(x, call.Scalar("eps")),
                      NormScale(call.Find(weight), 0, size), own, sums);
  }
  call.Expect("grad_" + weight, Totals(sums));
  return {grad, std::move(y)};
}

void SolveRotaryGradientTiles(Call& call) {
  ExpectTiles(call, {HeadGradients(call, "query", "q_weight"),
                     HeadGradients(call, "key", "k_weight"),
                     {call["grad_value"], Exactly(call["grad_value"].values)}});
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
                 "only_transposed,zeros,large,subnormal,nan,square_blocks nan,"
                 "square_transposed,others,others below square_blocks,others "
                 "square_transposed",
                 "square_blocks others below"));
  families.push_back(
      TileFamily("rms_norm_fp8_tiles", DescribeNormTiles, SolveNormTiles,
                 "no_transposed,only_transposed,no_weight,offset "
                 "eps,f32_weight,any_dtypes,zeros,large,nan,square_transposed,"
                 "given_rstd,given_rstd only_transposed square_transposed",
                 "offset square_transposed"));
  families.push_back(TileFamily(
      "gated_fp8_tiles gated_gradients_fp8_tiles", DescribeGatedTiles,
      SolveGatedTiles,
      "gelu,exact,no_transposed,only_transposed,any_dtypes,zeros,nan,hidden,"
      "hidden square_transposed,hidden nan",
      "gelu hidden"));
  families.push_back(TileFamily(
      "rotary_gradients_fp8_tiles", DescribeRotaryGradientTiles,
      SolveRotaryGradientTiles,
      "head_128,head_16 eps,no_norms,no_norms head_128 "
      "shared_tables,shared_tables,"
      "no_transposed,only_transposed,f32_weight,any_dtypes,zeros,nan",
      "head_128 shared_tables"));
}

const FamilyRegistration kTileFamilies(AddTileFamilies);

}  // namespace
}  // namespace treadle::selftest
