#include "ops/gated.h"

#include "backends/cpu/reference/activate.h"

namespace treadle::cpu::reference {
namespace {

struct Gated : Provider {
  static treadle_status Run(const Context& /*context*/, const GatedProblem& p) {
    for (int64_t row = 0; row < p.rows.count; ++row) {
      const Vector gate = p.rows.Row(p.gate, row);
      const Vector value = p.rows.Row(p.value, row);
      const Vector out = p.rows.Row(p.out, row);
      for (int64_t i = 0; i < p.width; ++i) {
        Set(out, i,
            ActivateClamped(p.activation, p.options, Get(gate, i)).value *
                Factor(p.options, Get(value, i)));
      }
    }
    return TREADLE_OK;
  }
};

struct GatedBackward : Provider {
  static treadle_status Run(const Context& /*context*/,
                            const GatedBackwardProblem& p) {
    for (int64_t row = 0; row < p.rows.count; ++row) {
      const auto of = [&](const Operand& x) { return p.rows.Row(x, row); };
      for (int64_t i = 0; i < p.width; ++i) {
        const float gate = Get(of(p.gate), i);
        const float value = Get(of(p.value), i);
        const Activated activated =
            ActivateClamped(p.activation, p.options, gate);
        const float factor = Factor(p.options, value);
        const float dy = Get(of(p.grad_out), i);
        Set(of(p.grad_gate), i,
            gate > p.options.limit ? 0 : dy * factor * activated.slope);
        Set(of(p.grad_value), i,
            std::abs(value) > p.options.limit ? 0 : dy * activated.value);
        if (p.out) Set(of(p.out), i, activated.value * factor);
      }
    }
    return TREADLE_OK;
  }
};

const Registration<Gated, GatedOps> kGated;
const Registration<GatedBackward, GatedBackwardOps> kGatedBackward;

}  // namespace
}  // namespace treadle::cpu::reference
