// The operators that write float8 tiles. A shape is that of each input.
#include <algorithm>
#include <string>
#include <utility>

#include "selftest/tiles.h"

namespace treadle::selftest {
namespace {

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

void ExpectTiles(Call& call, const std::vector<Part>& parts) {
  const Joined all(parts, call.Flag("below"));
  ExpectBlocks(call, "out", "scale_out", all.y, all.width);
  ExpectBlocks(call, "transposed", "transposed_scale", all.transposed,
               all.rows);
}

// Expects y in the optional output of a float dtype, and gives what is cast.
Part AsWritten(Call& call, std::string_view field, const Shape& shape,
               Values y) {
  call.Expect(field, y);
  if (const Array* written = call.Find(field)) {
    for (Approx& each : y) each = Rounded(each, written->dtype);
  }
  return {shape, std::move(y)};
}

void DescribeCastTiles(Builder& b) {
  UnevenMatrix(b, "x", b.shape(), 2);
  b.SetFlag("square_blocks");
  b.SetFlag("below");
  Shape joined = {Padded(b.shape()[0]), Padded(b.shape()[1])};
  if (b.Has("others")) {
    const int axis = b.Has("below") ? 0 : 1;
    // More than one launch of the CUDA kernel takes.
    const Shape extents =
        b.Has("many") ? Shape{8, 16, 136, 8, 24} : Shape{136, 0, 5};
    for (const int64_t extent : extents) {
      Shape shape = b.shape();
      shape[axis] = extent;
      UnevenMatrix(b, "others", shape, 8);
      joined[axis] += Padded(extent);
    }
    b.Set("count", static_cast<double>(extents.size()));
  }
  DescribeTiles(b, joined[0], joined[1]);
}

void SolveCastTiles(Call& call) {
  std::vector<Part> parts = {{call["x"].shape, Exactly(call["x"].values)}};
  for (const Array* other : call.List("others"))
    parts.push_back({other->shape, Exactly(other->values)});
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
  if (b.Has("rounded")) b.Output("normed", b.shape(), b.Dtype());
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
  ExpectTiles(call, {AsWritten(call, "normed", x.shape, std::move(y))});
}

void DescribeNormGradientTiles(Builder& b) {
  UnevenMatrix(b, "grad_out", b.shape(), 2);
  if (!b.Has("no_residual")) UnevenMatrix(b, "grad_residual", b.shape(), 2);
  const Array& x = b.Activation("x", b.shape(), b.Dtype());
  DescribeNormScale(b, x.width());
  b.Input("rstd", {x.rows(), 1}, kF32, b.Uniform(0.5, 2));
  b.Output("grad_x", b.shape(), b.Dtype());
  if (!b.Has("frozen"))
    b.Output("grad_weight", {x.width()}, b.Dtype("f32_weight"));
  if (!b.Has("no_float8"))
    DescribeTiles(b, Padded(x.rows()), Padded(x.width()));
}

void SolveNormGradientTiles(Call& call) {
  Array& x = call["x"];
  const Values scale =
      NormScale(call.Find("weight"), call.Scalar("weight_offset"), x.width());
  Values y = Exactly(call["grad_out"].values);
  std::vector<Sum> sums(x.width());
  for (int64_t i = 0; i < x.rows(); ++i) {
    NormalizeBackward(RowOf(x.values, i, x.width()), call["rstd"].values[i],
                      scale, RowOf(y, i, x.width()), sums);
  }
  if (const Array* residual = call.Find("grad_residual")) {
    for (size_t i = 0; i < y.size(); ++i) y[i] = y[i] + residual->values[i];
  }
  call.Expect("grad_weight", Totals(sums));
  ExpectTiles(call, {AsWritten(call, "grad_x", x.shape, std::move(y))});
}

void DescribeGatedTiles(Builder& b) {
  const bool is_gradient = b.Is("gradients");
  if (is_gradient) b.Activation("grad_out", b.shape(), b.Dtype(), 1);
  b.Activation("gate", b.shape(), b.Dtype(), 3);
  UnevenMatrix(b, "up", b.shape(), 2);
  DescribeActivation(b);
  const int64_t rows = Padded(b.shape()[0]), width = Padded(b.shape()[1]);
  DescribeTiles(b, rows, (is_gradient ? 2 : 1) * width);
  if (b.Has("rounded")) b.Output("hidden", b.shape(), b.Dtype());
  if (is_gradient && b.Has("rounded")) {
    for (const char* field : {"grad_gate", "grad_up"})
      b.Output(field, b.shape(), b.Dtype());
  }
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
  const Part activation = AsWritten(call, "hidden", gates.shape, hidden);
  if (grad_out == nullptr) return ExpectTiles(call, {activation});
  ExpectTiles(call, {AsWritten(call, "grad_gate", gates.shape, grad_gate),
                     AsWritten(call, "grad_up", gates.shape, grad_up)});
  const Joined whole({activation}, false);
  ExpectBlocks(call, "hidden_transposed", "hidden_transposed_scale",
               whole.transposed, whole.rows);
}

// The shape's width becomes whole heads of queries, and there are fewer of
// keys.
void DescribeRotaryGradientTiles(Builder& b) {
  const int64_t rows = b.shape()[0], width = b.shape()[1];
  const int64_t size = b.Has("head_256")   ? 256
                       : b.Has("head_128") ? 128
                       : b.Has("head_16")  ? 16
                                           : 64;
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
  if (b.Has("rounded")) {
    b.Output("grad_query_out", query, b.Dtype());
    b.Output("grad_key_out", key, b.Dtype());
  }
  if (b.Has("no_norms")) return;
  b.Activation("query", query, b.Dtype());
  b.Activation("key", key, b.Dtype());
  for (const char* field : {"q_weight", "k_weight"}) b.Weight(field, {size});
  for (const char* field : {"grad_q_weight", "grad_k_weight"})
    b.Output(field, {size}, b.Dtype("f32_weight"));
  b.Set("eps", b.Has("eps") ? 0.25 : 1e-6);
  b.Set("weight_offset", b.Has("offset") ? 1 : 0);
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
    NormalizeBackward(
        x, Rstd(x, call.Scalar("eps")),
        NormScale(call.Find(weight), call.Scalar("weight_offset"), size), own,
        sums);
  }
  call.Expect("grad_" + weight, Totals(sums));
  return AsWritten(call, "grad_" + side + "_out", grad.shape, std::move(y));
}

void SolveRotaryGradientTiles(Call& call) {
  ExpectTiles(call,
              {HeadGradients(call, "query", "q_weight"),
               HeadGradients(call, "key", "k_weight"),
               {call["grad_value"].shape, Exactly(call["grad_value"].values)}});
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
                 "square_transposed,others many",
                 "square_blocks others below"));
  families.push_back(TileFamily(
      "rms_norm_fp8_tiles", DescribeNormTiles, SolveNormTiles,
      "no_transposed,only_transposed,no_weight,offset "
      "eps,f32_weight,any_dtypes,zeros,large,nan,square_transposed,"
      "given_rstd,given_rstd only_transposed square_transposed,"
      "rounded no_transposed,rounded only_transposed,rounded any_dtypes",
      "offset square_transposed rounded"));
  families.push_back(
      TileFamily("rms_norm_gradient_fp8_tiles", DescribeNormGradientTiles,
                 SolveNormGradientTiles,
                 "no_residual,no_weight "
                 "frozen,offset,no_float8,no_transposed,only_transposed "
                 "square_transposed,f32_weight,any_dtypes,zeros,nan",
                 "offset no_residual"));
  // On CUDA a lane collects the dots of several tiles. In the second, a block
  // also takes several tiles.
  families.back().chosen.push_back(Chosen({130, 2184}, kF16, ""));
  families.back().chosen.push_back(
      Chosen({264 * 128 + 5, 8}, kBF16, "no_float8"));
  families.push_back(TileFamily(
      "gated_fp8_tiles gated_gradients_fp8_tiles", DescribeGatedTiles,
      SolveGatedTiles,
      "gelu,exact,no_transposed,only_transposed,any_dtypes,zeros,nan,hidden,"
      "hidden square_transposed,hidden nan,rounded,rounded hidden any_dtypes",
      "gelu hidden rounded"));
  families.push_back(
      TileFamily("rotary_gradients_fp8_tiles", DescribeRotaryGradientTiles,
                 SolveRotaryGradientTiles,
                 "head_128,head_16 eps,no_norms,no_norms head_128 "
                 "shared_tables,shared_tables,"
                 "no_transposed,only_transposed,f32_weight,any_dtypes,zeros,"
                 "nan,rounded,rounded no_norms,offset,head_256 offset,head_256 "
                 "no_norms rounded",
                 "head_128 shared_tables"));
  families.back().chosen.push_back(
      Chosen({135, 264}, kBF16, "head_256 offset rounded"));
}

const FamilyRegistration kTileFamilies(AddTileFamilies);

}  // namespace
}  // namespace treadle::selftest
