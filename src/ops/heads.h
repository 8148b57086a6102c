// What attention over whole sequences shares with attention over a paged
// cache: tensors of heads, the scores' options, and which keys a query sees.
#ifndef TREADLE_OPS_HEADS_H_
#define TREADLE_OPS_HEADS_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/rows.h"

namespace treadle {

// [batch, tokens, heads, columns], where a cache's batch is its pages. The
// stride of an axis that is absent, or has one entry, is 0.
struct Heads : Vector {
  int64_t batch_stride = 0, token_stride = 0, head_stride = 0;

  // Where a head starts, in elements from `data`.
  TREADLE_HOST_DEVICE int64_t Offset(int64_t batch, int64_t token,
                                     int64_t head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }

  Vector Row(int64_t batch, int64_t token, int64_t head) const {
    return {
        static_cast<char*>(data) + Offset(batch, token, head) * SizeOf(dtype),
        dtype, step};
  }
};

// For a tensor that may be null. Without columns, its last axis is the heads.
inline Heads HeadsOf(const treadle_tensor* tensor, bool has_columns = true) {
  if (tensor == nullptr) return {};
  const int head_axis = tensor->rank - (has_columns ? 2 : 1);
  const auto stride = [&](int axis) {
    return axis >= 0 && tensor->shape[axis] > 1 ? tensor->strides[axis] : 0;
  };
  Vector row = VectorOf(tensor);
  if (!has_columns) row.step = 1;
  return {row, stride(head_axis - 2), stride(head_axis - 1), stride(head_axis)};
}

// A cache's optional scale.
TREADLE_HOST_DEVICE inline float ScaleOrOne(const float* scale) {
  return scale != nullptr ? *scale : 1;
}

struct Scoring {
  float scale = 1;
  float softcap = 0;  // 0 means none.
  bool causal = false;
  int64_t window = 0;               // 0 means none.
  bool is_batch_invariant = false;  // The provider sets it.
};

template <typename Args>
Scoring ScoringOf(const Args& a, bool causal) {
  const auto width = static_cast<double>(Extent(*a.query, -1));
  return {static_cast<float>(a.scale != 0 ? a.scale : 1 / std::sqrt(width)),
          static_cast<float>(a.softcap), causal, a.window};
}

// The tokens from `begin` up to `end`. It is empty unless begin < end.
struct Span {
  int64_t begin = 0, end = 0;

  TREADLE_HOST_DEVICE int64_t size() const {
    return end > begin ? end - begin : 0;
  }
};

// Two int32 entries of `offsets`, `step` apart, as a span within [0, limit].
// A device's offsets are not checked, and this keeps bad ones in bounds.
TREADLE_HOST_DEVICE inline Span ClampedSpan(const int32_t* offsets,
                                            int64_t step, int64_t limit) {
  const int64_t begin =
      std::min<int64_t>(std::max<int64_t>(offsets[0], 0), limit);
  return {begin,
          std::min<int64_t>(std::max<int64_t>(offsets[step], begin), limit)};
}

// The tokens of packed sequence `index`.
TREADLE_HOST_DEVICE inline Span PackedSpan(const Vector& starts, int64_t index,
                                           int64_t tokens) {
  return ClampedSpan(
      static_cast<const int32_t*>(starts.data) + index * starts.step,
      starts.step, tokens);
}

// One sequence. Its tokens are numbered as in the tensors.
struct AttentionSequence {
  Span queries, keys;
  // Query q is at the position of key q + diagonal.
  int64_t diagonal = 0;

  // The keys that any of these queries sees.
  TREADLE_HOST_DEVICE Span KeysOf(Span some, const Scoring& scoring) const {
    Span seen = keys;
    if (scoring.causal) seen.end = std::min(seen.end, some.end + diagonal);
    if (scoring.window > 0 &&
        scoring.window <= some.begin + diagonal - seen.begin)
      seen.begin = some.begin + diagonal - scoring.window + 1;
    return seen;
  }

  // The same for a kernel that takes `tile` keys at a time. For the same bits
  // in any batch, its tiles count from the sequence's first key.
  TREADLE_HOST_DEVICE Span TiledKeysOf(Span some, const Scoring& scoring,
                                       int tile) const {
    Span seen = KeysOf(some, scoring);
    if (scoring.is_batch_invariant && seen.size() > 0)
      seen.begin -= (seen.begin - keys.begin) % tile;
    return seen;
  }

  // The queries that see any of these keys, which lie within `keys`.
  TREADLE_HOST_DEVICE Span QueriesOf(Span some, const Scoring& scoring) const {
    Span seeing = queries;
    if (scoring.causal)
      seeing.begin = std::max(seeing.begin, some.begin - diagonal);
    if (scoring.window > 0 &&
        scoring.window <= seeing.end - (some.end - diagonal))
      seeing.end = some.end - diagonal + scoring.window - 1;
    return seeing;
  }
};

}  // namespace treadle

#endif  // TREADLE_OPS_HEADS_H_
