// The rotations, as qk_norm_rotary also needs them.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_ROTARY_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_ROTARY_H_

#include "backends/ascend/aclnn/rotary_steps.h"

namespace treadle::ascend {

// Adds the steps that rotate both sides. It ignores `p.normalize`.
void RotateHeads(Sequence& s, const RotaryProblem& p);

// The two channels of each pair after its rotation, as f32 temporaries.
struct RotatedPairs {
  Tensor first, second;
};

// `angles` are dense and f32, and `heads` is not empty.
RotatedPairs RotatePairsOf(Sequence& s, const RotaryProblem& p,
                           const Angles& angles, const Tensor& heads);

// AnglesOf, dense and in f32.
Angles WideAnglesOf(Sequence& s, const RotaryProblem& p);

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_ROTARY_H_
