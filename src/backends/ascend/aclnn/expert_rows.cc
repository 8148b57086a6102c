#include "backends/ascend/aclnn/expert_rows.h"

#include <cstdint>
#include <optional>

#include "backends/ascend/aclnn/product.h"
#include "backends/ascend/aclnn/sort.h"

namespace treadle::ascend {
namespace {

enum class GroupedAxis : int64_t { kRows = 0, kSummed = 2 };

template <typename Left>
void GroupedMatmul(Sequence& s, const Left& left, const Tensor& right,
                   const std::optional<Tensor>& bias, const Tensor& counts,
                   GroupedAxis axis, const Tensor& out) {
  constexpr int64_t kOneOutput = 2, kListOfCounts = 1, kNoActivation = 0;
  s.Call(aclnn::kGroupedMatmulV4, left, right, bias, nullptr, nullptr, nullptr,
         nullptr, nullptr, counts, nullptr, nullptr, nullptr, kOneOutput, axis,
         kListOfCounts, kNoActivation, out, nullptr, nullptr);
}

}  // namespace

ExpertRows::ExpertRows(Sequence& s, const treadle_tensor& x,
                       const treadle_tensor& ids, int64_t experts)
    : s_(s),
      experts_(experts),
      slots_(ElementCount(ids)),
      ids_(ClampIndices(s, ids, experts)),
      sort_keys_(s.Clone(ReshapeLike(ids_.inside, ids), DataType::kInt32)) {
  s.Call(aclnn::kInplaceMaskedFillScalar, sort_keys_,
         ReshapeLike(ids_.outside, ids), experts);
  const Permutation permutation = Permute(x);
  x_ = permutation.rows;
  places_ = permutation.places;
  counts_ = s.Clone(permutation.counts, DataType::kInt64);
}

ExpertRows::Permutation ExpertRows::Permute(
    const treadle_tensor& tokens) const {
  constexpr int64_t kNoLimit = 0, kNoDrops = 0, kCounts = 2;
  const Permutation result{
      s_.Temporary({slots_, tokens.shape[1]}, TypeOf(tokens)),
      s_.Temporary({slots_}, DataType::kInt32),
      s_.Temporary({experts_ + 1}, DataType::kInt32)};
  const Sequence::Scope scope(s_);
  const Tensor input = s_.Input(tokens, TypeOf(tokens));
  const Tensor unused = s_.TemporaryLike(result.counts, DataType::kInt32);
  s_.Call(aclnn::kMoeInitRoutingV2, input, sort_keys_, kNoLimit, kNoLimit,
          experts_ + 1, kNoDrops, kCounts, /*count before drops*/ false,
          result.rows, result.places, result.counts, unused);
  return result;
}

Tensor ExpertRows::SortTokens(const treadle_tensor& tokens) const {
  return Permute(tokens).rows;
}

Tensor ExpertRows::Slots() const {
  return SortRows(s_, s_.Clone(places_, kF32), Order::kAscending).columns;
}

Tensor ExpertRows::Multiply(const Tensor& rows, const Tensor& matrices,
                            const treadle_tensor* bias) const {
  const DataType dtype = TypeOf(rows);
  const Tensor out = s_.Temporary({slots_, matrices.shape[2]}, dtype);
  const Sequence::Scope scope(s_);
  std::optional<Tensor> addend;
  if (bias != nullptr) addend = s_.Input(*bias, BiasTypeFor(dtype));
  GroupedMatmul(s_, rows, Factor(s_, matrices, dtype), addend,
                counts_.Slice(0, 0, experts_), GroupedAxis::kRows, out);
  return out;
}

void ExpertRows::MultiplyAcross(const Tensor& left, const Tensor& right,
                                const Tensor& out) const {
  GroupedMatmul(s_, TransposeOf{left}, right, std::nullopt,
                counts_.Slice(0, 0, experts_), GroupedAxis::kSummed, out);
}

void ExpertRows::Unsort(const Tensor& rows, const Tensor& out) const {
  s_.Call(aclnn::kIndexSelect, rows, 0, places_, out);
  s_.Call(aclnn::kInplaceMaskedFillScalar, out,
          Reshape(ids_.outside, {slots_, 1}), 0.0F);
}

void ExpertRows::Combine(const Tensor& rows, const treadle_tensor* weights,
                         const Tensor& out) const {
  const Sequence::Scope scope(s_);
  // The last rows have no expert, so no product has written them. A weight of 0
  // would not hide a NaN that is left there.
  const Tensor rows_after = s_.Temporary({slots_}, DataType::kInt64);
  s_.Call(aclnn::kArange, slots_ - 1, int64_t{-1}, int64_t{-1}, rows_after);
  const Tensor unwritten = s_.Temporary({slots_}, kMask);
  s_.Call(aclnn::kGtTensor,
          s_.Input(counts_.Slice(0, experts_, 1), DataType::kInt64), rows_after,
          unwritten);
  s_.Call(aclnn::kInplaceMaskedFillScalar, rows,
          Reshape(unwritten, {slots_, 1}), 0.0F);

  const Tensor factors = s_.TemporaryLike(sort_keys_, kF32);
  if (weights == nullptr) {
    s_.Fill(factors, 1.0F);
  } else {
    s_.Copy(factors, *weights);
    s_.Call(aclnn::kInplaceMaskedFillScalar, factors,
            ReshapeLike(ids_.outside, factors), 0.0F);
  }
  s_.Call(aclnn::kMoeTokenUnpermute, rows, places_, factors, /*padded*/ false,
          nullptr, out);
}

}  // namespace treadle::ascend
