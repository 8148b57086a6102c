// write_cache and paged_attention, lowered to heads.
#ifndef TREADLE_OPS_PAGED_H_
#define TREADLE_OPS_PAGED_H_

#include <algorithm>
#include <cstdint>

#include "ops/heads.h"
#include "ops/op_list.h"
#include "treadle/ops/paged.h"

namespace treadle {

struct PagedCache {
  int64_t pages = 0, page_size = 0, kv_heads = 0;
  int64_t key_width = 0, value_width = 0;
  Heads keys, values;
  const float* key_scale = nullptr;  // Null means 1.
  const float* value_scale = nullptr;
};

struct WriteCacheProblem {
  Device device;
  int64_t tokens = 0;
  PagedCache cache;
  Heads key, value;
  Vector slots;
};

struct PagedAttentionProblem {
  Device device;
  int64_t sequences = 0, query_tokens = 0, heads = 0;
  Scoring scoring;
  int64_t max_query = 0;  // A hint, which may be 0 or wrong.
  PagedCache cache;
  Heads query, out;
  Vector block_table;  // Its first row.
  int64_t table_stride = 0, table_width = 0;
  Vector lengths, query_starts, sinks;

  TREADLE_HOST_DEVICE int64_t capacity() const {
    return table_width * cache.page_size;
  }

  // As given, so on a device it may lie outside [0, capacity()].
  TREADLE_HOST_DEVICE int64_t LengthAt(int64_t index) const {
    return static_cast<const int32_t*>(lengths.data)[index * lengths.step];
  }

  // Likewise, this may lie outside [0, cache.pages).
  TREADLE_HOST_DEVICE int64_t PageAt(int64_t index, int64_t column) const {
    return static_cast<const int32_t*>(
        block_table.data)[index * table_stride + column * block_table.step];
  }

  // Its keys are numbered from 0.
  TREADLE_HOST_DEVICE AttentionSequence SequenceAt(int64_t index) const {
    const Span queries = query_starts
                             ? PackedSpan(query_starts, index, query_tokens)
                             : Span{index, index + 1};
    const int64_t length =
        std::min(std::max<int64_t>(LengthAt(index), 0), capacity());
    return {queries, {0, length}, length - queries.end};
  }
};

template <typename Args>
PagedCache PagedCacheOf(const Args& a) {
  const auto scale = [](const treadle_tensor* tensor) {
    return static_cast<const float*>(VectorOf(tensor).data);
  };
  return {
      a.key_cache->shape[0],  a.key_cache->shape[1],   a.key_cache->shape[2],
      a.key_cache->shape[3],  a.value_cache->shape[3], HeadsOf(a.key_cache),
      HeadsOf(a.value_cache), scale(a.key_scale),      scale(a.value_scale)};
}

inline WriteCacheProblem Lower(const WriteCacheArgs& a) {
  return {DeviceOf(*a.key), a.key->shape[0],  PagedCacheOf(a),
          HeadsOf(a.key),   HeadsOf(a.value), VectorOf(a.slots)};
}

inline PagedAttentionProblem Lower(const PagedAttentionArgs& a) {
  return {.device = DeviceOf(*a.query),
          .sequences = a.lengths->shape[0],
          .query_tokens = a.query->shape[0],
          .heads = a.query->shape[1],
          .scoring = ScoringOf(a, /*causal=*/true),
          .max_query = a.max_query,
          .cache = PagedCacheOf(a),
          .query = HeadsOf(a.query),
          .out = HeadsOf(a.out),
          .block_table = VectorOf(a.block_table),
          .table_stride = a.block_table->strides[0],
          .table_width = a.block_table->shape[1],
          .lengths = VectorOf(a.lengths),
          .query_starts = VectorOf(a.query_starts),
          .sinks = VectorOf(a.sinks)};
}

using WriteCacheOps = OpList<WriteCacheArgs>;
template <>
inline constexpr bool kCanBeBatchInvariant<PagedAttentionArgs> = false;

using PagedAttentionOps = OpList<PagedAttentionArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_PAGED_H_
