#include "backends/ascend/aclnn/linear_head.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "backends/ascend/aclnn/arithmetic.h"

namespace treadle::ascend {
namespace {

void Accumulate(Sequence& s, const Tensor& sums, const Tensor& values,
                bool is_first) {
  if (is_first) return s.Copy(sums, values);
  s.Call(aclnn::kInplaceAdd, sums, values, 1.0F);
}

}  // namespace

Tensor AsColumn(Sequence& s, const treadle_tensor& tensor, DataType dtype) {
  return Reshape(s.Input(tensor, dtype), {ElementCount(tensor), 1});
}

void DeliverColumn(Sequence& s, const treadle_tensor* output,
                   const Tensor& column) {
  if (output != nullptr) s.Deliver(*output, ReshapeLike(column, *output));
}

HeadTargets::HeadTargets(Sequence& s, const treadle_tensor& target,
                         int64_t vocabulary, int64_t ignore_index) {
  const Tensor given = AsColumn(s, target, DataType::kInt64);
  const ClampedIndices clamped = ClampIndices(s, given, vocabulary);
  inside = ReshapeLike(clamped.inside, given);
  outside = ReshapeLike(clamped.outside, given);
  ignored = Compare(s, aclnn::kEqScalar, given, ignore_index);
}

void HeadTargets::Mark(Sequence& s, const Tensor& values) const {
  s.Call(aclnn::kInplaceMaskedFillScalar, values, outside,
         std::numeric_limits<float>::quiet_NaN());
  s.Call(aclnn::kInplaceMaskedFillScalar, values, ignored, 0.0F);
}

Scores::Scores(Sequence& s, const Tensor& logits, double softcap,
               double temperature) {
  if (softcap != 0) {
    tanh_ = Apply(s, aclnn::kTanh,
                  Scaled(s, logits, static_cast<float>(1 / softcap)));
  }
  values_ = Scaled(s, tanh_.value_or(logits),
                   static_cast<float>((tanh_ ? softcap : 1) / temperature));
}

Tensor Scores::ThroughCap(Sequence& s, const Tensor& gradient) const {
  if (!tanh_) return gradient;
  return Plus(s, gradient, Times(s, gradient, Times(s, *tanh_, *tanh_)), -1);
}

void HeadGradients::Clear(Sequence& s) const {
  for (const treadle_tensor* gradient : {weight, bias}) {
    if (gradient == nullptr) continue;
    s.Fill(s.Output(*gradient, TypeOf(*gradient)), 0.0F);
  }
}

void LinearHead::Prepare(const treadle_tensor& hidden,
                         const treadle_tensor* bias) {
  Sequence& s = sequence_;
  // Adding a bias to a 16-bit product would round twice, and CANN's product
  // with a bias need not repeat its bits.
  const DataType dtype =
      bias != nullptr ? kF32 : SharedType({&hidden, &weight_});
  hidden_ =
      Reshape(s.Clone(hidden, dtype), {ignored_.shape[0], weight_.shape[1]});
  if (ElementCount(hidden_) > 0) {
    s.Call(aclnn::kInplaceMaskedFillScalar, hidden_, ignored_, 0.0F);
  }
  if (bias != nullptr) bias_ = s.Input(*bias, kF32);
  // HF32 holds every bf16, and the logits' gradient may be rounded to bf16.
  if (SharedType({&hidden, &weight_}) == DataType::kBFloat16) {
    precision_ = kAllowHf32;
  }
}

void LinearHead::PrepareGradients(const HeadGradients& gradients,
                                  int64_t block_rows) {
  Sequence& s = sequence_;
  // What one block finishes goes straight to the caller's tensor.
  const auto sums_over_rows = [&](const treadle_tensor& gradient) {
    return block_rows < hidden_.shape[0] ? s.Output(gradient, kF32)
                                         : Tensor(gradient);
  };
  if (gradients.bias != nullptr) grad_bias_ = sums_over_rows(*gradients.bias);
  if (ElementCount(hidden_) == 0) return;
  if (gradients.hidden != nullptr) {
    grad_hidden_ = AsRows(s.Output(*gradients.hidden, kF32));
  }
  if (gradients.weight != nullptr) {
    grad_weight_ = sums_over_rows(*gradients.weight);
    wide_hidden_ = s.Input(hidden_, kF32);
  }
}

Tensor LinearHead::Logits(const LogitBlock& block) const {
  Sequence& s = sequence_;
  const Tensor logits = s.Temporary({block.rows, block.columns}, kF32);
  if (ElementCount(hidden_) == 0) {
    s.Fill(logits, 0.0F);
  } else {
    MultiplyInto(block, logits);
  }
  if (bias_) {
    s.Call(aclnn::kInplaceAdd, logits,
           bias_->Slice(0, block.first_column, block.columns), 1.0F);
  }
  if (TypeOf(hidden_) != logits_dtype_) {
    const Sequence::Scope scope(s);
    s.Copy(logits, s.Clone(logits, logits_dtype_));
  }
  return logits;
}

void LinearHead::MultiplyInto(const LogitBlock& block,
                              const Tensor& logits) const {
  Sequence& s = sequence_;
  const DataType dtype = TypeOf(hidden_);
  const int64_t most = IsReady(weight_, dtype) ? block.columns : kMostF32Rows;
  for (int64_t first = 0; first < block.columns; first += most) {
    const Sequence::Scope scope(s);
    const int64_t columns = std::min(most, block.columns - first);
    const Tensor weight =
        s.Input(weight_.Slice(0, block.first_column + first, columns), dtype);
    const Destination product(s, logits.Slice(1, first, columns), dtype);
    s.Call(aclnn::kMatmul, block.RowsOf(hidden_), weight.Transpose(0, 1),
           product.dense, precision_);
    product.Store(s);
  }
}

// CANN 8.5 gives an f32 product only of f32 factors, so the weight is widened.
void LinearHead::AddGradients(const LogitBlock& block,
                              const Tensor& gradient) const {
  Sequence& s = sequence_;
  for (int64_t first = 0; first < block.columns; first += kMostF32Rows) {
    const Sequence::Scope scope(s);
    const int64_t columns = std::min(kMostF32Rows, block.columns - first);
    AddSlab({block.first_row, block.rows, block.first_column + first, columns},
            s.Input(gradient.Slice(1, first, columns), kF32));
  }
  // An ignored row's zeros times a weight that is not finite would be NaN.
  if (grad_hidden_ && block.first_column + block.columns == weight_.shape[0]) {
    s.Call(aclnn::kInplaceMaskedFillScalar, block.RowsOf(*grad_hidden_),
           s.Input(block.RowsOf(ignored_), kMask), 0.0F);
  }
}

void LinearHead::AddSlab(const LogitBlock& block,
                         const Tensor& gradient) const {
  Sequence& s = sequence_;
  const auto slab = [&](const Tensor& tensor) {
    return tensor.Slice(0, block.first_column, block.columns);
  };
  if (grad_hidden_) {
    const Sequence::Scope scope(s);
    AddProduct(block.RowsOf(*grad_hidden_), gradient,
               s.Input(slab(weight_), kF32), block.first_column == 0);
  }
  if (grad_weight_) {
    AddProduct(slab(*grad_weight_), gradient.Transpose(0, 1),
               block.RowsOf(wide_hidden_), block.first_row == 0);
  }
  if (grad_bias_) {
    Accumulate(s, slab(*grad_bias_),
               Reshape(SumAlong(s, gradient, 0), {block.columns}),
               block.first_row == 0);
  }
}

void LinearHead::AddProduct(const Tensor& sums, const Tensor& a,
                            const Tensor& b, bool is_first) const {
  Sequence& s = sequence_;
  const bool is_direct = is_first && IsReady(sums, kF32);
  const Tensor product = is_direct ? sums : s.TemporaryLike(sums, kF32);
  s.Call(aclnn::kMatmul, a, b, product, precision_);
  if (!is_direct) Accumulate(s, sums, product, is_first);
}

}  // namespace treadle::ascend
