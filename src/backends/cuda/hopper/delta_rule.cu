// The provider of the gated delta rule on Hopper.
#include <initializer_list>

#include "backends/cuda/hopper/delta_rule.cuh"
#include "backends/cuda/hopper/provider.h"

namespace treadle::cuda::hopper {
namespace {

template <typename Problem>
const char* WhyNotServed(const Problem& p) {
  if (!IsHopper(p.device.index)) return "the GPU is not a Hopper";
  if (!SuitsChunks(p)) return kNoChunks;
  if (p.sequences.count == 0 || p.sequences.length == 0 || p.heads == 0)
    return "there are no tokens or no heads";
  // The copy engine's coordinates have 32 bits.
  if (p.sequences.length >= 1 << 28 || ChunkMemory::Entries(p) >= 1 << 22)
    return "it needs fewer than 2^28 tokens, and 2^22 chunks of heads";
  return WhyNotMapped(kBF16, {{p.query, ShapeOf(p, p.key_heads)},
                              {p.key, ShapeOf(p, p.key_heads)},
                              {p.value, ShapeOf(p, p.heads)},
                              {OutOf(p), ShapeOf(p, p.heads)}});
}

struct DeltaRule : HopperProvider {
  static constexpr bool kIsBatchInvariant = false;

  static Answer Accepts(const Context& /*context*/, const DeltaRuleProblem& p) {
    if (const char* reason = WhyNotServed(p)) return Refuse(reason);
    return HasFewTokens(p) ? Slow("so few tokens are faster one by one",
                                  ChunkMemory::SizeFor(p))
                           : Tuned(ChunkMemory::SizeFor(p));
  }
  static Answer Accepts(const Context& /*context*/,
                        const DeltaRuleBackwardProblem& p) {
    const char* reason = WhyNotServed(p);
    return reason != nullptr ? Refuse(reason) : Tuned(ChunkMemory::SizeFor(p));
  }

  static treadle_status Run(const Context& context, const DeltaRuleProblem& p) {
    return RunInChunks(context, p, {ScanByWarpgroups});
  }
  static treadle_status Run(const Context& context,
                            const DeltaRuleBackwardProblem& p) {
    return RunInChunks(context, p,
                       {ScanByWarpgroups, DifferentiateByWarpgroups});
  }
};
const Registration<DeltaRule, DeltaRuleOps> kDeltaRule;

}  // namespace
}  // namespace treadle::cuda::hopper
