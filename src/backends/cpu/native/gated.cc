// The gated activations and their gradients.
#include <cstdint>
#include <numbers>

#include "backends/cpu/native/functions.h"
#include "backends/cpu/native/tasks.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// The tanh form of GELU is x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
constexpr float kGeluLinear =
    2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr float kGeluCubic = 0.044715F * kGeluLinear;

Pack Activate(Activation activation, Pack x) {
  if (activation == Activation::kGeluErf) [[unlikely]]
    return x * NormalAt(x).below;
  Pack logit = x;
  if (activation == Activation::kGeluTanh) {
    logit = x * Fma(x * x, kGeluCubic, kGeluLinear);
  }
  return x / InverseSigmoid(logit);
}

struct Activated {
  Pack value, slope;
};

Activated ActivateWithSlope(Activation activation, Pack x) {
  if (activation == Activation::kGeluErf) [[unlikely]] {
    const Normal normal = NormalAt(x);
    return {x * normal.below, Fma(x, normal.density, normal.below)};
  }
  Pack logit = x;
  Pack rate = 1.0F;
  if (activation == Activation::kGeluTanh) {
    // The sigmoid is flat beyond this bound, which keeps the rate finite.
    const Pack square = Min(1e4F, x * x);
    logit = x * Fma(square, kGeluCubic, kGeluLinear);
    rate = Fma(square, 3 * kGeluCubic, kGeluLinear);
  }
  const Pack divisor = InverseSigmoid(logit);
  const Pack sigmoid = 1.0F / divisor;
  // The division that the forward pass makes, so that `out` has its bits.
  const Pack value = x / divisor;
  return {value, Fma(value * (1.0F - sigmoid), rate, sigmoid)};
}

template <Format F>
[[gnu::flatten]] void GatedBlock(const GatedProblem& p, const Block& block) {
  const Activation activation = p.activation;
  const auto gate = block.Of<F>(p.gate);
  const auto value = block.Of<F>(p.value);
  const auto out = block.Of<F>(
      p.out, Streams(p.rows.count * p.width, p.out, p.gate, p.value));
  for (int64_t row = 0; row < block.count; ++row) {
    ForPacks(block.width, [&](auto at) {
      out[row].Store(
          at, Activate(activation, gate[row].Fetch(at)) * value[row].Fetch(at));
    });
  }
}

template <Format F>
[[gnu::flatten]] void GatedBackwardBlock(const GatedBackwardProblem& p,
                                         const Block& block) {
  const Activation activation = p.activation;
  const auto output = [&](const Operand& operand) {
    return block.Of<F>(operand, Streams(p.rows.count * p.width, operand, p.gate,
                                        p.value, p.grad_out));
  };
  const auto gate = block.Of<F>(p.gate);
  const auto value = block.Of<F>(p.value);
  const auto grad_out = block.Of<F>(p.grad_out);
  const auto grad_gate = output(p.grad_gate);
  const auto grad_value = output(p.grad_value);
  const auto out = output(p.out);
  for (int64_t row = 0; row < block.count; ++row) {
    ForPacks(block.width, [&](auto at) {
      const Activated g = ActivateWithSlope(activation, gate[row].Fetch(at));
      const Pack x = value[row].Fetch(at);
      const Pack dy = grad_out[row].Fetch(at);
      grad_gate[row].Store(at, dy * x * g.slope);
      grad_value[row].Store(at, dy * g.value);
      if (out) out[row].Store(at, g.value * x);
    });
  }
}

template <typename Problem>
treadle_status RunGated(const Context& context, const Problem& p, int64_t cost,
                        void (*kernel)(const Problem&, const Block&)) {
  ShareElements(context, p.rows.count * p.width, cost, [&](Range elements) {
    ForElementBlocks(p.rows, p.width, elements,
                     [&](const Block& block) { kernel(p, block); });
  });
  return TREADLE_OK;
}

struct Gated : Provider {
  static treadle_status Run(const Context& context, const GatedProblem& p) {
    const Format format = FormatOf(p.gate, p.value, p.out);
    return RunGated(context, p, 3, TREADLE_INSTANCE(GatedBlock, format));
  }
};

struct GatedBackward : Provider {
  static treadle_status Run(const Context& context,
                            const GatedBackwardProblem& p) {
    const Format format =
        FormatOf(p.gate, p.value, p.out, p.grad_out, p.grad_gate, p.grad_value);
    return RunGated(context, p, 5,
                    TREADLE_INSTANCE(GatedBackwardBlock, format));
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Gated, GatedOps> kGated;
const IsaRegistration<GatedBackward, GatedBackwardOps> kGatedBackward;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
