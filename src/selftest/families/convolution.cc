// causal_conv1d and its gradient. A shape is [sequences, tokens, channels,
// taps].
#include "selftest/sequences.h"

namespace treadle::selftest {
namespace {

void DescribeConvolution(Builder& b) {
  const int64_t channels = b.shape()[2], taps = b.shape()[3];
  const SequenceBuilder sequences(b);
  const Shape rows = sequences.OfTokens({channels});
  const auto add_rows = [&](const char* field, bool may_repeat) {
    const View view = b.Place(b.Dtype(), rows, may_repeat);
    sequences.Add(field, view, b.Activations(view, 2));
  };
  // The roundings of a sum of equal terms would not cancel.
  add_rows("x", !b.Is("backward"));
  b.Weight("weight", {channels, taps});
  if (b.Has("bias")) b.Weight("bias", {channels});
  b.SetFlag("silu");
  sequences.AddStates({taps - 1, channels}, b.Dtype(), 2);
  if (!b.Is("backward")) {
    b.Output("out", rows, b.Dtype());
    return;
  }
  add_rows("grad_out", true);
  b.Output("grad_x", rows, b.Dtype());
  if (b.Has("fewest_outputs")) return;
  b.Output("grad_weight", {channels, taps}, b.Dtype("f32_weight"));
  if (b.Has("bias")) b.Output("grad_bias", {channels}, b.Dtype("f32_weight"));
}

// Solves both directions. A channel's inputs follow its state in one line.
void SolveConvolution(Call& call) {
  if (LeftOpenByBadOffsets(call)) return;
  const int64_t channels = call["x"].width(), taps = call["weight"].width();
  const std::vector<TokenRange> sequences = SequencesOf(call, call["x"]);
  const auto read = [&](const char* field, int64_t i) {
    const Array* array = call.Find(field);
    return array != nullptr ? array->values[i] : 0;
  };
  Values out(call["x"].count()), grad_x(out);
  Values state_out(sequences.size() * (taps - 1) * channels);
  Values grad_state(state_out);
  std::vector<Sum> grad_weight(channels * taps), grad_bias(channels);
  for (int64_t line = 0; line < std::ssize(sequences) * channels; ++line) {
    const int64_t index = line / channels, c = line % channels;
    const TokenRange tokens = sequences[index];
    const auto of_token = [&](int64_t t) {
      return (tokens.first + t) * channels + c;
    };
    const auto of_state = [&](int64_t i) {
      return (index * (taps - 1) + i) * channels + c;
    };
    std::vector<double> inputs(taps - 1 + tokens.count);
    for (int64_t i = 0; i < std::ssize(inputs); ++i) {
      inputs[i] = i < taps - 1 ? read("state", of_state(i))
                               : read("x", of_token(i - taps + 1));
    }
    const Row weights = RowOf(call["weight"].values, c, taps);
    std::vector<Sum> gradients(inputs.size());
    for (int64_t t = 0; t < tokens.count; ++t) {
      Sum sum;
      sum.Add(read("bias", c));
      for (int64_t i = 0; i < taps; ++i)
        sum.Add(Approx(weights[i]) * inputs[t + i]);
      const Activated y =
          call.Flag("silu") ? Silu(sum.Total()) : Activated{sum.Total(), 1};
      out[of_token(t)] = y.value;
      const Approx grad_sum = y.slope * read("grad_out", of_token(t));
      grad_bias[c].Add(grad_sum);
      for (int64_t i = 0; i < taps; ++i) {
        gradients[t + i].Add(grad_sum * weights[i]);
        grad_weight[c * taps + i].Add(grad_sum * inputs[t + i]);
      }
    }
    for (int64_t i = 0; i < taps - 1; ++i) {
      state_out[of_state(i)] = inputs[tokens.count + i];
      gradients[tokens.count + i].Add(read("grad_state_out", of_state(i)));
    }
    for (int64_t i = 0; i < std::ssize(inputs); ++i) {
      (i < taps - 1 ? grad_state[of_state(i)]
                    : grad_x[of_token(i - taps + 1)]) = gradients[i].Total();
    }
  }
  call.Expect("out", out);
  call.Expect("state_out", state_out);
  call.Expect("grad_x", grad_x);
  call.Expect("grad_state", grad_state);
  call.Expect("grad_weight", Totals(grad_weight));
  call.Expect("grad_bias", Totals(grad_bias));
}

Shape RandomConvolution(Random& random) {
  return {random.Between(0, 6), random.Between(0, random.OneIn(3) ? 80 : 9),
          RandomWidth(random, 300), random.Between(1, 8)};
}

void AddConvolutionFamilies(std::vector<Family>& families) {
  families.push_back(
      {"causal_conv1d causal_conv1d_backward",
       "",
       DescribeConvolution,
       SolveConvolution,
       "silu,bias silu state,in_place,packed state silu,margins bias,"
       "bad_offsets in_place,fewest_outputs state,f32_weight bias,any_dtypes "
       "state bias,nan packed,large silu,no_new_state bias silu,no_new_state "
       "margins state",
       {{6, 9, 64, 4}, {2, 5, 37, 3}, {4, 70, 264, 4}},
       {{0, 3, 8, 4},
        {2, 0, 8, 4},
        {2, 3, 0, 4},
        {1, 1, 1, 1},
        {3, 1, 72, 4},
        {3, 2, 16, 2},
        {2, 11, 24, 5},
        {2, 3, 8, 8},
        {1, 33, 16, 1}},
       {},
       RandomConvolution,
       {Chosen({2, 700, 520, 4}, kBF16, "silu state"),
        Chosen({7, 300, 40, 4}, kF16, "margins silu bias in_place"),
        Chosen({9, 200, 264, 4}, kBF16, "no_new_state packed silu bias"),
        Chosen({2, 67, 72, 3}, kF16, "no_new_state nan silu state"),
        Chosen({70, 70, 2056, 4}, kBF16, "silu state"),
        Chosen({3, 1, 24, 3}, kF32, "bias state"),
        Chosen({2, 1, 9, 7}, kF16, "any_dtypes silu state bias"),
        Chosen({40, 1, 2056, 4}, kBF16, "silu in_place"),
        Chosen({400, 5, 8, 8}, kF32, "packed state bias")}});
}
const FamilyRegistration kConvolutionFamilies(AddConvolutionFamilies);

}  // namespace
}  // namespace treadle::selftest
