// linear_quantized and dequantize.
#include "ops/quantized_weight.h"

#include <cstdint>

#include "backends/common/composite/quantized_weight_steps.h"
#include "backends/cpu/native/quantized_weight_plan.h"
#include "backends/cpu/product_vendor.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

QuantizedPlan PlanOf(const Context& context, const LinearQuantizedProblem& p) {
  return {context,
          {.m = p.rows.count,
           .n = p.weight.n,
           .k = p.weight.k,
           .a = {p.x, p.x.strides[0]},
           .b = {{nullptr, p.x.dtype}},
           .c = {},
           .bias = {p.bias},
           .out = {p.out, p.out.strides[0]},
           .alpha = 1,
           .beta = 0},
          p.weight};
}

struct QuantizedProducts : Provider {
  static bool TakesSteps(const Context& context,
                         const LinearQuantizedProblem& p) {
    if (IsBatchInvariant(context)) return true;
    const int64_t m = p.rows.count, n = p.weight.n, k = p.weight.k;
    return p.rows.rank > 1 || m == 0 || n == 0 || k == 0 ||
           VendorIsFaster(m, n, k, p.x.dtype);
  }

  static Answer Accepts(const Context& context, const LinearQuantizedArgs& a) {
    const LinearQuantizedProblem p = Lower(a);
    if (TakesSteps(context, p))
      return QuantizedLinearComposite::Accepts(context, a);
    const size_t workspace = PlanOf(context, p).WorkspaceSize();
    return HasPacks(p.weight) ? Tuned(workspace) : Slow(kNoPacks, workspace);
  }

  static treadle_status Run(const Context& context,
                            const LinearQuantizedArgs& a) {
    const LinearQuantizedProblem p = Lower(a);
    if (TakesSteps(context, p))
      return QuantizedLinearComposite::Run(context, a);
    PlanOf(context, p).Run(context, QuantizedFactor{{}, p.weight});
    return TREADLE_OK;
  }
};

struct Dequantization : Provider {
  static Answer Accepts(const Context& /*context*/,
                        const DequantizeProblem& p) {
    return HasPacks(p.weight) ? Tuned() : Slow(kNoPacks);
  }

  static treadle_status Run(const Context& context,
                            const DequantizeProblem& p) {
    const QuantizedWeight& w = p.weight;
    const Matrix out{p.out, p.out.strides[0]};
    ParallelFor(context, w.n, TaskCount(context, w.n, w.n * w.k),
                [&](int64_t /*task*/, Range rows) {
                  DequantizeBlock(w, rows, {0, w.k}, out.From(rows.begin, 0));
                });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<QuantizedProducts, LinearQuantizedOps> kQuantizedProducts;
const IsaRegistration<Dequantization, DequantizeOps> kDequantization;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
