// Chooses between the gated delta rule's chunked and recurrent kernels.
#include <initializer_list>

#include "backends/cuda/native/delta_rule_chunks.cuh"
#include "backends/cuda/native/delta_rule_recurrent.cuh"
#include "backends/cuda/native/profile.cuh"

namespace treadle::cuda {
namespace {

// f16 would overflow where a state or its gradient is rounded.
bool SuitsChunks(const DeltaRuleInputs& p,
                 std::initializer_list<const Heads*> others) {
  const Profile profile = Profile(kHeadWidth)
                              .AddHeads({&p.query, &p.key, &p.value})
                              .AddHeads(others);
  return p.key_width == kHeadWidth && p.value_width == kHeadWidth &&
         profile.packed() && profile.dtype() == kBF16;
}

struct DeltaRule : NativeProvider {
  static constexpr const char* kNoChunks =
      "tensor cores need aligned bf16 heads of 128";

  // Only the recurrent kernel gives a prefill the bits of decoding.
  static bool PrefersRecurrent(const Context& context,
                               const DeltaRuleProblem& p) {
    constexpr int kFewTokens = 8;
    return IsBatchInvariant(context) ||
           p.sequences.tokens() <= kFewTokens * p.sequences.count;
  }
  static bool IsChunked(const Context& context, const DeltaRuleProblem& p) {
    return !PrefersRecurrent(context, p) && SuitsChunks(p, {&p.out});
  }
  static bool IsChunked(const DeltaRuleBackwardProblem& p) {
    return SuitsChunks(
        p, {&p.grad_out, &p.grad_query, &p.grad_key, &p.grad_value});
  }

  static Answer Accepts(const Context& context, const DeltaRuleProblem& p) {
    if (IsChunked(context, p)) return Untimed(ChunkMemory::SizeFor(p));
    return PrefersRecurrent(context, p) ? Untimed() : Slow(kNoChunks);
  }
  static Answer Accepts(const Context& /*context*/,
                        const DeltaRuleBackwardProblem& p) {
    if (IsChunked(p)) return Untimed(ChunkMemory::SizeFor(p));
    return Slow(kNoChunks, RecurrentWorkspaceSize(p));
  }

  static treadle_status Run(const Context& context, const DeltaRuleProblem& p) {
    TREADLE_RETURN_IF_ERROR(ClearOutsideSequences(context, p));
    if (!IsChunked(context, p)) return RunRecurrent(context, p);
    const ChunkMemory memory(p, context.workspace);
    TREADLE_RETURN_IF_ERROR(PrepareChunks(context, {p, memory}));
    return ScanChunks(context, {p, memory});
  }

  static treadle_status Run(const Context& context,
                            const DeltaRuleBackwardProblem& p) {
    TREADLE_RETURN_IF_ERROR(ClearOutsideSequences(context, p));
    if (!IsChunked(p)) return RunRecurrent(context, p);
    const ChunkMemory memory(p, context.workspace);
    TREADLE_RETURN_IF_ERROR(PrepareChunks(context, {p, memory}));
    TREADLE_RETURN_IF_ERROR(ScanChunksBothWays(context, {p, memory}));
    return DifferentiateChunks(context, {p, memory});
  }
};
const Registration<DeltaRule, DeltaRuleOps> kDeltaRule;

}  // namespace
}  // namespace treadle::cuda
