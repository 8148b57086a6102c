// linear_log_probs and its gradient, a slab of the vocabulary at a time. Both
// ask for the same products, so the backward meets the forward's very logits.
#include <algorithm>
#include <cstdint>
#include <limits>

#include "backends/ascend/aclnn/arithmetic.h"
#include "backends/ascend/aclnn/linear_head.h"
#include "backends/ascend/aclnn/provider.h"
#include "backends/common/composite/slab_columns.h"
#include "treadle/ops/loss.h"

namespace treadle::ascend {
namespace {

using FloatLimits = std::numeric_limits<float>;

// About this many f32 copies of a slab exist at once.
constexpr int64_t kSlabCopies = 8;

// Calls visit(block, logits, scores, is_target) for each slab.
template <typename Args, typename Visit>
void ForEachSlab(Sequence& s, const Args& a, const LinearHead& head,
                 const HeadTargets& targets, Visit visit) {
  const int64_t rows = targets.inside.shape[0];
  const int64_t vocabulary = a.weight->shape[0];
  const int64_t width =
      SlabColumns(kSlabCopies * rows, vocabulary, kF32, DeviceOf(*a.weight));
  for (int64_t first = 0; first < vocabulary && s.ok(); first += width) {
    const Sequence::Scope scope(s);
    const LogitBlock block{0, rows, first, std::min(width, vocabulary - first)};
    const Tensor logits = head.Logits(block);
    const Tensor columns = s.Temporary({block.columns}, DataType::kInt64);
    s.Call(aclnn::kArange, first, first + block.columns, int64_t{1}, columns);
    const Tensor is_target = s.TemporaryLike(logits, kMask);
    s.Call(aclnn::kEqTensor, targets.inside, columns, is_target);
    visit(block, logits, Scores(s, logits, a.softcap, a.temperature),
          is_target);
  }
}

// To multiply with its own exponential, which for minus infinity must give 0.
Tensor FiniteExponents(Sequence& s, const Tensor& exponents) {
  return Apply(s, aclnn::kClamp, exponents, kLeastExponent, FloatLimits::max());
}

// Each row's results over the slabs so far. The first three are SoftmaxSums.
class RunningResults {
 public:
  RunningResults(Sequence& s, int64_t rows)
      : sequence_(s),
        shift_(Full(s, {rows, 1}, kF32, FloatLimits::lowest())),
        total_(Full(s, {rows, 1}, kF32, 0.0F)),
        moment_(Full(s, {rows, 1}, kF32, 0.0F)),
        target_score_(Full(s, {rows, 1}, kF32, 0.0F)),
        top_logit_(Full(s, {rows, 1}, kF32, -FloatLimits::infinity())),
        top1_(Full(s, {rows, 1}, DataType::kInt64, int64_t{0})) {}

  void AddScores(const Tensor& scores, const Tensor& is_target) const {
    Sequence& s = sequence_;
    const Tensor shift =
        Apply(s, aclnn::kMaximum, shift_, LargestOfRows(s, scores));
    const Tensor drop = Plus(s, shift_, shift, -1);
    const Tensor decay = Apply(s, aclnn::kExp, drop);
    const Tensor old_moment = Times(
        s, decay, Plus(s, moment_, Times(s, FiniteExponents(s, drop), total_)));
    const Tensor exponents = Plus(s, scores, shift, -1);
    const Tensor powers = Apply(s, aclnn::kExp, exponents);
    const Tensor terms = Times(s, powers, FiniteExponents(s, exponents));
    s.Call(aclnn::kAdd, old_moment, SumAlong(s, terms, 1), 1.0F, moment_);
    const Tensor old_total = Times(s, decay, total_);
    s.Call(aclnn::kAdd, old_total, SumAlong(s, powers, 1), 1.0F, total_);
    s.Copy(shift_, shift);

    const Tensor chosen = s.TemporaryLike(scores, kF32);
    s.Call(aclnn::kSWhere, is_target, scores, Full(s, {1}, kF32, 0.0F), chosen);
    s.Call(aclnn::kInplaceAdd, target_score_, SumAlong(s, chosen, 1), 1.0F);
  }

  void AddLogits(const Tensor& logits, int64_t first_column) const {
    Sequence& s = sequence_;
    const RowMaxima maxima = MaximaOf(s, logits);
    const Tensor wins = Compare(s, aclnn::kGtTensor, maxima.values, top_logit_);
    const Tensor columns =
        Apply(s, aclnn::kAdds, maxima.columns, first_column, int64_t{1});
    s.Call(aclnn::kSWhere, wins, columns, s.Clone(top1_, DataType::kInt64),
           top1_);
    s.Call(aclnn::kSWhere, wins, maxima.values, s.Clone(top_logit_, kF32),
           top_logit_);
  }

