// The gated activations and their gradients.
#include "ops/gated.h"

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/activation.h"
#include "backends/cpu/native/tasks.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

Access OutputOf(const GatedProblem& p) {
  return CostlyOutput(p.rows.count * p.width, p.out, p.gate, p.value);
}

Access OutputOf(const GatedBackwardProblem& p, const Operand& output) {
  return CostlyOutput(p.rows.count * p.width, output, p.gate, p.value,
                      p.grad_out);
}

template <Format F>
[[gnu::flatten]] void GatedBlock(const GatedProblem& p, const Block& block) {
  const Activation activation = p.activation;
  const auto gates = block.Of<F>(p.gate, Alongside(p.gate, p.value));
  const auto values = block.Of<F>(p.value, Alongside(p.value, p.gate));
  const auto outs = block.Of<F>(p.out, OutputOf(p));
  for (int64_t row = 0; row < block.count; ++row) {
    const auto gate = gates[row];
    const auto value = values[row];
    const RowWriter out(outs[row], block.width);
    ForPacksInStages(
        block.width,
        [&](auto at) { return Gating(activation, gate.Fetch(at)); },
        [&](auto at, Pack gating) {
          out.Store(at, Activate(activation, gate.Load(at), gating) *
                            value.Fetch(at));
        });
  }
}

template <Format F>
[[gnu::flatten]] void GatedBackwardBlock(const GatedBackwardProblem& p,
                                         const Block& block) {
  const Activation activation = p.activation;
  const auto gates = block.Of<F>(p.gate, Alongside(p.gate, p.value));
  const auto values = block.Of<F>(p.value, Alongside(p.value, p.gate));
  const auto grad_outs = block.Of<F>(p.grad_out, {.runs = 3});
  const auto grad_gates = block.Of<F>(p.grad_gate, OutputOf(p, p.grad_gate));
  const auto grad_values = block.Of<F>(p.grad_value, OutputOf(p, p.grad_value));
  const auto outs = block.Of<F>(p.out, OutputOf(p, p.out));
  for (int64_t row = 0; row < block.count; ++row) {
    const auto gate = gates[row];
    const auto value = values[row];
    const auto grad_out = grad_outs[row];
    const auto grad_gate = grad_gates[row];
    const auto grad_value = grad_values[row];
    const auto out = outs[row];
    ForPacksInStages(
        block.width,
        [&](auto at) { return Gating(activation, gate.Fetch(at)); },
        [&](auto at, Pack gating) {
          const Pack g = gate.Load(at);
          const Pack x = value.Fetch(at);
          const Pack dy = grad_out.Fetch(at);
          const Pack activated = Activate(activation, g, gating);
          grad_gate.Store(at,
                          dy * x * SlopeOf(activation, g, gating, activated));
          grad_value.Store(at, dy * activated);
          if (out) [[unlikely]]
            out.Store(at, activated * x);
        });
  }
}

struct GateAndValue {
  Pack gate, value;
};

// How the rows of a gate and a value lie, or those of their gradients.
enum class Layout { kApart, kAlternating };

template <Format F, Layout kLayout>
class RowPairs;

template <Format F>
class RowPairs<F, Layout::kApart> {
 public:
  RowPairs(const Block& block, const Operand& gate, const Operand& value,
           Access of_gate, Access of_value)
      : gate_(block.Of<F>(gate, of_gate)),
        value_(block.Of<F>(value, of_value)) {}

  RowPairs operator[](int64_t row) const { return {gate_[row], value_[row]}; }

  // These two convert to the order of its packs from that of F, and back.
  static Pack FromFormat(Pack x) { return x; }
  static Pack ToFormat(Pack x) { return x; }

  template <typename At>
  GateAndValue Load(At at) const {
    return {gate_.Load(at), value_.Load(at)};
  }

  template <typename At>
  GateAndValue Fetch(At at) const {
    return {gate_.Fetch(at), value_.Fetch(at)};
  }

  template <typename At>
  void Store(At at, GateAndValue x) const {
    gate_.Store(at, x.gate);
    value_.Store(at, x.value);
  }

 private:
  RowPairs(const Rows<F>& gate, const Rows<F>& value)
      : gate_(gate), value_(value) {}

  Rows<F> gate_, value_;
};

