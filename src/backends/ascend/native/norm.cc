// The native providers of the norms and their gradients.
#include "ops/norm.h"

#include "backends/ascend/native/weight_gradient.h"
#include "ops/gated_norm.h"

namespace treadle::ascend::native {
namespace {

// The parts that all of them share.
template <typename Args, typename Problem>
Args Describe(const Problem& p) {
  Args args{};
  args.axes = OuterAxesOf(p.rows);
  args.x = MatrixOf(p.rows, p.x);
  args.weight = StripOf(p.weight);
  args.settings.inverse_width =
      p.width > 0 ? 1 / static_cast<float>(p.width) : 0;
  if constexpr (requires { p.gate; }) {
    args.gate = MatrixOf(p.rows, p.gate);
    args.settings.eps = p.eps;
  } else {
    args.rstd = MatrixOf(p.rows, p.rstd);
    args.settings.weight_offset = p.weight_offset;
  }
  // A tile's rstd moves as one row, so it must have no gaps.
  const bool rstd_has_gaps =
      args.rstd.first.address != 0 && args.rstd.first.stride != 1;
  Plan plan(p.device, Args::kFootprint, p.width);
  args.tiling = plan.AddRows(RunCount(p.rows), RunLength(p.rows), p.width,
                             rstd_has_gaps ? 1 : kMaxTileRows);
  args.layout = plan.layout();
  return args;
}

struct Norm : KernelProvider {
  static Answer Accepts(const Context& /*context*/, const NormProblem& p) {
    return AcceptAdjacent({p.x, p.residual, p.sum, p.out, p.weight});
  }

  static treadle_status Run(const Context& context, const NormProblem& p) {
    auto args = Describe<NormArgs>(p);
    args.residual = MatrixOf(p.rows, p.residual);
    args.sum = MatrixOf(p.rows, p.sum);
    args.out = MatrixOf(p.rows, p.out);
    args.settings.eps = p.eps;
    args.settings.round_before_weight = p.round_before_weight;
    return Launch(context, p.device, args);
  }
};

struct GatedNorm : KernelProvider {
  static Answer Accepts(const Context& /*context*/, const GatedNormProblem& p) {
    return AcceptAdjacent({p.x, p.gate, p.out, p.weight});
  }

  static treadle_status Run(const Context& context, const GatedNormProblem& p) {
    auto args = Describe<NormArgs>(p);
    args.out = MatrixOf(p.rows, p.out);
    return Launch(context, p.device, args);
  }
};

template <typename Problem>
size_t BackwardWorkspaceSize(const Problem& p) {
  return WeightGradient(p.grad_weight, p.width,
                        Describe<NormBackwardArgs>(p).layout.cores)
      .workspace_size();
}

// Completes `args` with what every gradient has.
template <typename Problem>
treadle_status LaunchBackward(const Context& context, const Problem& p,
                              NormBackwardArgs args) {
  if (p.width == 0) return TREADLE_OK;
  const WeightGradient gradient(p.grad_weight, p.width, args.layout.cores);
  args.grad_out = MatrixOf(p.rows, p.grad_out);
  args.grad_x = MatrixOf(p.rows, p.grad_x);
  args.shares = gradient.Shares(context);
  TREADLE_RETURN_IF_ERROR(Launch(context, p.device, args));
  return gradient.Sum(context, p.device);
}

struct NormBackward : KernelProvider {
  static Answer Accepts(const Context& /*context*/,
                        const NormBackwardProblem& p) {
    return AcceptAdjacent({p.grad_out, p.grad_sum, p.x, p.grad_x,
                           p.grad_residual, p.weight, p.grad_weight},
                          BackwardWorkspaceSize(p));
  }

  static treadle_status Run(const Context& context,
                            const NormBackwardProblem& p) {
    auto args = Describe<NormBackwardArgs>(p);
    args.grad_sum = MatrixOf(p.rows, p.grad_sum);
    args.grad_residual = MatrixOf(p.rows, p.grad_residual);
    return LaunchBackward(context, p, args);
  }
};

struct GatedNormBackward : KernelProvider {
  static Answer Accepts(const Context& /*context*/,
                        const GatedNormBackwardProblem& p) {
    return AcceptAdjacent({p.grad_out, p.x, p.gate, p.grad_x, p.grad_gate,
                           p.weight, p.grad_weight},
                          BackwardWorkspaceSize(p));
  }

  static treadle_status Run(const Context& context,
                            const GatedNormBackwardProblem& p) {
    auto args = Describe<NormBackwardArgs>(p);
    args.grad_gate = MatrixOf(p.rows, p.grad_gate);
    return LaunchBackward(context, p, args);
  }
};

const Registration<Norm, NormOps> kNorm;
const Registration<NormBackward, NormBackwardOps> kNormBackward;
const Registration<GatedNorm, GatedNormOps> kGatedNorm;
const Registration<GatedNormBackward, GatedNormBackwardOps> kGatedNormBackward;

}  // namespace
}  // namespace treadle::ascend::native
