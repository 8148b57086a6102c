// Attention that also writes its result in float8, lowered.
#ifndef TREADLE_OPS_FP8_ATTENTION_H_
#define TREADLE_OPS_FP8_ATTENTION_H_

#include <optional>

#include "ops/attention.h"
#include "treadle/ops/fp8_attention.h"

namespace treadle {

// [..., heads, D] as a matrix with a row for each token, if its strides allow.
// The extents' products must not overflow.
inline std::optional<Tensor> TokenRows(const treadle_tensor& heads) {
  Tensor rows(heads);
  rows.rank = 2;
  rows.shape[0] = rows.shape[1] = rows.strides[0] = rows.strides[1] = 1;
  for (int axis = heads.rank - 1; axis >= 0; --axis) {
    const int joined = axis >= heads.rank - 2 ? 1 : 0;
    if (rows.shape[joined] == 1) {
      rows.strides[joined] = heads.strides[axis];
    } else if (heads.shape[axis] > 1 && ElementCount(heads) > 0 &&
               heads.strides[axis] !=
                   rows.shape[joined] * rows.strides[joined]) {
      return std::nullopt;
    }
    rows.shape[joined] *= heads.shape[axis];
  }
  return rows;
}

inline AttentionProblem Lower(const AttentionFp8TilesArgs& a) {
  AttentionProblem p = LowerAttention(a);
  p.float8 = ScaledMatrixOf(a.fp8_out, a.scale_out);
  return p;
}

inline AttentionBackwardProblem Lower(const AttentionFp8TilesBackwardArgs& a) {
  AttentionBackwardProblem p = LowerAttentionBackward(a);
  p.float8 = ScaledMatrixOf(a.transposed, a.transposed_scale);
  return p;
}

}  // namespace treadle

#endif  // TREADLE_OPS_FP8_ATTENTION_H_
