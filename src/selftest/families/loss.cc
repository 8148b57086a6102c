// The fused loss and the log-probabilities. A shape is [tokens..., vocabulary,
// hidden size].
#include <algorithm>
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

void DescribeTargets(Builder& b, const Shape& tokens, int64_t vocabulary) {
  const double ignored = b.Has("ignore_zero") ? 0 : -100;
  b.Set("ignore_index", ignored);
  const bool spoiled = b.Has("out_of_range");
  b.call().out_of_range = spoiled && Product(tokens) > 0;
  const bool all_ignored = b.Has("all_ignored") && !spoiled;
  const View view = b.Place(b.IndexType(), tokens, !spoiled);
  b.call().Add("target", view,
               [fill = b.Indices(vocabulary), ignored, all_ignored](int64_t i) {
                 return all_ignored || i % 5 == 3 ? ignored : fill(i);
               });
}

// The members that give the logits and the targets. Returns the tokens' shape.
Shape DescribeHead(Builder& b) {
  const Shape tokens = Leading(b.shape(), 2);
  const Shape weight = {b.shape()[tokens.size()], b.shape().back()};
  const Shape hidden = Join(tokens, {weight[1]});
  const double size = (b.Has("confident") ? 60 : 4) /
                      std::sqrt(static_cast<double>(weight[1]) + 1);
  b.Activation("hidden", hidden, b.Dtype(), 1);
  b.Weight("weight", weight, size);
  if (b.Has("bias")) {
    b.Input("bias", {weight[0]}, b.Dtype("f32_bias"), b.Uniform(-2, 2));
  }
  DescribeTargets(b, tokens, weight[0]);
  b.Set("softcap", b.Has("softcap") ? 3 : 0);
  return tokens;
}

// The members that get a gradient.
std::vector<std::string> Trained(const Builder& b) {
  std::vector<std::string> names;
  if (!b.Has("frozen_hidden") || (b.Has("frozen_weight") && !b.Has("bias")))
    names.emplace_back("hidden");
  if (!b.Has("frozen_weight")) names.emplace_back("weight");
  if (b.Has("bias")) names.emplace_back("bias");
  return names;
}

// As GradScaler's, where a gradient scaled early would overflow f16.
Fill Upstream(Builder& b) {
  const double scale = b.Has("scaled") ? 1024 : b.Has("tiny") ? 1e-9 : 1;
  return b.Uniform(-2 * scale, 2 * scale);
}

void DescribeLoss(Builder& b) {
  const Shape tokens = DescribeHead(b);
  const bool each = b.Has("none");
  b.Set("reduction", each           ? TREADLE_REDUCTION_NONE
                     : b.Has("sum") ? TREADLE_REDUCTION_SUM
                                    : TREADLE_REDUCTION_MEAN);
  b.Set("label_smoothing", b.Has("smoothing") ? 0.125 : 0);
  b.Set("z_loss", b.Has("z_loss") ? 0.0625 : 0);
  const bool backward = b.Is("backward");
  if (backward) {
    b.Input("grad_loss", each ? tokens : Shape{}, kF32, Upstream(b));
  } else {
    b.Output("loss", each ? tokens : Shape{}, kF32);
  }
  for (const std::string& name : Trained(b)) {
    const Shape& shape = b.call()[name].shape;
    if (b.Has("raw") && !each && !b.Has("out_of_range")) {
      const View view = b.PlaceDense(kF32, shape);
      b.call().Add("raw_grad_" + name, view,
                   backward ? b.Uniform(-2, 2) : Fill());
      if (backward) b.OutputOver("grad_" + name, view, b.Dtype("f32_out"));
    } else if (backward) {
      b.Output("grad_" + name, shape, b.Dtype("f32_out"));
    }
  }
}

