// The checks and the C functions of treadle/ops/decode.h.
#include "treadle/ops/decode.h"

#include <cstdint>

#include "ops/define.h"

namespace treadle {
namespace {

bool CheckAttention(Checker& c, const DecodeAttentionArgs& a) {
  if (!c.Rank("query", a.query, 3, 3) || !c.Rank("key", a.key, 3, 3) ||
      !c.Rank("key_cache", a.key_cache, 4, 4))
    return false;
  const int64_t batch = a.query->shape[0];
  const int64_t kv_heads = a.key->shape[1];
  const int64_t head_size = a.query->shape[2];
  const int64_t capacity = a.key_cache->shape[2];
  if (head_size == 0 || kv_heads == 0 || a.query->shape[1] == 0 ||
      a.query->shape[1] % kv_heads != 0) {
    return c.Fail(
        "query has shape %s and key has shape %s, expected heads that are not "
        "empty, and a multiple of the key's",
        ShapeText(*a.query).c_str(), ShapeText(*a.key).c_str());
  }
  return c.Shape("key", a.key, {batch, kv_heads, head_size}) &&
         c.Shape("key_cache", a.key_cache,
                 {batch, kv_heads, capacity, head_size}) &&
         c.Shape("lengths", a.lengths, {batch}) && c.Finite("scale", a.scale) &&
         c.IndicesBelow("lengths", *a.lengths, capacity) &&
         (a.host_lengths == nullptr ||
          c.IndicesBelow("host_lengths", *a.host_lengths, capacity));
}

bool CheckEmbedding(Checker& c, const EmbeddingArgs& a) {
  return c.Rank("ids", a.ids, 0, kMaxRank - 1) &&
         c.Rank("table", a.table, 2, 2) &&
         c.Shape("out", a.out, *a.ids, a.ids->rank, {a.table->shape[1]}) &&
         c.IndicesBelow("ids", *a.ids, a.table->shape[0]);
}

bool CheckArgmax(Checker& c, const ArgmaxArgs& a) {
  if (!c.Rank("x", a.x, 1) || !c.Shape("out", a.out, *a.x, a.x->rank - 1, {}))
    return false;
  const int64_t widest = a.out->dtype == TREADLE_INT32 ? INT32_MAX : INT64_MAX;
  return (Extent(*a.x, -1) > 0 && Extent(*a.x, -1) <= widest) ||
         c.Fail("x has shape %s, expected a last extent from 1 to %" PRId64,
                ShapeText(*a.x).c_str(), widest);
}

}  // namespace

TREADLE_OPERATOR(decode_attention, 8, CheckAttention, INPUT(query), INPUT(key),
                 INPUT(value).Like("key"), OUTPUT(key_cache).InPart(),
                 OUTPUT(value_cache).InPart().Like("key_cache"),
                 INPUT(lengths).Of(DataType::kInt32),
                 OUTPUT(out).Like("query").MayBe("query"), REAL(scale),
                 INPUT(host_lengths).HostCopyOf("lengths"));

TREADLE_OPERATOR(embedding, 3, CheckEmbedding, INPUT(ids).Of(kIndices),
                 INPUT(table), OUTPUT(out));

TREADLE_OPERATOR(argmax, 2, CheckArgmax, INPUT(x), OUTPUT(out).Of(kIndices));

}  // namespace treadle
