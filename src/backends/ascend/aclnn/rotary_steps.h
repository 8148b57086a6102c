// What the vendor's rotations share. Tensors here are [batch, tokens, heads,
// channels].
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_ROTARY_STEPS_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_ROTARY_STEPS_H_

#include <cstdint>

#include "backends/ascend/aclnn/arithmetic.h"
#include "backends/ascend/aclnn/sequence.h"
#include "ops/rotary.h"

namespace treadle::ascend {

inline bool IsEmpty(const RotaryProblem& p) {
  return p.batch * p.tokens * (p.query.heads + p.key.heads) * p.head_size == 0;
}

// A side's input or output.
Tensor HeadsView(const RotaryProblem& p, const RotarySide& side,
                 const Heads& heads);

// The first (0) or the second (1) channel of each rotated pair.
Tensor PairMembers(const RotaryProblem& p, const Tensor& heads, int member);

// One entry for each token, clamped to a table that has rows.
ClampedIndices ClampPositions(Sequence& s, const RotaryProblem& p);

// One head of one value for each pair, in the dtypes of the tables. They allow
// for `inverse`, and are NaN for a position outside the table.
struct Angles {
  Tensor cos, sin;
};
Angles AnglesOf(Sequence& s, const RotaryProblem& p);

// The same, dense and with a value for each rotated channel.
Angles ChannelAnglesOf(Sequence& s, const RotaryProblem& p, DataType dtype);

// The dtype of the heads and of the tables if they all agree, else f32.
DataType SharedType(const RotaryProblem& p);

// The rotary operators that have no norm.
using PlainRotaryOps = OpList<RotaryEmbeddingArgs, RotaryEmbeddingBackwardArgs,
                              ApplyRotaryArgs, ApplyRotaryBackwardArgs>;

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_ROTARY_STEPS_H_
