// The provider of linear_fp8 on Hopper.
#include "ops/fp8_product.h"

#include "backends/cuda/hopper/fp8_product.h"
#include "backends/cuda/hopper/product_operands.h"
#include "backends/cuda/hopper/provider.h"

namespace treadle::cuda::hopper {
namespace {

// The gain is on each tile, so it fades as the inner axis grows.
constexpr Gain kGainInFp8{
    .on_each_tile = 1.9, .lost_at_end = 2, .on_each_step = 0.01};

// With two values of a factor as one of the result's dtype.
GemmProblem InPairs(const Fp8ProductProblem& p) {
  GemmProblem pairs;
  pairs.device = p.device;
  pairs.m = p.m;
  pairs.n = p.n;
  pairs.k = p.k / 2;
  pairs.a = {{{p.x.values.data, p.out.dtype, 1}}, p.x.values.strides[0] / 2};
  pairs.b = {
      {{p.weight.values.data, p.out.dtype, p.weight.values.strides[0] / 2}}, 1};
  pairs.out = {p.out, p.out.strides[0]};
  return pairs;
}

struct Fp8Product : HopperProvider {
  static constexpr bool kIsBatchInvariant = false;

  static Answer Accepts(const Context& context, const Fp8ProductProblem& p) {
    if (p.bias || p.addend) return Refuse("it takes no bias or addend");
    if (!p.weight.has_square_blocks)
      return Refuse("it needs a weight with scales of squares");
    for (const auto* factor : {&p.x.values, &p.weight.values}) {
      if (factor->step != 1 || (factor->strides[0] | p.k) % kUnitBytes != 0)
        return Refuse("it needs dense rows, in pieces of 16 bytes");
    }
    const GemmProblem pairs = InPairs(p);
    if (const char* reason = WhyNotMultiplied({&pairs, 1}))
      return Refuse(reason);
    if (DenseAxesOf(pairs) != DenseAxes::kInnerInner)
      return Refuse("it needs rows that do not overlap");
    return AnswerOf(context, PlanLinear(context, {&pairs, 1}), kGainInFp8);
  }

  static treadle_status Run(const Context& context,
                            const Fp8ProductProblem& p) {
    const GemmProblem pairs = InPairs(p);
    Product product;
    TREADLE_RETURN_IF_ERROR(
        MapProduct({&pairs, 1}, PlanLinear(context, {&pairs, 1}), &product));
    product.plan.part_sums = static_cast<float*>(context.workspace);
    ScaledResults results{{}, p.x.scales, p.weight.scales};
    TREADLE_RETURN_IF_ERROR(MapResult(pairs, &results.out));
    TREADLE_RETURN_IF_ERROR(LaunchFp8(context, product, results));
    return FinishParts(context, product, {{ResultsOf(pairs)}});
  }
};
const Registration<Fp8Product, Fp8ProductOps> kFp8Product;

}  // namespace
}  // namespace treadle::cuda::hopper
