// attention and its gradient, by CANN's FlashAttentionScore. CANN gets only the
// tokens that take part, since it rules out a query that sees no key.
#include "ops/attention.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "backends/ascend/aclnn/arithmetic.h"
#include "backends/ascend/aclnn/attention_steps.h"
#include "backends/ascend/aclnn/provider.h"

namespace treadle::ascend {
namespace {

constexpr float kLseOfNothing = -std::numeric_limits<float>::infinity();

// The tokens of one call of CANN: the same ones in each row of a batch, or
// packed sequences with no gap between them.
struct FlashPart {
  Span queries, keys;
  std::vector<int64_t> query_ends, key_ends;
};

// Each row of a batch hides the keys outside its span. The spans are on the
// device, so CANN gets a whole mask. It rules out a query that sees no key, so
// such a query becomes zeros that see every key.
class KeyPadding {
 public:
  KeyPadding(Sequence& s, const treadle_tensor& key_spans,
             const AttentionSequence& sequence, const Scoring& scoring) {
    const int64_t batch = key_spans.shape[0];
    const int64_t queries = sequence.queries.size();
    const int64_t keys = sequence.keys.size();
    const auto plus = [&](const Tensor& x, int64_t term) {
      return Shifted(s, x, static_cast<float>(term));
    };
    const auto bound = [&](int64_t column) {
      const Tensor given = s.Input(Tensor(key_spans).Slice(1, column, 1), kF32);
      return Apply(s, aclnn::kClamp, Reshape(given, {batch, 1, 1}),
                   static_cast<float>(sequence.keys.begin),
                   static_cast<float>(sequence.keys.end));
    };
    const Tensor first = bound(0);
    const Tensor last = plus(bound(1), -1);
    const Tensor key = Reshape(
        plus(Counting(s, keys, kF32), sequence.keys.begin), {1, 1, keys});
    const Tensor padded = Outside(s, key, first, last);

    // The keys that each query would see without padding.
    const Tensor position =
        Reshape(plus(Counting(s, queries, kF32),
                     sequence.queries.begin + sequence.diagonal),
                {1, queries, 1});
    const int64_t any = queries + keys;
    const Tensor earliest =
        plus(position,
             scoring.window > 0 ? 1 - std::min(scoring.window, any) : -any);
    const Tensor latest = plus(position, scoring.causal ? 0 : any);

    const Tensor start = s.Temporary({batch, queries, 1}, kF32);
    s.Call(aclnn::kMaximum, first, earliest, start);
    const Tensor keyless =
        Apply(s, aclnn::kLogicalOr, Compare(s, aclnn::kGtTensor, start, last),
              Compare(s, aclnn::kGtTensor, start, latest));
    const Tensor hidden = s.Temporary({batch, queries, keys}, kMask);
    {
      const Sequence::Scope scope(s);
      s.Call(aclnn::kLogicalOr, padded, Outside(s, key, earliest, latest),
             hidden);
    }
    s.Call(aclnn::kInplaceMaskedFillScalar, hidden, keyless, int64_t{0});

    visibility = {SparseMode::kWholeMask,
                  Reshape(hidden, {batch, 1, queries, keys})};
    padded_keys = Reshape(padded, {batch, keys, 1, 1});
    keyless_queries = Reshape(keyless, {batch, queries, 1, 1});
  }

  Visibility visibility;
  Tensor padded_keys, keyless_queries;  // Masks that broadcast over the heads.
};

// The mask may be null.
void FillWhere(Sequence& s, const Tensor& dense, const Tensor* mask,
               float value) {
  if (mask == nullptr) return;
  s.Call(aclnn::kInplaceMaskedFillScalar, dense, *mask, value);
}

// What the forward and the backward share.
class FlashPlan {
 public:
  template <typename Args>
  FlashPlan(Sequence& s, const Args& a, DataType dtype)
      : s_(s),
        problem_(LowerAttention(a)),
        dtype_(dtype),
        query_(*a.query),
        key_(*a.key),
        value_(*a.value) {
    AttentionProblem& p = problem_;
    RequireFlashLimits(s, p.scoring, p.heads, p.key_width, p.value_width);
    RequireHostCopy(s, "query_starts", a.query_starts, a.host_query_starts);
    RequireHostCopy(s, "key_starts", a.key_starts, a.host_key_starts);
    // The forward refuses these too, so that training does not fail halfway.
    if (p.packed() && p.key_width > 512) {
      s.Refuse("CANN's packed gradient takes head sizes up to 512");
    }
    if (a.key_spans != nullptr) RequireFewTokens(s, p.key_tokens);
    if (!s.ok()) return;
    p.query_starts = VectorOf(a.host_query_starts);
    p.key_starts = VectorOf(a.key_starts != nullptr ? a.host_key_starts
                                                    : a.host_query_starts);
    p.key_spans = {};
    const std::vector<AttentionSequence> sequences = FindParts();
    if (a.key_spans != nullptr && !sequences.empty()) {
      padding_.emplace(s, *a.key_spans, sequences[0], p.scoring);
    }
    visibility_ =
        padding_ ? padding_->visibility : VisibilityOf(s, p.scoring, sequences);
  }

