// Attention that also writes float8, as attention and a cast.
#include "ops/fp8_attention.h"

#include "backends/common/composite/sequence.h"
#include "treadle/ops/fp8_tiles.h"

namespace treadle {
namespace {

// With the members that attention and its gradient share.
template <typename Plain, typename Args>
Plain WithoutFloat8(const Args& a) {
  return {.query = a.query,
          .key = a.key,
          .value = a.value,
          .sinks = a.sinks,
          .key_spans = a.key_spans,
          .query_starts = a.query_starts,
          .key_starts = a.key_starts,
          .out = a.out,
          .lse = a.lse,
          .causal = a.causal,
          .window = a.window,
          .scale = a.scale,
          .softcap = a.softcap,
          .max_query = a.max_query,
          .max_key = a.max_key};
}

treadle_status ForwardSteps(Sequence& sequence,
                            const AttentionFp8TilesArgs& a) {
  TREADLE_RETURN_IF_ERROR(sequence.Run(WithoutFloat8<AttentionArgs>(a)));
  const Tensor rows = TokenRows(*a.out).value_or(Tensor());
  return sequence.Run(
      CastFp8TilesArgs{.x = &rows, .out = a.fp8_out, .scale_out = a.scale_out});
}

treadle_status BackwardSteps(Sequence& sequence,
                             const AttentionFp8TilesBackwardArgs& a) {
  auto plain = WithoutFloat8<AttentionBackwardArgs>(a);
  plain.grad_out = a.grad_out;
  plain.grad_query = a.grad_query;
  plain.grad_key = a.grad_key;
  plain.grad_value = a.grad_value;
  plain.grad_sinks = a.grad_sinks;
  TREADLE_RETURN_IF_ERROR(sequence.Run(plain));
  const Tensor rows = TokenRows(*a.out).value_or(Tensor());
  return sequence.Run(CastFp8TilesArgs{.x = &rows,
                                       .transposed = a.transposed,
                                       .transposed_scale = a.transposed_scale});
}

const CompositeRegistration<AttentionFp8TilesArgs, ForwardSteps> kForward;
const CompositeRegistration<AttentionFp8TilesBackwardArgs, BackwardSteps>
    kBackward;

}  // namespace
}  // namespace treadle
