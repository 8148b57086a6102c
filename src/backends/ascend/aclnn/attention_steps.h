// The steps that the providers of attention share.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_ATTENTION_STEPS_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_ATTENTION_STEPS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "backends/ascend/aclnn/attention_calls.h"
#include "backends/ascend/aclnn/sequence.h"
#include "ops/heads.h"

namespace treadle::ascend {

// The most queries, and the most keys, in one call of CANN's attention.
inline constexpr int64_t kMostAttentionTokens = int64_t{1} << 20;

void RequireFewTokens(Sequence& s, int64_t tokens);

// Refuses a call that has the member `name` without its copy on the host.
void RequireHostCopy(Sequence& s, const char* name,
                     const treadle_tensor* member, const treadle_tensor* copy);

inline int64_t HostValue(const treadle_tensor& host_copy, int64_t index) {
  return static_cast<const int32_t*>(
      host_copy.data)[OffsetOf(host_copy, index)];
}

// Refuses what CANN's attention for training does not take.
void RequireFlashLimits(Sequence& s, const Scoring& scoring, int64_t heads,
                        int64_t key_width, int64_t value_width);

// Those of a sequence's queries that see a key, and the keys that they see.
// Either both spans are empty or neither is.
AttentionSequence WithoutIdleTokens(const AttentionSequence& sequence,
                                    const Scoring& scoring);

// Those tokens of [..., tokens, heads, columns].
Tensor TokensOf(const treadle_tensor& heads, Span tokens);

// The same memory with an axis of one entry before `axis`.
Tensor WithUnitAxis(const treadle_tensor& tensor, int axis);

// Sequence::Fill for a view of any layout.
void FillView(Sequence& s, const treadle_tensor& view, float value);

// A mask of x < first or x > last, with the shape to which the three broadcast.
// They are dense and of one rank, and the bounds have one shape.
Tensor Outside(Sequence& s, const Tensor& x, const Tensor& first,
               const Tensor& last);

// For sequences that have no idle query. Its mask is a temporary.
Visibility VisibilityOf(Sequence& s, const Scoring& scoring,
                        const std::vector<AttentionSequence>& sequences);

// Runs the forward, which writes `f.out`. If `lse` is given, it gets the
// logarithms of the denominators: dense f32, shaped as `f.out` with one column.
void Attend(Sequence& s, FlashOperands f, const std::optional<Tensor>& lse);

// Runs the backward, from `f.out` and such an `lse`.
void AttendBackward(Sequence& s, FlashOperands f, const Tensor& lse,
                    const FlashGradients& grad);

// Adds exp(sink) to each denominator, which changes both dense tensors.
void AddSinks(Sequence& s, const treadle_tensor& sinks, const Tensor& out,
              const Tensor& lse);

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_ATTENTION_STEPS_H_
