// attention and its gradient, lowered to sequences of heads.
#ifndef TREADLE_OPS_ATTENTION_H_
#define TREADLE_OPS_ATTENTION_H_

#include <cstdint>

#include "ops/float8.h"
#include "ops/heads.h"
#include "ops/op_list.h"
#include "treadle/ops/attention.h"

namespace treadle {

struct AttentionProblem {
  Device device;
  int64_t sequences = 0;
  // The extents of the tensors' token axes. Packed tensors have no batch axis,
  // so that Heads::Offset takes a sequence's index in either form.
  int64_t query_tokens = 0, key_tokens = 0;
  int64_t heads = 0, kv_heads = 0;
  int64_t key_width = 0, value_width = 0;
  Scoring scoring;
  int64_t max_query = 0, max_key = 0;  // Hints, which may be 0 or wrong.
  Heads query, key, value, out, lse;
  Vector sinks;
  Vector query_starts, key_starts;  // Both are present if packed.
  Vector key_spans;                 // Its first row.
  int64_t key_spans_stride = 0;
  // Only in the operators of fp8_attention.h. The forward's is `out` with a row
  // for each token, and the backward's is the transpose of that.
  ScaledMatrix float8;

  TREADLE_HOST_DEVICE bool packed() const {
    return static_cast<bool>(query_starts);
  }

  // The extent of the tensors' batch axis.
  TREADLE_HOST_DEVICE int64_t batch() const { return packed() ? 1 : sequences; }

  TREADLE_HOST_DEVICE AttentionSequence SequenceAt(int64_t index) const {
    if (packed()) {
      const Span queries = PackedSpan(query_starts, index, query_tokens);
      const Span keys = PackedSpan(key_starts, index, key_tokens);
      return {queries, keys, keys.end - queries.end};
    }
    Span keys{0, key_tokens};
    if (key_spans) {
      keys = ClampedSpan(static_cast<const int32_t*>(key_spans.data) +
                             index * key_spans_stride,
                         key_spans.step, key_tokens);
    }
    return {{0, query_tokens}, keys, key_tokens - query_tokens};
  }
};

struct AttentionBackwardProblem : AttentionProblem {
  Heads grad_out, grad_query, grad_key, grad_value;
  Vector grad_sinks;
};

template <typename Args>
AttentionProblem LowerAttention(const Args& a) {
  AttentionProblem p;
  p.device = DeviceOf(*a.query);
  p.sequences = a.query_starts != nullptr ? a.query_starts->shape[0] - 1
                                          : a.query->shape[0];
  p.query_tokens = Extent(*a.query, -3);
  p.key_tokens = Extent(*a.key, -3);
  p.heads = Extent(*a.query, -2);
  p.kv_heads = Extent(*a.key, -2);
  p.key_width = Extent(*a.key, -1);
  p.value_width = Extent(*a.value, -1);
  p.scoring = ScoringOf(a, a.causal != 0);
  p.max_query = a.max_query;
  p.max_key = a.max_key;
  p.query = HeadsOf(a.query);
  p.key = HeadsOf(a.key);
  p.value = HeadsOf(a.value);
  p.out = HeadsOf(a.out);
  p.lse = HeadsOf(a.lse, /*has_columns=*/false);
  p.sinks = VectorOf(a.sinks);
  p.query_starts = VectorOf(a.query_starts);
  p.key_starts =
      VectorOf(a.key_starts != nullptr ? a.key_starts : a.query_starts);
  p.key_spans = VectorOf(a.key_spans);
  p.key_spans_stride = a.key_spans != nullptr ? a.key_spans->strides[0] : 0;
  return p;
}

inline AttentionProblem Lower(const AttentionArgs& a) {
  return LowerAttention(a);
}

template <typename Args>
AttentionBackwardProblem LowerAttentionBackward(const Args& a) {
  return {LowerAttention(a),   HeadsOf(a.grad_out),   HeadsOf(a.grad_query),
          HeadsOf(a.grad_key), HeadsOf(a.grad_value), VectorOf(a.grad_sinks)};
}

inline AttentionBackwardProblem Lower(const AttentionBackwardArgs& a) {
  return LowerAttentionBackward(a);
}

using AttentionOps = OpList<AttentionArgs>;
using AttentionBackwardOps = OpList<AttentionBackwardArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_ATTENTION_H_
