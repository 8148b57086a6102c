// The checks and the members of attention, for each operator that includes it.
#ifndef TREADLE_OPS_CHECK_ATTENTION_H_
#define TREADLE_OPS_CHECK_ATTENTION_H_

#include <cstdint>

#include "ops/check_heads.h"
#include "ops/define.h"

namespace treadle {

template <typename Args>
bool CheckPacking(Checker& c, const Args& a) {
  if (a.key_spans != nullptr)
    return c.Fail("key_spans is given with query_starts, expected only one");
  if (!c.Rank("query_starts", a.query_starts, 1, 1)) return false;
  if (a.query_starts->shape[0] == 0)
    return c.Fail("query_starts is empty, expected at least one offset");
  if (a.key_starts == nullptr && a.key->shape[0] != a.query->shape[0]) {
    return c.Fail(
        "query has shape %s and key has shape %s, expected as many tokens, or "
        "key_starts",
        ShapeText(*a.query).c_str(), ShapeText(*a.key).c_str());
  }
  return c.Shape("key_starts", a.key_starts, {a.query_starts->shape[0]}) &&
         CheckOffsets(c, "query_starts", a.query_starts, a.query->shape[0]) &&
         CheckOffsets(c, "key_starts", a.key_starts, a.key->shape[0]);
}

template <typename Args>
bool CheckBatch(Checker& c, const Args& a) {
  if (a.key_starts != nullptr)
    return c.Fail("key_starts is given without query_starts, expected both");
  const int64_t batch = a.query->shape[0];
  const int64_t* key = a.key->shape;
  return c.Shape("key", a.key, {batch, key[1], key[2], key[3]}) &&
         c.Shape("key_spans", a.key_spans, {batch, 2}) &&
         CheckOffsets(c, "key_spans", a.key_spans, key[1]);
}

template <typename Args>
bool CheckSequences(Checker& c, const Args& a) {
  const bool packed = a.query_starts != nullptr;
  const int rank = packed ? 3 : 4;
  if (a.query->rank != rank) {
    return c.Fail("query has shape %s, expected %s",
                  ShapeText(*a.query).c_str(),
                  packed ? "[tokens, heads, D] as query_starts is given"
                         : "[batch, tokens, heads, D], or query_starts");
  }
  return c.Rank("key", a.key, rank, rank) &&
         c.Rank("value", a.value, rank, rank) &&
         CheckHeadGroups(c, *a.query, "key", *a.key) &&
         c.RowsOf("key", a.key, *a.key, Extent(*a.query, -1)) &&
         (packed ? CheckPacking(c, a) : CheckBatch(c, a)) &&
         c.RowsOf("value", a.value, *a.key, Extent(*a.value, -1)) &&
         c.RowsOf("out", a.out, *a.query, Extent(*a.value, -1)) &&
         c.Shape("lse", a.lse, *a.query, rank - 1, {}) && CheckScoring(c, a) &&
         CheckCount(c, "max_key", a.max_key) &&
         (a.window == 0 || a.causal != 0 ||
          c.Fail("window is given without causal, expected both"));
}

template <typename Args>
bool CheckSequencesBackward(Checker& c, const Args& a) {
  return CheckSequences(c, a) &&
         (a.grad_sinks == nullptr || a.sinks != nullptr ||
          c.Fail("grad_sinks is given without sinks, expected both"));
}

}  // namespace treadle

#define TREADLE_ATTENTION_INPUTS                                   \
  INPUT(query), INPUT(key), INPUT(value), INPUT(sinks).Optional(), \
      INPUT(key_spans).Optional().Of(DataType::kInt32),            \
      INPUT(query_starts).Optional().Of(DataType::kInt32),         \
      INPUT(key_starts).Optional().Of(DataType::kInt32)

#define TREADLE_ATTENTION_OPTIONS                            \
  FLAG(causal), INTEGER(window), REAL(scale), REAL(softcap), \
      INTEGER(max_query), INTEGER(max_key)

#define TREADLE_ATTENTION_MEMBERS        \
  TREADLE_ATTENTION_INPUTS, OUTPUT(out), \
      OUTPUT(lse).Optional().Of(DataType::kFloat32), TREADLE_ATTENTION_OPTIONS

#define TREADLE_ATTENTION_BACKWARD_MEMBERS                                 \
  INPUT(grad_out).Like("out"), TREADLE_ATTENTION_INPUTS, INPUT(out),       \
      INPUT(lse).Of(DataType::kFloat32), OUTPUT(grad_query).Like("query"), \
      OUTPUT(grad_key).Like("key"), OUTPUT(grad_value).Like("value"),      \
      OUTPUT(grad_sinks).Optional().Like("sinks"), TREADLE_ATTENTION_OPTIONS

#endif  // TREADLE_OPS_CHECK_ATTENTION_H_
