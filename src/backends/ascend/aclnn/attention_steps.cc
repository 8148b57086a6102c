#include "backends/ascend/aclnn/attention_steps.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backends/ascend/aclnn/arithmetic.h"

namespace treadle::ascend {
namespace {

constexpr int64_t kStatisticCopies = 8;

Tensor SoftmaxStatistic(Sequence& s, const FlashOperands& f) {
  const int64_t* shape = f.query.shape;
  return f.packed()
             ? s.Temporary({shape[0], f.heads(), kStatisticCopies}, kF32)
             : s.Temporary({shape[0], f.heads(), shape[1], kStatisticCopies},
                           kF32);
}

// `by_token` has one column, and `by_head` is in the order of CANN's
// statistics. Calls visit(part of the first, part of the second), both as
// [sequences, heads, tokens, columns], for each run of sequences that have as
// many queries.
template <typename Visit>
void ForEachRunOfStatistics(const FlashOperands& f, const Tensor& by_token,
                            const Tensor& by_head, Visit visit) {
  const int64_t heads = f.heads();
  int64_t first = 0;
  const auto visit_next = [&](int64_t count, int64_t length) {
    const auto part_of = [&](const Tensor& all) {
      return AsRows(all).Slice(0, first * heads, count * length * heads);
    };
    visit(
        Reshape(part_of(by_token), {count, length, heads, 1}).Transpose(1, 2),
        Reshape(part_of(by_head), {count, heads, length, Extent(by_head, -1)}));
    first += count * length;
  };
  if (!f.packed()) return visit_next(f.query.shape[0], f.query.shape[1]);
  const std::vector<int64_t>& ends = f.query_ends;
  for (int64_t i = 0, count = 0; i < std::ssize(ends); i += count) {
    const int64_t length = ends[i] - first;
    count = 1;
    while (i + count < std::ssize(ends) &&
           ends[i + count] - ends[i + count - 1] == length) {
      ++count;
    }
    visit_next(count, length);
  }
}

// Of a whole batch.
int64_t MostTokensOf(const FlashOperands& f) {
  return std::max(Extent(f.query, -3), Extent(f.key, -3)) *
         (f.packed() ? 1 : f.query.shape[0]);
}

}  // namespace

void RequireFewTokens(Sequence& s, int64_t tokens) {
  if (tokens > kMostAttentionTokens) {
    s.Refuse("CANN's attention takes at most 1048576 tokens");
  }
}

void RequireHostCopy(Sequence& s, const char* name,
                     const treadle_tensor* member, const treadle_tensor* copy) {
  if (member == nullptr || copy != nullptr) return;
  s.Refuse(std::string("CANN takes lengths on the host: pass a copy of ") +
           name + " on the CPU as host_" + name);
}

void RequireFlashLimits(Sequence& s, const Scoring& scoring, int64_t heads,
                        int64_t key_width, int64_t value_width) {
  if (scoring.softcap != 0) s.Refuse("CANN's attention has no softcap");
  if (heads > 256) s.Refuse("CANN's attention takes at most 256 heads");
  if (key_width > 768) s.Refuse("CANN's attention takes head sizes up to 768");
  if (value_width == 0 || value_width > key_width) {
    s.Refuse("CANN's attention takes values from 1 column to the keys' size");
  }
}

AttentionSequence WithoutIdleTokens(const AttentionSequence& sequence,
                                    const Scoring& scoring) {
  const Span keys = sequence.KeysOf(sequence.queries, scoring);
  if (sequence.queries.size() == 0 || keys.size() == 0) return {};
  return {sequence.QueriesOf(keys, scoring), keys, sequence.diagonal};
}

Tensor TokensOf(const treadle_tensor& heads, Span tokens) {
  return Tensor(heads).Slice(heads.rank - 3, tokens.begin, tokens.size());
}

Tensor WithUnitAxis(const treadle_tensor& tensor, int axis) {
  Tensor view(tensor);
  for (int later = view.rank++; later > axis; --later) {
    view.shape[later] = view.shape[later - 1];
    view.strides[later] = view.strides[later - 1];
  }
  view.shape[axis] = view.strides[axis] = 1;
  return view;
}

void FillView(Sequence& s, const treadle_tensor& view, float value) {
  if (ElementCount(view) == 0) return;
  if (IsReady(view, TypeOf(view))) return s.Fill(view, value);
  const Sequence::Scope scope(s);
  const Tensor element = s.Temporary({1}, TypeOf(view));
  s.Fill(element, value);
  s.Copy(view, element);
}

Tensor Outside(Sequence& s, const Tensor& x, const Tensor& first,
               const Tensor& last) {
  Tensor like = x;
  for (int axis = 0; axis < x.rank; ++axis) {
    like.shape[axis] = std::max(x.shape[axis], first.shape[axis]);
  }
  const Tensor outside = s.TemporaryLike(like, kMask);
  s.Call(aclnn::kGtTensor, first, x, outside);
  const Sequence::Scope scope(s);
  const Tensor above = s.TemporaryLike(like, kMask);
  s.Call(aclnn::kGtTensor, x, last, above);
  s.Call(aclnn::kInplaceMaskedFillScalar, outside, above, int64_t{1});
  return outside;
}

Visibility VisibilityOf(Sequence& s, const Scoring& scoring,
                        const std::vector<AttentionSequence>& sequences) {
  bool has_several_queries = false;
  bool exceeds_window = false;
  for (const AttentionSequence& sequence : sequences) {
    has_several_queries |= sequence.queries.size() > 1;
    exceeds_window |=
        scoring.window > 0 && sequence.keys.size() > scoring.window;
  }
  if (!scoring.causal || !(has_several_queries || exceeds_window)) return {};
  // For any lengths, CANN cuts its tiles' masks out of a triangle of this size.
  constexpr int64_t kSide = 2048;
  const Tensor triangle = s.Temporary({kSide, kSide}, kMask);
  s.Fill(triangle, int64_t{1});
  s.Call(aclnn::kInplaceTriu, triangle, 1);
  if (!exceeds_window) return {SparseMode::kCausal, triangle};
  return {SparseMode::kBand, triangle, scoring.window - 1, 0};
}

void Attend(Sequence& s, FlashOperands f, const std::optional<Tensor>& lse) {
  const Sequence::Scope scope(s);
  RequireFewTokens(s, MostTokensOf(f));
  f.softmax_max = SoftmaxStatistic(s, f);
  f.softmax_sum = SoftmaxStatistic(s, f);
  RunFlashAttention(s, f);
  if (!lse) return;
  const auto once = [&](const Tensor& statistic) {
    return s.Clone(AsRows(statistic).Slice(1, 0, 1), kF32);
  };
  const Tensor log_sum = Apply(s, aclnn::kLog, once(f.softmax_sum));
  ForEachRunOfStatistics(f, *lse, Plus(s, once(f.softmax_max), log_sum),
                         [&](const Tensor& by_token, const Tensor& by_head) {
                           s.Copy(by_token, by_head);
                         });
}

// CANN forms a weight as exp(score - max) / sum, which is the same with lse for
// the maximum and 1 for the sum. So it need not know of sinks.
void AttendBackward(Sequence& s, FlashOperands f, const Tensor& lse,
                    const FlashGradients& grad) {
  const Sequence::Scope scope(s);
  RequireFewTokens(s, MostTokensOf(f));
  f.softmax_max = SoftmaxStatistic(s, f);
  f.softmax_sum = SoftmaxStatistic(s, f);
  ForEachRunOfStatistics(f, lse, f.softmax_max,
                         [&](const Tensor& by_token, const Tensor& by_head) {
                           s.Copy(by_head, by_token);
                         });
  s.Fill(f.softmax_sum, 1.0F);
  RunFlashAttentionGrad(s, f, grad);
}

// CANN takes sinks only in some of its versions and dtypes.
void AddSinks(Sequence& s, const treadle_tensor& sinks, const Tensor& out,
              const Tensor& lse) {
  const Sequence::Scope scope(s);
  const Tensor sink = s.Input(WithUnitAxis(sinks, 1), kF32);
  const Tensor largest = Apply(s, aclnn::kMaximum, lse, sink);
  const Tensor below = Scaled(s, largest, -1);
  const Tensor of_keys = Apply(s, aclnn::kExp, Plus(s, below, lse));
  const Tensor total =
      Plus(s, of_keys, Apply(s, aclnn::kExp, Plus(s, below, sink)));
  s.Copy(out,
         Times(s, s.Input(out, kF32), Apply(s, aclnn::kDiv, of_keys, total)));
  s.Call(aclnn::kAdd, largest, Apply(s, aclnn::kLog, total), 1.0F, lse);
}

}  // namespace treadle::ascend
