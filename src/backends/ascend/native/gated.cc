// The native providers of the gated activations and their gradients.
#include "ops/gated.h"

#include <bit>
#include <cstdint>
#include <utility>

#include "backends/ascend/native/launch.h"
#include "backends/ascend/native/plan.h"

namespace treadle::ascend::native {
namespace {

Gate GateOf(Activation activation) {
  if (activation == Activation::kSilu) return Gate::kSilu;
  return activation == Activation::kGeluTanh ? Gate::kGeluTanh : Gate::kGeluErf;
}

SiluSettings SettingsOf(const SiluOptions& options) {
  return {.has_limit = options.limit != SiluOptions::kNoLimit,
          .limit = options.limit,
          .limit_bits = std::bit_cast<int32_t>(options.limit),
          .alpha = options.alpha,
          .up_offset = options.up_offset};
}

// If their columns alternate, makes `gate` stand for both.
Pairing Pair(const RowShape& rows, Operand* gate, Operand* value) {
  const Alternating alternating = AlternatingOf(rows, *gate, *value);
  if (!alternating.both) return Pairing::kApart;
  *gate = alternating.both;
  *value = {};
  return alternating.gate_is_first ? Pairing::kGateFirst : Pairing::kValueFirst;
}

// A problem in the form that the kernel reads.
struct Arrangement : GatedBackwardProblem {
  Pairing inputs = Pairing::kApart, gradients = Pairing::kApart;
  Answer answer;
};

// Makes each element a row of its own, which may then lie anywhere.
Arrangement ByElement(GatedBackwardProblem p) {
  const int axis = p.rows.rank++;
  p.rows.count *= p.width;
  p.rows.extents[axis] = std::exchange(p.width, 1);
  for (Operand* operand :
       {&p.gate, &p.value, &p.out, &p.grad_out, &p.grad_gate, &p.grad_value}) {
    operand->strides[axis] = std::exchange(operand->step, 1);
  }
  return {p, Pairing::kApart, Pairing::kApart,
          Slow("each element is a transfer of its own")};
}

Arrangement Arrange(const GatedBackwardProblem& p) {
  Arrangement a{p, {}, {}, {}};
  a.inputs = Pair(a.rows, &a.gate, &a.value);
  a.gradients = Pair(a.rows, &a.grad_gate, &a.grad_value);
  a.answer = AcceptAdjacent(
      {a.gate, a.value, a.out, a.grad_out, a.grad_gate, a.grad_value});
  // An output that replaces one of two alternating inputs has gaps, and halves
  // of one column each are lowered to a single strided row. aclnn has the rest.
  const bool goes_by_element = a.inputs != Pairing::kApart || p.rows.count == 1;
  if (a.answer.fit == TREADLE_FIT_NO && goes_by_element &&
      p.rows.rank <= kMaxOuterAxes) {
    return ByElement(p);
  }
  return a;
}

struct GatedBackward : KernelProvider {
  static Answer Accepts(const Context& /*context*/,
                        const GatedBackwardProblem& p) {
    return Arrange(p).answer;
  }

  static treadle_status Run(const Context& context,
                            const GatedBackwardProblem& problem) {
    const Arrangement p = Arrange(problem);
    const bool alternates =
        p.inputs != Pairing::kApart || p.gradients != Pairing::kApart;
    Plan plan(p.device, alternates ? GatedArgs::kAlternatingFootprint
                                   : GatedArgs::kFootprint);
    const Tiling tiling = plan.AddElements(RunCount(p.rows), RunLength(p.rows),
                                           p.width, alternates ? 2 : 1);
    return Launch(context, p.device,
                  GatedArgs{.layout = plan.layout(),
                            .tiling = tiling,
                            .axes = OuterAxesOf(p.rows),
                            .gate = MatrixOf(p.rows, p.gate),
                            .value = MatrixOf(p.rows, p.value),
                            .out = MatrixOf(p.rows, p.out),
                            .grad_out = MatrixOf(p.rows, p.grad_out),
                            .grad_gate = MatrixOf(p.rows, p.grad_gate),
                            .grad_value = MatrixOf(p.rows, p.grad_value),
                            .activation = GateOf(p.activation),
                            .silu = SettingsOf(p.options),
                            .inputs = p.inputs,
                            .gradients = p.gradients});
  }
};

// The same kernel, with no gradients.
struct Gated : KernelProvider {
  static Answer Accepts(const Context& context, const GatedProblem& p) {
    return GatedBackward::Accepts(context, {p, {}, {}, {}});
  }

  static treadle_status Run(const Context& context, const GatedProblem& p) {
    return GatedBackward::Run(context, {p, {}, {}, {}});
  }
};

const Registration<Gated, GatedOps> kGated;
const Registration<GatedBackward, GatedBackwardOps> kGatedBackward;

}  // namespace
}  // namespace treadle::ascend::native
