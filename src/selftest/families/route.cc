// route and its gradient. A shape is [tokens, experts, top_k], which the groups
// may adjust. The oracle leaves a token open where f32 could turn its order.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

void DescribeRoute(Builder& b) {
  const int64_t groups = b.Has("groups") ? 4 : 1, top_groups = (groups + 1) / 2;
  const int64_t tokens = b.shape()[0];
  const int64_t experts = (b.shape()[1] + groups - 1) / groups * groups;
  const int64_t top_k = std::min(b.shape()[2], experts / groups * top_groups);
  Array& logits = b.Activation("logits", {tokens, experts}, b.Dtype(), 4);
  if (b.Has("ties")) {
    logits.fill = [fill = logits.fill](int64_t i) {
      return std::round(fill(i));
    };
  }
  b.SetFlag("sigmoid");
  b.Set("renormalize", b.Has("as_scored") ? 0 : 1);
  b.Set("scale", b.Has("scale") ? 2.5 : 1);
  if (b.Is("backward")) {
    b.call().out_of_range = b.Has("out_of_range") && tokens > 0;
    b.call().Add("ids", b.Place(b.IndexType(), {tokens, top_k}),
                 b.Indices(experts));
    b.Input("grad_weights", {tokens, top_k}, kF32, b.Uniform(-2, 2));
    b.Output("grad_logits", {tokens, experts}, b.Dtype());
    return;
  }
  if (b.Has("bias")) b.Weight("bias", {experts}, 0.25);
  b.Set("top_k", static_cast<double>(top_k));
  b.Set("groups", static_cast<double>(groups));
  b.Set("top_groups", static_cast<double>(top_groups));
  b.Output("weights", {tokens, top_k}, kF32);
  b.Output("ids", {tokens, top_k}, b.IndexType());
}

Values Scores(const Call& call, Row logits, bool add_up_to_one) {
  Values scores = Exactly(logits);
  if (!call.Flag("sigmoid")) {
    Softmax(scores);
    return scores;
  }
  Sum total;
  for (Approx& each : scores) total.Add(each = Sigmoid(each));
  if (!add_up_to_one) return scores;
  for (Approx& each : scores) each = each / (total.Total() + Constant(1e-20));
  return scores;
}

// The scores of the chosen experts, before the scale.
Values ChosenScores(const Call& call, Row logits, const Shape& ids) {
  const Values all = Scores(call, logits, false);
  std::vector<double> chosen;
  Values scores;
  for (const int64_t id : ids) {
    chosen.push_back(logits[id]);
    scores.push_back(all[id]);
  }
  return call.Flag("renormalize") ? Scores(call, chosen, true) : scores;
}

Approx Ordered(Approx key) {
  if (std::isnan(key.value)) return kInfinity;
  return std::isfinite(key.value) ? key : key.value;
}

// The best `count` of the candidates, best first.
Shape Best(const Values& keys, Shape candidates, int64_t count, bool* is_open) {
  std::ranges::stable_sort(candidates, std::greater(),
                           [&](int64_t id) { return keys[id].value; });
  for (int64_t i = 0; i < count && i + 1 < std::ssize(candidates); ++i) {
    const Approx a = keys[candidates[i]], next = keys[candidates[i + 1]];
    *is_open = *is_open || a.value - next.value < a.error + next.error;
  }
  candidates.resize(count);
  return candidates;
}