// These are read and written as rows of twice the width. Their packs are in
// column order, which takes no shuffle in bf16.
template <Format F>
class RowPairs<F, Layout::kAlternating> {
 public:
  RowPairs(const Block& block, const Operand& gate, const Operand& value,
           Access of_gate, Access /*of_value*/)
      : RowPairs(block, AlternatingOf(block.shape, gate, value),
                 {.runs = 1,
                  .streams = of_gate.streams,
                  .flushes = of_gate.flushes}) {}

  RowPairs operator[](int64_t row) const { return {both_[row], swapped_}; }

  static Pack FromFormat(Pack x) { return InOrder<F>(x); }
  static Pack ToFormat(Pack x) { return Arranged<F>(x); }

  template <typename At>
  GateAndValue Load(At at) const {
    const Pack low = EvensAndOdds(both_.Load(Low(at)));
    const Pack high = HasHigh(at) ? EvensAndOdds(both_.Load(High(at))) : 0.0F;
    return Swapped({{low.a, high.a}, {low.b, high.b}});
  }

  template <typename At>
  GateAndValue Fetch(At at) const {
    both_.LookAhead(Low(at));
    both_.LookAhead(High(at));
    return Load(at);
  }

  template <typename At>
  void Store(At at, GateAndValue x) const {
    const auto [evens, odds] = Swapped(x);
    both_.Store(Low(at), Alternated({evens.a, odds.a}));
    if (HasHigh(at)) both_.Store(High(at), Alternated({evens.b, odds.b}));
  }

 private:
  RowPairs(const Rows<F>& both, bool swapped)
      : both_(both), swapped_(swapped) {}
  RowPairs(const Block& block, const Alternating& alternating, Access access)
      : RowPairs(Block{block.shape, block.first, block.count, 2 * block.column,
                       2 * block.width}
                     .Of<F>(alternating.both, access),
                 !alternating.gate_is_first) {}

  // GCC takes a choice between whole packs through memory.
  GateAndValue Swapped(GateAndValue x) const {
    const auto either = [&](Pack first, Pack second) {
      return Pack{swapped_ ? second.a : first.a, swapped_ ? second.b : first.b};
    };
    return {either(x.gate, x.value), either(x.value, x.gate)};
  }

  // A pack of pairs is two packs of the doubled row.
  static Whole Low(Whole at) { return {2 * at.index}; }
  static Whole High(Whole at) { return {2 * at.index + kPack}; }
  static Part Low(Part at) {
    return {2 * at.index, std::min<int64_t>(2 * at.count, kPack)};
  }
  static Part High(Part at) {
    return {2 * at.index + kPack, 2 * at.count - kPack};
  }
  template <typename At>
  static bool HasHigh(At at) {
    return 2 * at.count > kPack;
  }

  static Pack EvensAndOdds(Pack x) {
    return F == Format::kBFloat16 ? x : Unzip(x);
  }
  static Pack Alternated(Pack x) { return F == Format::kBFloat16 ? x : Zip(x); }

  Rows<F> both_;
  bool swapped_;
};

template <Layout kInputs, Layout kGradients = kInputs>
struct Clamped {
  template <Format F>
  [[gnu::flatten]] static void Forward(const GatedProblem& p,
                                       const Block& block) {
    const ClampedSilu silu{p.options};
    const RowPairs<F, kInputs> ins(block, p.gate, p.value,
                                   Alongside(p.gate, p.value),
                                   Alongside(p.value, p.gate));
    const auto outs = block.Of<F>(p.out, OutputOf(p));
    for (int64_t row = 0; row < block.count; ++row) {
      const auto in = ins[row];
      const RowWriter out(outs[row], block.width);
      ForPacksInStages(
          block.width,
          [&](auto at) {
            const Pack gate = in.Fetch(at).gate;
            return silu.Gate(gate) / silu.Gating(gate);
          },
          [&](auto at, Pack activated) {
            out.Store(at,
                      in.ToFormat(activated * silu.Factor(in.Load(at).value)));
          });
    }
  }

