// The rotations. A shape is [batch, tokens, query heads, key heads, head size].
#include <algorithm>
#include <array>
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

constexpr int64_t kTableRows = 23;

// The fields of the query or of the key.
struct Side {
  const char *in, *out, *forward_in, *weight, *grad_weight;
};

std::array<Side, 2> SidesOf(const Call& call) {
  if (call.op().ends_with("backward")) {
    return {
        {{"grad_query_out", "grad_query", "query", "q_weight", "grad_q_weight"},
         {"grad_key_out", "grad_key", "key", "k_weight", "grad_k_weight"}}};
  }
  return {{{"query", "query_out", "query", "q_weight", ""},
           {"key", "key_out", "key", "k_weight", ""}}};
}

int64_t RotaryDim(const Builder& b) {
  const int64_t head_size = b.shape()[4];
  return std::max<int64_t>(head_size / (b.Has("partial") ? 4 : 2), 1) * 2;
}

// Tables hold any values within +-1, each twice, as the pairs need them.
void AddRepeatedTable(Builder& b, std::string_view field, const Shape& shape,
                      DataType dtype, bool interleaved) {
  const View view = b.Place(dtype, shape);
  b.call().Add(
      field, view,
      [fill = b.Uniform(-1, 1), width = shape.back(), interleaved](int64_t i) {
        return fill(interleaved ? i - i % 2
                                : i / width * width + i % (width / 2));
      });
}

// [tokens..., heads, head size] for the query and the key.
std::array<View, 2> PlaceHeads(Builder& b, const Shape& tokens,
                               bool heads_first, bool flat) {
  const int64_t size = b.shape()[4];
  const Shape heads = {b.shape()[2], b.shape()[3], b.shape()[3]};
  std::vector<View> fused;
  if (b.Has("fused")) {
    fused = b.PlaceFused(b.Dtype(), tokens,
                         {heads[0] * size, heads[1] * size, heads[2] * size});
  }
  std::array<View, 2> views;
  for (size_t i = 0; i < views.size(); ++i) {
    Shape shape =
        Join(tokens, flat ? Shape{heads[i] * size} : Shape{heads[i], size});
    if (heads_first) std::swap(shape[1], shape[2]);
    if (fused.empty()) {
      views[i] = b.Place(b.Dtype(), shape, true);
      continue;
    }
    views[i] = fused[i];
    views[i].shape = shape;
    if (!flat) views[i].strides = Join(Leading(fused[i].strides), {size, 1});
    if (heads_first) std::swap(views[i].strides[1], views[i].strides[2]);
  }
  return views;
}

void AddSide(Builder& b, const Side& side, const View& view) {
  b.call().Add(side.in, view, b.Activations(view, 2));
  const Array* forward_in =
      b.Is("norm") && b.Is("backward")
          ? &b.Activation(side.forward_in, view.shape, b.Dtype())
          : nullptr;
  b.OutputOver(side.out, view, b.Dtype("f32_out"), forward_in);
}

constexpr const char* kSections[] = {"time_section", "height_section",
                                     "width_section"};

void SetSections(Builder& b) {
  int64_t left = RotaryDim(b) / 2;
  for (const char* section : {kSections[1], kSections[2]}) {
    const int64_t pairs = b.random().Between(left / 4, (left + 1) / 2);
    b.Set(section, static_cast<double>(pairs));
    left -= pairs;
  }
  b.Set(kSections[0], static_cast<double>(left));
  b.SetFlag("interleaved_sections");
}

