// Sorts rows.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_SORT_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_SORT_H_

#include <cstdint>

#include "backends/ascend/aclnn/sequence.h"

namespace treadle::ascend {

namespace aclnn {
TREADLE_ACLNN_OPERATOR(Sort, T, bool, int64_t, bool, T, T);
}  // namespace aclnn

enum class Order { kAscending, kDescending };

struct SortedRows {
  Tensor values;
  Tensor columns;  // int64. Where each value was.
};

// Sorts along the last axis, and keeps equals in their order. The keys are
// dense f32, since the 910 sorts integers on its CPU. CANN does not say where a
// NaN goes, nor whether -0 equals 0.
SortedRows SortRows(Sequence& s, const Tensor& keys, Order order);

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_SORT_H_