  const std::vector<FlashPart>& parts() const { return parts_; }

  // Both are null without key_spans.
  const Tensor* keyless_queries() const {
    return padding_ ? &padding_->keyless_queries : nullptr;
  }

  const Tensor* padded_keys() const {
    return padding_ ? &padding_->padded_keys : nullptr;
  }

  // A part of a tensor with a row for each query, as CANN takes it.
  Tensor QueryInput(const treadle_tensor& whole, const FlashPart& part,
                    DataType dtype, float where_keyless = 0) const {
    return Input(TokensOf(whole, part.queries), dtype, keyless_queries(),
                 where_keyless);
  }

  FlashOperands OperandsOf(const FlashPart& part, const Tensor& out) const {
    // A padded key may hold NaN, which a weight of 0 would not remove.
    FlashOperands f;
    f.query = QueryInput(query_, part, dtype_);
    f.key = Input(TokensOf(key_, part.keys), dtype_, padded_keys(), 0);
    f.value = Input(TokensOf(value_, part.keys), dtype_, padded_keys(), 0);
    if (f.packed()) {
      f.query_ends = part.query_ends;
      f.key_ends = part.key_ends;
    }
    f.scale = problem_.scoring.scale;
    f.visibility = visibility_;
    f.out = out;
    return f;
  }

  // Calls visit(view) for the tokens of `whole` that are in no part.
  template <typename Visit>
  void ForEachGap(const treadle_tensor& whole, Span FlashPart::* side,
                  Visit visit) const {
    int64_t done = 0;
    for (const FlashPart& part : parts_) {
      visit(TokensOf(whole, {done, (part.*side).begin}));
      done = (part.*side).end;
    }
    visit(TokensOf(whole, {done, Extent(whole, -3)}));
  }

  void ZeroGaps(const treadle_tensor& whole, Span FlashPart::* side) const {
    ForEachGap(whole, side, [&](const Tensor& gap) { FillView(s_, gap, 0); });
  }

 private:
  // Returns the sequences in them.
  std::vector<AttentionSequence> FindParts() {
    constexpr int64_t kMostSequences = 2000;
    const AttentionProblem& p = problem_;
    const int64_t count =
        p.packed() ? p.sequences : std::min<int64_t>(p.sequences, 1);
    std::vector<AttentionSequence> sequences;
    for (int64_t index = 0; index < count; ++index) {
      const AttentionSequence next =
          WithoutIdleTokens(p.SequenceAt(index), p.scoring);
      if (next.queries.size() == 0) continue;
      sequences.push_back(next);
      if (parts_.empty() || parts_.back().queries.end != next.queries.begin ||
          parts_.back().keys.end != next.keys.begin ||
          std::ssize(parts_.back().query_ends) == kMostSequences) {
        parts_.push_back({next.queries, next.keys, {}, {}});
      }
      FlashPart& part = parts_.back();
      part.queries.end = next.queries.end;
      part.keys.end = next.keys.end;
      part.query_ends.push_back(part.queries.size());
      part.key_ends.push_back(part.keys.size());
    }
    return sequences;
  }

  Tensor Input(const Tensor& view, DataType dtype, const Tensor* replaced,
               float replacement) const {
    if (replaced == nullptr) return s_.Input(view, dtype);
    const Tensor clone = s_.Clone(view, dtype);
    FillWhere(s_, clone, replaced, replacement);
    return clone;
  }

