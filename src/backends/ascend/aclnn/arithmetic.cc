#include "backends/ascend/aclnn/arithmetic.h"

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <vector>

namespace treadle::ascend {

Tensor Times(Sequence& s, const Tensor& a, const Tensor& b) {
  return Apply(s, aclnn::kMul, a, b);
}

Tensor Plus(Sequence& s, const Tensor& a, const Tensor& b, float factor) {
  return Apply(s, aclnn::kAdd, a, b, factor);
}

Tensor Scaled(Sequence& s, const Tensor& a, float factor) {
  return factor == 1 ? a : Apply(s, aclnn::kMuls, a, factor);
}

Tensor Shifted(Sequence& s, const Tensor& a, float number) {
  return Apply(s, aclnn::kAdds, a, number, 1.0F);
}

Tensor Full(Sequence& s, std::initializer_list<int64_t> shape, DataType dtype,
            Scalar value) {
  const Tensor full = s.Temporary(shape, dtype);
  s.Fill(full, value);
  return full;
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

Tensor SumAlong(Sequence& s, const Tensor& a, int axis) {
  Tensor kept = a;
  kept.shape[axis] = 1;
  const Tensor sums = s.TemporaryLike(kept, kF32);
  s.Call(aclnn::kReduceSum, a, std::vector<int64_t>{axis}, /*keep axes*/ true,
         kAclFloat32, sums);
  return sums;
}

Tensor LargestOfRows(Sequence& s, const Tensor& matrix) {
  const Tensor largest = s.Temporary({matrix.shape[0], 1}, TypeOf(matrix));
  s.Call(aclnn::kAmax, matrix, std::vector<int64_t>{1}, /*keep axes*/ true,
         largest);
  return largest;
}

RowMaxima MaximaOf(Sequence& s, const Tensor& matrix) {
  if (matrix.shape[1] > std::numeric_limits<int32_t>::max()) {
    s.Refuse("CANN's index of a maximum is int32, and a row is longer");
  }
  const RowMaxima maxima{s.Temporary({matrix.shape[0], 1}, TypeOf(matrix)),
                         s.Temporary({matrix.shape[0], 1}, DataType::kInt64)};
  s.Call(aclnn::kMaxDim, matrix, 1, /*keep the axis*/ true, maxima.values,
         maxima.columns);
  return maxima;
}

ClampedIndices ClampIndices(Sequence& s, const treadle_tensor& indices,
                            int64_t count) {
  const Tensor given =
      Reshape(s.Input(indices, DataType::kInt64), {ElementCount(indices)});
  const Tensor inside = Apply(s, aclnn::kClamp, given, int64_t{0}, count - 1);
  return {inside, Compare(s, aclnn::kNeTensor, given, inside)};
}

void DeliverSum(Sequence& s, const treadle_tensor& output,
                const treadle_tensor& values, float factor) {
  if (ElementCount(values) == 0) return s.Fill(s.Output(output, kF32), 0.0F);
  Tensor kept(values);
  std::vector<int64_t> axes;
  for (int axis = 0; axis < values.rank; ++axis) {
    const int own = axis - (values.rank - output.rank);
    if (values.shape[axis] > 1 && (own < 0 || output.shape[own] == 1)) {
      axes.push_back(axis);
      kept.shape[axis] = 1;
    }
  }
  Tensor sum = s.TemporaryLike(kept, kF32);
  if (axes.empty()) {
    s.Copy(sum, values);
  } else {
    s.Call(aclnn::kReduceSum, s.Input(values, kF32), axes, /*keep axes*/ true,
           kAclFloat32, sum);
  }
  s.Deliver(output, ReshapeLike(Scaled(s, sum, factor), output));
}

}  // namespace treadle::ascend
