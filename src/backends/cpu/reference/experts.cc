#include "backends/cpu/reference/activate.h"
#include "backends/cpu/slots.h"

namespace treadle::cpu::reference {
namespace {

double DotOfRows(const Vector& a, const Vector& b, int64_t width) {
  double sum = 0;
  for (int64_t i = 0; i < width; ++i) sum += double{Get(a, i)} * Get(b, i);
  return sum;
}

class PlainExpertSteps {
 public:
  PlainExpertSteps(const Context& /*context*/, const ExpertsBlock& p,
                   ExpertsMemory& memory)
      : dtype_(p.dtype), choices_(p.choices), sorted_(memory.TakeLists(64)) {}

  static Answer Judge(const ExpertsBlock& /*p*/) { return Plain(); }

  treadle_status Sort() const { return SortSlots(sorted_); }

  treadle_status Run(const GroupedProduct& p) const {
    for (int slot = 0; slot < choices_.slots(); ++slot) {
      const int expert = ExpertOf(choices_, slot);
      if (expert < 0) continue;
      const auto output = [&](int64_t column) {
        const double sum =
            DotOfRows(RowOfSlot(p.in, slot), p.weight.Of(expert).At(column),
                      p.weight.inputs) +
            (p.bias ? Get(p.bias.At(expert), column) : 0);
        if (p.out) Set(p.out.At(slot), column, static_cast<float>(sum));
        return Rounded(static_cast<float>(sum), dtype_);
      };
      for (int64_t i = 0; i < p.columns(); ++i) {
        const float gate = output(p.gate.GateColumn(i));
        if (!p.is_gated) continue;
        Set(p.hidden.At(slot), i,
            ActivateClamped(p.gate.activation, p.gate.options, gate).value *
                Factor(p.gate.options, output(p.gate.UpColumn(i))));
      }
    }
    return TREADLE_OK;
  }

  treadle_status Run(const Combination& p) const {
    for (int slot = 0; slot < choices_.slots(); ++slot) {
      if (ExpertOf(choices_, slot) < 0) ClearProjected(p, slot);
    }
    for (int token = 0; token < choices_.tokens; ++token) {
      for (int64_t i = 0; i < p.width; ++i) {
        double sum = 0;
        for (int j = 0; j < choices_.top_k; ++j) {
          const int slot = token * choices_.top_k + j;
          if (ExpertOf(choices_, slot) < 0) continue;
          sum += WeightOf(choices_, p.weights, slot) * Get(p.rows.At(slot), i);
        }
        Set(p.out.At(token), i, static_cast<float>(sum));
      }
    }
    return TREADLE_OK;
  }

  treadle_status Run(const GateGradients& p) const {
    for (int slot = 0; slot < choices_.slots(); ++slot) {
      const int expert = ExpertOf(choices_, slot);
      double sum = expert < 0 ? 0 : Differentiate(p, slot);
      if (!p.grad_weights) continue;
      if (expert >= 0 && p.down_bias) {
        sum += DotOfRows(p.grad_out.At(slot / choices_.top_k),
                         p.down_bias.At(expert), p.width);
      }
      Set(choices_.OfSlot(p.grad_weights, slot), 0, static_cast<float>(sum));
    }
    return TREADLE_OK;
  }

  treadle_status Run(const GroupedGradient& p) const {
    for (int expert = 0; expert < choices_.experts; ++expert) {
      for (int64_t i = 0; i < p.out.outputs; ++i) {
        SumRows(
            expert, p.right, p.out.inputs,
            [&](int slot) { return Get(RowOfSlot(p.left, slot), i); },
            p.out.Of(expert).At(i));
      }
    }
    return TREADLE_OK;
  }

  treadle_status Run(const BiasGradient& p) const {
    for (int expert = 0; expert < choices_.experts; ++expert) {
      SumRows(
          expert, p.rows, p.width,
          [&](int slot) { return WeightOf(choices_, p.weights, slot); },
          p.out.At(expert));
    }
    return TREADLE_OK;
  }

 private:
  Vector RowOfSlot(const SlotRows& x, int slot) const {
    return x.At(x.are_tokens ? slot / choices_.top_k : slot);
  }

  // Returns the hidden row's part of the weight's gradient.
  double Differentiate(const GateGradients& p, int slot) const {
    const SiluOptions& options = p.gate.options;
    const float weight = WeightOf(choices_, choices_.weights, slot);
    double sum = 0;
    for (int64_t i = 0; i < p.gate.inner; ++i) {
      const float gate = Get(p.gate.Gate(p.projected, slot), i);
      const float up = Get(p.gate.Up(p.projected, slot), i);
      const Activated active =
          ActivateClamped(p.gate.activation, options, gate);
      const float factor = Factor(options, up);
      const float unweighted = Get(p.hidden.At(slot), i);
      const float grad = weight * unweighted;
      sum += unweighted * (active.value * factor);
      Set(p.gate.Gate(p.grad_projected, slot), i,
          gate > options.limit ? 0 : grad * factor * active.slope);
      Set(p.gate.Up(p.grad_projected, slot), i,
          std::abs(up) > options.limit ? 0 : grad * active.value);
      Set(p.hidden.At(slot), i, weight * (active.value * factor));
    }
    return sum;
  }

  template <typename FactorOf>
  void SumRows(int expert, const SlotRows& rows, int64_t width,
               const FactorOf& factor_of, const Vector& out) const {
    for (int64_t i = 0; i < width; ++i) {
      double sum = 0;
      for (int at = sorted_.starts[expert]; at < sorted_.starts[expert + 1];
           ++at) {
        const int slot = sorted_.slots[at];
        sum += factor_of(slot) * Get(RowOfSlot(rows, slot), i);
      }
      Set(out, i, static_cast<float>(sum));
    }
  }

  DataType dtype_;
  Choices choices_;
  SortedSlots sorted_;
};

const Registration<ExpertsProvider<PlainExpertSteps, Provider>, ExpertsOps>
    kExperts;

}  // namespace
}  // namespace treadle::cpu::reference
