// The float8 operators, lowered to rows. The f32 result y of a row is stored as
// saturate(y / scale), with no rounding in between.
#ifndef TREADLE_OPS_QUANTIZED_H_
#define TREADLE_OPS_QUANTIZED_H_

#include <cstdint>

#include "core/rows.h"
#include "ops/float8.h"
#include "ops/op_list.h"
#include "treadle/ops/quantized.h"

namespace treadle {

struct QuantizedRows {
  Device device;
  RowShape rows;
  int64_t width = 0;
  Operand out;
  // One of the two. `scale_out` has a column for each block of a row.
  const float* scale = nullptr;
  Operand scale_out;
  int64_t scale_block = 0;  // 128, or 0 for the whole row.
};

struct NormFp8Problem : QuantizedRows {
  Operand x;
  Operand residual;  // Optional; becomes the rounded sum, which is normalised.
  Vector weight;
  float eps = 0;
  float weight_offset = 0;
};

// The gate is the first `width` columns of x, and the value the next.
struct SiluAndMulFp8Problem : QuantizedRows {
  Operand x;
};

namespace quantized_internal {

template <typename Args>
void Describe(const Args& a, QuantizedRows* p) {
  p->device = DeviceOf(*a.out);
  p->width = Extent(*a.out, -1);
  p->scale =
      a.scale != nullptr ? static_cast<const float*>(a.scale->data) : nullptr;
  p->scale_block = a.scale_block;
}

}  // namespace quantized_internal

inline NormFp8Problem Lower(const RmsNormFp8Args& a) {
  NormFp8Problem p;
  quantized_internal::Describe(a, &p);
  BindRows(*a.x, a.x->rank - 1,
           {{a.x, &p.x},
            {a.residual, &p.residual},
            {a.out, &p.out},
            {a.scale_out, &p.scale_out}},
           &p.rows);
  p.weight = VectorOf(a.weight);
  p.eps = static_cast<float>(a.eps);
  p.weight_offset = static_cast<float>(a.weight_offset);
  return p;
}

inline SiluAndMulFp8Problem Lower(const SiluAndMulFp8Args& a) {
  SiluAndMulFp8Problem p;
  quantized_internal::Describe(a, &p);
  BindRows(*a.x, a.x->rank - 1,
           {{a.x, &p.x}, {a.out, &p.out}, {a.scale_out, &p.scale_out}},
           &p.rows);
  return p;
}

using NormFp8Ops = OpList<RmsNormFp8Args>;
using SiluAndMulFp8Ops = OpList<SiluAndMulFp8Args>;

}  // namespace treadle

#endif  // TREADLE_OPS_QUANTIZED_H_
