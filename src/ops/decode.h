// embedding and argmax lowered to rows, and the scale of decode_attention.
#ifndef TREADLE_OPS_DECODE_H_
#define TREADLE_OPS_DECODE_H_

#include <cmath>
#include <cstdint>

#include "core/rows.h"
#include "ops/op_list.h"
#include "treadle/ops/decode.h"

namespace treadle {

struct EmbeddingProblem {
  Device device;
  RowShape rows;
  int64_t width = 0;
  Operand ids, out;
  Vector table;  // Its first row.
  int64_t table_stride = 0;
  int64_t table_rows = 0;
};

struct ArgmaxProblem {
  Device device;
  RowShape rows;
  int64_t width = 0;  // At least 1.
  Operand x, out;
};

inline EmbeddingProblem Lower(const EmbeddingArgs& a) {
  EmbeddingProblem p;
  p.device = DeviceOf(*a.out);
  BindRows(*a.ids, a.ids->rank, {{a.ids, &p.ids}, {a.out, &p.out}}, &p.rows);
  p.width = a.table->shape[1];
  p.table = VectorOf(a.table);
  p.table_rows = a.table->shape[0];
  p.table_stride = p.table_rows > 1 ? a.table->strides[0] : 0;
  return p;
}

inline ArgmaxProblem Lower(const ArgmaxArgs& a) {
  ArgmaxProblem p;
  p.device = DeviceOf(*a.x);
  BindRows(*a.x, a.x->rank - 1, {{a.x, &p.x}, {a.out, &p.out}}, &p.rows);
  p.width = Extent(*a.x, -1);
  return p;
}

inline float AttentionScale(const DecodeAttentionArgs& a) {
  return static_cast<float>(
      a.scale != 0 ? a.scale
                   : 1 / std::sqrt(static_cast<double>(a.query->shape[2])));
}

using EmbeddingOps = OpList<EmbeddingArgs>;
using ArgmaxOps = OpList<ArgmaxArgs>;
template <>
inline constexpr bool kCanBeBatchInvariant<DecodeAttentionArgs> = false;

using DecodeAttentionOps = OpList<DecodeAttentionArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_DECODE_H_