void DescribeByPosition(Builder& b) {
  const int64_t count = b.shape()[0] * b.shape()[1];
  const int64_t size = b.shape()[4];
  const Shape tokens = b.Has("batched") ? Leading(b.shape(), 3) : Shape{count};
  const auto views = PlaceHeads(b, tokens, false, b.Has("flat_heads"));
  const auto sides = SidesOf(b.call());
  AddSide(b, sides[0], views[0]);
  if (!b.Has("no_key")) AddSide(b, sides[1], views[1]);
  const bool has_sections = b.Has("sections") || b.Has("interleaved_sections");
  if (has_sections) SetSections(b);
  const Shape positions_shape = has_sections ? Join({3}, tokens) : tokens;
  b.Input("positions", positions_shape, b.IndexType(), b.Indices(kTableRows));
  b.Set("head_size", static_cast<double>(size));
  b.SetFlag("interleaved");
  b.SetFlag("inverse");
  if (b.Has("pre_gathered") && !has_sections && size % 2 == 0) {
    b.SetFlag("pre_gathered");
    AddRepeatedTable(b, "cos_sin_cache", {2 * count, size},
                     b.Dtype("f32_weight"), b.Has("interleaved"));
    return;
  }
  b.Weight("cos_sin_cache", {kTableRows, RotaryDim(b)}, 1);
  if (b.Has("rotary_dim"))
    b.Set("rotary_dim", static_cast<double>(RotaryDim(b)));
  if (b.Has("out_of_range")) {
    // A repeated first position could hide the wrong ones.
    Array& positions = b.call()["positions"];
    static_cast<View&>(positions) = b.Place(positions.dtype, positions_shape);
    b.call().out_of_range = count > 0;
  }
}

void DescribeByToken(Builder& b) {
  const Shape tokens = Leading(b.shape(), 3);
  const auto views = PlaceHeads(b, tokens, true, false);
  const auto sides = SidesOf(b.call());
  const Shape table = {b.Has("shared_table") ? 1 : tokens[0], tokens[1],
                       RotaryDim(b)};
  AddRepeatedTable(b, "cos", table, b.Dtype("f32_table"), false);
  AddRepeatedTable(b, "sin", table, b.Dtype("f32_table"), false);
  for (size_t i = 0; i < sides.size(); ++i) {
    AddSide(b, sides[i], views[i]);
    if (!b.Is("norm")) continue;

    if (b.Has("no_weight") || (i == 1 && b.Has("no_k_weight"))) continue;
    const Array& weight = b.Weight(sides[i].weight, {b.shape()[4]});
    if (b.Is("backward") && !b.Has("frozen_weight")) {
      b.Output(sides[i].grad_weight, weight.shape, weight.dtype);
    }
  }
  b.Set("eps", b.Has("eps") ? 0.25 : 1e-6);
  b.Set("weight_offset", b.Has("offset") ? 1 : 0);
  b.SetFlag("round_before_weight");
  b.SetFlag("interleaved");
}

// Pair i takes cos[i * step] and sin[i * step].
struct Angles {
  const double* cos;
  const double* sin;
  int64_t pairs;
  int64_t step = 1;
};

void Rotate(std::span<Approx> head, const Angles& angles, bool interleaved,
            bool inverse) {
  for (int64_t i = 0; i < angles.pairs; ++i) {
    Approx& first = head[interleaved ? 2 * i : i];
    Approx& second = head[interleaved ? 2 * i + 1 : i + angles.pairs];
    const double cos = angles.cos[i * angles.step];
    const double sin = angles.sin[i * angles.step] * (inverse ? -1 : 1);
    const Approx rotated = first * cos - second * sin;
    second = second * cos + first * sin;
    first = rotated;
  }
}

// For each pair, the axis of positions that it follows. Empty with no sections.
std::vector<int> AxesOfPairs(const Call& call) {
  std::vector<int> axes;
  for (int axis = 0; axis < 3; ++axis) {
    axes.insert(axes.end(), static_cast<size_t>(call.Scalar(kSections[axis])),
                axis);
  }
  if (!call.Flag("interleaved_sections")) return axes;
  std::ranges::fill(axes, 0);
  for (int axis = 1; axis < 3; ++axis) {
    const auto end = 3 * static_cast<size_t>(call.Scalar(kSections[axis]));
    for (size_t i = axis; i < std::min(end, axes.size()); i += 3)
      axes[i] = axis;
  }
  return axes;
}

