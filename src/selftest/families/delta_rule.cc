// gated_delta_rule and its gradient. A shape is [sequences, tokens, key heads,
// heads of a key head, D, Dv].
//
// Bounds on each element would grow with every token, although the rule itself
// damps errors. So a result may stray by a fraction of its size: the root of
// the summed squares of its terms, with a state's entries at their column's
// size.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "selftest/attend.h"
#include "selftest/sequences.h"

namespace treadle::selftest {
namespace {

Fill LogDecays(Builder& b) {
  const double least = b.Has("no_decay")       ? 0
                       : b.Has("strong_decay") ? -30
                                               : -0.2;
  return
      [drawn = b.Uniform(0, 1), least, forgets = b.Has("forgets")](int64_t i) {
        return forgets && drawn(~i) < 0.1 ? -kInfinity
                                          : least * drawn(i) * drawn(i);
      };
}

void DescribeDeltaRule(Builder& b) {
  const Shape& s = b.shape();
  const int64_t heads = s[2] * s[3];
  const SequenceBuilder sequences(b);
  const Shape keys = sequences.OfTokens({s[2], s[4]});
  const Shape values = sequences.OfTokens({heads, s[5]}),
              gates = Leading(values);
  const std::vector<View> views =
      PlaceProjections(b, {keys, keys, values}, false);
  // The rule is stable while beta times a key's squared length is at most 2.
  const double size =
      b.Has("normalize_qk") ? 3 : 1 / std::sqrt(static_cast<double>(s[4]));
  sequences.Add("query", views[0], b.Uniform(-2, 2));
  sequences.Add("key", views[1], b.Uniform(-size, size));
  sequences.Add("value", views[2], b.Uniform(-2, 2));
  sequences.Add("log_decay", b.Place(b.Dtype("f32_gates"), gates, true),
                LogDecays(b));
  sequences.Add("beta", b.Place(b.Dtype("f32_gates"), gates, true),
                b.Uniform(0, b.Has("large_beta") ? 2 : 1));
  b.SetFlag("normalize_qk");
  if (b.Has("scale")) b.Set("scale", -0.375);
  sequences.AddStates({heads, s[4], s[5]}, kF32, 0.5);
  if (!b.Is("backward")) {
    b.Output("out", values, b.Dtype());
    return;
  }
  sequences.Add("grad_out", b.Place(b.Dtype(), values, true), b.Uniform(-1, 1));
  b.Output("grad_query", keys, b.Dtype());
  b.Output("grad_key", keys, b.Dtype());
  b.Output("grad_value", values, b.Dtype());
  b.Output("grad_log_decay", gates, b.Dtype("f32_gates"));
  b.Output("grad_beta", gates, b.Dtype("f32_gates"));
}

double Squared(double x) { return x * x; }

double PlainDot(Row a, Row b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// A sum, and the sum of its terms' squared sizes.
struct Sized {
  void Add(double term, double size_squared) {
    value += term;
    square += size_squared;
  }

  double value = 0, square = 0;
};

// A state or its gradient.
struct StateColumn {
  void Scale(double factor) {
    for (double& entry : entries) entry *= factor;
    square *= Squared(factor);
  }
  // Adds factor * direction, where the factor has terms of this squared size.
  void Add(Row direction, double factor, double size_squared) {
    for (size_t i = 0; i < entries.size(); ++i)
      entries[i] += factor * direction[i];
    const auto count = static_cast<double>(entries.size());
    square = std::max({square, PlainDot(entries, entries) / count,
                       size_squared * PlainDot(direction, direction) / count});
  }
  Sized Read(Row x) const {
    return {PlainDot(x, entries), PlainDot(x, x) * square};
  }

  std::vector<double> entries;
  double square = 0;  // Of an entry's size.
};

// The columns of a state do not interact, so it takes one at a time.
class DeltaRuleOracle {
 public:
  explicit DeltaRuleOracle(Call& call)
      : call_(call),
        width_(call["key"].width()),
        value_width_(call["value"].width()),
        heads_(call["value"].shape[2]),
        group_(heads_ / call["key"].shape[2]),
        scale_(call.Flag("scale") ? call.Scalar("scale")
                                  : 1 / std::sqrt(width_)),
        sequences_(SequencesOf(call, call["key"])),
        queries_(Normalized(call["query"])),
        keys_(Normalized(call["key"])),
        of_values_(call["value"].count()),
        of_states_(sequences_.size() * heads_ * width_ * value_width_),
        grad_query_(keys_.size()),
        grad_key_(keys_.size()),
        grad_log_decay_(call["beta"].count()),
        grad_beta_(call["beta"].count()) {}

  void Solve() {
    const bool is_backward = call_.Find("grad_out") != nullptr;
    for (int64_t i = 0; i < std::ssize(sequences_) * heads_; ++i) {
      for (int64_t column = 0; column < value_width_; ++column)
        SolveColumn(i, column, is_backward);
    }
    Expect(is_backward ? "grad_value" : "out", of_values_);
    Expect(is_backward ? "grad_state" : "state_out", of_states_);
    if (!is_backward) return;
    Expect("grad_query", ThroughNorm(grad_query_, "query", queries_));
    Expect("grad_key", ThroughNorm(grad_key_, "key", keys_));
    Expect("grad_beta", grad_beta_);
    // A chunked kernel gets this as a running sum of its neighbours' terms.
    double largest = 0;
    for (const Sized& each : grad_log_decay_)
      largest = std::max(largest, each.square);
    Expect("grad_log_decay", grad_log_decay_,
           MayRound() ? SummationError(4096) * std::sqrt(largest) : 0);
  }

 private:
  struct Step {
    int64_t gate, key_row, value;
    double decay, beta;
    StateColumn decayed, after;
    Sized residual;
  };

  bool MayRound() const { return call_["query"].dtype == kBF16; }

  double NormFactor(Row x) const {
    return call_.Flag("normalize_qk") ? 1 / std::sqrt(PlainDot(x, x) + 1e-6)
                                      : 1;
  }
  std::vector<double> Normalized(const Array& x) const {
    std::vector<double> all = x.values;
    for (int64_t row = 0; row < x.rows(); ++row) {
      const double factor = NormFactor(RowOf(all, row, width_));
      for (double& each : RowOf(all, row, width_)) each *= factor;
    }
    return all;
  }

  std::vector<Sized> ThroughNorm(std::vector<Sized> all, const char* field,
                                 std::vector<double>& normalized) const {
    if (!call_.Flag("normalize_qk")) return all;
    for (int64_t row = 0; row < call_[field].rows(); ++row) {
      const double factor = NormFactor(RowOf(call_[field].values, row, width_));
      // The token is in no sequence.
      if (std::isnan(factor)) continue;
      const Row x = RowOf(normalized, row, width_);
      const std::span<Sized> own = RowOf(all, row, width_);
      Sized along;
      for (int64_t i = 0; i < width_; ++i) {
        along.Add(
            x[i] * own[i].value,
            Squared(x[i]) * std::max(own[i].square, Squared(own[i].value)));
      }
      along.square = std::max(along.square, Squared(along.value));
      for (int64_t i = 0; i < width_; ++i) {
        own[i].Add(-x[i] * along.value, Squared(x[i]) * along.square);
        own[i] = {factor * own[i].value, Squared(factor) * own[i].square};
      }
    }
    return all;
  }

  StateColumn LoadColumn(const char* field, int64_t first) const {
    std::vector<double> given(width_);
    for (int64_t i = 0; call_.Find(field) != nullptr && i < width_; ++i)
      given[i] = call_[field].values[first + i * value_width_];
    StateColumn column{std::vector<double>(width_)};
    column.Add(given, 1, 1);
    return column;
  }

  void SolveColumn(int64_t state_index, int64_t column, bool is_backward) {
    const TokenRange tokens = sequences_[state_index / heads_];
    const int64_t first = state_index * width_ * value_width_ + column;
    StateColumn state = LoadColumn("state", first);
    std::vector<Step> steps;
    for (int64_t t = 0; t < tokens.count; ++t) {
      const int64_t gate = (tokens.first + t) * heads_ + state_index % heads_;
      steps.push_back(Advance(gate, column, state));
      if (is_backward) continue;
      const Sized out = state.Read(RowOf(queries_, gate / group_, width_));
      of_values_[steps.back().value] = {scale_ * out.value,
                                        Squared(scale_) * out.square};
    }
    if (is_backward) {
      state = LoadColumn("grad_state_out", first);
      for (int64_t t = tokens.count - 1; t >= 0; --t) Retreat(steps[t], state);
    }
    for (int64_t i = 0; i < width_; ++i)
      of_states_[first + i * value_width_] = {state.entries[i], state.square};
  }

  Step Advance(int64_t gate, int64_t column, StateColumn& state) {
    const double decay = std::exp(call_["log_decay"].values[gate]);
    const double beta = call_["beta"].values[gate];
    const double value = call_["value"].values[gate * value_width_ + column];
    const Row key = RowOf(keys_, gate / group_, width_);
    state.Scale(decay);
    StateColumn decayed = state;
    const Sized recalled = state.Read(key);
    state.Add(key, beta * (value - recalled.value),
              Squared(beta) * (Squared(value) + Squared(recalled.value)));
    return {gate,
            gate / group_,
            gate * value_width_ + column,
            decay,
            beta,
            std::move(decayed),
            state,
            {value - recalled.value, Squared(value) + recalled.square}};
  }

  void Retreat(const Step& step, StateColumn& gradient) {
    const double upstream = scale_ * call_["grad_out"].values[step.value];
    const Row key = RowOf(keys_, step.key_row, width_);
    gradient.Add(RowOf(queries_, step.key_row, width_), upstream,
                 Squared(upstream));
    const Sized grad_update = gradient.Read(key);
    const Sized grad_value{step.beta * grad_update.value,
                           Squared(step.beta) * grad_update.square};
    of_values_[step.value] = grad_value;
    grad_beta_[step.gate].Add(grad_update.value * step.residual.value,
                              grad_update.square * step.residual.square);
    for (int64_t i = 0; i < width_; ++i) {
      const int64_t at = step.key_row * width_ + i;
      grad_query_[at].Add(step.after.entries[i] * upstream,
                          step.after.square * Squared(upstream));
      grad_key_[at].Add(
          gradient.entries[i] * step.beta * step.residual.value,
          gradient.square * Squared(step.beta) * step.residual.square);
      grad_key_[at].Add(-step.decayed.entries[i] * grad_value.value,
                        step.decayed.square * grad_value.square);
    }
    gradient.Add(key, -grad_value.value, Squared(grad_value.value));
    grad_log_decay_[step.gate].Add(
        PlainDot(gradient.entries, step.decayed.entries),
        static_cast<double>(width_) * gradient.square * step.decayed.square);
    gradient.Scale(step.decay);
  }

  void Expect(const char* field, const std::vector<Sized>& results,
              double extra = 0) const {
    // Tensor cores take each factor in bf16, and a result has passed through
    // several products.
    const double fraction =
        (MayRound() ? 6 * 0x1p-8 : 0) +
        8 * SummationError(call_["key"].shape[1] + width_ + value_width_);
    Values all;
    for (const auto& [value, square] : results) {
      const double size = std::max(std::sqrt(square), std::abs(value));
      all.emplace_back(value, fraction * size + extra + 0x1p-100);
    }
    call_.Expect(field, std::move(all));
  }

  Call& call_;
  int64_t width_, value_width_, heads_, group_;
  double scale_;
  std::vector<TokenRange> sequences_;
  std::vector<double> queries_, keys_;
  // The outputs and the new states, or the gradients of the values and states.
  std::vector<Sized> of_values_, of_states_;
  std::vector<Sized> grad_query_, grad_key_, grad_log_decay_, grad_beta_;
};

void SolveDeltaRule(Call& call) {
  if (!LeftOpenByBadOffsets(call)) DeltaRuleOracle(call).Solve();
}

Shape RandomDeltaRule(Random& random) {
  const bool is_usual = random.OneIn(12);
  const auto width = [&] { return is_usual ? 128 : random.Between(1, 40); };
  return {random.Between(0, is_usual ? 2 : 5),
          random.Between(0, random.OneIn(3) || is_usual ? 80 : 9),
          random.Between(1, is_usual ? 1 : 2),
          random.Between(1, is_usual ? 2 : 3),
          width(),
          width()};
}

void AddDeltaRuleFamilies(std::vector<Family>& families) {
  families.push_back(
      {"gated_delta_rule gated_delta_rule_backward",
       "",
       DescribeDeltaRule,
       SolveDeltaRule,
       "normalize_qk f32_gates,state scale,in_place,packed state,margins "
       "normalize_qk,bad_offsets in_place,fewest_outputs state,no_decay "
       "large_beta normalize_qk,strong_decay state,forgets,fused,heads_first,"
       "any_dtypes",
       {{4, 5, 2, 2, 16, 32}, {2, 7, 1, 3, 5, 3}, {2, 70, 1, 2, 24, 40}},
       {{0, 3, 1, 1, 8, 8},
        {2, 0, 1, 2, 8, 8},
        {1, 1, 1, 1, 1, 1},
        {1, 32, 1, 1, 33, 1},
        {1, 65, 2, 1, 1, 33},
        {3, 1, 1, 2, 128, 128},
        {1, 2, 1, 1, 512, 4},
        {1, 2, 1, 1, 4, 512}},
       {},
       RandomDeltaRule,
       {// The heads of Qwen's models, over several chunks.
        Quick({1, 70, 1, 1, 128, 128}, kBF16, "normalize_qk f32_gates state"),
        Chosen({2, 130, 2, 1, 128, 128}, kBF16, "normalize_qk fused"),
        Chosen({6, 129, 1, 2, 128, 128}, kBF16, "margins in_place scale"),
        Chosen({1, 256, 1, 1, 128, 128}, kBF16,
               "no_decay large_beta normalize_qk", Layout::kPadded),
        Chosen({1, 150, 1, 3, 128, 128}, kBF16,
               "strong_decay forgets f32_gates state normalize_qk"),
        Chosen({1, 90, 1, 1, 128, 128}, kBF16, "forgets f32_gates heads_first"),
        Chosen({2, 64, 1, 1, 128, 128}, kBF16, "fewest_outputs",
               Layout::kReversed),
        Chosen({5, 70, 1, 1, 128, 128}, kBF16, "bad_offsets state"),
        // More chunks than a ring has stages; more heads than half of a GPU.
        Chosen({1, 460, 1, 1, 128, 128}, kBF16, "normalize_qk state"),
        Chosen({17, 9, 2, 2, 128, 128}, kBF16, "normalize_qk state"),
        Chosen({6, 3, 1, 2, 128, 64}, kBF16, "packed state"),
        Chosen({1, 100, 1, 1, 96, 192}, kBF16, "normalize_qk state"),
        Chosen({1, 100, 1, 1, 64, 64}, kBF16, "normalize_qk state"),
        Chosen({1, 66, 1, 1, 128, 128}, kF32, "normalize_qk state"),
        // Decoding, and a long sequence.
        Chosen({5, 1, 2, 2, 128, 128}, kF16, "normalize_qk in_place fused"),
        Chosen({1, 3000, 1, 1, 16, 8}, kF32, "no_decay normalize_qk")}});
}
const FamilyRegistration kDeltaRuleFamilies(AddDeltaRuleFamilies);

}  // namespace
}  // namespace treadle::selftest
