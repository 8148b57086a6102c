// experts and its gradients, plain and quantised. A shape is [tokens, top_k,
// experts, width, inner], and int4 rounds the last two up to whole words.
#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "selftest/codes.h"

namespace treadle::selftest {
namespace {

// With the option transposed_weights, its columns are the dense axis.
View PlaceMatrices(Builder& b, const Shape& shape, bool may_repeat) {
  if (!b.Has("transposed_weights"))
    return b.Place(b.Dtype(), shape, may_repeat);
  View x = b.Place(b.Dtype(), {shape[0], shape[2], shape[1]}, may_repeat);
  std::swap(x.shape[1], x.shape[2]);
  std::swap(x.strides[1], x.strides[2]);
  return x;
}

Fill IdsOf(Builder& b, int64_t experts) {
  const auto none = static_cast<double>(experts);
  const double far = b.Has("int32") ? INT32_MAX : 0x1p32;
  return [=, drawn = b.Uniform(0, 1), is_uneven = b.Has("uneven"),
          has_absent = b.Has("absent"), has_none = b.Has("all_absent"),
          is_spoiled = b.Has("out_of_range")](int64_t i) {
    if (is_spoiled && i % 3 == 0) return i % 2 == 0 ? far : -2;
    if (has_none || (has_absent && drawn(~i) < 0.4))
      return i % 2 == 0 ? none : -1;
    return std::floor(none * std::pow(drawn(i), is_uneven ? 12 : 1));
  };
}

// Each weight is exact in every dtype, so that it plays no part whether a
// provider rounds it. With mixed_formats, `down` is int8 in whole rows.
void DescribeCodes(Builder& b, const std::string& field, const Shape& shape,
                   double size) {
  const bool is_other = field == "down" && b.Has("mixed_formats");
  const bool is_fp8 = b.Has("fp8") && !is_other;
  const bool is_int4 = !b.Has("fp8") && !b.Has("int8") && !is_other;
  const int64_t k = shape[2], group = is_other ? 0 : GroupOf(b);
  const double largest = is_int4 ? 8 : 128;
  if (is_int4) {
    b.call().Add(field, b.Place(kI32, {shape[0], shape[1], k / 8}),
                 WholeNumbers(b, INT32_MIN, INT32_MAX));
  } else {
    b.call().Add(field, b.Place(is_fp8 ? kFp8 : kI8, shape),
                 is_fp8 ? Float8Codes(b, k) : WholeNumbers(b, -128, 127));
  }
  b.Set(field + "_group", static_cast<double>(group));
  const Shape of_scales{
      shape[0], b.Has("block_scales") ? ScaleBlocks(shape[1]) : shape[1],
      group == 0 ? 1 : (k + group - 1) / group};
  const double unit = std::exp2(std::floor(std::log2(size / largest)) - 1);
  b.Input(field + "_scale", of_scales, b.Dtype("f32_scale"),
          [=, drawn = WholeNumbers(b, 0, 7)](int64_t i) {
            const double factor = is_int4 ? 1 + drawn(i) / 8
                                          : std::exp2(std::floor(drawn(i) / 4));
            return drawn(~i) == 0 ? -unit * factor : unit * factor;
          });
  if (b.Has("zero_point") && !is_fp8) {
    b.Input(field + "_zero_point", of_scales, kI8,
            WholeNumbers(b, -largest, largest - 1));
  }
}

void DescribeExperts(Builder& b) {
  const Shape& s = b.shape();
  const bool is_quantized = b.Is("quantized");
  const int64_t unit = is_quantized && !b.Has("fp8") && !b.Has("int8") ? 8 : 1;
  const int64_t experts = s[2], width = (s[3] + unit - 1) / unit * unit;
  const int64_t inner = (s[4] + unit - 1) / unit * unit;
  const Shape rows{s[0], width}, choices{s[0], s[1]};
  const Shape projected{s[0] * s[1], 2 * inner};
  const Shape gate_up{experts, 2 * inner, width}, down{experts, width, inner};
  b.Activation("x", rows, b.Dtype(), 1);
  b.Input("weights", choices, b.Dtype("f32_weight"), b.Uniform(-1, 1));
  b.call().Add("ids", b.Place(b.IndexType(), choices), IdsOf(b, experts));
  b.call().out_of_range = b.Has("out_of_range") && Product(choices) > 0;
  for (const auto& [field, shape] :
       {std::pair("gate_up", gate_up), std::pair("down", down)}) {
    // The sums are then a few units large, where the activations bend.
    const double size = 6 / std::sqrt(static_cast<double>(shape[2]) + 1);
    if (is_quantized) {
      DescribeCodes(b, field, shape, size);
    } else {
      b.call().Add(field, PlaceMatrices(b, shape, true),
                   b.Uniform(-size, size));
    }
  }
  const bool has_bias = b.Has("bias");
  if (has_bias)
    b.Input("down_bias", Leading(down), b.Dtype(), b.Uniform(-2, 2));
  b.SetFlag("interleaved");
  DescribeActivation(b);
  if (!b.call().Flag("gelu")) DescribeSiluOptions(b);
  if (!b.Is("backward")) {
    if (has_bias)
      b.Input("gate_up_bias", Leading(gate_up), b.Dtype(), b.Uniform(-2, 2));
    b.Output("out", rows, b.Dtype());
    if (!b.Has("fewest_outputs")) b.Output("projected", projected, b.Dtype());
    return;
  }
  b.Activation("grad_out", rows, b.Dtype(), 1);
  b.Activation("projected", projected, b.Dtype(), 4);
  if (!b.Has("only_weights")) {
    b.Output("grad_x", rows, b.Dtype());
    b.Output("grad_weights", choices, b.Dtype("f32_weight"));
  }
  if (b.Has("fewest_outputs") && !b.Has("only_weights")) return;
  if (!is_quantized) {
    b.call().Add("grad_gate_up", PlaceMatrices(b, gate_up, false));
    b.call().Add("grad_down", PlaceMatrices(b, down, false));
  }
  if (!has_bias) return;
  b.Output("grad_gate_up_bias", Leading(gate_up), b.Dtype());
  b.Output("grad_down_bias", Leading(down), b.Dtype());
}

// One weight of every expert, as plain values.
struct StackedWeight {
  StackedWeight(const Call& call, const std::string& field)
      : outputs(call[field].shape[1]), inputs(call[field].width()) {
    if (call.Find(field + "_scale") == nullptr) {
      values = call[field].values;
      return;
    }
    Dequantized plain(call, field, field + "_");
    inputs = plain.k;
    values = std::move(plain.values);
  }

