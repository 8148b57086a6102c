// route and its gradient, in f32. CANN's MoeGatingTopK operators rank by
// rounded scores and promise nothing of equals or NaN, so a stable sort ranks.
#include <cstdint>
#include <limits>

#include "backends/ascend/aclnn/arithmetic.h"
#include "backends/ascend/aclnn/provider.h"
#include "backends/ascend/aclnn/sort.h"
#include "ops/experts.h"

namespace treadle::ascend {
namespace {

Tensor FirstColumns(Sequence& s, const Tensor& x, int64_t count) {
  return s.Input(x.Slice(x.rank - 1, 0, count), TypeOf(x));
}

// With infinity for NaN, and 0 for -0.
Tensor SortKeys(Sequence& s, const Tensor& x) {
  const Tensor keys = Shifted(s, x, 0);
  s.Call(aclnn::kInplaceMaskedFillScalar, keys,
         Compare(s, aclnn::kNeTensor, x, x),
         std::numeric_limits<float>::infinity());
  return keys;
}

Tensor BestColumns(Sequence& s, const Tensor& keys, int64_t count) {
  return FirstColumns(s, SortRows(s, keys, Order::kDescending).columns, count);
}

Tensor ExpertScores(Sequence& s, const RouteProblem& p, const Tensor& logits) {
  return p.is_sigmoid ? Apply(s, aclnn::kSigmoid, logits)
                      : Apply(s, aclnn::kSoftmax, logits, -1);
}

// The scores of the chosen experts, before the scale.
Tensor ChosenScores(Sequence& s, const RouteProblem& p, const Tensor& logits,
                    const Tensor& ids) {
  if (!p.renormalizes) return SelectInRows(s, ExpertScores(s, p, logits), ids);
  const Tensor scores = ExpertScores(s, p, SelectInRows(s, logits, ids));
  if (!p.is_sigmoid) return scores;
  return Apply(
      s, aclnn::kDiv, scores,
      Shifted(s, SumAlong(s, scores, 1), RouteProblem::kLeastSigmoidSum));
}

Tensor BestOfBestGroups(Sequence& s, const RouteProblem& p,
                        const Tensor& keys) {
  const int64_t size = p.experts / p.groups;
  const Tensor grouped = Reshape(keys, {p.tokens, p.groups, size});
  Tensor group_keys =
      FirstColumns(s, SortRows(s, grouped, Order::kDescending).values,
                   p.bias && size > 1 ? 2 : 1);
  if (group_keys.shape[2] > 1) {
    group_keys = SortKeys(s, SumAlong(s, group_keys, 2));
  }
  const Tensor best =
      BestColumns(s, Reshape(group_keys, {p.tokens, p.groups}), p.top_groups);
  // In the order of their ids, which decides among equal experts.
  const Tensor groups =
      s.Clone(SortRows(s, s.Clone(best, kF32), Order::kAscending).values,
              DataType::kInt64);
  const Tensor candidate_keys = Reshape(SelectInRows(s, grouped, groups),
                                        {p.tokens, p.top_groups * size});
  const Tensor members =
      Reshape(Counting(s, p.experts, DataType::kInt64), {p.groups, size});
  return SelectInRows(
      s, ReshapeLike(SelectRows(s, members, groups), candidate_keys),
      BestColumns(s, candidate_keys, p.top_k));
}

// Adds each term to its id's column, and makes a row NaN if one of its ids was
// out of range. CANN's ScatterAdd would not repeat its bits.
Tensor SpreadOverExperts(Sequence& s, const RouteProblem& p,
                         const Tensor& terms, const ClampedIndices& ids) {
  const auto by_choice = [&](const Tensor& x) {
    return Reshape(x, {p.tokens, p.top_k, 1});
  };
  const Tensor spread = s.Temporary({p.tokens, p.top_k, p.experts}, kF32);
  const Tensor is_other = s.TemporaryLike(spread, kMask);
  s.Copy(spread, by_choice(terms));
  s.Call(aclnn::kNeTensor, by_choice(ids.inside),
         Counting(s, p.experts, DataType::kInt64), is_other);
  s.Call(aclnn::kInplaceMaskedFillScalar, spread, is_other, 0.0F);
  s.Call(aclnn::kInplaceMaskedFillScalar, spread, by_choice(ids.outside),
         std::numeric_limits<float>::quiet_NaN());
  return Reshape(SumAlong(s, spread, 1), {p.tokens, p.experts});
}

struct Routing : AclnnProvider<Routing> {
  static void Describe(Sequence& s, const RouteArgs& a) {
    const RouteProblem p = Lower(a);
    if (p.tokens == 0) return;
    const Tensor logits = s.Input(*a.logits, kF32);
    const Tensor keys = SortKeys(
        s, p.bias ? Plus(s, ExpertScores(s, p, logits), s.Input(*a.bias, kF32))
                  : logits);
    const Tensor ids = p.top_groups < p.groups ? BestOfBestGroups(s, p, keys)
                                               : BestColumns(s, keys, p.top_k);
    s.Deliver(*a.weights, Scaled(s, ChosenScores(s, p, logits, ids), p.scale));
    s.Deliver(*a.ids, ids);
  }

  static void Describe(Sequence& s, const RouteBackwardArgs& a) {
    const RouteProblem p = Lower(a);
    if (p.tokens == 0) return;
    const Tensor logits = s.Input(*a.logits, kF32);
    const ClampedIndices clamped = ClampIndices(s, *a.ids, p.experts);
    const Tensor ids = ReshapeLike(clamped.inside, *a.ids);
    const Tensor upstream = s.Input(*a.grad_weights, kF32);
    const Tensor scores = ChosenScores(s, p, logits, ids);
    Tensor terms = Times(s, scores, upstream);
    // Each score that is part of a divisor has a term with this mean.
    const Tensor mean = SumAlong(s, terms, 1);
    if (p.renormalizes) terms = Times(s, scores, Plus(s, upstream, mean, -1));
    if (p.is_sigmoid) {
      const Tensor negated = Scaled(s, SelectInRows(s, logits, ids), -1);
      terms = Times(s, terms, Apply(s, aclnn::kSigmoid, negated));
    }
    Tensor gradient = SpreadOverExperts(s, p, terms, clamped);
    if (!p.renormalizes && !p.is_sigmoid) {
      gradient =
          Plus(s, gradient, Times(s, ExpertScores(s, p, logits), mean), -1);
    }
    s.Deliver(*a.grad_logits, Scaled(s, gradient, p.scale));
  }
};

const Registration<Routing, RouteOps> kRouting;

}  // namespace
}  // namespace treadle::ascend
