// The fused products. A shape is [rows..., the result's width, inner extent].
#include <cmath>
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

// The last axis of x is summed with a weight's axis of this many outputs.
Values Linear(const Array& x, Row weight, int64_t outputs) {
  return Multiply(Exactly(x.values), weight, x.rows(), outputs, x.width());
}

Values Linear(const Array& x, const Array& weight) {
  return Linear(x, Transposed(weight.values, weight.rows(), weight.width()),
                weight.rows());
}

// A provider may round the sum before it adds another term.
void AddTerm(const Values& term, DataType dtype, Values& sum) {
  for (size_t i = 0; i < sum.size(); ++i)
    sum[i] = MaybeRounded(sum[i], dtype) + term[i];
}

void AddBias(Row bias, Values& sum) {
  for (size_t i = 0; i < sum.size(); ++i)
    sum[i] = sum[i] + bias[i % bias.size()];
}

// 0 for no low-rank term. The high rank takes two steps of Hopper's kernels.
int64_t RankOf(const Builder& b) {
  if (b.Has("odd_rank")) return 3;
  if (b.Has("high_rank")) return 72;
  return b.Has("lora") ? 16 : 0;
}

// The sums are then a few units large, where the activations bend.
double WeightSize(int64_t inner) {
  return 6 / std::sqrt(static_cast<double>(inner) + 1);
}

void DescribeInputNorm(Builder& b) {
  b.call().has_constant_weights = b.Has("constant");
  if (!b.Has("norm")) return;
  b.Weight("norm_weight", {b.shape().back()});
  b.Set("norm_eps", 0.01);
}

// linear(x, weight), after any norm.
Values Projected(Call& call, Array& x, const Array& weight) {
  const Array* norm_weight = call.Find("norm_weight");
  if (norm_weight == nullptr) return Linear(x, weight);
  const Values scale = NormScale(norm_weight, 0, x.width());
  Values normed(x.count());
  for (int64_t i = 0; i < x.rows(); ++i) {
    const Row row = RowOf(x.values, i, x.width());
    Normalize(row, Rstd(row, call.Scalar("norm_eps")), scale, x.dtype,
              RowOf(normed, i, x.width()));
  }
  for (Approx& each : normed) each = Rounded(each, x.dtype);
  return Multiply(normed,
                  Transposed(weight.values, weight.rows(), weight.width()),
                  x.rows(), weight.rows(), x.width());
}

void DescribeGatedLinear(Builder& b) {
  const Shape out = Leading(b.shape());
  const int64_t inner = b.shape().back();
  b.Activation("x", Join(Leading(out), {inner}), b.Dtype(), 1);
  for (const char* field : {"gate_weight", "up_weight"})
    b.Weight(field, {out.back(), inner}, WeightSize(inner));
  const DataType dtype = b.Dtype("f32_out");
  b.Output("out", out, dtype);
  DescribeActivation(b);
  DescribeInputNorm(b);
  if (const int64_t rank = RankOf(b)) {
    b.Activation("lora_x", Join(Leading(out), {rank}), b.Dtype(), 1);
    for (const char* field : {"lora_gate_weight", "lora_up_weight"})
      b.Weight(field, {out.back(), rank}, WeightSize(rank));
  }
  if (b.Has("fewest_outputs")) return;
  b.Output("gate", out, dtype);
  b.Output("up", out, dtype);
}

void SolveGatedLinear(Call& call) {
  Values gate = Projected(call, call["x"], call["gate_weight"]);
  Values up = Projected(call, call["x"], call["up_weight"]);
  const DataType dtype = call["out"].dtype;
  if (call.Find("lora_x") != nullptr) {
    AddTerm(Linear(call["lora_x"], call["lora_gate_weight"]), dtype, gate);
    AddTerm(Linear(call["lora_x"], call["lora_up_weight"]), dtype, up);
  }
  Values out;
  for (size_t i = 0; i < gate.size(); ++i) {
    out.push_back(Activate(call, Rounded(gate[i], dtype)).value *
                  Rounded(up[i], dtype));
  }
  call.Expect("out", std::move(out));
  call.Expect("gate", std::move(gate));
  call.Expect("up", std::move(up));
}

void DescribeGateUpGradients(Builder& b) {
  const Shape hidden = Leading(b.shape());
  const int64_t inner = b.shape().back();
  b.Activation("grad_out", Join(Leading(hidden), {inner}), b.Dtype(), 1);
  b.Weight("weight", {inner, hidden.back()}, WeightSize(inner));
  b.Activation("gate", hidden, b.Dtype(), 6);
  b.Activation("up", hidden, b.Dtype());
  b.Output("grad_gate", hidden, b.Dtype());
  b.Output("grad_up", hidden, b.Dtype("f32_out"));
  if (!b.Has("fewest_outputs")) b.Output("hidden", hidden, b.Dtype());
  DescribeActivation(b);
  if (const int64_t rank = RankOf(b)) {
    b.Activation("lora_grad", Join(Leading(hidden), {rank}), b.Dtype(), 1);
    b.Weight("lora_weight", {rank, hidden.back()}, WeightSize(rank));
  }
}