  Row Of(int64_t expert) const {
    return Row(values).subspan(expert * outputs * inputs, outputs * inputs);
  }

  int64_t outputs, inputs;
  std::vector<double> values;
};

// The formulas of one expert, over the slots that have chosen it.
class Expert {
 public:
  Expert(Call& call, const StackedWeight& gate_up, const StackedWeight& down,
         int64_t id)
      : call_(call),
        gate_up_(gate_up),
        down_(down),
        id_(id),
        dtype_(call["x"].dtype),
        top_k_(call["ids"].width()),
        width_(call["x"].width()),
        inner_(down.inputs),
        limit_(call.Flag("limit") ? call.Scalar("limit") : kInfinity) {
    for (int64_t slot = 0; slot < call["ids"].count(); ++slot) {
      if (call["ids"].values[slot] == static_cast<double>(id))
        slots_.push_back(slot);
    }
  }

  // Adds its terms to `out`, which has a sum for each element.
  void Forward(std::vector<Sum>& out, Values& all_projected) const {
    const Values projected =
        Layer(Exactly(RowsOfTokens("x")), gate_up_, "gate_up_bias");
    Values hidden;
    for (int64_t row = 0; row < count(); ++row) {
      std::copy_n(projected.begin() + row * 2 * inner_, 2 * inner_,
                  all_projected.begin() + slots_[row] * 2 * inner_);
      for (int64_t i = 0; i < inner_; ++i) {
        const auto [gate, up] = PlacesOf(row, i);
        hidden.push_back(Stored(Active(Stored(projected[gate])).value *
                                Factor(Stored(projected[up]))));
      }
    }
    const Values results = Layer(hidden, down_, "down_bias");
    for (int64_t row = 0; row < count(); ++row) {
      for (int64_t i = 0; i < width_; ++i) {
        out[slots_[row] / top_k_ * width_ + i].Add(
            Stored(results[row * width_ + i]) * WeightOf(row));
      }
    }
  }