void SolveByPosition(Call& call) {
  const Array& cache = call["cos_sin_cache"];
  const std::vector<double>& positions = call["positions"].values;
  const std::vector<int> axes = AxesOfPairs(call);
  const int64_t axis_count = axes.empty() ? 1 : 3;
  const int64_t tokens = std::ssize(positions) / axis_count;
  const int64_t width = cache.width();
  const auto size = static_cast<int64_t>(call.Scalar("head_size"));
  const bool interleaved = call.Flag("interleaved");
  const bool gathered = call.Flag("pre_gathered");
  const bool inverse = call.Flag("inverse") != call.op().ends_with("backward");
  const std::vector<double> outside(width, kNaN);
  std::vector<double> row(width);
  const auto angles_of = [&](int64_t token) -> Angles {
    const double* table = cache.values.data();
    if (gathered) {
      return {table + token * width, table + (tokens + token) * width,
              width / 2, interleaved ? 2 : 1};
    }
    const auto position = [&](int64_t axis) {
      return static_cast<int64_t>(positions[axis * tokens + token]);
    };
    for (int64_t axis = 0; axis < axis_count; ++axis) {
      if (position(axis) < 0 || position(axis) >= cache.shape[0])
        return {outside.data(), outside.data(), width / 2};
    }
    for (int64_t i = 0; i < width; ++i) {
      row[i] =
          table[position(axes.empty() ? 0 : axes[i % (width / 2)]) * width + i];
    }
    return {row.data(), row.data() + width / 2, width / 2};
  };
  for (const Side& side : SidesOf(call)) {
    const Array* in = call.Find(side.in);
    if (in == nullptr) continue;
    Values out = Exactly(in->values);
    const int64_t heads = std::ssize(out) / size;
    for (int64_t head = 0; head < heads; ++head) {
      Rotate(RowOf(out, head, size), angles_of(head / (heads / tokens)),
             interleaved, inverse);
    }
    call.Expect(side.out, std::move(out));
  }
}

void SolveSideByToken(Call& call, const Side& side) {
  const bool backward = call.op().ends_with("backward");
  const bool normalizes = call.op().starts_with("qk_norm");
  const Array& cos = call["cos"];
  const Array& sin = call["sin"];
  const Array& in = call[side.in];
  const DataType out_dtype = call[side.out].dtype;
  const int64_t tokens = in.shape[2];
  const int64_t size = in.width();
  const double eps = call.Scalar("eps");
  const Values scale =
      NormScale(call.Find(side.weight), call.Scalar("weight_offset"), size);
  std::optional<DataType> between;
  if (call.Flag("round_before_weight")) between = in.dtype;
  Array* forward_in = call.Find(side.forward_in);
  std::vector<Sum> grad_weight(size);
  Values out = Exactly(in.values);
  for (int64_t row = 0, rows = in.rows(); row < rows; ++row) {
    const std::span<Approx> head = RowOf(out, row, size);
    const Row x = normalizes ? RowOf(forward_in->values, row, size) : Row();
    if (normalizes && !backward) {
      Normalize(x, Rstd(x, eps), scale, between, head);
      for (Approx& value : head) value = Rounded(value, out_dtype);
    }
    const int64_t batch = row / tokens / in.shape[1] % cos.shape[0];
    const int64_t at = (batch * tokens + row % tokens) * cos.width();
    Rotate(head, {&cos.values[at], &sin.values[at], cos.width() / 2},
           call.Flag("interleaved"), backward);
    if (normalizes && backward) {
      NormalizeBackward(x, Rstd(x, eps), scale, head, grad_weight);
    }
  }
  call.Expect(side.out, std::move(out));
  call.Expect(side.grad_weight, Totals(grad_weight));
}

void SolveByToken(Call& call) {
  for (const Side& side : SidesOf(call)) SolveSideByToken(call, side);
}

