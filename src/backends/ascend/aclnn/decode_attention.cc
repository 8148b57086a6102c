// decode_attention rounds only its result, but in 16 bits CANN's attention also
// rounds the softmax's weights. So this runs in f32, which only CANN's operator
// for training has, on each run of sequences of one length.
#include <cstdint>
#include <optional>

#include "backends/ascend/aclnn/attention_steps.h"
#include "backends/ascend/aclnn/provider.h"
#include "ops/decode.h"

namespace treadle::ascend {
namespace {

// Stores the token of `count` sequences after the `length` that they have, and
// returns all their tokens as [count, length + 1, kv_heads, D].
Tensor AppendToCache(Sequence& s, const treadle_tensor& token,
                     const treadle_tensor& cache, int64_t first, int64_t count,
                     int64_t length) {
  const Tensor tokens = Tensor(cache).Slice(0, first, count).Transpose(1, 2);
  s.Copy(tokens.Slice(1, length, 1),
         WithUnitAxis(token, 1).Slice(0, first, count));
  return s.Input(tokens.Slice(1, 0, length + 1), kF32);
}

struct DecodeInFloat32 : AclnnProvider<DecodeInFloat32> {
  static void Describe(Sequence& s, const DecodeAttentionArgs& a) {
    const int64_t batch = a.query->shape[0];
    const int64_t width = a.query->shape[2];
    RequireFlashLimits(s, {}, a.query->shape[1], width, width);
    RequireHostCopy(s, "lengths", a.lengths, a.host_lengths);
    if (!s.ok() || batch == 0) return;
    const Tensor query = WithUnitAxis(*a.query, 1);
    const Tensor out = WithUnitAxis(*a.out, 1);
    for (int64_t first = 0, count = 0; first < batch; first += count) {
      const int64_t length = HostValue(*a.host_lengths, first);
      count = 1;
      while (first + count < batch &&
             HostValue(*a.host_lengths, first + count) == length &&
             (count + 1) * (length + 1) <= kMostAttentionTokens) {
        ++count;
      }
      const Sequence::Scope scope(s);
      const Destination result(s, out.Slice(0, first, count), kF32);
      FlashOperands f;
      // The output may be the query.
      f.query = s.Clone(query.Slice(0, first, count), kF32);
      f.key = AppendToCache(s, *a.key, *a.key_cache, first, count, length);
      f.value =
          AppendToCache(s, *a.value, *a.value_cache, first, count, length);
      f.scale = AttentionScale(a);
      f.out = result.dense;
      Attend(s, f, std::nullopt);
      result.Store(s);
    }
  }

  static Answer Accepts(const Context& context, const DecodeAttentionArgs& a) {
    const Answer answer = AclnnProvider::Accepts(context, a);
    if (answer.fit == TREADLE_FIT_NO ||
        SharedType({a.key_cache, a.value_cache}) == kF32) {
      return answer;
    }
    return Slow("it converts the caches to f32; paged_attention does not",
                answer.workspace_size);
  }
};

const Registration<DecodeInFloat32, DecodeAttentionOps> kDecodeInFloat32;

}  // namespace
}  // namespace treadle::ascend
