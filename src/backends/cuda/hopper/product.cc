// The provider of linear and gemm on Hopper.
#include "backends/cuda/hopper/product_operands.h"
#include "backends/cuda/hopper/product_short.h"
#include "backends/cuda/hopper/provider.h"

namespace treadle::cuda::hopper {
namespace {

struct Gemm : HopperProvider {
  static Answer Accepts(const Context& context, const GemmProblem& given) {
    const GemmProblem p = WithDenseResultRows(given);
    const Terms terms(&p, 1);
    if (const char* reason = WhyNotMultiplied(terms)) return Refuse(reason);
    return AreShort(terms) ? ShortPlan(context, terms).answer()
                           : AnswerOf(context, PlanLinear(context, terms),
                                      kGainOfPlainProduct);
  }

  static treadle_status Run(const Context& context, const GemmProblem& given) {
    const GemmProblem p = WithDenseResultRows(given);
    const Terms terms(&p, 1);
    return AreShort(terms)
               ? RunShort(context, terms)
               : RunLinear(context, terms, PlanLinear(context, terms));
  }
};
const Registration<Gemm, GemmOps> kGemm;

}  // namespace
}  // namespace treadle::cuda::hopper
