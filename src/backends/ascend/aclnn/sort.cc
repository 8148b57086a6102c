#include "backends/ascend/aclnn/sort.h"

namespace treadle::ascend {

SortedRows SortRows(Sequence& s, const Tensor& keys, Order order) {
  const SortedRows sorted{s.TemporaryLike(keys, kF32),
                          s.TemporaryLike(keys, DataType::kInt64)};
  s.Call(aclnn::kSort, keys, /*stable*/ true, -1, order == Order::kDescending,
         sorted.values, sorted.columns);
  return sorted;
}

}  // namespace treadle::ascend