  // Appends the gradients of its own weights to the call's.
  void Backward(std::vector<Sum>& grad_x, Values& grad_weights) const {
    const std::vector<double> upstream = RowsOfTokens("grad_out");
    const Values unweighted =
        Multiply(Exactly(upstream), down_.Of(id_), count(), inner_, width_);
    Values hidden, grads(count() * 2 * inner_), weights;
    for (int64_t row = 0; row < count(); ++row) {
      const Row projected =
          RowOf(call_["projected"].values, slots_[row], 2 * inner_);
      Sum of_weight;
      for (int64_t i = 0; i < inner_; ++i) {
        const double gate = projected[PlacesOf(0, i).first];
        const double up = projected[PlacesOf(0, i).second];
        const Activated active = Active(gate);
        const Approx own = Stored(unweighted[row * inner_ + i]);
        const Approx grad = own * WeightOf(row);
        of_weight.Add(own * (active.value * Factor(up)));
        hidden.push_back(Stored(active.value * Factor(up) * WeightOf(row)));
        grads[PlacesOf(row, i).first] =
            gate > limit_ ? 0 : Stored(grad * Factor(up) * active.slope);
        grads[PlacesOf(row, i).second] =
            std::abs(up) > limit_ ? 0 : Stored(grad * active.value);
      }
      for (int64_t i = 0; call_.Find("down_bias") != nullptr && i < width_; ++i)
        of_weight.Add(Approx(upstream[row * width_ + i]) * Own("down_bias")[i]);
      grad_weights[slots_[row]] = of_weight.Total();
      weights.emplace_back(WeightOf(row));
    }
    const Values terms =
        Multiply(grads, gate_up_.Of(id_), count(), width_, 2 * inner_);
    for (int64_t i = 0; i < std::ssize(terms); ++i) {
      grad_x[slots_[i / width_] / top_k_ * width_ + i % width_].Add(
          Stored(terms[i]));
    }
    const Values across = Across(grads, count(), 2 * inner_);
    Append("grad_gate_up",
           Multiply(across, RowsOfTokens("x"), 2 * inner_, width_, count()));
    Append("grad_gate_up_bias",
           Multiply(across, std::vector(count(), 1.0), 2 * inner_, 1, count()));
    Append("grad_down", Across(Multiply(Across(hidden, count(), inner_),
                                        upstream, inner_, width_, count()),
                               inner_, width_));
    Append("grad_down_bias", Multiply(weights, upstream, 1, width_, count()));
  }

 private:
  static Values Across(const Values& x, int64_t rows, int64_t columns) {
    Values result(x.size());
    for (int64_t i = 0; i < rows * columns; ++i)
      result[i % columns * rows + i / columns] = x[i];
    return result;
  }

  int64_t count() const { return std::ssize(slots_); }
  Approx Stored(Approx x) const { return Rounded(x, dtype_); }
  double WeightOf(int64_t row) const {
    return call_["weights"].values[slots_[row]];
  }
  Row Own(const char* field) const {
    Array& all = call_[field];
    return RowOf(all.values, id_, all.count() / all.shape[0]);
  }
  void Append(const char* field, const Values& own) const {
    if (Array* all = call_.Find(field))
      all->expected.insert(all->expected.end(), own.begin(), own.end());
  }