  Sequence& s_;
  AttentionProblem problem_;
  DataType dtype_;
  Tensor query_, key_, value_;
  std::vector<FlashPart> parts_;
  std::optional<KeyPadding> padding_;
  Visibility visibility_;
};

// The lse of a query that sees no key, which broadcasts over [..., heads, 1].
Tensor LseWithoutKeys(Sequence& s, const treadle_tensor* sinks) {
  if (sinks != nullptr) return s.Input(WithUnitAxis(*sinks, 1), kF32);
  return Full(s, {1}, kF32, kLseOfNothing);
}

// total -= exp(sink - lse) * (grad_out . out), summed over the queries.
void AddGradientOfSinks(Sequence& s, const treadle_tensor& sinks,
                        const Tensor& grad_out, const Tensor& out,
                        const Tensor& lse, const Tensor& total) {
  const Tensor products = Times(s, s.Input(grad_out, kF32), s.Input(out, kF32));
  const Tensor dots = SumAlong(s, products, out.rank - 1);
  const Tensor weights =
      Apply(s, aclnn::kExp,
            Plus(s, Scaled(s, lse, -1), s.Input(WithUnitAxis(sinks, 1), kF32)));
  const int64_t heads = total.shape[0];
  const Tensor sum = SumAlong(
      s, Reshape(Times(s, weights, dots), {ElementCount(lse) / heads, heads}),
      0);
  s.Call(aclnn::kInplaceAdd, total, Reshape(sum, {heads}), -1.0F);
}

struct FlashAttention : AclnnProvider<FlashAttention> {
  static void Describe(Sequence& s, const AttentionArgs& a) {
    const DataType dtype = SharedType({a.query, a.key, a.value, a.out});
    const FlashPlan plan(s, a, dtype);
    if (!s.ok()) return;
    std::optional<Tensor> all_lse;
    if (a.lse != nullptr) all_lse = WithUnitAxis(*a.lse, a.lse->rank);
    for (const FlashPart& part : plan.parts()) {
      const Sequence::Scope scope(s);
      const Destination out(s, TokensOf(*a.out, part.queries), dtype);
      std::optional<Tensor> lse;
      if (all_lse || a.sinks != nullptr) {
        lse = s.TemporaryLike(out.dense.Slice(a.out->rank - 1, 0, 1), kF32);
      }
      Attend(s, plan.OperandsOf(part, out.dense), lse);
      if (lse && a.sinks != nullptr) AddSinks(s, *a.sinks, out.dense, *lse);
      const Tensor* keyless = plan.keyless_queries();
      FillWhere(s, out.dense, keyless, 0);
      out.Store(s);
      if (!lse || !all_lse) continue;
      Tensor result = *lse;
      if (keyless != nullptr) {
        result = s.TemporaryLike(*lse, kF32);
        s.Call(aclnn::kSWhere, *keyless, LseWithoutKeys(s, a.sinks), *lse,
               result);
      }
      s.Copy(TokensOf(*all_lse, part.queries), result);
    }
    plan.ZeroGaps(*a.out, &FlashPart::queries);
    if (!all_lse) return;
    plan.ForEachGap(*all_lse, &FlashPart::queries, [&](const Tensor& gap) {
      const Sequence::Scope scope(s);
      if (ElementCount(gap) > 0) s.Copy(gap, LseWithoutKeys(s, a.sinks));
    });
    if (a.sinks == nullptr || a.query_starts == nullptr) return;
    // A token in no sequence has no sink either.
    const auto start = [&](int64_t i) {
      return HostValue(*a.host_query_starts, i);
    };
    for (const Span margin :
         {Span{0, start(0)},
          Span{start(a.query_starts->shape[0] - 1), a.query->shape[0]}}) {
      FillView(s, TokensOf(*all_lse, margin), kLseOfNothing);
    }
  }

  static void Describe(Sequence& s, const AttentionBackwardArgs& a) {
    // With so large an lse, a query gives every key and sink a weight of 0.
    constexpr float kVastLse = 1e30F;
    const DataType dtype =
        SharedType({a.query, a.key, a.value, a.out, a.grad_out, a.grad_query,
                    a.grad_key, a.grad_value});
    const FlashPlan plan(s, a, dtype);
    if (!s.ok()) return;
    std::optional<Tensor> grad_sinks;
    if (a.grad_sinks != nullptr) {
      grad_sinks = s.Output(*a.grad_sinks, kF32);
      s.Fill(*grad_sinks, 0.0F);
    }
    for (const FlashPart& part : plan.parts()) {
      const Sequence::Scope scope(s);
      const Tensor grad_out = plan.QueryInput(*a.grad_out, part, dtype);
      const Tensor out = plan.QueryInput(*a.out, part, dtype);
      const Tensor lse = plan.QueryInput(WithUnitAxis(*a.lse, a.lse->rank),
                                         part, kF32, kVastLse);
      const Destination query(s, TokensOf(*a.grad_query, part.queries), dtype);
      const Destination key(s, TokensOf(*a.grad_key, part.keys), dtype);
      const Destination value(s, TokensOf(*a.grad_value, part.keys), dtype);
      AttendBackward(s, plan.OperandsOf(part, out), lse,
                     {grad_out, query.dense, key.dense, value.dense});
      // These stay zeros even if their row has a NaN.
      FillWhere(s, query.dense, plan.keyless_queries(), 0);
      FillWhere(s, key.dense, plan.padded_keys(), 0);
      FillWhere(s, value.dense, plan.padded_keys(), 0);
      for (const Destination& each : {query, key, value}) each.Store(s);
      if (grad_sinks) {
        AddGradientOfSinks(s, *a.sinks, grad_out, out, lse, *grad_sinks);
      }
    }
    plan.ZeroGaps(*a.grad_query, &FlashPart::queries);
    plan.ZeroGaps(*a.grad_key, &FlashPart::keys);
    plan.ZeroGaps(*a.grad_value, &FlashPart::keys);
  }
};

const Registration<FlashAttention, OpList<AttentionArgs, AttentionBackwardArgs>>
    kFlashAttention;

}  // namespace
}  // namespace treadle::ascend
