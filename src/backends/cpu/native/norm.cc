// The RMS norms and their gradients.
#include "backends/cpu/native/norm.h"

#include <cstdint>

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// By how many rows Pipeline's second pass follows its first.
constexpr int64_t LagOf(int64_t width) { return width <= 256 ? 2 : 1; }

// Takes each row through a sum and then a pass that needs it:
//   sum = adder(row)(at, sum), over the row's packs;
//   total = conclude(row, sum of the lanes);
//   applier(row, total)(at), over the row's packs.
// One loop applies an earlier row and then sums a later one, so that memory is
// read and written at an even pace, and nothing waits for a reduction.
template <typename Adder, typename Conclude, typename Applier>
void Pipeline(int64_t count, int64_t width, const Adder& adder,
              const Conclude& conclude, const Applier& applier) {
  const int64_t lag = LagOf(width);
  const int64_t whole = width / kPack * kPack;
  const int64_t paired = whole & ~(2 * kPack - 1);
  decltype(conclude(count, 0.0F)) totals[2] = {};
  for (int64_t lead = 0; lead < count + lag; ++lead) {
    const int64_t row = lead - lag;
    const bool adds = lead < count;
    const bool applies = row >= 0;
    const auto add = adder(adds ? lead : 0);
    const auto apply = applier(applies ? row : 0, totals[row & 1]);
    Pack sum = 0.0F;
    int64_t done = 0;
    // Whole lines are written at once: two streams of half lines can be three
    // times slower.
    for (; done < (adds && applies ? paired : 0); done += 2 * kPack) {
      apply(Whole{done});
      apply(Second{done + kPack});
      sum = add(Second{done + kPack}, add(Whole{done}, sum));
    }
    for (int64_t i = done; applies && i < whole; i += kPack) apply(Whole{i});
    for (int64_t i = done; adds && i < whole; i += kPack)
      sum = add(Whole{i}, sum);
    if (whole < width) [[unlikely]] {
      if (applies) apply(Part{whole, width - whole});
      if (adds) sum = add(Part{whole, width - whole}, sum);
    }
    if (adds) totals[lead & 1] = conclude(lead, SumOf(sum));
  }
}

// The scratch holds the gain, and then the sums that are still to be
// normalised.
template <Format F, bool kAdds>
[[gnu::flatten, gnu::noinline]] void NormRows(const NormProblem& p,
                                              const Block& block,
                                              Floats scratch) {
  const int64_t width = p.width;
  const float eps = p.eps;
  const bool rounds = p.round_before_weight;
  const float* const gain = scratch[0];
  const auto output = [&](const Operand& operand) {
    return block.Of<F>(operand,
                       Streams(p.rows.count * width, operand, p.x, p.residual));
  };
  const auto xs = block.Of<F>(p.x);
  const auto residuals = block.Of<F>(p.residual);
  const auto sums = kAdds ? output(p.sum) : xs;
  const auto outs = output(p.out);
  float* const rstd = block.Floats(p.rstd);
  const int64_t rstd_stride = block.StrideOf(p.rstd);
  const auto kept_sum = [&](int64_t row) {
    return kAdds ? scratch[1 + (row & (LagOf(width) - 1))] : nullptr;
  };
  Pipeline(
      block.count, width,
      [&](int64_t row) {
        return [x = xs[row], residual = residuals[row], sum = sums[row],
                kept = kept_sum(row)](auto at, Pack squares) {
          const Pack value =
              kAdds ? StoreSum(x, residual, sum, at) : x.Fetch(at);
          if (kAdds) WritePack(kept + at.index, value);
          return Fma(value, value, squares);
        };
      },
      [&](int64_t row, float squares) {
        const float r = ReciprocalRms(squares, width, eps);
        if (rstd != nullptr) rstd[row * rstd_stride] = r;
        return r;
      },
      [&](int64_t row, float r) {
        return [=, x = sums[row], out = outs[row],
                kept = kept_sum(row)](auto at) {
          Pack normal = (kAdds ? ReadPack(kept + at.index) : x.Load(at)) * r;
          if (rounds) normal = x.RoundBounded(normal);
          out.Store(at, normal * ReadPack(gain + at.index));
        };
      });
}

template <Format F>
void NormShare(const NormProblem& p, Range rows, float* scratch) {
  WidenGain<F>(p.weight, p.weight_offset, p.width, scratch);
  const auto kernel = p.residual ? &NormRows<F, true> : &NormRows<F, false>;
  ForBlocks(p.rows, rows, p.width, [&](const Block& block) {
    kernel(p, block, {scratch, RoundUp(p.width, kPack)});
  });
}

struct Norm : Provider {
  static int64_t Tasks(const Context& context, const NormProblem& p) {
    return TaskCount(context, p.rows.count,
                     p.rows.count * p.width * (p.residual ? 2 : 1));
  }

  static int64_t Floats(const NormProblem& p) {
    return RoundUp(p.width, kPack) * (p.residual ? 1 + LagOf(p.width) : 1);
  }

