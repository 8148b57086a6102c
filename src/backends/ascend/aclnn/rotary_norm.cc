// qk_norm_rotary and its gradient as steps: rms_norm over each head, for which
// the policy chooses, and the rotation.
#include "backends/ascend/aclnn/provider.h"
#include "backends/ascend/aclnn/rotary.h"
#include "ops/norm.h"
#include "ops/rotary.h"

namespace treadle::ascend {
namespace {

// Makes the side's input its normalised heads, rounded to the output's dtype.
void NormalizeHeads(Sequence& s, const QkNormRotaryArgs& a,
                    const RotaryProblem& p, const treadle_tensor* weight,
                    RotarySide* side) {
  const Tensor x = HeadsView(p, *side, side->in);
  const Tensor normalized = s.TemporaryLike(x, side->out.dtype);
  s.Run(RmsNormArgs{.x = &x,
                    .weight = weight,
                    .out = &normalized,
                    .eps = a.eps,
                    .weight_offset = a.weight_offset,
                    .round_before_weight = a.round_before_weight});
  side->in = HeadsOf(&normalized);
}

// The gradient of one side's normalised heads, in f32.
Tensor RotateBack(Sequence& s, const RotaryProblem& p, const RotarySide& side) {
  const Tensor gradient = s.Clone(HeadsView(p, side, side.in), kF32);
  if (ElementCount(gradient) == 0) return gradient;
  const Sequence::Scope scope(s);
  const RotatedPairs pairs = RotatePairsOf(s, p, WideAnglesOf(s, p), gradient);
  s.Copy(PairMembers(p, gradient, 0), pairs.first);
  s.Copy(PairMembers(p, gradient, 1), pairs.second);
  return gradient;
}

// The forward call keeps no rstd, so the norm runs again.
Tensor RstdOfHeads(Sequence& s, const Tensor& x, double eps) {
  const Tensor rstd =
      s.Temporary({x.shape[0], x.shape[1], x.shape[2], 1}, kF32);
  const Sequence::Scope scope(s);
  const Tensor unused = s.TemporaryLike(x, TypeOf(x));
  s.Run(RmsNormArgs{.x = &x, .out = &unused, .rstd_out = &rstd, .eps = eps});
  return rstd;
}

struct QkNormRotarySteps : AclnnProvider<QkNormRotarySteps> {
  static void Describe(Sequence& s, const QkNormRotaryArgs& a) {
    RotaryProblem p = Lower(a);
    NormalizeHeads(s, a, p, a.q_weight, &p.query);
    NormalizeHeads(s, a, p, a.k_weight, &p.key);
    RotateHeads(s, p);
  }

  // A side's outputs may replace only its own inputs, so one side can be
  // finished before the other is read.
  static void Describe(Sequence& s, const QkNormRotaryBackwardArgs& a) {
    const QkNormRotaryBackwardProblem problem = Lower(a);
    const RotaryProblem& p = problem.rotation;
    const auto differentiate = [&](const RotarySide& side, const Heads& input,
                                   const treadle_tensor* weight,
                                   const treadle_tensor* grad_weight) {
      const Sequence::Scope scope(s);
      const Tensor x = HeadsView(p, side, input);
      const Tensor grad_x = HeadsView(p, side, side.out);
      const Tensor grad_out = RotateBack(s, p, side);
      const Tensor rstd = RstdOfHeads(s, x, a.eps);
      s.Run(RmsNormBackwardArgs{.grad_out = &grad_out,
                                .x = &x,
                                .weight = weight,
                                .rstd = &rstd,
                                .grad_x = &grad_x,
                                .grad_weight = grad_weight,
                                .weight_offset = a.weight_offset});
    };
    differentiate(p.query, problem.query, a.q_weight, a.grad_q_weight);
    differentiate(p.key, problem.key, a.k_weight, a.grad_k_weight);
  }
};

const Registration<QkNormRotarySteps,
                   OpList<QkNormRotaryArgs, QkNormRotaryBackwardArgs>>
    kQkNormRotarySteps;

}  // namespace
}  // namespace treadle::ascend
