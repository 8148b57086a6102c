// The checks and the C functions of treadle/ops/paged.h.
#include "ops/paged.h"

#include <cstdint>

#include "ops/check_heads.h"
#include "ops/define.h"

namespace treadle {
namespace {

constexpr TypeSet kCacheTypes = kFloats | Only(DataType::kFloat8E4M3FN);

template <typename Args>
bool CheckCaches(Checker& c, const Args& a) {
  return c.Rank("key_cache", a.key_cache, 4, 4) &&
         c.Rank("value_cache", a.value_cache, 4, 4) &&
         c.RowsOf("value_cache", a.value_cache, *a.key_cache,
                  a.value_cache->shape[3]) &&
         (a.key_cache->shape[1] > 0 ||
          c.Fail("key_cache has shape %s, expected pages that are not empty",
                 ShapeText(*a.key_cache).c_str())) &&
         c.OneElement("key_scale", a.key_scale) &&
         c.OneElement("value_scale", a.value_scale);
}

bool CheckSlots(Checker& c, const treadle_tensor& slots, int64_t limit) {
  if (slots.device_type != TREADLE_DEVICE_CPU) return true;
  for (int64_t i = 0; i < slots.shape[0]; ++i) {
    const int64_t at = i * slots.strides[0];
    const int64_t slot = slots.dtype == TREADLE_INT64
                             ? static_cast<const int64_t*>(slots.data)[at]
                             : static_cast<const int32_t*>(slots.data)[at];
    if (slot >= limit) {
      return c.Fail("slots holds %" PRId64 " at index %" PRId64
                    ", expected a value below %" PRId64,
                    slot, i, limit);
    }
  }
  return true;
}

bool CheckWriteCache(Checker& c, const WriteCacheArgs& a) {
  if (!c.Rank("key", a.key, 3, 3) || !CheckCaches(c, a)) return false;
  const int64_t tokens = a.key->shape[0];
  const int64_t* cache = a.key_cache->shape;
  return c.Shape("key", a.key, {tokens, cache[2], cache[3]}) &&
         c.RowsOf("value", a.value, *a.key, a.value_cache->shape[3]) &&
         c.Shape("slots", a.slots, {tokens}) &&
         CheckSlots(c, *a.slots, cache[0] * cache[1]);
}

// Only the pages that a query sees matter: the rest of a table may hold
// anything, and engines free the pages that have left a window.
bool CheckPages(Checker& c, const PagedAttentionProblem& p) {
  for (int64_t index = 0; index < p.sequences; ++index) {
    const AttentionSequence sequence = p.SequenceAt(index);
    const Span seen = sequence.KeysOf(sequence.queries, p.scoring);
    if (sequence.queries.size() == 0 || seen.size() == 0) continue;
    for (int64_t column = seen.begin / p.cache.page_size;
         column * p.cache.page_size < seen.end; ++column) {
      const int64_t page = p.PageAt(index, column);
      if (page < 0 || page >= p.cache.pages) {
        return c.Fail("block_table holds %" PRId64 " at [%" PRId64 ", %" PRId64
                      "], expected a value in [0, %" PRId64 ")",
                      page, index, column, p.cache.pages);
      }
    }
  }
  return true;
}

bool CheckPagedAttention(Checker& c, const PagedAttentionArgs& a) {
  if (!c.Rank("query", a.query, 3, 3) || !CheckCaches(c, a) ||
      !c.Rank("block_table", a.block_table, 2, 2))
    return false;
  const int64_t batch = a.block_table->shape[0];
  const int64_t capacity = a.block_table->shape[1] * a.key_cache->shape[1];
  if (a.query_starts == nullptr && a.query->shape[0] != batch) {
    return c.Fail(
        "query has shape %s and block_table has shape %s, expected one query "
        "for each sequence, or query_starts",
        ShapeText(*a.query).c_str(), ShapeText(*a.block_table).c_str());
  }
  return CheckHeadGroups(c, *a.query, "key_cache", *a.key_cache) &&
         c.RowsOf("query", a.query, *a.query, a.key_cache->shape[3]) &&
         c.RowsOf("out", a.out, *a.query, a.value_cache->shape[3]) &&
         c.Shape("lengths", a.lengths, {batch}) &&
         c.Shape("query_starts", a.query_starts, {batch + 1}) &&
         CheckScoring(c, a) &&
         CheckOffsets(c, "query_starts", a.query_starts, a.query->shape[0]) &&
         c.IndicesBelow("lengths", *a.lengths, capacity + 1) &&
         CheckOffsets(c, "host_query_starts", a.host_query_starts,
                      a.query->shape[0]) &&
         (a.host_lengths == nullptr ||
          c.IndicesBelow("host_lengths", *a.host_lengths, capacity + 1)) &&
         (a.query->device_type != TREADLE_DEVICE_CPU ||
          CheckPages(c, Lower(a)));
}

}  // namespace

TREADLE_OPERATOR(write_cache, 7, CheckWriteCache, INPUT(key), INPUT(value),
                 OUTPUT(key_cache).InPart().Of(kCacheTypes),
                 OUTPUT(value_cache).InPart().Of(kCacheTypes),
                 INPUT(slots).Of(kIndices),
                 INPUT(key_scale).Optional().Of(DataType::kFloat32),
                 INPUT(value_scale).Optional().Of(DataType::kFloat32));

TREADLE_OPERATOR(paged_attention, 14, CheckPagedAttention, INPUT(query),
                 INPUT(key_cache).Of(kCacheTypes),
                 INPUT(value_cache).Of(kCacheTypes),
                 INPUT(block_table).Of(DataType::kInt32),
                 INPUT(lengths).Of(DataType::kInt32),
                 INPUT(query_starts).Optional().Of(DataType::kInt32),
                 INPUT(sinks).Optional(),
                 INPUT(key_scale).Optional().Of(DataType::kFloat32),
                 INPUT(value_scale).Optional().Of(DataType::kFloat32),
                 OUTPUT(out), INTEGER(window), REAL(scale), REAL(softcap),
                 INTEGER(max_query), INPUT(host_lengths).HostCopyOf("lengths"),
                 INPUT(host_query_starts).HostCopyOf("query_starts"));

}  // namespace treadle