  std::vector<double> RowsOfTokens(const char* field) const {
    std::vector<double> rows;
    for (const int64_t slot : slots_) {
      const Row row = RowOf(call_[field].values, slot / top_k_, width_);
      rows.insert(rows.end(), row.begin(), row.end());
    }
    return rows;
  }

  Values Layer(const Values& x, const StackedWeight& weight,
               const char* bias) const {
    const int64_t outputs = weight.outputs, inputs = weight.inputs;
    Values y = Multiply(x, Transposed(weight.Of(id_), outputs, inputs), count(),
                        outputs, inputs);
    if (call_.Find(bias) == nullptr) return y;
    const Row addends = Own(bias);
    for (size_t i = 0; i < y.size(); ++i) y[i] = y[i] + addends[i % outputs];
    return y;
  }

  // Of gate and up, in a matrix of both.
  std::pair<int64_t, int64_t> PlacesOf(int64_t row, int64_t i) const {
    const int64_t first = row * 2 * inner_;
    if (call_.Flag("interleaved")) return {first + 2 * i, first + 2 * i + 1};
    return {first + i, first + inner_ + i};
  }

  Activated Active(Approx gate) const {
    gate.value = std::min(gate.value, limit_);
    const Approx alpha = Constant(1 + call_.Scalar("alpha_minus_one"));
    return alpha.value == 1 ? Activate(call_, gate) : Swish(gate, alpha);
  }
  Approx Factor(Approx up) const {
    up.value = std::clamp(up.value, -limit_, limit_);
    return call_.Flag("up_offset") ? up + call_.Scalar("up_offset") : up;
  }

