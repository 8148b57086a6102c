#include <concepts>

#include "backends/common/delta_rule_walk.h"
#include "backends/cpu/reference/reference.h"
#include "backends/cpu/sequences.h"

namespace treadle::cpu::reference {
namespace {

struct LoneWalker {
  template <typename Body>
  static void Share(int64_t count, const Body& body) {
    for (int64_t i = 0; i < count; ++i) body(i);
  }
  static float Load(const Vector& x, int64_t offset) {
    return Get(Offset(x, offset), 0);
  }
  static void Store(const Vector& x, int64_t offset, float value) {
    Set(Offset(x, offset), 0, value);
  }
};

struct DeltaRuleLoops : Provider {
  template <std::derived_from<DeltaRuleInputs> Problem>
  static Answer Accepts(const Context& /*context*/, const Problem& p) {
    return Slow("plain loops", WalkFloats(p) * sizeof(float));
  }

  template <std::derived_from<DeltaRuleInputs> Problem>
  static treadle_status Run(const Context& context, const Problem& p) {
    ClearOutsideSequences(p);
    for (int64_t task = 0; task < p.sequences.count * p.key_heads; ++task) {
      DeltaRuleWalk<LoneWalker, Problem>(p, task,
                                         static_cast<float*>(context.workspace))
          .Run();
    }
    return TREADLE_OK;
  }
};
const Registration<DeltaRuleLoops, DeltaRuleOps> kDeltaRule;

}  // namespace
}  // namespace treadle::cpu::reference
