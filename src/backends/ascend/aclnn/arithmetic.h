// Steps that several operators share. Each takes dense tensors, which
// broadcast.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_ARITHMETIC_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_ARITHMETIC_H_

#include <cstdint>
#include <initializer_list>

#include "backends/ascend/aclnn/general.h"
#include "backends/ascend/aclnn/sequence.h"

namespace treadle::ascend {

// a * b, as a temporary like a.
Tensor Times(Sequence& s, const Tensor& a, const Tensor& b);

// a + factor * b, as a temporary like a.
Tensor Plus(Sequence& s, const Tensor& a, const Tensor& b, float factor = 1);

// factor * a, which is a itself for a factor of 1.
Tensor Scaled(Sequence& s, const Tensor& a, float factor);

// op(a, operands...), as a temporary like a.
template <typename Operator, typename... Operands>
Tensor Apply(Sequence& s, const Operator& op, const Tensor& a,
             const Operands&... operands) {
  const Tensor result = s.TemporaryLike(a, TypeOf(a));
  s.Call(op, a, operands..., result);
  return result;
}

// A comparison of a with a tensor or a number, as a mask of a's shape.
template <typename Operator, typename Operand>
Tensor Compare(Sequence& s, const Operator& op, const Tensor& a,
               const Operand& b) {
  const Tensor mask = s.TemporaryLike(a, kMask);
  s.Call(op, a, b, mask);
  return mask;
}

// a + number, as a temporary like a.
Tensor Shifted(Sequence& s, const Tensor& a, float number);

// A temporary of which every element is `value`.
Tensor Full(Sequence& s, std::initializer_list<int64_t> shape, DataType dtype,
            Scalar value);

// The vector 0, step, 2 * step and so on.
Tensor Counting(Sequence& s, int64_t count, DataType dtype, int64_t step = 1);

// table[indices], for dense indices of any shape that are in range, as
// [indices, the table's other axes].
Tensor SelectRows(Sequence& s, const Tensor& table, const Tensor& indices);

// [i, j] is x[i, columns[i, j]], for dense tensors and int64 columns that are
// in range. An entry of x may itself be a vector.
Tensor SelectInRows(Sequence& s, const Tensor& x, const Tensor& columns);

// The sums of an f32 tensor along an axis, which is kept.
Tensor SumAlong(Sequence& s, const Tensor& a, int axis);

// The largest of each row of a matrix, as [rows, 1]. It may miss a NaN.
Tensor LargestOfRows(Sequence& s, const Tensor& matrix);

// The largest value of each row, and where it is. Both are [rows, 1].
struct RowMaxima {
  Tensor values;
  Tensor columns;  // int64. The first of equals.
};

// CANN does not say what this finds in a row with a NaN.
RowMaxima MaximaOf(Sequence& s, const Tensor& matrix);

// Indices that are safe to give to CANN, which checks none. Both are vectors.
struct ClampedIndices {
  Tensor inside;   // int64.
  Tensor outside;  // A mask of those that were changed.
};

// `indices` may have any layout, and `count` is above 0.
ClampedIndices ClampIndices(Sequence& s, const treadle_tensor& indices,
                            int64_t count);

// Delivers factor * (the sum of `values` over the axes along which `output`
// broadcasts to them), formed in f32. Both may have any layout, or be empty.
void DeliverSum(Sequence& s, const treadle_tensor& output,
                const treadle_tensor& values, float factor = 1);

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_ARITHMETIC_H_
