#include "backends/ascend/aclnn/sort.h"

#include <cstdint>

#include "backends/ascend/aclnn/arithmetic.h"

namespace treadle::ascend {

SortedRows SortRows(Sequence& s, const Tensor& keys, Order order) {
  const SortedRows sorted{s.TemporaryLike(keys, kF32),
                          s.TemporaryLike(keys, DataType::kInt64)};
  s.Call(aclnn::kSort, keys, /*stable*/ true, -1, order == Order::kDescending,
         sorted.values, sorted.columns);
  return sorted;
}

Tensor Counting(Sequence& s, int64_t count, DataType dtype, int64_t step) {
  const Tensor numbers = s.Temporary({count}, dtype);
  s.Call(aclnn::kArange, int64_t{0}, count * step, step, numbers);
  return numbers;
}

Tensor SelectRows(Sequence& s, const Tensor& table, const Tensor& indices) {
  Tensor like = table;
  like.shape[0] = ElementCount(indices);
  const Tensor rows = s.TemporaryLike(like, TypeOf(table));
  s.Call(aclnn::kIndexSelect, table, 0, Reshape(indices, {like.shape[0]}),
         rows);
  return rows;
}

// The 950 is not documented to have Gather.
Tensor SelectInRows(Sequence& s, const Tensor& x, const Tensor& columns) {
  const int64_t rows = x.shape[0], width = x.shape[1];
  const Tensor places = s.TemporaryLike(columns, DataType::kInt64);
  s.Call(aclnn::kAdd, columns,
         Reshape(Counting(s, rows, DataType::kInt64, width), {rows, 1}),
         int64_t{1}, places);
  const int64_t entry = ElementCount(x) / (rows * width);
  Tensor like = x;
  like.shape[1] = columns.shape[1];
  return ReshapeLike(SelectRows(s, Reshape(x, {rows * width, entry}), places),
                     like);
}

}  // namespace treadle::ascend