// The logits and their gradient may pass through the inputs' dtypes, as they do
// in linear followed by cross_entropy.
Approx AsStored(const Array& hidden, const Array& weight, Approx value,
                double scale = 1) {
  value = MaybeRounded(value, hidden.dtype, scale);
  return weight.dtype == hidden.dtype
             ? value
             : MaybeRounded(value, weight.dtype, scale);
}

// One token's logits, and the scores that go into the softmax.
struct Scores {
  Values logits, scores;
  Values slopes;  // Of the cap.
};

// A fill may keep this: the arrays stay in place when their call is moved.
struct Head {
  const Array &hidden, &weight, &target;
  const Array* bias;
  double softcap, temperature, ignore_index;  // The loss has no temperature.
};

Head HeadOf(const Call& call) {
  return {call["hidden"],
          call["weight"],
          call["target"],
          call.Find("bias"),
          call.Scalar("softcap"),
          call.Scalar("temperature"),
          call.Scalar("ignore_index")};
}

Scores ScoresOf(const Head& head, int64_t token) {
  const auto& [hidden, weight, target, bias, softcap, temperature,
               ignore_index] = head;
  const int64_t width = weight.width();
  Scores row;
  row.logits = Multiply(Exactly(weight.values),
                        Row(hidden.values).subspan(token * width, width),
                        weight.shape[0], 1, width);
  for (int64_t j = 0; j < weight.shape[0]; ++j) {
    Approx& logit = row.logits[j];
    if (bias != nullptr) {
      logit = logit + (bias->dtype == hidden.dtype
                           ? Approx(bias->values[j])
                           : MaybeRounded(bias->values[j], hidden.dtype));
    }
    logit = AsStored(hidden, weight, logit);
    const Approx tanh = softcap != 0 ? Tanh(logit / softcap) : 0;
    const Approx capped = softcap != 0 ? softcap * tanh : logit;
    row.scores.push_back(temperature != 0 ? capped / temperature : capped);
    row.slopes.push_back(softcap != 0 ? 1 - tanh * tanh : 1);
  }
  return row;
}

struct TokenTerms {
  Values losses;
  Values grad_logits;  // Of the sum of the losses, each times its weight.
};

TokenTerms SolveTokens(const Call& call, const std::vector<double>& weights) {
  const Array& hidden = call["hidden"];
  const Array& weight = call["weight"];
  const std::vector<double>& targets = call["target"].values;
  const int64_t vocabulary = weight.shape[0];
  const double smoothing = call.Scalar("label_smoothing");
  const double z_loss = call.Scalar("z_loss");
  double largest_weight = 0;
  for (const double w : weights) {
    largest_weight = std::max(largest_weight, std::abs(w));
  }
  TokenTerms terms{Values(targets.size()), Values(targets.size() * vocabulary)};
  for (int64_t token = 0; token < std::ssize(targets); ++token) {
    const std::span<Approx> row = RowOf(terms.grad_logits, token, vocabulary);
    const auto target = static_cast<int64_t>(targets[token]);
    const bool ignored = targets[token] == call.Scalar("ignore_index");
    if (ignored || target < 0 || target >= vocabulary) {
      terms.losses[token] = ignored ? 0 : kNaN;
      std::ranges::fill(row, terms.losses[token]);
      continue;
    }
    const auto [logits, scores, slopes] = ScoresOf(HeadOf(call), token);
    std::ranges::copy(scores, row.begin());
    const Approx logsumexp = Softmax(row);
    Approx& loss = terms.losses[token];
    loss = logsumexp - scores[target];
    if (smoothing != 0 || z_loss != 0) {
      const auto count = static_cast<double>(vocabulary);
      Sum sum;
      for (const Approx score : scores) sum.Add(score);
      loss = (1 - smoothing) * loss +
             smoothing * (logsumexp - sum.Total() / count) +
             z_loss * logsumexp * logsumexp;
      for (Approx& p : row)
        p = p * (1 + 2 * z_loss * logsumexp) - Approx(smoothing) / count;
    }
    row[target] = row[target] - (1 - smoothing);
    for (int64_t j = 0; j < vocabulary; ++j) {
      row[j] = AsStored(hidden, weight, row[j] * slopes[j] * weights[token],
                        largest_weight);
    }
  }
  return terms;
}

