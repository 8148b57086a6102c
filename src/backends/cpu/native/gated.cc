// The gated activations and their gradients.
#include "ops/gated.h"

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/activation.h"
#include "backends/cpu/native/tasks.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

template <Format F>
[[gnu::flatten]] void GatedBlock(const GatedProblem& p, const Block& block) {
  const Activation activation = p.activation;
  const auto gates = block.Of<F>(p.gate, {.runs = 3});
  const auto values = block.Of<F>(p.value, {.runs = 3});
  const auto outs = block.Of<F>(
      p.out, Output(p.rows.count * p.width, p.out, p.gate, p.value));
  for (int64_t row = 0; row < block.count; ++row) {
    const auto gate = gates[row];
    const auto value = values[row];
    const auto out = outs[row];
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
  const auto output = [&](const Operand& operand) {
    return block.Of<F>(operand, Output(p.rows.count * p.width, operand, p.gate,
                                       p.value, p.grad_out));
  };
  const auto gates = block.Of<F>(p.gate, {.runs = 3});
  const auto values = block.Of<F>(p.value, {.runs = 3});
  const auto grad_outs = block.Of<F>(p.grad_out, {.runs = 3});
  const auto grad_gates = output(p.grad_gate);
  const auto grad_values = output(p.grad_value);
  const auto outs = output(p.out);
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
          if (out) out.Store(at, activated * x);
        });
  }
}

struct GateAndValue {
  Pack gate, value;
};

// The rows of a gate and a value, or of their gradients. Where their columns
// alternate, they are read and written as rows of twice the width.
template <Format F>
class RowPairs {
 public:
  RowPairs(const Block& block, const Operand& gate, const Operand& value,
           Access access)
      : RowPairs(block, gate, value, AlternatingOf(block.shape, gate, value),
                 access) {}

  RowPairs operator[](int64_t row) const {
    return {first_[row], second_[row], alternate_, swapped_};
  }

  template <typename At>
  GateAndValue Load(At at) const {
    if (!alternate_) return {first_.Load(at), second_.Load(at)};
    const Pack low = EvensAndOdds(first_.Load(Low(at)));
    const Pack high = HasHigh(at) ? EvensAndOdds(first_.Load(High(at))) : 0.0F;
    const Pack evens = Arranged<F>({low.a, high.a});
    const Pack odds = Arranged<F>({low.b, high.b});
    return swapped_ ? GateAndValue{odds, evens} : GateAndValue{evens, odds};
  }

  template <typename At>
  GateAndValue Fetch(At at) const {
    first_.LookAhead(alternate_ ? Low(at) : at);
    second_.LookAhead(alternate_ ? High(at) : at);
    return Load(at);
  }

  template <typename At>
  void Store(At at, GateAndValue x) const {
    if (!alternate_) {
      first_.Store(at, x.gate);
      second_.Store(at, x.value);
      return;
    }
    const Pack evens = InOrder<F>(swapped_ ? x.value : x.gate);
    const Pack odds = InOrder<F>(swapped_ ? x.gate : x.value);
    first_.Store(Low(at), Alternated({evens.a, odds.a}));
    if (HasHigh(at)) first_.Store(High(at), Alternated({evens.b, odds.b}));
  }

 private:
  RowPairs(const Rows<F>& first, const Rows<F>& second, bool alternate,
           bool swapped)
      : first_(first),
        second_(second),
        alternate_(alternate),
        swapped_(swapped) {}
  RowPairs(const Block& block, const Operand& gate, const Operand& value,
           const Alternating& alternating, Access access)
      : RowPairs(RowsOf(block, gate, alternating.both, access),
                 RowsOf(block, value, alternating.both, access),
                 static_cast<bool>(alternating.both),
                 !alternating.gate_is_first) {}

