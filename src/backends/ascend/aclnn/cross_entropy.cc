// linear_cross_entropy and its gradient, a chunk of rows at a time. CANN's
// cross entropy gives its results in the dtype of the logits, so it gets them
// in f32. It has no z-loss, and its gradient no smoothing: those are added.
#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>

#include "backends/ascend/aclnn/arithmetic.h"
#include "backends/ascend/aclnn/linear_head.h"
#include "backends/ascend/aclnn/provider.h"
#include "backends/common/composite/loss_steps.h"
#include "treadle/ops/loss.h"

namespace treadle::ascend {
namespace aclnn {

TREADLE_ACLNN_OPERATOR(CrossEntropyLoss, T, T, T, const char*, int64_t, double,
                       double, bool, T, T, T, T);
TREADLE_ACLNN_OPERATOR(CrossEntropyLossGrad, T, T, T, T, T, T, const char*,
                       int64_t, double, double, T);

}  // namespace aclnn
namespace {

// The targets that CANN gets are all in range.
constexpr int64_t kIgnoreNoTarget = -100;

// About this many f32 copies of a chunk's logits exist at once.
constexpr int64_t kChunkCopies = 4;

// A chunk's cross entropy. What belongs to a row is [rows, 1].
class ChunkLoss {
 public:
  template <typename Args>
  ChunkLoss(Sequence& s, const Args& a, const Tensor& scores,
            const Tensor& targets)
      : sequence_(s),
        smoothing_(static_cast<float>(a.label_smoothing)),
        z_loss_(static_cast<float>(a.z_loss)),
        uniform_share_(static_cast<float>(
            a.label_smoothing / static_cast<double>(scores.shape[1]))),
        targets_(Reshape(targets, {scores.shape[0]})),
        plain_losses_(s.TemporaryLike(targets, kF32)),
        log_probs_(s.TemporaryLike(scores, kF32)) {
    // The last two outputs must be given, and are not written.
    s.Call(
        aclnn::kCrossEntropyLoss, scores, targets_, /*class weights*/ nullptr,
        "none", kIgnoreNoTarget, /*smoothing*/ 0, /*z-loss*/ 0,
        /*return it*/ false, ReshapeLike(plain_losses_, targets_), log_probs_,
        s.TemporaryLike(targets_, kF32), s.TemporaryLike(targets_, kF32));
    if (z_loss_ != 0) {
      logsumexp_ =
          Plus(s, LargestOfRows(s, scores), LargestOfRows(s, log_probs_), -1);
    }
  }

  Tensor Losses() const {
    Sequence& s = sequence_;
    Tensor losses = plain_losses_;
    if (smoothing_ != 0) {
      losses = Plus(s, Scaled(s, losses, 1 - smoothing_),
                    SumAlong(s, log_probs_, 1), -uniform_share_);
    }
    if (z_loss_ != 0) {
      losses = Plus(s, losses, Times(s, logsumexp_, logsumexp_), z_loss_);
    }
    return losses;
  }

  // Of the scores, for the sum of each loss times its row's weight.
  Tensor Gradient(const Tensor& weights) const {
    Sequence& s = sequence_;
    const Tensor gradient = s.TemporaryLike(log_probs_, kF32);
    const Sequence::Scope scope(s);
    s.Call(aclnn::kCrossEntropyLossGrad,
           ReshapeLike(Scaled(s, weights, 1 - smoothing_), targets_),
           log_probs_, targets_, /*class weights*/ nullptr,
           /*of the z-loss*/ nullptr, nullptr, "none", kIgnoreNoTarget,
           /*smoothing*/ 0, /*z-loss*/ 0, gradient);
    if (smoothing_ == 0 && z_loss_ == 0) return gradient;
    // Adds weight * (p * (smoothing + 2 * z_loss * lse) - smoothing / V).
    Tensor factors = Scaled(s, weights, smoothing_);
    if (z_loss_ != 0) {
      factors = Plus(s, factors, Times(s, weights, logsumexp_), 2 * z_loss_);
    }
    s.Call(aclnn::kInplaceAdd, gradient,
           Times(s, Apply(s, aclnn::kExp, log_probs_), factors), 1.0F);
    if (smoothing_ != 0) {
      s.Call(aclnn::kInplaceAdd, gradient, weights, -uniform_share_);
    }
    return gradient;
  }