  Call& call_;
  const StackedWeight &gate_up_, &down_;
  int64_t id_;
  DataType dtype_;
  int64_t top_k_, width_, inner_;
  double limit_;
  Shape slots_;
};

void SolveExperts(Call& call) {
  const StackedWeight gate_up(call, "gate_up"), down(call, "down");
  std::vector<Sum> out(call["x"].count());
  Values projected(call["ids"].count() * gate_up.outputs);
  for (int64_t id = 0; id < call["down"].shape[0]; ++id)
    Expert(call, gate_up, down, id).Forward(out, projected);
  call.Expect("out", Totals(out));
  call.Expect("projected", std::move(projected));
}

void SolveExpertsBackward(Call& call) {
  const StackedWeight gate_up(call, "gate_up"), down(call, "down");
  std::vector<Sum> grad_x(call["x"].count());
  Values grad_weights(call["ids"].count());
  for (int64_t id = 0; id < call["down"].shape[0]; ++id)
    Expert(call, gate_up, down, id).Backward(grad_x, grad_weights);
  call.Expect("grad_x", Totals(grad_x));
  call.Expect("grad_weights", std::move(grad_weights));
}

Shape RandomBlock(Random& random) {
  const auto width = [&] {
    return random.OneIn(3) ? RandomWidth(random, 40) : 8 * random.Between(1, 9);
  };
  return {RandomExtents(random, 1)[0], random.Between(1, 4),
          random.Between(1, 6), width(), width()};
}

Family ExpertsFamily(std::string_view op, void (*solve)(Call&)) {
  constexpr const char* kAsInGptOss =
      "bias interleaved transposed_weights limit alpha up_offset";
  return {op,
          "",
          DescribeExperts,
          solve,
          "bias,interleaved,transposed_weights,bias interleaved limit alpha "
          "up_offset,gelu,exact interleaved,fewest_outputs,only_weights,"
          "f32_weight int32,absent bias,all_absent,uneven,out_of_range,"
          "out_of_range int32,nan",
          {{5, 2, 4, 32, 16}, {7, 3, 3, 13, 5}, {23, 2, 3, 72, 40}},
          {{0, 2, 3, 8, 8},
           {3, 0, 3, 8, 8},
           {3, 2, 3, 0, 8},
           {3, 2, 3, 8, 0},
           {1, 1, 1, 1, 1},
           {9, 1, 1, 8, 8},
           {3, 11, 12, 16, 8},
           {40, 2, 4096, 8, 8}},
          {},
          RandomBlock,
          {// Several tiles of slots and of columns, and several steps.
           Quick({150, 2, 2, 264, 136}, kBF16, ""),
           Quick({70, 2, 2, 72, 136}, kF16, kAsInGptOss),
           Chosen({140, 1, 2, 328, 200}, kBF16, kAsInGptOss, Layout::kPadded),
           Chosen({140, 1, 2, 264, 200}, kF16, "bias transposed_weights gelu"),
           Chosen({140, 1, 2, 72, 200}, kBF16, "bias interleaved absent"),
           Chosen({75, 2, 2, 133, 67}, kF32, "bias absent"),
           // A block takes several tiles, and the sort several chunks.
           Quick({700, 4, 300, 8, 8}, kBF16, "uneven absent"),
           Chosen({1500, 2, 150, 72, 16}, kF16, "uneven bias"),
           Chosen({17500, 8, 5, 8, 8}, kBF16, "absent int32"),
           // The CPU takes several blocks of an expert's weights.
           Chosen({600, 1, 1, 1032, 8}, kF32, "transposed_weights"),
           Chosen({20, 1, 2, 8, 1040}, kBF16, "bias"),
           // Few tokens, some of which crowd one expert.
           Quick({3, 2, 4, 840, 24}, kBF16, "bias"),
           Chosen({20, 2, 10, 24, 648}, kF16, "uneven interleaved exact")}};
}

Shape RandomQuantizedBlock(Random& random) {
  Shape shape = RandomBlock(random);
  if (random.OneIn(2)) return shape;
  return Join(Leading(shape, 2),
              {32 * random.Between(1, 5), 32 * random.Between(1, 3)});
}

Family QuantizedExpertsFamily(std::string_view op, void (*solve)(Call&)) {
  return {
      op,
      "",
      DescribeExperts,
      solve,
      "group32 zero_point,int8,int8 zero_point group64,fp8 block_scales "
      "group128 f32_scale,fp8,group24 mixed_formats,bias interleaved limit "
      "alpha up_offset,gelu,exact,fewest_outputs,only_weights bias,absent "
      "int32,"
      "all_absent,out_of_range,nan,fp8 nan_weight,exact",
      {{5, 2, 4, 64, 32}, {7, 3, 3, 13, 5}, {23, 2, 3, 160, 96}},
      {{0, 2, 3, 32, 32},
       {3, 0, 3, 32, 32},
       {3, 2, 3, 0, 32},
       {3, 2, 3, 32, 0},
       {1, 1, 1, 1, 1},
       {9, 1, 1, 32, 32}},
      {},
      RandomQuantizedBlock,
      {// Few tokens, and several turns of every warp.
       Quick({3, 2, 4, 2336, 32}, kBF16, "group128 zero_point bias"),
       Chosen({3, 2, 4, 32, 1184}, kF16, "int8 group32", Layout::kPadded),
       Chosen({2, 2, 3, 256, 192}, kBF16, "fp8 block_scales group128"),
       Chosen({2, 2, 3, 384, 96}, kF16, "group96 mixed_formats interleaved"),
       // Many, whose weights are dequantised whole or expert by expert.
       Quick({90, 2, 2, 128, 64}, kBF16, "fp8 block_scales group128"),
       Chosen({90, 2, 2, 136, 72}, kF16, "int8 block_scales zero_point"),
       Chosen({600, 1, 1, 1056, 8}, kF32, "group32 zero_point")}};
}

void AddExpertsFamilies(std::vector<Family>& families) {
  families.push_back(QuantizedExpertsFamily("experts_quantized", SolveExperts));
  families.push_back(QuantizedExpertsFamily("experts_quantized_backward",
                                            SolveExpertsBackward));
  families.push_back(ExpertsFamily("experts", SolveExperts));
  families.push_back(ExpertsFamily("experts_backward", SolveExpertsBackward));
}
const FamilyRegistration kExpertsFamilies(AddExpertsFamilies);

}  // namespace
}  // namespace treadle::selftest