  static Rows<F> RowsOf(const Block& block, const Operand& own,
                        const Operand& both, Access access) {
    if (!both) return block.Of<F>(own, access);
    const Block doubled{block.shape, block.first, block.count, 2 * block.column,
                        2 * block.width};
    return doubled.Of<F>(both, access);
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

  Rows<F> first_, second_;
  bool alternate_, swapped_;
};

template <Format F>
[[gnu::flatten]] void ClampedBlock(const GatedProblem& p, const Block& block) {
  const ClampedSilu silu{p.options};
  const RowPairs<F> ins(block, p.gate, p.value, {.runs = 3});
  const auto outs = block.Of<F>(
      p.out, Output(p.rows.count * p.width, p.out, p.gate, p.value));
  for (int64_t row = 0; row < block.count; ++row) {
    const auto in = ins[row];
    const auto out = outs[row];
    ForPacksInStages(
        block.width, [&](auto at) { return silu.Gating(in.Fetch(at).gate); },
        [&](auto at, Pack gating) {
          const auto [gate, value] = in.Load(at);
          out.Store(at, silu.Gate(gate) / gating * silu.Factor(value));
        });
  }
}

template <Format F>
[[gnu::flatten]] void ClampedBackwardBlock(const GatedBackwardProblem& p,
                                           const Block& block) {
  const ClampedSilu silu{p.options};
  const auto output = [&](const Operand& operand) {
    return Output(p.rows.count * p.width, operand, p.gate, p.value, p.grad_out);
  };
  const RowPairs<F> ins(block, p.gate, p.value, {.runs = 3});
  const RowPairs<F> grads(
      block, p.grad_gate, p.grad_value,
      {.streams = output(p.grad_gate).streams && output(p.grad_value).streams});
  const auto grad_outs = block.Of<F>(p.grad_out, {.runs = 3});
  const auto outs = block.Of<F>(p.out, output(p.out));
  for (int64_t row = 0; row < block.count; ++row) {
    const auto in = ins[row];
    const auto grad = grads[row];
    const auto grad_out = grad_outs[row];
    const auto out = outs[row];
    ForPacksInStages(
        block.width, [&](auto at) { return silu.Gating(in.Fetch(at).gate); },
        [&](auto at, Pack gating) {
          const auto [gate, value] = in.Load(at);
          const Pack dy = grad_out.Fetch(at);
          const Pack sigmoid = 1.0F / gating;
          const Pack activated = silu.Gate(gate) / gating;
          const Pack slope =
              activated * (1.0F - sigmoid) * silu.alpha + sigmoid;
          const Pack factor = silu.Factor(value);
          grad.Store(at,
                     {IfLess(silu.limit, gate, 0.0F, dy * factor * slope),
                      IfLess(silu.limit, Abs(value), 0.0F, dy * activated)});
          if (out) out.Store(at, activated * factor);
        });
  }
}

// The row whose format RowPairs needs for `own`, one of a gate and a value.
Vector AsStored(const RowShape& rows, const Operand& own,
                const Operand& other) {
  const Operand both = AlternatingOf(rows, own, other).both;
  return both ? both : own;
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
    if (TakesClampedKernel(p)) {
      const Format format = FormatOf(AsStored(p.rows, p.gate, p.value),
                                     AsStored(p.rows, p.value, p.gate), p.out);
      return RunGated(context, p, 3, TREADLE_INSTANCE(ClampedBlock, format));
    }
    const Format format = FormatOf(p.gate, p.value, p.out);
    return RunGated(context, p, 3, TREADLE_INSTANCE(GatedBlock, format));
  }
};

struct GatedBackward : Provider {
  static treadle_status Run(const Context& context,
                            const GatedBackwardProblem& p) {
    if (TakesClampedKernel(p)) {
      const Format format = FormatOf(
          AsStored(p.rows, p.gate, p.value), AsStored(p.rows, p.value, p.gate),
          p.out, p.grad_out, AsStored(p.rows, p.grad_gate, p.grad_value),
          AsStored(p.rows, p.grad_value, p.grad_gate));
      return RunGated(context, p, 5,
                      TREADLE_INSTANCE(ClampedBackwardBlock, format));
    }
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
