// The providers of the fused products on Hopper.
#include "ops/fused_product.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/hopper/product_operands.h"
#include "backends/cuda/hopper/product_short.h"
#include "backends/cuda/hopper/provider.h"

namespace treadle::cuda::hopper {
namespace {

// The terms of one kernel, with no allocation.
class TermList {
 public:
  void Add(const GemmProblem& p) { problems_[count_++] = p; }
  // NOLINTNEXTLINE(google-explicit-constructor)
  operator Terms() const { return {problems_.data(), count_}; }

 private:
  std::array<GemmProblem, kMostTerms> problems_;
  size_t count_ = 0;
};

constexpr const char* kTakesNoNorm =
    "it takes no norm, but serves the step after it";

struct LinearSum : HopperProvider {
  static TermList TermsOf(const LinearSumArgs& a) {
    TermList terms;
    for (int64_t i = 0; i < a.count; ++i) {
      terms.Add(LinearProblem(a.inputs[i], a.weights[i], a.out,
                              i == 0 ? a.bias : nullptr));
    }
    return terms;
  }

  static Answer Accepts(const Context& context, const LinearSumArgs& a) {
    if (a.count > kMostTerms) return Refuse("it takes four terms at most");
    const TermList terms = TermsOf(a);
    if (const char* reason = WhyNotMultiplied(terms)) return Refuse(reason);
    // Each further product would read the sum, and write it again.
    Gain gain = kGainOfPlainProduct;
    gain.on_each_tile += 3 * static_cast<double>(a.count - 1);
    return AnswerOf(context, PlanLinear(context, terms), gain);
  }

  static treadle_status Run(const Context& context, const LinearSumArgs& a) {
    const TermList terms = TermsOf(a);
    return RunLinear(context, terms, PlanLinear(context, terms));
  }
};
const Registration<LinearSum, OpList<LinearSumArgs>> kLinearSum;

struct LinearList : HopperProvider {
  static TermList MembersOf(const LinearListArgs& a) {
    TermList members;
    for (int64_t i = 0; i < a.count; ++i) members.Add(MemberOf(a, i));
    return members;
  }

  static bool AllHaveOne(Terms members, int64_t GemmProblem::* extent) {
    return std::ranges::count(members, members[0].*extent, extent) ==
           std::ssize(members);
  }

  static ProductPlan PlanOf(const Context& context, Terms members) {
    ProductPlan plan(members.first(1), kTileColumns);
    for (const GemmProblem& p : members.subspan(1))
      plan.Append(p, AllHaveOne(members, &GemmProblem::m));
    if (!IsBatchInvariant(context)) plan.SplitLastWave();
    return plan;
  }

  static Answer Accepts(const Context& context, const LinearListArgs& a) {
    if (a.count == 0 || a.count > kMostTerms)
      return Refuse("it takes one to four products");
    if (a.norm_weight != nullptr) return Refuse(kTakesNoNorm);
    const TermList members = MembersOf(a);
    if (const char* reason = WhyNotMultiplied(members)) return Refuse(reason);
    if (!AllHaveOne(members, &GemmProblem::k) ||
        !(AllHaveOne(members, &GemmProblem::m) ||
          AllHaveOne(members, &GemmProblem::n))) {
      return Refuse(
          "it needs products of one depth, with the same rows or columns");
    }
    if (AreShort(members)) return ShortPlan(context, members).answer();
    if (std::ranges::max(Terms(members), {}, &GemmProblem::m).m <=
        kMostShortRows) {
      return Slow("few rows have faster kernels",
                  PlanOf(context, members).WorkspaceSize());
    }
    // Each further launch would have a ragged end of its own.
    Gain gain = kGainOfPlainProduct;
    gain.lost_at_end -= gain.lost_at_end * static_cast<double>(a.count - 1);
    return AnswerOf(context, PlanOf(context, members), gain);
  }

  static treadle_status Run(const Context& context, const LinearListArgs& a) {
    const TermList members = MembersOf(a);
    if (AreShort(members)) return RunShort(context, members);
    return RunLinear(context, members, PlanOf(context, members));
  }
};
const Registration<LinearList, OpList<LinearListArgs>> kLinearList;

// `others` repeat the first term, each with another tensor as its result.
const char* WhyNotGated(Terms terms, Terms others, Activation activation,
                        DenseAxes axes) {
  if (activation == Activation::kGeluErf)
    return "it has no registers for the exact GELU";
  for (const Terms problems : {terms, others}) {
    if (const char* reason = WhyNotMultiplied(problems)) return reason;
  }
  return DenseAxesOf(terms[0]) == axes ? nullptr
                                       : "it needs factors with dense rows";
}

struct GatedLinear : HopperProvider {
  static TermList TermsOf(const GatedLinearArgs& a) {
    TermList terms;
    terms.Add(LinearProblem(a.x, a.gate_weight, a.out));
    terms.Add(LinearProblem(a.x, a.up_weight, a.out));
    if (a.lora_x == nullptr) return terms;
    terms.Add(LinearProblem(a.lora_x, a.lora_gate_weight, a.out));
    terms.Add(LinearProblem(a.lora_x, a.lora_up_weight, a.out));
    return terms;
  }

