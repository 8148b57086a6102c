// The provider of linear and gemm on Hopper.
#include "backends/cuda/hopper/product_operands.h"
#include "backends/cuda/hopper/product_short.h"
#include "backends/cuda/hopper/provider.h"

namespace treadle::cuda::hopper {
namespace {

bool IsShort(const GemmProblem& p) {
  return p.m <= kMostShortRows && DenseAxesOf(p) == DenseAxes::kInnerInner;
}

struct Gemm : HopperProvider {
  static Answer Accepts(const Context& /*context*/, const GemmProblem& given) {
    const GemmProblem p = WithDenseResultRows(given);
    if (const char* reason = WhyNotMultiplied({&p, 1})) return Refuse(reason);
    if (IsShort(p)) {
      return ShortPlan(p).pays ? Tuned()
                               : Slow(
                                     "with few rows it is tuned for small "
                                     "weights with few outputs");
    }
    return AnswerOf(PlanLinear({&p, 1}), kGainOfPlainProduct);
  }

  static treadle_status Run(const Context& context, const GemmProblem& given) {
    const GemmProblem p = WithDenseResultRows(given);
    const Terms terms(&p, 1);
    if (!IsShort(p)) return RunLinear(context, terms, PlanLinear(terms));
    const ShortPlan plan(p);
    Product product;
    TREADLE_RETURN_IF_ERROR(
        MapProduct(terms, {terms, kTileColumns}, &product, plan.tile_rows));
    return LaunchShort(context, product, plan, p);
  }
};
const Registration<Gemm, GemmOps> kGemm;

}  // namespace
}  // namespace treadle::cuda::hopper
