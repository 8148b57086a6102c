// The provider of linear and gemm on Hopper.
#include "backends/cuda/hopper/product_operands.h"
#include "backends/cuda/hopper/provider.h"

namespace treadle::cuda::hopper {
namespace {

struct Gemm : HopperProvider {
  static Answer Accepts(const Context& /*context*/, const GemmProblem& given) {
    const GemmProblem p = WithDenseResultRows(given);
    if (const char* reason = WhyNotMultiplied({&p, 1})) return Refuse(reason);
    return AnswerOf(PlanLinear({&p, 1}), kGainOfPlainProduct);
  }

  static treadle_status Run(const Context& context, const GemmProblem& given) {
    const GemmProblem p = WithDenseResultRows(given);
    return RunLinear(context, {&p, 1});
  }
};
const Registration<Gemm, GemmOps> kGemm;

}  // namespace
}  // namespace treadle::cuda::hopper