  static Answer Accepts(const Context& context, const NormProblem& p) {
    return Tuned(Scratch::WorkspaceSize(Tasks(context, p), Floats(p)));
  }

  static treadle_status Run(const Context& context, const NormProblem& p) {
    const Format format = FormatOf(p.x, p.residual, p.sum, p.out);
    const auto kernel = TREADLE_INSTANCE(NormShare, format);
    ParallelFor(context, p.rows.count, Tasks(context, p),
                [&](int64_t task, Range rows) {
                  const Scratch scratch(context, task, Floats(p));
                  kernel(p, rows, scratch.data());
                });
    return TREADLE_OK;
  }
};

template <Format F>
[[gnu::flatten]] void NormBackwardBlock(const NormBackwardProblem& p,
                                        const Block& block, const float* gain,
                                        ColumnSums* sums) {
  const int64_t width = p.width;
  const bool has_sums = static_cast<bool>(p.grad_weight);
  const bool adds = static_cast<bool>(p.grad_sum);
  const bool copies = static_cast<bool>(p.grad_residual);
  const bool streams =
      Streams(p.rows.count * width, p.grad_x, p.grad_out, p.grad_sum, p.x);
  const auto xs = block.Of<F>(p.x);
  const auto grad_outs = block.Of<F>(p.grad_out);
  const auto grad_sums = block.Of<F>(p.grad_sum);
  const auto grad_xs = block.Of<F>(p.grad_x, streams);
  const auto grad_residuals = block.Of<F>(p.grad_residual, streams);
  const float* const rstd = block.Floats(p.rstd);
  const int64_t rstd_stride = block.StrideOf(p.rstd);
  ColumnSums grad_weight = *sums;
  Pipeline(
      block.count, width,
      [&](int64_t row) {
        return [=, x = xs[row], grad_out = grad_outs[row]](auto at, Pack dot) {
          return Fma(grad_out.Fetch(at) * ReadPack(gain + at.index),
                     x.Fetch(at), dot);
        };
      },
      [&](int64_t row, float dot) {
        grad_weight.EndRow();
        return RowGradient::Of(rstd[row * rstd_stride], dot, width);
      },
      [&](int64_t row, RowGradient whole) {
        return [&, whole, x = xs[row], grad_out = grad_outs[row],
                grad_sum = grad_sums[row], grad_x = grad_xs[row],
                grad_residual = grad_residuals[row]](auto at) {
          const Pack dy = grad_out.Load(at);
          const Pack normal = x.Load(at) * whole.rstd;
          Pack dx = whole.InputGradient(dy * ReadPack(gain + at.index), normal);
          if (has_sums) [[likely]]
            grad_weight.Add(at.index, dy, normal);
          if (adds) dx = dx + grad_sum.Fetch(at);
          grad_x.Store(at, dx);
          if (copies) [[unlikely]]
            grad_residual.Store(at, dx);
        };
      });
  *sums = grad_weight;
}

struct NormBackward : Provider {
  static int64_t Tasks(const Context& context, const NormBackwardProblem& p) {
    return TaskCount(context, p.rows.count, 2 * p.rows.count * p.width);
  }

  static int64_t SumsWidth(const NormBackwardProblem& p) {
    return p.grad_weight ? p.width : 0;
  }

  // A task has its sums, and then the gain.
  static int64_t Floats(const NormBackwardProblem& p) {
    return ColumnSums::Floats(SumsWidth(p)) + RoundUp(p.width, kPack);
  }

  static Answer Accepts(const Context& context, const NormBackwardProblem& p) {
    return Tuned(TaskBytes(Tasks(context, p), Floats(p)));
  }

  static treadle_status Run(const Context& context,
                            const NormBackwardProblem& p) {
    const Format format =
        FormatOf(p.x, p.grad_out, p.grad_sum, p.grad_x, p.grad_residual);
    const auto widen = TREADLE_INSTANCE(WidenGain, format);
    const auto kernel = TREADLE_INSTANCE(NormBackwardBlock, format);
    const int64_t tasks = Tasks(context, p);
    const int64_t width = SumsWidth(p);
    ParallelFor(context, p.rows.count, tasks, [&](int64_t task, Range rows) {
      float* const memory = TaskFloats(context, task, Floats(p));
      float* const gain = memory + ColumnSums::Floats(width);
      widen(p.weight, p.weight_offset, p.width, gain);
      ColumnSums sums(memory, width);
      ForBlocks(p.rows, rows, p.width,
                [&](const Block& block) { kernel(p, block, gain, &sums); });
      sums.Flush();
    });
    const auto store = TREADLE_INSTANCE(NarrowRow, format);
    store(SumOverTasks(context, tasks, Floats(p), width), p.grad_weight, width);
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Norm, NormOps> kNorm;
const IsaRegistration<NormBackward, NormBackwardOps> kNormBackward;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
