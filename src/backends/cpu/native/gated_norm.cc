// The gated norm and its gradient. The first pass over a row also takes the
// sigmoid of its gate, and keeps that for the second.
#include "ops/gated_norm.h"

#include <cstdint>

#include "backends/cpu/native/norm.h"
#include "backends/cpu/native/transcendental.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// A task's scratch holds the weight in f32, and then a group's kept rows.
int64_t RowFloats(int64_t width) {
  return RoundUp(width, kPack) + GroupFloats(width);
}

Floats KeptRows(float* scratch, int64_t width) {
  return {scratch + RoundUp(width, kPack), RoundUp(width, kPack)};
}

template <Format F>
[[gnu::flatten]] void GatedNormRows(const GatedNormProblem& p,
                                    const Block& block, float* scratch) {
  const int64_t width = p.width;
  const float eps = p.eps;
  const float* const gain = scratch;
  const Floats kept = KeptRows(scratch, width);
  const auto xs = block.Of<F>(p.x);
  const auto gates = block.Of<F>(p.gate);
  const auto outs = block.Of<F>(
      p.out, CostlyOutput(p.rows.count * width, p.out, p.x, p.gate));
  Pipeline(
      block.count, width,
      [&](int64_t row, int64_t lane) {
        return [x = xs[row], gate = gates[row], gatings = kept[lane]](
                   auto at, Tally* squares) {
          const Pack value = x.Fetch(at);
          squares->sum = Fma(value, value, squares->sum);
          WritePack(gatings + at.index, InverseSigmoid(gate.Fetch(at)));
        };
      },
      [&](int64_t /*first*/, int64_t /*count*/, Vec squares, Vec /*tops*/) {
        return RstdOf(squares, width, eps);
      },
      [&](int64_t row, int64_t lane, float r) {
        return [&, r, x = xs[row], gate = gates[row], gatings = kept[lane],
                out = RowWriter(outs[row], width)](auto at) {
          const Pack silu = gate.Load(at) / ReadPack(gatings + at.index);
          out.Store(at, x.Load(at) * r * ReadPack(gain + at.index) * silu);
        };
      });
}

struct GatedNorm : Provider {
  static int64_t Tasks(const Context& context, const GatedNormProblem& p) {
    return TaskCount(context, p.rows.count, 4 * p.rows.count * p.width);
  }

  static Answer Accepts(const Context& context, const GatedNormProblem& p) {
    return Tuned(Scratch::WorkspaceSize(Tasks(context, p), RowFloats(p.width)));
  }

  static treadle_status Run(const Context& context, const GatedNormProblem& p) {
    const Format format = FormatOf(p.x, p.gate, p.out);
    const auto widen = TREADLE_INSTANCE(WidenGain, format);
    const auto kernel = TREADLE_INSTANCE(GatedNormRows, format);
    ParallelFor(context, p.rows.count, Tasks(context, p),
                [&](int64_t task, Range rows) {
                  const Scratch scratch(context, task, RowFloats(p.width));
                  widen(p.weight, -0.0F, p.width, scratch.data());
                  ForBlocks(p.rows, rows, p.width, [&](const Block& block) {
                    kernel(p, block, scratch.data());
                  });
                });
    return TREADLE_OK;
  }
};