Shape RandomHeads(Random& random) {
  return Join(RandomExtents(random, 2),
              {random.Between(1, 5), random.Between(1, 3),
               std::max<int64_t>(RandomWidth(random, 260), 2)});
}

Family RotaryFamily(std::string_view main_ops, std::string_view other_ops,
                    void (*describe)(Builder&), void (*solve)(Call&),
                    std::string_view option_sets) {
  return {main_ops,
          other_ops,
          describe,
          solve,
          option_sets,
          {{2, 3, 2, 1, 64}, {2, 2, 3, 2, 10}, {2, 3, 4, 2, 128}},
          {{0, 3, 2, 1, 64},
           {2, 0, 2, 1, 64},
           {1, 1, 1, 1, 2},
           {1, 5, 2, 2, 7},
           {2, 2, 2, 2, 8},
           {2, 5, 3, 1, 16},
           {1, 9, 5, 5, 32},
           {1, 7, 9, 3, 64},
           {2, 3, 4, 4, 80},
           {2, 3, 5, 1, 96},
           {1, 1, 32, 8, 128},
           {1, 2, 71, 1, 64},
           {3, 5, 16, 8, 128},
           {1, 3, 2, 2, 192},
           {1, 5, 8, 4, 256},
           {1, 3, 2, 1, 512},
           {1, 2, 2, 1, 1030},
           {1, 1, 1, 1, 4104}},
          {{2, 160, 16, 8, 128}, {1, 4500, 2, 1, 64}, {66000, 1, 1, 1, 2}},
          RandomHeads,
          // Enough for a GPU's thread to take eight unaligned heads, or two.
          {Chosen({1, 1060, 8, 8, 64}, kF16, "", Layout::kUnaligned),
           Chosen({1, 1060, 2, 2, 200}, kBF16, "", Layout::kUnaligned),
           Chosen({2, 700, 2, 2, 50}, kBF16, "partial interleaved")}};
}

void AddRotaryFamilies(std::vector<Family>& families) {
  families.push_back(RotaryFamily(
      "rotary_embedding", "rotary_embedding_backward", DescribeByPosition,
      SolveByPosition,
      "in_place,interleaved,partial,partial interleaved in_place,inverse,"
      "partial rotary_dim in_place,no_key,no_key in_place flat_heads,int32,"
      "batched,flat_heads batched,fused in_place,fused in_place flat_heads,"
      "fused batched,pre_gathered,pre_gathered interleaved in_place,"
      "pre_gathered batched inverse,pre_gathered out_of_range,f32_weight,"
      "f32_weight interleaved inverse,f32_out partial,any_dtypes,out_of_range,"
      "out_of_range int32 partial "
      "in_place,large,nan,infinity,subnormal,sections,interleaved_sections,"
      "sections batched int32 interleaved f32_weight,interleaved_sections "
      "partial fused in_place,sections out_of_range"));
  families.push_back(RotaryFamily(
      "apply_rotary", "apply_rotary_backward", DescribeByToken, SolveByToken,
      "in_place,partial,shared_table,fused,fused shared_table,fused in_place,"
      "f32_table,f32_table f32_out partial,any_dtypes,large,nan,infinity,"
      "subnormal,interleaved,interleaved partial fused f32_table"));
  families.push_back(RotaryFamily(
      "qk_norm_rotary qk_norm_rotary_backward", "", DescribeByToken,
      SolveByToken,
      "in_place,in_place crossed,partial,shared_table,fused,fused "
      "in_place,no_weight,"
      "no_k_weight,frozen_weight,offset eps,round_before_weight,"
      "round_before_weight fused shared_table,f32_table,f32_weight,"
      "f32_table f32_weight f32_out round_before_weight,any_dtypes,large,small,"
      "nan,infinity,subnormal,interleaved,interleaved partial,interleaved "
      "in_place offset round_before_weight f32_table"));
}

const FamilyRegistration kRotaryFamilies(AddRotaryFamilies);

}  // namespace
}  // namespace treadle::selftest
