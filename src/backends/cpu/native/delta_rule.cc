// The gated delta rule: a task takes one head of one sequence.
#include "backends/cpu/native/delta_rule.h"

#include <cstdint>

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

class DeltaRuleOfHead {
 public:
  using Problem = DeltaRuleProblem;

  static int64_t HeadCount(const Problem& p) { return p.heads; }

  DeltaRuleOfHead(const Problem& p, Carver& memory)
      : p_(p),
        shape_(p),
        block_(memory, shape_),
        state_(memory.Take(shape_.floats())) {}

  void Run(const SequenceSpan& sequence, int64_t head) {
    LoadState(p_, p_.state, sequence.index, head, state_);
    for (int64_t i = 0; i * kDeltaBlock < sequence.size(); ++i) {
      const SequenceSpan tokens = sequence.Part(i, kDeltaBlock);
      block_.query.Load(p_, p_.query, tokens, head / p_.group());
      block_.key.Load(p_, p_.key, tokens, head / p_.group());
      block_.LoadValues(p_, tokens, head);
      for (int64_t column = 0; column < shape_.columns; column += kPack)
        ReplaceValuesByOutputs(column);
      StoreBlockRows(block_.value, tokens, head, p_.value_width, p_.out);
    }
    StoreState(p_, state_, sequence.index, head, p_.state_out);
  }

 private:
  [[gnu::flatten, gnu::noinline]] void ReplaceValuesByOutputs(int64_t column) {
    AdvanceStrip<true>(block_, column, state_ + column * shape_.rows, 0,
                       [&](int64_t t, Pack /*residual*/, Pack output) {
                         WritePack(block_.value[t] + column, output * p_.scale);
                       });
  }

  const Problem& p_;
  StateShape shape_;
  DeltaBlock block_;
  float* state_;
};

TREADLE_END_KERNELS

const IsaRegistration<DeltaRuleProvider<DeltaRuleOfHead>,
                      OpList<GatedDeltaRuleArgs>>
    kDeltaRule;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
