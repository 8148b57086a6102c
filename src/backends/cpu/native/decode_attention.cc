// Attention of one new token over a cache.
#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/attend.h"
#include "ops/decode.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

int64_t AttentionFloats(const DecodeAttentionArgs& a) {
  return FewRowsFloats(a.query->shape[2], a.query->shape[2], /*paged=*/false);
}

// What all of a call's groups have in common.
HeadGroup DecodingGroup(const DecodeAttentionArgs& a) {
  const int64_t width = a.query->shape[2];
  return {.sequence = {},
          .scoring = {AttentionScale(a)},
          .heads = a.query->shape[1] / a.key->shape[1],
          .query = HeadsOf(a.query),
          .out = HeadsOf(a.out),
          .keys = {.first = {}, .width = width},
          .values = {.first = {}, .width = width}};
}

void SelectGroup(const DecodeAttentionArgs& a, int64_t batch, int64_t kv_head,
                 HeadGroup& group) {
  const int64_t length = GetIndex(VectorOf(a.lengths), batch) + 1;
  // The batch stands where other operators have their tokens.
  group.sequence = {{batch, batch + 1}, {0, length}};
  group.first_head = kv_head * group.heads;
  const auto select = [&](const treadle_tensor& cache, HeadRows& rows) {
    rows.first = RowAt(cache, batch, kv_head);
    rows.stride = length > 1 ? cache.strides[2] : 0;
  };
  select(*a.key_cache, group.keys);
  select(*a.value_cache, group.values);
}

struct DecodeAttention : Provider {
  static int64_t Tasks(const Context& context, const DecodeAttentionArgs& a,
                       int64_t tokens) {
    const int64_t heads = a.query->shape[1];
    return TaskCount(context, a.query->shape[0] * heads,
                     2 * tokens * heads * a.query->shape[2]);
  }

  static Answer Accepts(const Context& context, const DecodeAttentionArgs& a) {
    // The lengths may not be read here, so allow for full caches.
    const int64_t tokens = a.query->shape[0] * a.key_cache->shape[2];
    return Tuned(
        Scratch::WorkspaceSize(Tasks(context, a, tokens), AttentionFloats(a)));
  }

  static treadle_status Run(const Context& context,
                            const DecodeAttentionArgs& a) {
    const int64_t heads = a.query->shape[1];
    const int64_t width = a.query->shape[2];
    int64_t tokens = 0;
    for (int64_t batch = 0; batch < a.query->shape[0]; ++batch) {
      const int64_t length = GetIndex(VectorOf(a.lengths), batch);
      tokens += length + 1;
      for (int64_t head = 0; head < a.key->shape[1]; ++head) {
        CopyRow(RowAt(*a.key, batch, head),
                RowAt(*a.key_cache, batch, head, length), width);
        CopyRow(RowAt(*a.value, batch, head),
                RowAt(*a.value_cache, batch, head, length), width);
      }
    }
    // Heads come before batches, which evens out sequences of unequal length.
    const int64_t batches = a.query->shape[0];
    ParallelFor(
        context, batches * heads, Tasks(context, a, tokens),
        [&](int64_t task, Range share) {
          const Scratch scratch(context, task, AttentionFloats(a));
          HeadGroup group = DecodingGroup(a);
          const int64_t sharing = group.heads;
          while (share.begin < share.end) {
            const int64_t pair = share.begin / sharing;
            const int64_t place = share.begin % sharing;
            const int64_t count = std::min(
                {kMostFewRows, sharing - place, share.end - share.begin});
            SelectGroup(a, pair % batches, pair / batches, group);
            AttendFewRows(group, {place, place + count}, scratch.data());
            share.begin += count;
          }
        });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<DecodeAttention, DecodeAttentionOps> kDecodeAttention;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