void ExpectGradients(const Call& call, const std::string& prefix,
                     const Values& grad_logits) {
  // What a wrong target does to the gradients is not specified.
  if (call.out_of_range) {
    for (const char* name : {"hidden", "weight", "bias"}) {
      if (const Array* gradient = call.Find(prefix + name)) {
        call.Expect(prefix + name, Values(gradient->count(), AnyValue()));
      }
    }
    return;
  }
  const Array& hidden = call["hidden"];
  const int64_t tokens = hidden.rows();
  const int64_t vocabulary = call["weight"].shape[0];
  if (call.Find(prefix + "hidden") != nullptr) {
    call.Expect(prefix + "hidden",
                Multiply(grad_logits, call["weight"].values, tokens,
                         hidden.width(), vocabulary));
  }
  if (call.Find(prefix + "bias") != nullptr) {
    std::vector<Sum> sums(vocabulary);
    for (size_t i = 0; i < grad_logits.size(); ++i)
      sums[i % vocabulary].Add(grad_logits[i]);
    call.Expect(prefix + "bias", Totals(sums));
  }
  if (call.Find(prefix + "weight") == nullptr) return;
  Values transposed(grad_logits.size());
  for (int64_t i = 0; i < std::ssize(grad_logits); ++i) {
    transposed[i % vocabulary * tokens + i / vocabulary] = grad_logits[i];
  }
  call.Expect(prefix + "weight", Multiply(transposed, hidden.values, vocabulary,
                                          hidden.width(), tokens));
}

int ReductionOf(const Call& call) {
  return static_cast<int>(call.Scalar("reduction"));
}

// What the sum of the losses is divided by.
double Divisor(const Call& call) {
  if (ReductionOf(call) != TREADLE_REDUCTION_MEAN) return 1;
  const std::vector<double>& targets = call["target"].values;
  return static_cast<double>(
      std::ssize(targets) -
      std::ranges::count(targets, call.Scalar("ignore_index")));
}

void SolveLoss(Call& call) {
  TokenTerms terms =
      SolveTokens(call, std::vector<double>(call["target"].count(), 1));
  ExpectGradients(call, "raw_grad_", terms.grad_logits);
  if (ReductionOf(call) == TREADLE_REDUCTION_NONE) {
    return call.Expect("loss", std::move(terms.losses));
  }
  Sum sum;
  for (const Approx loss : terms.losses) sum.Add(loss);
  call.Expect("loss", {sum.Total() / Divisor(call)});
}

void SolveLossBackward(Call& call) {
  const std::vector<double>& upstream = call["grad_loss"].values;
  const double divisor = std::max(Divisor(call), 1.0);
  bool scaled_raw = false;
  for (const std::string name : {"grad_hidden", "grad_weight", "grad_bias"}) {
    const Array* raw = call.Find("raw_" + name);
    if (raw == nullptr) continue;
    Values gradient = Exactly(raw->values);
    for (Approx& value : gradient) value = value * upstream[0] / divisor;
    call.Expect(name, std::move(gradient));
    scaled_raw = true;
  }
  if (scaled_raw) return;
  std::vector<double> weights(call["target"].count());
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] = upstream[i % upstream.size()] / divisor;
  }
  ExpectGradients(call, "grad_", SolveTokens(call, weights).grad_logits);
}

struct TokenResults {
  Approx log_prob, entropy, top1 = -1, logsumexp;
};

// Any logit that may be the largest may win, so this spans their columns.
Approx Argmax(const Values& logits) {
  double least_top = -kInfinity;
  for (const Approx logit : logits)
    least_top = std::max(least_top, logit.value - logit.error);
  double first = kInfinity;
  double last = 0;
  for (size_t j = 0; j < logits.size(); ++j) {
    if (logits[j].value + logits[j].error < least_top) continue;
    last = static_cast<double>(j);
    first = std::min(first, last);
  }
  return {(first + last) / 2, (last - first) / 2};
}

