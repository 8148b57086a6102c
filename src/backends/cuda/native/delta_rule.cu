// Chooses between the gated delta rule's chunked and recurrent kernels.
#include <initializer_list>

#include "backends/cuda/native/delta_rule_chunks.cuh"
#include "backends/cuda/native/delta_rule_recurrent.cuh"
#include "backends/cuda/native/profile.cuh"

namespace treadle::cuda {
namespace {

// f16 would overflow where a state or its gradient is rounded.
bool AllSuitChunks(const DeltaRuleInputs& p,
                   std::initializer_list<const Heads*> others) {
  const Profile profile = Profile(kHeadWidth)
                              .AddHeads({&p.query, &p.key, &p.value})
                              .AddHeads(others);
  return p.key_width == kHeadWidth && p.value_width == kHeadWidth &&
         profile.packed() && profile.dtype() == kBF16;
}

struct DeltaRule : NativeProvider {
  // Only the recurrent kernel gives a prefill the bits of decoding.
  static bool PrefersRecurrent(const Context& context,
                               const DeltaRuleProblem& p) {
    return IsBatchInvariant(context) || HasFewTokens(p);
  }

  static Answer Accepts(const Context& context, const DeltaRuleProblem& p) {
    if (PrefersRecurrent(context, p)) return Tuned();
    return SuitsChunks(p) ? Tuned(ChunkMemory::SizeFor(p)) : Slow(kNoChunks);
  }
  static Answer Accepts(const Context& /*context*/,
                        const DeltaRuleBackwardProblem& p) {
    if (SuitsChunks(p)) return Tuned(ChunkMemory::SizeFor(p));
    return Slow(kNoChunks, RecurrentWorkspaceSize(p));
  }

  template <typename Problem>
  static treadle_status RunByToken(const Context& context, const Problem& p) {
    TREADLE_RETURN_IF_ERROR(ClearOutsideSequences(context, p));
    return RunRecurrent(context, p);
  }
  static treadle_status Run(const Context& context, const DeltaRuleProblem& p) {
    return PrefersRecurrent(context, p) || !SuitsChunks(p)
               ? RunByToken(context, p)
               : RunInChunks(context, p, {ScanChunks});
  }
  static treadle_status Run(const Context& context,
                            const DeltaRuleBackwardProblem& p) {
    return SuitsChunks(p)
               ? RunInChunks(context, p, {ScanChunks, DifferentiateChunks})
               : RunByToken(context, p);
  }
};
const Registration<DeltaRule, DeltaRuleOps> kDeltaRule;

}  // namespace

bool SuitsChunks(const DeltaRuleProblem& p) {
  return AllSuitChunks(p, {&p.out});
}

bool SuitsChunks(const DeltaRuleBackwardProblem& p) {
  return AllSuitChunks(
      p, {&p.grad_out, &p.grad_query, &p.grad_key, &p.grad_value});
}

}  // namespace treadle::cuda
