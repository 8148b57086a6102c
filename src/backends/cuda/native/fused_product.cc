// The fused products: one launch for few rows, and otherwise their steps.
#include <array>
#include <cstddef>
#include <span>

#include "backends/common/composite/fused_product_steps.h"
#include "backends/cuda/native/product_few_rows.h"

namespace treadle::cuda {
namespace {

struct Fused {
  template <typename Args>
  explicit Fused(const Args& a)
      : fusion{VectorOf(a.norm_weight), static_cast<float>(a.norm_eps)} {}

  std::span<const GemmProblem> products() const { return {list.data(), count}; }

  FewRowsFusion fusion;
  std::array<GemmProblem, kMostFewRowsWeights> list;
  size_t count = 0;  // 0 if the kernel has no such fusion.
};

Fused FusedOf(const LinearListArgs& a) {
  Fused fused(a);
  if (a.count > kMostFewRowsWeights || !HasOneInput(a)) return fused;
  for (int64_t i = 0; i < a.count; ++i)
    fused.list[fused.count++] = MemberOf(a, i);
  return fused;
}

Fused FusedOf(const GatedLinearArgs& a) {
  Fused fused(a);
  const GemmProblem whole = LinearProblem(a.x, a.gate_weight, a.out);
  if (a.lora_x != nullptr || whole.batch.count != 1) return fused;
  fused.fusion.hidden = whole.out;
  fused.fusion.activation = ActivationOf(a);
  for (const auto& [weight, half] :
       {std::pair{a.gate_weight, a.gate}, {a.up_weight, a.up}}) {
    GemmProblem& p = fused.list[fused.count++];
    p = LinearProblem(a.x, weight, half != nullptr ? half : a.out);
    if (half == nullptr) p.out = {};
  }
  return fused;
}

template <typename Args, treadle_status (*kSteps)(Sequence&, const Args&)>
struct FewRowsOrSteps : Composite<Args, kSteps> {
  static bool IsOneLaunch(const Context& context, const Fused& fused) {
    return !IsBatchInvariant(context) &&
           SuitsFewRows(fused.products(), fused.fusion);
  }

  static Answer Accepts(const Context& context, const Args& a) {
    return IsOneLaunch(context, FusedOf(a))
               ? Tuned()
               : Composite<Args, kSteps>::Accepts(context, a);
  }

  static treadle_status Run(const Context& context, const Args& a) {
    const Fused fused = FusedOf(a);
    return IsOneLaunch(context, fused)
               ? RunFewRows(context, fused.products(), fused.fusion)
               : Composite<Args, kSteps>::Run(context, a);
  }
};

const Registration<FewRowsOrSteps<GatedLinearArgs, GatedLinearSteps>,
                   OpList<GatedLinearArgs>>
    kGatedLinear;
const Registration<FewRowsOrSteps<LinearListArgs, LinearListSteps>,
                   OpList<LinearListArgs>>
    kLinearList;
const CompositeRegistration<GateUpGradientsArgs, GateUpGradientsSteps>
    kGateUpGradients;
const CompositeRegistration<LinearSumArgs, LinearSumSteps> kLinearSum;

}  // namespace
}  // namespace treadle::cuda