 private:
  Sequence& sequence_;
  float smoothing_, z_loss_, uniform_share_;
  Tensor targets_, plain_losses_, log_probs_, logsumexp_;
};

// Writes the losses, if they are given, and the gradients of the sum of each
// loss times its row's weight. It overwrites the weights.
template <typename Args>
void PassOverChunks(Sequence& s, const Args& a, const HeadTargets& targets,
                    const Tensor* losses, const HeadGradients& gradients,
                    const Tensor& weights) {
  const int64_t rows = weights.shape[0];
  const int64_t vocabulary = a.weight->shape[0];
  const int64_t chunk = loss::ChunkRows(
      rows, a.weight->shape[1], kChunkCopies * vocabulary * SizeOf(kF32),
      DeviceOf(weights));
  const LinearHead head(s, a, targets, gradients, chunk);
  if (gradients.any()) targets.Mark(s, weights);
  for (int64_t first = 0; first < rows && s.ok(); first += chunk) {
    const Sequence::Scope scope(s);
    const LogitBlock block{first, std::min(chunk, rows - first), 0, vocabulary};
    const Scores scores(s, head.Logits(block), a.softcap, 1);
    const ChunkLoss loss(s, a, scores.values(), block.RowsOf(targets.inside));
    if (losses != nullptr) s.Copy(block.RowsOf(*losses), loss.Losses());
    if (!gradients.any()) continue;
    head.AddGradients(
        block, scores.ThroughCap(s, loss.Gradient(block.RowsOf(weights))));
  }
  if (losses != nullptr) targets.Mark(s, *losses);
}

// The rows that are not ignored, as [1, 1].
Tensor CountKeptRows(Sequence& s, const HeadTargets& targets) {
  const Tensor kept = Full(s, {targets.ignored.shape[0], 1}, kF32, 1.0F);
  s.Call(aclnn::kInplaceMaskedFillScalar, kept, targets.ignored, 0.0F);
  return SumAlong(s, kept, 0);
}

// gradient = raw * factor, in slabs that bound the workspace. It may be `raw`.
void ScaleRawGradient(Sequence& s, const treadle_tensor* raw,
                      const Tensor& factor, const treadle_tensor* gradient) {
  if (gradient == nullptr || ElementCount(*raw) == 0) return;
  const int64_t rows = raw->shape[0];
  for (int64_t first = 0; first < rows && s.ok(); first += kMostF32Rows) {
    const Sequence::Scope scope(s);
    const int64_t count = std::min(kMostF32Rows, rows - first);
    const Tensor values = s.Input(Tensor(*raw).Slice(0, first, count), kF32);
    s.Copy(Tensor(*gradient).Slice(0, first, count),
           Times(s, values, Reshape(factor, {1})));
  }
}

struct CrossEntropy : AclnnProvider<CrossEntropy> {
  static void Describe(Sequence& s, const LinearCrossEntropyArgs& a) {
    const HeadGradients raw{a.raw_grad_hidden, a.raw_grad_weight,
                            a.raw_grad_bias};
    const bool is_mean = a.reduction == TREADLE_REDUCTION_MEAN;
    const int64_t rows = ElementCount(*a.target);
    if (rows == 0) {
      raw.Clear(s);
      return s.Fill(s.Output(*a.loss, kF32),
                    is_mean ? std::numeric_limits<float>::quiet_NaN() : 0.0F);
    }
    const HeadTargets targets(s, a);
    Tensor loss = s.Temporary({rows, 1}, kF32);
    PassOverChunks(s, a, targets, &loss, raw, Full(s, {rows, 1}, kF32, 1.0F));
    if (a.reduction != TREADLE_REDUCTION_NONE) loss = SumAlong(s, loss, 0);
    if (is_mean) loss = Apply(s, aclnn::kDiv, loss, CountKeptRows(s, targets));
    DeliverColumn(s, a.loss, loss);
  }

  static void Describe(Sequence& s, const LinearCrossEntropyBackwardArgs& a) {
    const HeadGradients gradients{a.grad_hidden, a.grad_weight, a.grad_bias};
    const bool has_raw =
        (a.grad_hidden == nullptr || a.raw_grad_hidden != nullptr) &&
        (a.grad_weight == nullptr || a.raw_grad_weight != nullptr) &&
        (a.grad_bias == nullptr || a.raw_grad_bias != nullptr);
    const int64_t rows = ElementCount(*a.target);
    if (!gradients.any() || (rows == 0 && !has_raw)) return gradients.Clear(s);
    std::optional<HeadTargets> targets;
    if (rows > 0) targets.emplace(s, a);
    Tensor upstream = AsColumn(s, *a.grad_loss, kF32);
    if (targets && a.reduction == TREADLE_REDUCTION_MEAN) {
      const Tensor divisor = Apply(s, aclnn::kClamp, CountKeptRows(s, *targets),
                                   1.0F, std::numeric_limits<float>::max());
      upstream = Apply(s, aclnn::kDiv, upstream, divisor);
    }
    if (targets && !has_raw) {
      const Tensor weights = s.Temporary({rows, 1}, kF32);
      s.Copy(weights, upstream);
      return PassOverChunks(s, a, *targets, nullptr, gradients, weights);
    }
    ScaleRawGradient(s, a.raw_grad_hidden, upstream, a.grad_hidden);
    ScaleRawGradient(s, a.raw_grad_weight, upstream, a.grad_weight);
    ScaleRawGradient(s, a.raw_grad_bias, upstream, a.grad_bias);
  }
};

const Registration<CrossEntropy, OpList<LinearCrossEntropyArgs,
                                        LinearCrossEntropyBackwardArgs>>
    kCrossEntropy;

}  // namespace
}  // namespace treadle::ascend