  template <Format F>
  [[gnu::flatten]] static void Backward(const GatedBackwardProblem& p,
                                        const Block& block) {
    const ClampedSilu silu{p.options};
    const RowPairs<F, kInputs> ins(block, p.gate, p.value,
                                   Alongside(p.gate, p.value),
                                   Alongside(p.value, p.gate));
    Access output = OutputOf(p, p.grad_gate);
    output.streams &= OutputOf(p, p.grad_value).streams;
    const RowPairs<F, kGradients> grads(block, p.grad_gate, p.grad_value,
                                        output, output);
    const auto grad_outs = block.Of<F>(p.grad_out, {.runs = 3});
    const auto outs = block.Of<F>(p.out, OutputOf(p, p.out));
    const auto for_grads = [&](Pack x) {
      return kGradients == kInputs ? x : grads.FromFormat(ins.ToFormat(x));
    };
    for (int64_t row = 0; row < block.count; ++row) {
      const auto in = ins[row];
      const auto grad = grads[row];
      const auto grad_out = grad_outs[row];
      const auto out = outs[row];
      ForPacksInStages(
          block.width, [&](auto at) { return silu.Gating(in.Fetch(at).gate); },
          [&](auto at, Pack gating) {
            const auto [gate, value] = in.Load(at);
            const Pack dy = in.FromFormat(grad_out.Fetch(at));
            const Pack sigmoid = 1.0F / gating;
            const Pack activated = silu.Gate(gate) / gating;
            const Pack slope =
                Fma(activated * (1.0F - sigmoid), silu.alpha, sigmoid);
            const Pack factor = silu.Factor(value);
            const Pack of_gate =
                IfLess(silu.limit, gate, 0.0F, dy * factor * slope);
            const Pack of_value =
                IfLess(silu.limit, Abs(value), 0.0F, dy * activated);
            grad.Store(at, {for_grads(of_gate), for_grads(of_value)});
            if (out) [[unlikely]]
              out.Store(at, in.ToFormat(activated * factor));
          });
    }
  }
};

using ClampedApart = Clamped<Layout::kApart>;
using ClampedAlternating = Clamped<Layout::kAlternating>;
using ClampedSeparating = Clamped<Layout::kAlternating, Layout::kApart>;

template <typename Problem>
treadle_status RunGated(const Context& context, const Problem& p, int64_t cost,
                        void (*kernel)(const Problem&, const Block&)) {
  ShareElements(context, p.rows.count * p.width, cost, [&](Range elements) {
    ForElementBlocks(p.rows, p.width, elements,
                     [&](const Block& block) { kernel(p, block); });
  });
  return TREADLE_OK;
}

auto KernelOf(const GatedProblem& p) {
  const Format format = FormatOf(p.gate, p.value, p.out);
  if (!TakesClampedKernel(p)) return TREADLE_INSTANCE(GatedBlock, format);
  const Operand inputs = AlternatingOf(p.rows, p.gate, p.value).both;
  if (!inputs) return TREADLE_INSTANCE(ClampedApart::Forward, format);
  return TREADLE_INSTANCE(ClampedAlternating::Forward, FormatOf(inputs, p.out));
}

auto KernelOf(const GatedBackwardProblem& p) {
  const auto format_with = [&](const auto&... operands) {
    return FormatOf(operands..., p.out, p.grad_out);
  };
  const Format format = format_with(p.gate, p.value, p.grad_gate, p.grad_value);
  if (!TakesClampedKernel(p))
    return TREADLE_INSTANCE(GatedBackwardBlock, format);
  const Operand inputs = AlternatingOf(p.rows, p.gate, p.value).both;
  if (!inputs) return TREADLE_INSTANCE(ClampedApart::Backward, format);
  const Operand grads = AlternatingOf(p.rows, p.grad_gate, p.grad_value).both;
  if (grads) {
    return TREADLE_INSTANCE(ClampedAlternating::Backward,
                            format_with(inputs, grads));
  }
  return TREADLE_INSTANCE(ClampedSeparating::Backward,
                          format_with(inputs, p.grad_gate, p.grad_value));
}

struct Gated : Provider {
  static treadle_status Run(const Context& context, const GatedProblem& p) {
    return RunGated(context, p, 3, KernelOf(p));
  }
};

struct GatedBackward : Provider {
  static treadle_status Run(const Context& context,
                            const GatedBackwardProblem& p) {
    return RunGated(context, p, 5, KernelOf(p));
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Gated, GatedOps> kGated;
const IsaRegistration<GatedBackward, GatedBackwardOps> kGatedBackward;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
