// Attention over whole sequences.
#include "backends/cpu/native/attention.h"

#include <cmath>
#include <cstdint>

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

struct Attention : Provider {
  static Answer Accepts(const Context& context, const AttentionProblem& p) {
    return Tuned(AttentionPlan(context, ExtentsOf(p)).WorkspaceSize());
  }

  static treadle_status Run(const Context& context, AttentionProblem p) {
    p.scoring.is_batch_invariant = IsBatchInvariant(context);
    if (p.packed()) {
      const Span used = PackedTokens(p.query_starts, p.sequences);
      FillAround(p.out, 0, used, p.query_tokens, p.heads, p.value_width);
      FillAround(p.lse, 0, used, p.query_tokens, p.heads, 1, -INFINITY);
    }
    AttentionPlan(context, ExtentsOf(p))
        .Run([&](int64_t index, int64_t kv_head) {
          return GroupOf(p, index, kv_head);
        });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Attention, AttentionOps> kAttention;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
