// The 910's attention has one operator for batches, and one for packed tensors.
#include "backends/ascend/aclnn/attention_calls.h"

#include <cstdint>

namespace treadle::ascend {
namespace aclnn {

TREADLE_ACLNN_OPERATOR(FlashAttentionScore, T, T, T, T, T, T, T, Ints, double,
                       double, int64_t, int64_t, int64_t, const char*, int64_t,
                       int64_t, T, T, T, T);
TREADLE_ACLNN_OPERATOR(FlashAttentionVarLenScore, T, T, T, T, T, T, T, Ints,
                       Ints, Ints, double, double, int64_t, int64_t, int64_t,
                       const char*, int64_t, int64_t, T, T, T, T);
TREADLE_ACLNN_OPERATOR(FlashAttentionScoreGrad, T, T, T, T, T, T, T, T, T, T, T,
                       T, Ints, double, double, int64_t, int64_t, int64_t,
                       const char*, int64_t, int64_t, T, T, T, T);
TREADLE_ACLNN_OPERATOR(FlashAttentionUnpaddingScoreGrad, T, T, T, T, T, T, T, T,
                       T, T, T, T, Ints, Ints, Ints, double, double, int64_t,
                       int64_t, int64_t, const char*, int64_t, int64_t, T, T, T,
                       T);
TREADLE_ACLNN_OPERATOR(FusedInferAttentionScoreV3, T, List, List, T, T, Ints,
                       Ints, T, T, T, T, T, T, T, T, T, T, T, T, T, T, T, T,
                       Ints, T, T, T, int64_t, double, int64_t, int64_t,
                       const char*, int64_t, int64_t, int64_t, int64_t, int64_t,
                       bool, int64_t, int64_t, T, T);

}  // namespace aclnn

void RunFlashAttention(Sequence& s, const FlashOperands& f) {
  const Visibility& v = f.visibility;
  const auto call = [&](const auto& op, const auto&... ends) {
    s.Call(op, f.query, f.key, f.value, /*bias*/ nullptr, /*dropout*/ nullptr,
           /*padding*/ nullptr, v.hidden, /*prefix*/ nullptr, ends..., f.scale,
           /*share kept by dropout*/ 1.0, v.keys_before, v.keys_after,
           f.heads(), f.layout(), /*inner precision*/ 0, v.mode, f.softmax_max,
           f.softmax_sum, /*softmax*/ nullptr, f.out);
  };
  if (!f.packed()) return call(aclnn::kFlashAttentionScore);
  call(aclnn::kFlashAttentionVarLenScore, f.query_ends, f.key_ends);
}

void RunFlashAttentionGrad(Sequence& s, const FlashOperands& f,
                           const FlashGradients& grad) {
  const Visibility& v = f.visibility;
  const auto call = [&](const auto& op, const auto&... ends) {
    s.Call(op, f.query, f.key, f.value, grad.out, /*bias*/ nullptr,
           /*dropout*/ nullptr, /*padding*/ nullptr, v.hidden, f.softmax_max,
           f.softmax_sum, /*softmax*/ nullptr, f.out, /*prefix*/ nullptr,
           ends..., f.scale, /*share kept by dropout*/ 1.0, v.keys_before,
           v.keys_after, f.heads(), f.layout(), /*inner precision*/ 0, v.mode,
           grad.query, grad.key, grad.value, /*of the bias*/ nullptr);
  };
  if (!f.packed()) return call(aclnn::kFlashAttentionScoreGrad);
  call(aclnn::kFlashAttentionUnpaddingScoreGrad, f.query_ends, f.key_ends);
}

// CANN asks for pages of at most 128 tokens in this layout, and for a multiple
// of 128 where a sequence has several queries. On CANN 8, a band works only at
// some head sizes.
bool TakesPackedQueries(int64_t page_size, int64_t head_size, bool has_band) {
  return page_size == 128 &&
         (has_band ? head_size == 64 || head_size == 128 : head_size <= 256);
}

void RunInferAttention(Sequence& s, const PagedOperands& f) {
  const Visibility& v = f.visibility;
  s.Call(aclnn::kFusedInferAttentionScoreV3, f.query, f.key_cache,
         f.value_cache, /*bias*/ nullptr, v.hidden, f.query_lengths,
         f.key_lengths, /*quantisation*/ nullptr, nullptr, nullptr, nullptr,
         nullptr, nullptr, nullptr, f.block_table, /*padding*/ nullptr, nullptr,
         /*the caches' scales*/ nullptr, nullptr, nullptr, nullptr,
         /*shared prefix*/ nullptr, nullptr, nullptr, /*rotary parts*/ nullptr,
         nullptr, nullptr, f.heads, f.scale, v.keys_before, v.keys_after,
         f.layout, f.kv_heads, v.mode, /*high precision*/ 0,
         /*page size*/ f.key_cache.shape[1], /*mode of scales*/ 0,
         f.lse.has_value(), /*the caches' modes of scales*/ 0, 0, f.out, f.lse);
}

}  // namespace treadle::ascend
