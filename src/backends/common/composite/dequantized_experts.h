// Steps that dequantise every expert into the workspace, and run the plain
// operator or its backward.
#ifndef TREADLE_BACKENDS_COMMON_COMPOSITE_DEQUANTIZED_EXPERTS_H_
#define TREADLE_BACKENDS_COMMON_COMPOSITE_DEQUANTIZED_EXPERTS_H_

#include <cstdint>

#include "backends/common/composite/sequence.h"
#include "ops/quantized_experts.h"

namespace treadle {

inline bool HasEvenRows(const treadle_tensor* x) {
  return x == nullptr || x->shape[1] == 1 ||
         x->strides[0] == x->shape[1] * x->strides[1];
}

// Whether all experts' rows make one quantised matrix.
inline bool IsOneMatrix(const StackedCodes& x) {
  const int64_t rows = x.codes->shape[1];
  return HasEvenRows(x.codes) && HasEvenRows(x.scale) &&
         HasEvenRows(x.zero_point) &&
         (x.scale->shape[1] == rows || rows % kScaledRows == 0);
}

inline treadle_status DequantizeExperts(Sequence& sequence,
                                        const StackedCodes& x, DataType dtype,
                                        Tensor* out) {
  *out = sequence.TakeLike(x.Extents(), dtype);
  const int64_t experts = x.codes->shape[0];
  const int64_t at_once = IsOneMatrix(x) ? experts : 1;
  for (int64_t first = 0; first < experts; first += at_once) {
    const Tensor rows = RowsOfExperts(*out, first, at_once);
    TREADLE_RETURN_IF_ERROR(
        sequence.Run(CodesOfExperts(x, first, at_once).Into(&rows)));
  }
  return TREADLE_OK;
}

template <typename Args>
treadle_status DequantizeAndRun(Sequence& sequence, const Args& a) {
  Tensor gate_up, down;
  TREADLE_RETURN_IF_ERROR(
      DequantizeExperts(sequence, GateUpCodesOf(a), TypeOf(*a.x), &gate_up));
  TREADLE_RETURN_IF_ERROR(
      DequantizeExperts(sequence, DownCodesOf(a), TypeOf(*a.x), &down));
  return sequence.Run(PlainArgsOf(a, gate_up, down));
}

}  // namespace treadle

#endif  // TREADLE_BACKENDS_COMMON_COMPOSITE_DEQUANTIZED_EXPERTS_H_