TokenResults ResultsOf(const Head& head, int64_t token) {
  const double target = head.target.values[token];
  if (target == head.ignore_index) return {};
  if (target < 0 || target >= static_cast<double>(head.weight.shape[0]))
    return {kNaN, kNaN, -1, kNaN};
  const Scores row = ScoresOf(head, token);
  Values probabilities = row.scores;
  const Approx logsumexp = Softmax(probabilities);
  Sum entropy;
  for (size_t j = 0; j < probabilities.size(); ++j)
    entropy.Add(probabilities[j] * (logsumexp - row.scores[j]));
  return {row.scores[static_cast<size_t>(target)] - logsumexp, entropy.Total(),
          Argmax(row.logits), logsumexp};
}

void DescribeLogProbs(Builder& b) {
  const Shape tokens = DescribeHead(b);
  b.Set("temperature", b.Has("temperature") ? 0.7 : 1);
  if (!b.Is("backward")) {
    b.Output("log_prob", tokens, kF32);
    b.Output("entropy", tokens, kF32);
    b.Output("top1", tokens, kI64);
    if (!b.Has("no_logsumexp")) b.Output("logsumexp", tokens, kF32);
    return;
  }
  Call& call = b.call();
  const Head head = HeadOf(call);
  call.Add("entropy", b.Place(kF32, tokens),
           [head](int64_t i) { return ResultsOf(head, i).entropy.value; });
  call.Add("logsumexp", b.Place(kF32, tokens),
           [head](int64_t i) { return ResultsOf(head, i).logsumexp.value; });
  if (!b.Has("only_entropy"))
    b.Input("grad_log_prob", tokens, kF32, Upstream(b));
  if (!b.Has("only_log_prob"))
    b.Input("grad_entropy", tokens, kF32, Upstream(b));
  for (const std::string& name : Trained(b))
    b.Output("grad_" + name, call[name].shape, b.Dtype("f32_out"));
}

void SolveLogProbs(Call& call) {
  Values log_probs, entropies, top1, logsumexps;
  for (int64_t token = 0; token < call["target"].count(); ++token) {
    const TokenResults results = ResultsOf(HeadOf(call), token);
    log_probs.push_back(results.log_prob);
    entropies.push_back(results.entropy);
    top1.push_back(results.top1);
    logsumexps.push_back(results.logsumexp);
  }
  call.Expect("log_prob", std::move(log_probs));
  call.Expect("entropy", std::move(entropies));
  call.Expect("top1", std::move(top1));
  call.Expect("logsumexp", std::move(logsumexps));
}

void SolveLogProbsBackward(Call& call) {
  const std::vector<double>& targets = call["target"].values;
  const int64_t vocabulary = call["weight"].shape[0];
  const auto given = [&](std::string_view name, int64_t token) {
    const Array* array = call.Find(name);
    return array != nullptr ? array->values[token] : 0;
  };
  double largest = 0;
  for (int64_t token = 0; token < std::ssize(targets); ++token) {
    largest = std::max(largest, std::abs(given("grad_log_prob", token)) +
                                    std::abs(given("grad_entropy", token)));
  }
  Values grad_logits(targets.size() * vocabulary);
  for (int64_t token = 0; token < std::ssize(targets); ++token) {
    if (targets[token] == call.Scalar("ignore_index")) continue;
    const Scores row = ScoresOf(HeadOf(call), token);
    for (int64_t j = 0; j < vocabulary; ++j) {
      const Approx log_prob = row.scores[j] - given("logsumexp", token);
      const Approx p = Exp(log_prob);
      const double one_hot = static_cast<double>(j) == targets[token] ? 1 : 0;
      const Approx of_score = given("grad_log_prob", token) * (one_hot - p) -
                              given("grad_entropy", token) * p *
                                  (log_prob + given("entropy", token));
      // Even in f16, what is 2^-26 of the largest gradient keeps all its bits.
      grad_logits[token * vocabulary + j] =
          AsStored(call["hidden"], call["weight"], of_score * row.slopes[j],
                   largest * 0x1p-12) /
          call.Scalar("temperature");
    }
  }
  ExpectGradients(call, "grad_", grad_logits);
}

