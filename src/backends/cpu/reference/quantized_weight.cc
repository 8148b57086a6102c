#include "ops/quantized_weight.h"

#include "backends/cpu/reference/reference.h"
#include "backends/cpu/weight_elements.h"

namespace treadle::cpu::reference {
namespace {

// The workspace holds a row of W.
struct QuantizedProduct : Provider {
  static Answer Accepts(const Context& /*context*/,
                        const LinearQuantizedProblem& p) {
    return Plain(p.weight.k);
  }

  static treadle_status Run(const Context& context,
                            const LinearQuantizedProblem& p) {
    auto* const weight = static_cast<double*>(context.workspace);
    for (int64_t j = 0; j < p.weight.n; ++j) {
      for (int64_t k = 0; k < p.weight.k; ++k)
        weight[k] = WeightAt(p.weight, j, k);
      for (int64_t i = 0; i < p.rows.count; ++i) {
        const Vector x = p.rows.Row(p.x, i);
        double sum = p.bias ? Get(p.bias, j) : 0;
        for (int64_t k = 0; k < p.weight.k; ++k) sum += Get(x, k) * weight[k];
        Set(p.rows.Row(p.out, i), j, static_cast<float>(sum));
      }
    }
    return TREADLE_OK;
  }
};

struct Dequantization : Provider {
  static treadle_status Run(const Context& /*context*/,
                            const DequantizeProblem& p) {
    for (int64_t j = 0; j < p.weight.n; ++j) {
      for (int64_t k = 0; k < p.weight.k; ++k)
        Set(reference::RowOf(p.out, j), k, WeightAt(p.weight, j, k));
    }
    return TREADLE_OK;
  }
};

const Registration<QuantizedProduct, LinearQuantizedOps> kQuantizedProduct;
const Registration<Dequantization, DequantizeOps> kDequantization;

}  // namespace
}  // namespace treadle::cpu::reference