Shape Counting(int64_t first, int64_t count) {
  Shape numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

Shape Choose(const Call& call, Row logits, bool* is_open) {
  const Array* bias = call.Find("bias");
  Values keys = bias != nullptr ? Scores(call, logits, false) : Exactly(logits);
  for (size_t e = 0; e < keys.size(); ++e)
    keys[e] = Ordered(bias != nullptr ? keys[e] + bias->values[e] : keys[e]);
  const auto count = [&](const char* name) {
    return static_cast<int64_t>(call.Scalar(name));
  };
  const int64_t size = std::ssize(keys) / count("groups");
  Values of_groups;
  for (int64_t group = 0; group < count("groups"); ++group) {
    bool order_is_open = false;  // That hardly changes their sum.
    const int64_t counted = bias != nullptr && size > 1 ? 2 : 1;
    const Shape best =
        Best(keys, Counting(group * size, size), counted, &order_is_open);
    of_groups.push_back(counted == 1 ? keys[best[0]]
                                     : Ordered(keys[best[0]] + keys[best[1]]));
  }
  Shape eligible;
  for (const int64_t group : Best(of_groups, Counting(0, count("groups")),
                                  count("top_groups"), is_open))
    eligible = Join(eligible, Counting(group * size, size));
  std::ranges::sort(eligible);
  return Best(keys, eligible, count("top_k"), is_open);
}

void SolveRoute(Call& call) {
  Values weights, ids;
  Array& all = call["logits"];
  for (int64_t token = 0; token < all.rows(); ++token) {
    const Row logits = RowOf(all.values, token, all.width());
    bool is_open = false;
    const Shape chosen = Choose(call, logits, &is_open);
    const Values scores = ChosenScores(call, logits, chosen);
    for (size_t j = 0; j < chosen.size(); ++j) {
      ids.push_back(is_open ? AnyValue() : static_cast<double>(chosen[j]));
      weights.push_back(is_open ? AnyValue()
                                : scores[j] * Constant(call.Scalar("scale")));
    }
  }
  call.Expect("weights", std::move(weights));
  call.Expect("ids", std::move(ids));
}

Values GradientOfToken(const Call& call, Row logits, Row given, Row upstream) {
  const Shape ids(given.begin(), given.end());
  if (std::ranges::any_of(
          ids, [&](int64_t id) { return id < 0 || id >= std::ssize(logits); }))
    return Values(logits.size(), kNaN);
  const Values scores = ChosenScores(call, logits, ids);
  Sum mean;
  for (size_t j = 0; j < ids.size(); ++j) mean.Add(scores[j] * upstream[j]);
  const bool renormalizes = call.Flag("renormalize");
  Values gradient(logits.size());
  if (!renormalizes && !call.Flag("sigmoid")) {
    gradient = Scores(call, logits, false);
    for (Approx& each : gradient) each = -(each * mean.Total());
  }
  for (size_t j = 0; j < ids.size(); ++j) {
    Approx term = scores[j] * (upstream[j] - (renormalizes ? mean.Total() : 0));
    if (call.Flag("sigmoid")) term = term * Sigmoid(-logits[ids[j]]);
    gradient[ids[j]] = gradient[ids[j]] + term;
  }
  for (Approx& each : gradient) each = each * Constant(call.Scalar("scale"));
  return gradient;
}

void SolveRouteBackward(Call& call) {
  Values gradient;
  for (int64_t token = 0; token < call["logits"].rows(); ++token) {
    const auto row = [&](const char* field) {
      return RowOf(call[field].values, token, call[field].width());
    };
    const Values own =
        GradientOfToken(call, row("logits"), row("ids"), row("grad_weights"));
    gradient.insert(gradient.end(), own.begin(), own.end());
  }
  call.Expect("grad_logits", std::move(gradient));
}

Family RouteFamily(std::string_view op, void (*solve)(Call&),
                   std::string_view option_sets) {
  return {op,
          "",
          DescribeRoute,
          solve,
          option_sets,
          {{5, 8, 2}, {3, 37, 5}, {19, 256, 8}},
          {{0, 8, 2}, {4, 1, 1}, {3, 8, 8}, {3, 100, 40}, {2, 4096, 3}},
          {{2000, 128, 8}},
          [](Random& random) -> Shape {
            return {RandomExtents(random, 1)[0], RandomWidth(random, 300) + 1,
                    random.Between(1, 10)};
          }};
}

void AddRouteFamilies(std::vector<Family>& families) {
  families.push_back(RouteFamily(
      "route", SolveRoute,
      "sigmoid,as_scored,sigmoid as_scored scale,bias,bias as_scored,groups,"
      "groups ties,groups bias sigmoid scale f32_weight,int32,ties,any_dtypes "
      "bias,nan,nan bias groups,nan sigmoid"));
  families.push_back(RouteFamily(
      "route_backward", SolveRouteBackward,
      "sigmoid,as_scored,sigmoid as_scored scale,scale int32,any_dtypes,"
      "out_of_range,out_of_range int32"));
}
const FamilyRegistration kRouteFamilies(AddRouteFamilies);

}  // namespace
}  // namespace treadle::selftest