template <Format F>
[[gnu::flatten]] void GatedNormBackwardRows(const GatedNormBackwardProblem& p,
                                            const Block& block, float* scratch,
                                            ColumnSums* sums) {
  const int64_t width = p.width;
  const float* const gain = scratch;
  const Floats kept = KeptRows(scratch, width);
  const auto output = [&](const Operand& operand) {
    return block.Of<F>(operand, CostlyOutput(p.rows.count * width, operand, p.x,
                                             p.gate, p.grad_out));
  };
  const auto xs = block.Of<F>(p.x, {.runs = 3});
  const auto gates = block.Of<F>(p.gate, {.runs = 3});
  const auto grad_outs = block.Of<F>(p.grad_out, {.runs = 3});
  const auto grad_xs = output(p.grad_x);
  const auto grad_gates = output(p.grad_gate);
  ColumnSums grad_weight = *sums;
  Sums squares;
  Sums dots;
  float rstd[kLanes];
  float means[kLanes];
  // Calls first(at) before it measures each pack.
  const auto measure = [&](int64_t row, int64_t lane, const auto& first) {
    Pack square = 0.0F;
    Pack dot = 0.0F;
    const auto x = xs[row];
    const auto gate = gates[row];
    const auto grad_out = grad_outs[row];
    float* const sigmoids = kept[lane];
    ForPacksInStages(
        width, [&](auto at) { return InverseSigmoid(gate.Fetch(at)); },
        [&](auto at, Pack gating) {
          first(at);
          const Pack sigmoid = 1.0F / gating;
          WritePack(sigmoids + at.index, sigmoid);
          const Pack value = x.Fetch(at);
          const Pack grad_norm = grad_out.Fetch(at) * (gate.Load(at) * sigmoid);
          square = Fma(value, value, square);
          dot = Fma(grad_norm * ReadPack(gain + at.index), value, dot);
        });
    squares.Set(lane, square);
    dots.Set(lane, dot);
  };
  const auto applier = [&](int64_t row, int64_t lane, auto grad_x,
                           auto grad_gate) {
    return [&, whole = RowGradient{rstd[lane], means[lane]}, x = xs[row],
            gate = gates[row], grad_out = grad_outs[row], grad_x, grad_gate,
            sigmoids = kept[lane]](auto at) {
      const Pack sigmoid = ReadPack(sigmoids + at.index);
      const Pack silu = gate.Load(at) * sigmoid;
      const Pack normal = x.Load(at) * whole.rstd;
      const Pack dy = grad_out.Load(at);
      const Pack scaled = dy * ReadPack(gain + at.index);
      grad_weight.Add(at.index, dy * silu, normal);
      grad_x.Store(at, whole.InputGradient(scaled * silu, normal));
      grad_gate.Store(at, scaled * normal * Fma(silu, 1.0F - sigmoid, sigmoid));
    };
  };
  // One loop for both passes keeps memory busy, which pays only on wide rows,
  // and with the registers of AVX-512.
  const bool fuses = kIsa == Isa::kAvx512 && F != Format::kAny && width > 1024;
  ForGroups(
      block.count, RowsAtOnce(width),
      [&](Turn turn) {
        // The two rows of a turn share a lane's sigmoids.
        const auto grad_x = grad_xs[turn.earlier];
        const auto grad_gate = grad_gates[turn.earlier];
        if (fuses && turn.starts && turn.finishes) {
          return measure(
              turn.row, turn.lane,
              applier(turn.earlier, turn.lane, RowWriter(grad_x, width),
                      RowWriter(grad_gate, width)));
        }
        if (turn.finishes)
          ForPacks(width, applier(turn.earlier, turn.lane, grad_x, grad_gate));
        if (turn.starts) measure(turn.row, turn.lane, [](auto /*at*/) {});
      },
      [&](int64_t /*first*/, int64_t count) {
        const Vec r = RstdOf(squares.Results(count), width, p.eps);
        Write(rstd, r);
        Write(means, dots.Results(count) * r / static_cast<float>(width));
        grad_weight.EndRows(count);
      });
  *sums = grad_weight;
}

struct GatedNormBackward : Provider {
  static int64_t Tasks(const Context& context,
                       const GatedNormBackwardProblem& p) {
    return TaskCount(context, p.rows.count, 6 * p.rows.count * p.width);
  }

  // The sums for the weight's gradient come before the rest of the scratch.
  static int64_t Floats(int64_t width) {
    return ColumnSums::Floats(width) + RowFloats(width);
  }

  static Answer Accepts(const Context& context,
                        const GatedNormBackwardProblem& p) {
    return Tuned(TaskBytes(Tasks(context, p), Floats(p.width)));
  }

  static treadle_status Run(const Context& context,
                            const GatedNormBackwardProblem& p) {
    const Format format =
        FormatOf(p.x, p.gate, p.grad_out, p.grad_x, p.grad_gate);
    const auto widen = TREADLE_INSTANCE(WidenGain, format);
    const auto kernel = TREADLE_INSTANCE(GatedNormBackwardRows, format);
    const auto store = TREADLE_INSTANCE(NarrowRow, format);
    const int64_t tasks = Tasks(context, p);
    ParallelFor(context, p.rows.count, tasks, [&](int64_t task, Range rows) {
      float* const memory = TaskFloats(context, task, Floats(p.width));
      float* const scratch = memory + ColumnSums::Floats(p.width);
      ColumnSums sums(memory, p.width);
      widen(p.weight, -0.0F, p.width, scratch);
      ForBlocks(p.rows, rows, p.width,
                [&](const Block& block) { kernel(p, block, scratch, &sums); });
      sums.Flush();
    });
    if (p.grad_weight) {
      store(SumOverTasks(context, tasks, Floats(p.width), p.width),
            p.grad_weight, p.width);
    }
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<GatedNorm, GatedNormOps> kGatedNorm;
const IsaRegistration<GatedNormBackward, GatedNormBackwardOps>
    kGatedNormBackward;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