  static std::array<GemmProblem, 3> ResultsOf(const GatedLinearArgs& a) {
    const auto with = [&](const treadle_tensor* result) {
      return LinearProblem(a.x, a.gate_weight,
                           result != nullptr ? result : a.out);
    };
    return {with(a.gate), with(a.up), with(a.out)};
  }

  static ProductPlan PlanOf(Terms terms) {
    TermList of_gate;
    for (size_t i = 0; i < terms.size(); i += 2) of_gate.Add(terms[i]);
    return {of_gate, kTileColumns / 2};
  }

  static Answer Accepts(const Context& context, const GatedLinearArgs& a) {
    if (a.norm_weight != nullptr) return Refuse(kTakesNoNorm);
    const TermList terms = TermsOf(a);
    if (const char* reason = WhyNotGated(terms, ResultsOf(a), ActivationOf(a),
                                         DenseAxes::kInnerInner))
      return Refuse(reason);
    if (a.lora_x == nullptr && AreShort(terms))
      return ShortPlan(context, terms, /*is_gated=*/true).answer();
    return AnswerOf(context, PlanOf(terms),
                    {.on_each_tile = 5, .lost_at_end = 0});
  }

  static treadle_status Run(const Context& context, const GatedLinearArgs& a) {
    const TermList terms = TermsOf(a);
    const auto [gate, up, hidden] = ResultsOf(a);
    GatedResults results{.hidden = DenseRowsOf(hidden.out)};
    if (a.gate != nullptr) {
      results.gate = DenseRowsOf(gate.out);
      results.up = DenseRowsOf(up.out);
    }
    if (a.lora_x == nullptr && AreShort(terms))
      return RunShort(context, terms, results, ActivationOf(a));
    Product product;
    TREADLE_RETURN_IF_ERROR(MapProduct(terms, PlanOf(terms), &product));
    return LaunchGated(context, product, ActivationOf(a), results);
  }
};
const Registration<GatedLinear, OpList<GatedLinearArgs>> kGatedLinear;

struct GateUpGradients : HopperProvider {
  static GemmProblem ProblemOf(const treadle_tensor* grad,
                               const treadle_tensor* weight,
                               const treadle_tensor* result) {
    const Tensor transposed = Tensor(*weight).Transpose(0, 1);
    return LinearProblem(grad, &transposed, result);
  }

  static TermList TermsOf(const GateUpGradientsArgs& a) {
    TermList terms;
    terms.Add(ProblemOf(a.grad_out, a.weight, a.grad_up));
    if (a.lora_grad != nullptr)
      terms.Add(ProblemOf(a.lora_grad, a.lora_weight, a.grad_up));
    return terms;
  }

  // The one product, with each tensor of its result's shape as the result.
  static std::array<GemmProblem, 5> ResultsOf(const GateUpGradientsArgs& a) {
    const auto with = [&](const treadle_tensor* result) {
      return ProblemOf(a.grad_out, a.weight, result);
    };
    return {with(a.gate), with(a.up),
            with(a.hidden != nullptr ? a.hidden : a.up), with(a.grad_gate),
            with(a.grad_up)};
  }

  static Answer Accepts(const Context& context, const GateUpGradientsArgs& a) {
    const TermList terms = TermsOf(a);
    if (const char* reason = WhyNotGated(terms, ResultsOf(a), ActivationOf(a),
                                         DenseAxes::kInnerOuter))
      return Refuse(reason);
    return AnswerOf(context, {terms, kTileColumns},
                    {.on_each_tile = 10, .lost_at_end = 10});
  }

  static treadle_status Run(const Context& context,
                            const GateUpGradientsArgs& a) {
    const TermList terms = TermsOf(a);
    Product product;
    TREADLE_RETURN_IF_ERROR(MapProduct(terms, {terms, kTileColumns}, &product));
    const auto results = ResultsOf(a);
    const auto rows = [&](int i) { return DenseRowsOf(results[i].out); };
    return LaunchGatedGradient(
        context, product, ActivationOf(a),
        {{rows(0), rows(1), a.hidden != nullptr ? rows(2) : DenseRows{}},
         rows(3),
         rows(4)});
  }
};
const Registration<GateUpGradients, OpList<GateUpGradientsArgs>>
    kGateUpGradients;

}  // namespace
}  // namespace treadle::cuda::hopper
