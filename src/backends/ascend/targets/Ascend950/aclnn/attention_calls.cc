// The 950's attention has one operator for batches and for packed tensors.
#include "backends/ascend/aclnn/attention_calls.h"

#include <cmath>
#include <cstdint>

#include "backends/ascend/aclnn/arithmetic.h"

namespace treadle::ascend {
namespace aclnn {

TREADLE_ACLNN_OPERATOR(FlashAttentionScoreV4, T, T, T, T, T, T, T, T, T, T, T,
                       T, T, Ints, Ints, Ints, Ints, Ints, double, double,
                       int64_t, int64_t, int64_t, const char*, int64_t, int64_t,
                       int64_t, int64_t, const char*, int64_t, int64_t, T, T, T,
                       T);
TREADLE_ACLNN_OPERATOR(FlashAttentionScoreGradV4, T, T, T, T, T, T, T, T, T, T,
                       T, T, T, T, T, T, T, T, T, T, Ints, Ints, Ints, Ints,
                       Ints, double, double, int64_t, int64_t, int64_t,
                       const char*, const char*, int64_t, int64_t, int64_t,
                       int64_t, int64_t, int64_t, T, T, T, T, T, T, T);
TREADLE_ACLNN_OPERATOR(FusedInferAttentionScoreV5, T, List, List, T, T, Ints,
                       Ints, T, T, T, T, T, T, T, T, T, T, T, T, T, T, T, T,
                       Ints, T, T, T, T, T, Ints, Ints, int64_t, double,
                       int64_t, int64_t, const char*, int64_t, int64_t, int64_t,
                       int64_t, int64_t, bool, int64_t, int64_t, int64_t,
                       int64_t, T, T);

}  // namespace aclnn
namespace {

// Some forward kernels take a row's maximum before they scale the row, which is
// right only for a positive scale. So the query takes the scale's sign.
template <typename Operands>
Tensor SignedQuery(Sequence& s, const Operands& f) {
  return Scaled(s, f.query, f.scale < 0 ? -1 : 1);
}

}  // namespace

void RunFlashAttention(Sequence& s, const FlashOperands& f) {
  const Visibility& v = f.visibility;
  s.Call(aclnn::kFlashAttentionScoreV4, SignedQuery(s, f), f.key, f.value,
         /*bias*/ nullptr, /*dropout*/ nullptr, /*padding*/ nullptr, v.hidden,
         /*rotary parts*/ nullptr, nullptr, /*FP8's scales*/ nullptr, nullptr,
         nullptr, /*sinks*/ nullptr, /*prefix*/ nullptr, f.query_ends,
         f.key_ends, /*first positions*/ nullptr, nullptr, std::abs(f.scale),
         /*share kept by dropout*/ 1.0, v.keys_before, v.keys_after, f.heads(),
         f.layout(), /*inner precision*/ 0, v.mode, /*FP8's output*/ 0,
         /*type of bias*/ 1, /*the softmax's layout*/ "", /*seed*/ 0,
         /*offset*/ 0, f.softmax_max, f.softmax_sum, /*softmax*/ nullptr,
         f.out);
}

void RunFlashAttentionGrad(Sequence& s, const FlashOperands& f,
                           const FlashGradients& grad) {
  const Visibility& v = f.visibility;
  s.Call(aclnn::kFlashAttentionScoreGradV4, f.query, f.key, f.value, grad.out,
         /*bias*/ nullptr, /*dropout*/ nullptr, /*padding*/ nullptr, v.hidden,
         f.softmax_max, f.softmax_sum, /*softmax*/ nullptr, f.out,
         /*sinks*/ nullptr, /*rotary parts*/ nullptr, nullptr,
         /*FP8's scales*/ nullptr, nullptr, nullptr, nullptr, nullptr,
         /*prefix*/ nullptr, f.query_ends, f.key_ends,
         /*first positions*/ nullptr, nullptr, f.scale,
         /*share kept by dropout*/ 1.0, v.keys_before, v.keys_after, f.heads(),
         f.layout(), /*the softmax's layout*/ "", /*inner precision*/ 0, v.mode,
         /*type of bias*/ 1, /*seed*/ 0, /*offset*/ 0, /*FP8's output*/ 0,
         grad.query, grad.key, grad.value, /*of the rotary parts*/ nullptr,
         nullptr, /*of the bias*/ nullptr, /*of the sinks*/ nullptr);
}

bool TakesPackedQueries(int64_t page_size, int64_t head_size,
                        bool /*has_band*/) {
  return head_size == 64 || head_size == 128 || page_size % 128 == 0;
}

void RunInferAttention(Sequence& s, const PagedOperands& f) {
  const Visibility& v = f.visibility;
  s.Call(aclnn::kFusedInferAttentionScoreV5, SignedQuery(s, f), f.key_cache,
         f.value_cache, /*bias*/ nullptr, v.hidden, f.query_lengths,
         f.key_lengths, /*quantisation*/ nullptr, nullptr, nullptr, nullptr,
         nullptr, nullptr, nullptr, f.block_table, /*padding*/ nullptr, nullptr,
         /*the caches' scales*/ nullptr, nullptr, nullptr, nullptr,
         /*shared prefix*/ nullptr, nullptr, nullptr, /*rotary parts*/ nullptr,
         nullptr, nullptr, /*the query's scale*/ nullptr, /*sinks*/ nullptr,
         /*first positions*/ nullptr, nullptr, f.heads, std::abs(f.scale),
         v.keys_before, v.keys_after, f.layout, f.kv_heads, v.mode,
         /*high precision*/ 0,
         /*page size*/ f.key_cache.shape[1], /*mode of scales*/ 0,
         f.lse.has_value(), /*the other modes of scales*/ 0, 0, 0,
         /*type of bias*/ 0, f.out, f.lse);
}

}  // namespace treadle::ascend
