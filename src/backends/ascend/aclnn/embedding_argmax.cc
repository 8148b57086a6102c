// embedding and argmax.
#include <cstdint>
#include <limits>

#include "backends/ascend/aclnn/arithmetic.h"
#include "backends/ascend/aclnn/provider.h"
#include "ops/decode.h"

namespace treadle::ascend {
namespace {

struct EmbeddingAndArgmax : AclnnProvider<EmbeddingAndArgmax> {
  static void Describe(Sequence& s, const EmbeddingArgs& a) {
    constexpr float kNotARow = std::numeric_limits<float>::quiet_NaN();
    if (ElementCount(*a.out) == 0) return;
    const DataType dtype = TypeOf(*a.table);
    const Tensor rows = AsRows(s.Output(*a.out, dtype));
    if (a.table->shape[0] == 0) return s.Fill(rows, kNotARow);
    const ClampedIndices ids = ClampIndices(s, *a.ids, a.table->shape[0]);
    s.Call(aclnn::kIndexSelect, s.Input(*a.table, dtype), 0, ids.inside, rows);
    s.Call(aclnn::kInplaceMaskedFillScalar, rows,
           Reshape(ids.outside, {rows.shape[0], 1}), kNotARow);
  }

  // A row's first NaN is found apart, as the first maximum of a mask.
  static void Describe(Sequence& s, const ArgmaxArgs& a) {
    if (ElementCount(*a.out) == 0) return;
    const Tensor x = AsRows(s.Input(*a.x, TypeOf(*a.x)));
    const RowMaxima numbers = MaximaOf(s, x);
    const RowMaxima nans = MaximaOf(s, Compare(s, aclnn::kNeTensor, x, x));
    s.Call(aclnn::kSWhere, nans.values, nans.columns, numbers.columns,
           ReshapeLike(s.Output(*a.out, DataType::kInt64), nans.columns));
  }
};

const Registration<EmbeddingAndArgmax, OpList<EmbeddingArgs, ArgmaxArgs>>
    kEmbeddingAndArgmax;

}  // namespace
}  // namespace treadle::ascend