void SolveGateUpGradients(Call& call) {
  const Array& gates = call["gate"];
  Values upstream =
      Linear(call["grad_out"], call["weight"].values, gates.width());
  const DataType dtype = call["grad_up"].dtype;
  if (call.Find("lora_grad") != nullptr) {
    AddTerm(
        Linear(call["lora_grad"], call["lora_weight"].values, gates.width()),
        dtype, upstream);
  }
  const Row ups = call["up"].values;
  Values grad_gate;
  Values grad_up;
  Values hidden;
  for (size_t i = 0; i < upstream.size(); ++i) {
    const Approx grad = Rounded(upstream[i], dtype);
    const Activated gate = Activate(call, gates.values[i]);
    grad_gate.push_back(grad * ups[i] * gate.slope);
    grad_up.push_back(grad * gate.value);
    hidden.push_back(gate.value * ups[i]);
  }
  call.Expect("grad_gate", std::move(grad_gate));
  call.Expect("grad_up", std::move(grad_up));
  call.Expect("hidden", std::move(hidden));
}

View PlaceMatrix(Builder& b, DataType dtype, int64_t rows, int64_t columns,
                 bool is_transposed) {
  if (!is_transposed) return b.Place(dtype, {rows, columns}, true);
  View matrix = b.Place(dtype, {columns, rows}, true);
  std::swap(matrix.shape[0], matrix.shape[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
  return matrix;
}

// The terms after the first are shorter.
void DescribeLinearSum(Builder& b) {
  const Shape out = Leading(b.shape());
  const int64_t terms = b.Has("one_term")      ? 1
                        : b.Has("three_terms") ? 3
                        : b.Has("four_terms")  ? 4
                        : b.Has("five_terms")  ? 5
                                               : 2;
  for (int64_t term = 0; term < terms; ++term) {
    const int64_t inner =
        term == 0 ? b.shape().back() : b.shape().back() / 16 / term * 8 + 8;
    b.Activation("inputs", Join(Leading(out), {inner}), b.Dtype(), 1);
    // As for the gradient of an input that several layers share.
    b.call().Add("weights",
                 PlaceMatrix(b, b.Dtype("f32_weight"), out.back(), inner,
                             b.Has("transposed_weights")),
                 b.Uniform(-1, 1));
  }
  if (b.Has("bias")) b.Weight("bias", {out.back()});
  b.Set("count", static_cast<double>(terms));
  b.Output("out", out, b.Dtype("f32_out"));
}

void SolveLinearSum(Call& call) {
  const std::vector<Array*> inputs = call.List("inputs");
  const std::vector<Array*> weights = call.List("weights");
  const DataType dtype = call["out"].dtype;
  Values out = Linear(*inputs[0], *weights[0]);
  if (call.Find("bias") != nullptr) AddBias(call["bias"].values, out);
  for (size_t term = 1; term < inputs.size(); ++term)
    AddTerm(Linear(*inputs[term], *weights[term]), dtype, out);
  call.Expect("out", std::move(out));
}

// The products after the first are narrower, as keys and values are. For the
// gradients of weights they have fewer rows, and both factors are transposed.
void DescribeLinearList(Builder& b) {
  const Shape first = Leading(b.shape());
  const int64_t count = b.Has("one_term") ? 1 : b.Has("five_terms") ? 5 : 3;
  const bool are_gradients = b.Has("weight_gradients");
  // A shared input, or a norm's one weight, fixes every product's inner axis.
  const bool have_own_depths =
      b.Has("own_depths") && !b.Has("one_input") && !b.Has("norm");
  for (int64_t i = 0; i < count; ++i) {
    const auto own = [&](int64_t extent, bool differs) {
      return i > 0 && differs ? extent / 16 / i * 8 + 8 : extent;
    };
    const int64_t inner = own(b.shape().back(), have_own_depths);
    const int64_t width = own(first.back(), !are_gradients);
    Shape rows = Leading(first);
    if (are_gradients) {
      rows.assign(1, own(Product(rows), true));
      b.call().Add("inputs", PlaceMatrix(b, b.Dtype(), rows[0], inner, true),
                   b.Uniform(-1, 1));
    } else if (i > 0 && b.Has("one_input")) {
      const Array& input = b.call()["inputs"];
      b.call().Add("inputs", input, input.fill);
    } else {
      b.Activation("inputs", Join(rows, {inner}), b.Dtype(), 1);
    }
    b.call().Add(
        "weights",
        PlaceMatrix(b, b.Dtype("f32_weight"), width, inner, are_gradients),
        b.Uniform(-1, 1));
    if (b.Has("bias")) b.Weight("biases", {width});
    b.Output("outs", Join(rows, {width}), b.Dtype("f32_out"));
  }
  DescribeInputNorm(b);
  b.Set("count", static_cast<double>(count));
}

void SolveLinearList(Call& call) {
  const std::vector<Array*> outs = call.List("outs");
  const std::vector<Array*> biases = call.List("biases");
  for (size_t i = 0; i < outs.size(); ++i) {
    Values out =
        Projected(call, *call.List("inputs")[i], *call.List("weights")[i]);
    if (!biases.empty()) AddBias(biases[i]->values, out);
    outs[i]->expected = std::move(out);
  }
}

Shape RandomFusedProduct(Random& random) {
  const auto width = [&] {
    return random.OneIn(2) ? 8 * random.Between(1, 12)
                           : RandomWidth(random, 70);
  };
  return Join(RandomExtents(random, random.Between(0, 2)), {width(), width()});
}

// The cases over several tiles take the first and the second options in turn,
// and then those for an adapter.
Family FusedFamily(std::string_view op, void (*describe)(Builder&),
                   void (*solve)(Call&), std::string_view option_sets,
                   const char* first_options, const char* second_options,
                   const char* lora_options) {
  return {"",
          op,
          describe,
          solve,
          option_sets,
          {{2, 3, 16, 32}, {5, 7, 13}, {2, 17, 24, 40}},
          {{0, 8, 8}, {3, 0, 8}, {3, 8, 0}, {1, 1, 1}, {16, 24}, {1, 72, 520}},
          {},
          RandomFusedProduct,
          {Quick({140, 264, 72}, kBF16, ""),
           Chosen({2, 135, 296, 136}, kF16, first_options),
           Chosen({70, 520, 24}, kBF16, second_options, Layout::kPadded),
           Chosen({9, 40, 2504}, kF16, second_options),
           // A block takes several tiles.
           Quick({17200, 8, 8}, kF16, ""),
           Chosen({3, 34000, 8}, kBF16, first_options),
           Quick({140, 264, 72}, kBF16, lora_options),
           Chosen({9, 40, 2504}, kF16, lora_options, Layout::kPadded),
           Chosen({17200, 8, 8}, kBF16, lora_options)}};
}

void AddFusedProductFamilies(std::vector<Family>& families) {
  Family gated = FusedFamily(
      "gated_linear", DescribeGatedLinear, SolveGatedLinear,
      "gelu,exact,fewest_outputs,lora,odd_rank,high_rank,f32_out,f32_weight,"
      "any_dtypes,nan,norm,norm gelu fewest_outputs,norm f32_out",
      "gelu", "fewest_outputs", "lora");
  // For the kernels of few rows. A block takes several turns, or several steps.
  gated.chosen.push_back(Quick({3, 4500, 16}, kBF16, "norm fewest_outputs"));
  gated.chosen.push_back(Quick({8, 20, 2696}, kF16, "norm"));
  gated.chosen.push_back(Chosen({2, 2203, 2696}, kBF16, "norm"));
  gated.chosen.push_back(Quick({100, 72, 648}, kBF16, "gelu"));
  gated.chosen.push_back(Quick({7, 3100, 24}, kBF16, "norm constant"));
  gated.chosen.push_back(
      Quick({2, 20, 3208}, kF16, "norm constant fewest_outputs"));
  // Each width of Hopper's tiles.
  for (const int64_t n : {1000, 2008, 3000, 4008, 6000})
    gated.chosen.push_back(Chosen({13, n, 72}, n < 3000 ? kF16 : kBF16, ""));
  families.push_back(std::move(gated));
  families.push_back(FusedFamily("gate_up_gradients", DescribeGateUpGradients,
                                 SolveGateUpGradients,
                                 "gelu,exact,fewest_outputs,lora,odd_rank,high_"
                                 "rank,f32_out,f32_weight,any_dtypes,nan",
                                 "gelu", "fewest_outputs", "lora"));
  families.push_back(FusedFamily(
      "linear_sum", DescribeLinearSum, SolveLinearSum,
      "one_term,three_terms,four_terms,five_terms,bias,transposed_weights,"
      "f32_out,f32_weight,any_dtypes,nan",
      "three_terms transposed_weights", "three_terms bias",
      "four_terms transposed_weights"));
  Family list = FusedFamily(
      "linear_list", DescribeLinearList, SolveLinearList,
      "one_term,five_terms,bias,weight_gradients,own_depths,f32_out,"
      "f32_weight,any_dtypes,nan,norm,one_input bias,one_input norm",
      "bias", "", "bias");
  list.chosen.push_back(Quick({3, 5000, 16}, kBF16, "one_input norm bias"));
  list.chosen.push_back(Quick({8, 20, 2696}, kF16, "one_input norm"));
  list.chosen.push_back(Chosen({2, 2501, 2696}, kBF16, "one_input norm bias"));
  list.chosen.push_back(Quick({100, 136, 648}, kBF16, "one_input bias"));
  list.chosen.push_back(Quick({264, 40, 72}, kBF16, "weight_gradients"));
  list.chosen.push_back(Chosen({528, 16, 1288}, kF16, "weight_gradients"));
  list.chosen.push_back(
      Quick({7, 4500, 24}, kBF16, "one_input norm bias constant"));
  list.chosen.push_back(Quick({2, 20, 3208}, kF16, "one_input constant"));
  families.push_back(std::move(list));
}

const FamilyRegistration kFusedProductFamilies(AddFusedProductFamilies);

}  // namespace
}  // namespace treadle::selftest
