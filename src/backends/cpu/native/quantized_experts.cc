// Quantised experts, whose codes are decoded as they are multiplied.
#include "ops/quantized_experts.h"

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/experts.h"
#include "backends/cpu/native/quantized_weight_plan.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

constexpr int64_t kMostStreamedSlots = 2 * kMostDotRows;

// A weight's outputs from `first` on. Those may begin inside a block of scales.
struct LaterOutputs : QuantizedFactor {
  void Pack(Range depth, Range columns, Pairing pairing,
            const PackedLayout& to) const {
    QuantizedFactor::Pack(depth, Shifted(columns), pairing, to);
  }
  Lookahead Ahead(Range depth, Range columns) const {
    return QuantizedFactor::Ahead(depth, Shifted(columns));
  }
  Range Shifted(Range columns) const {
    return {first + columns.begin, first + columns.end};
  }

  int64_t first;
};

class QuantizedExpertSteps : public ExpertSteps {
 public:
  QuantizedExpertSteps(const Context& context, const QuantizedExpertsProblem& p,
                       ExpertsMemory& memory)
      : ExpertSteps(context, p, memory,
                    std::max(FloatsToStream(p.gate_up_codes.first),
                             FloatsToStream(p.down_codes.first))),
        p_(p) {}

  static Answer Judge(const QuantizedExpertsProblem& p) {
    if (!HasPacks(p.gate_up_codes.first) || !HasPacks(p.down_codes.first))
      return Slow(kNoPacks);
    return ExpertSteps::Judge(p);
  }

  using ExpertSteps::Run;
  treadle_status Run(const GroupedProduct& p) const {
    const QuantizedMatrices& codes =
        p.is_gated ? p_.gate_up_codes : p_.down_codes;
    return ShareProduct(p, [&](const ProductPart& part) {
      const QuantizedWeight w = codes.Of(part.expert);
      const StridedRows in = part.in.CopiedTo(part.copy);
      for (int64_t j = 0; j < part.runs.outputs; j += part.runs.length) {
        MultiplyRun({.m = part.in.count,
                     .n = part.runs.length,
                     .k = w.k,
                     .a = {in, in.stride},
                     .b = {{nullptr, in.dtype}},
                     .c = {},
                     .bias = {part.bias},
                     .out = {part.results.At(0, j), part.results.stride},
                     .alpha = 1,
                     .beta = 0},
                    w, part.runs(j), part.memory);
      }
    });
  }

 private:
  static int64_t FloatsToStream(const QuantizedWeight& w) {
    if (!Streams(1, w)) return 0;
    return kMostStreamedSlots * PaddedStride(w.n) +
           StreamedCodesFloats(kMostStreamedSlots, w);
  }
  static bool Streams(int64_t m, const QuantizedWeight& w) {
    return w.k > 0 && QuantizedPlan::Streams(m, w);
  }

  // The product has the weight's outputs from `first` on, but the whole bias.
  void MultiplyRun(Product p, const QuantizedWeight& w, int64_t first,
                   float* memory) const {
    if (Streams(p.m, w) && !IsBatchInvariant(context_)) {
      // This kernel stores each result at its output's own column.
      const Matrix out = p.out;
      p.out = {{memory, out.first.dtype}, PaddedStride(w.n)};
      StreamCodes(p, w, {first, first + p.n},
                  memory + kMostStreamedSlots * p.out.stride);
      for (int64_t i = 0; i < p.m; ++i)
        CopyRow(p.out.At(i, first), out.At(i, 0), p.n);
      return;
    }
    p.bias = p.bias.From(0, first);
    const PackedPlan plan(p, 1, 1);
    for (int64_t block = 0; block < plan.blocks(); ++block)
      plan.Multiply(p, LaterOutputs{{{}, w}, first}, block, memory);
  }

  const QuantizedExpertsProblem& p_;
};

TREADLE_END_KERNELS

const IsaRegistration<ExpertsProvider<QuantizedExpertSteps, Provider>,
                      QuantizedExpertsOps>
    kQuantizedExperts;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