  void Deliver(const LinearLogProbsArgs& a, const HeadTargets& targets) const {
    Sequence& s = sequence_;
    const Tensor log_total = Apply(s, aclnn::kLog, total_);
    const Tensor entropy =
        Plus(s, log_total, Apply(s, aclnn::kDiv, moment_, total_), -1);
    targets.Mark(s, entropy);
    const Tensor is_nan = Compare(s, aclnn::kNeTensor, entropy, entropy);
    const auto deliver = [&](const treadle_tensor* output, const Tensor& values,
                             Scalar if_nan, Scalar if_ignored) {
      s.Call(aclnn::kInplaceMaskedFillScalar, values, is_nan, if_nan);
      s.Call(aclnn::kInplaceMaskedFillScalar, values, targets.ignored,
             if_ignored);
      DeliverColumn(s, output, values);
    };
    DeliverColumn(s, a.entropy, entropy);
    deliver(a.log_prob,
            Plus(s, Plus(s, target_score_, shift_, -1), log_total, -1),
            FloatLimits::quiet_NaN(), 0.0F);
    deliver(a.logsumexp, Plus(s, shift_, log_total), FloatLimits::quiet_NaN(),
            0.0F);
    deliver(a.top1, top1_, int64_t{-1}, int64_t{-1});
  }

 private:
  Sequence& sequence_;
  Tensor shift_, total_, moment_, target_score_, top_logit_, top1_;
};

struct LogProbs : AclnnProvider<LogProbs> {
  static void Describe(Sequence& s, const LinearLogProbsArgs& a) {
    const int64_t rows = ElementCount(*a.target);
    if (rows == 0) return;
    const HeadTargets targets(s, a);
    const LinearHead head(s, a, targets, {}, rows);
    const RunningResults results(s, rows);
    ForEachSlab(s, a, head, targets,
                [&](const LogitBlock& block, const Tensor& logits,
                    const Scores& scores, const Tensor& is_target) {
                  results.AddLogits(logits, block.first_column);
                  results.AddScores(scores.values(), is_target);
                });
    results.Deliver(a, targets);
  }

  // With p the softmax, a score's gradient is
  //   grad_log_prob * (one_hot - p) - grad_entropy * p * (log(p) + entropy).
  static void Describe(Sequence& s, const LinearLogProbsBackwardArgs& a) {
    const HeadGradients gradients{a.grad_hidden, a.grad_weight, a.grad_bias};
    const int64_t rows = ElementCount(*a.target);
    if (rows == 0 || !gradients.any()) return gradients.Clear(s);
    const HeadTargets targets(s, a);
    const LinearHead head(s, a, targets, gradients, rows);
    const auto upstream = [&](const treadle_tensor* given) {
      if (given == nullptr) return Full(s, {rows, 1}, kF32, 0.0F);
      return Scaled(s, AsColumn(s, *given, kF32),
                    static_cast<float>(1 / a.temperature));
    };
    const Tensor grad_log_prob = upstream(a.grad_log_prob);
    const Tensor grad_entropy = upstream(a.grad_entropy);
    const Tensor logsumexp = AsColumn(s, *a.logsumexp, kF32);
    const Tensor entropy = AsColumn(s, *a.entropy, kF32);
    const auto visit = [&](const LogitBlock& block, const Tensor& /*logits*/,
                           const Scores& scores, const Tensor& is_target) {
      const Tensor log_p = Plus(s, scores.values(), logsumexp, -1);
      const Tensor p = Apply(s, aclnn::kExp, log_p);
      const Tensor of_scores =
          Times(s, Plus(s, s.Clone(is_target, kF32), p, -1), grad_log_prob);
      if (a.grad_entropy != nullptr) {
        const Sequence::Scope scope(s);
        const Tensor centred = Plus(s, FiniteExponents(s, log_p), entropy);
        s.Call(aclnn::kInplaceAdd, of_scores,
               Times(s, Times(s, p, grad_entropy), centred), -1.0F);
      }
      const Tensor of_logits = scores.ThroughCap(s, of_scores);
      s.Call(aclnn::kInplaceMaskedFillScalar, of_logits, targets.ignored, 0.0F);
      head.AddGradients(block, of_logits);
    };
    ForEachSlab(s, a, head, targets, visit);
  }
};

const Registration<LogProbs,
                   OpList<LinearLogProbsArgs, LinearLogProbsBackwardArgs>>
    kLogProbs;

}  // namespace
}  // namespace treadle::ascend