Shape RandomLoss(Random& random) {
  const Shape tokens = RandomExtents(random, random.Between(1, 3));
  return Join(tokens, {RandomWidth(random, 300), RandomWidth(random, 40)});
}

Family LossFamily(std::string_view op, void (*describe)(Builder&),
                  void (*solve)(Call&), std::string_view option_sets) {
  return {op,
          "",
          describe,
          solve,
          option_sets,
          {{2, 3, 64, 16}, {7, 37, 5}, {19, 520, 24}},
          {{0, 16, 8},
           {1, 1, 1},
           {3, 2, 8},
           {2, 1, 2, 2, 1, 2, 2, 24, 8},
           {5, 4097, 8},
           {2, 40000, 4},
           {40, 200, 96},
           {4100, 9, 4},
           {3, 2750, 8, 8}},
          {{2, 151936, 8}, {300, 1000, 16}},
          RandomLoss,
          // Several of Hopper's tiles and two chunks. Confident rows have tiles
          // far above their target.
          {Quick({140, 520, 24}, kBF16, "confident"),
           Chosen({140, 520, 24}, kBF16, "raw confident"),
           Chosen({2, 135, 264, 72}, kBF16, "raw sum", Layout::kPadded),
           Chosen({2, 135, 264, 72}, kBF16, "none scaled ignore_zero"),
           Chosen({3, 34000, 8}, kBF16, "raw confident int32")}};
}

void AddLossFamilies(std::vector<Family>& families) {
  families.push_back(LossFamily(
      "linear_cross_entropy", DescribeLoss, SolveLoss,
      "raw,raw sum,raw softcap,none,none softcap int32,raw ignore_zero,"
      "raw frozen_weight,raw frozen_hidden,raw all_ignored,raw confident,"
      "raw f32_weight,raw any_dtypes,sum,out_of_range,none out_of_range "
      "int32,raw bias,raw smoothing,raw z_loss confident,"
      "raw bias f32_bias smoothing z_loss softcap,none bias smoothing z_loss"));
  families.push_back(LossFamily(
      "linear_cross_entropy_backward", DescribeLoss, SolveLossBackward,
      "raw,raw sum,raw in_place,raw frozen_weight,raw f32_out,raw "
      "scaled,sum,none,"
      "none softcap int32,none scaled,softcap,ignore_zero,frozen_weight,"
      "frozen_hidden,all_ignored,confident,scaled f32_out,f32_weight,"
      "any_dtypes,raw bias in_place,bias frozen_weight frozen_hidden,"
      "none bias smoothing z_loss softcap,out_of_range"));
  families.push_back(LossFamily(
      "linear_log_probs", DescribeLogProbs, SolveLogProbs,
      "temperature,bias,softcap int32,bias f32_bias softcap temperature,"
      "ignore_zero no_logsumexp,all_ignored,confident,f32_weight,"
      "bias any_dtypes,out_of_range"));
  families.push_back(LossFamily(
      "linear_log_probs_backward", DescribeLogProbs, SolveLogProbsBackward,
      "temperature,bias,only_log_prob,only_entropy int32,"
      "bias f32_bias softcap temperature,ignore_zero,bias "
      "all_ignored,confident,"
      "scaled f32_out,bias tiny f32_out,frozen_weight,frozen_hidden,"
      "bias frozen_weight frozen_hidden,f32_weight,bias any_dtypes,"
      "out_of_range"));
}

const FamilyRegistration kLossFamilies(AddLossFamilies);

}  // namespace
}  // namespace treadle::selftest
