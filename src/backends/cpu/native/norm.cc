// The RMS norms and their gradients.
#include "backends/cpu/native/norm.h"

#include <cstdint>

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

template <Format F>
[[gnu::flatten]] void NormBlock(const NormProblem& p, const Block& block) {
  const int64_t width = p.width;
  const float eps = p.eps;
  const bool rounds = p.round_before_weight;
  const Gain<F> gain(p.weight, p.weight_offset);
  const auto x = block.Of<F>(p.x);
  const auto residual = block.Of<F>(p.residual);
  const auto normalized = residual ? block.Of<F>(p.sum) : x;
  const auto out =
      block.Of<F>(p.out, Streams(p.rows.count * width, p.out, p.x, p.residual));
  float* const rstd = block.Floats(p.rstd);
  const int64_t rstd_stride = block.StrideOf(p.rstd);
  InTwoPasses(
      block.count, width,
      [&](int64_t row) {
        return residual ? RstdOfSum(x[row], residual[row], normalized[row],
                                    width, eps)
                        : RstdOf(x[row], width, eps);
      },
      [&](int64_t row, float r) {
        const auto from = normalized[row];
        const auto to = out[row];
        ForPacks(width, [&](auto at) {
          Pack normal = from.Load(at) * r;
          if (rounds) normal = from.Round(normal);
          to.Store(at, normal * gain.Load(at));
        });
        if (rstd != nullptr) rstd[row * rstd_stride] = r;
      });
}

struct Norm : Provider {
  static treadle_status Run(const Context& context, const NormProblem& p) {
    const Format format = FormatOf(p.x, p.residual, p.sum, p.out, p.weight);
    const auto kernel = TREADLE_INSTANCE(NormBlock, format);
    const int64_t work = p.rows.count * p.width * (p.residual ? 2 : 1);
    ParallelFor(context, p.rows.count, TaskCount(context, p.rows.count, work),
                [&](int64_t /*task*/, Range rows) {
                  ForBlocks(p.rows, rows, p.width,
                            [&](const Block& block) { kernel(p, block); });
                });
    return TREADLE_OK;
  }
};

template <Format F>
[[gnu::flatten]] void NormBackwardBlock(const NormBackwardProblem& p,
                                        const Block& block, ColumnSums* sums) {
  const int64_t width = p.width;
  const bool has_sums = static_cast<bool>(p.grad_weight);
  const bool streams =
      Streams(p.rows.count * width, p.grad_x, p.grad_out, p.grad_sum, p.x);
  const Gain<F> gain(p.weight, p.weight_offset);
  const auto x = block.Of<F>(p.x);
  const auto grad_out = block.Of<F>(p.grad_out);
  const auto grad_sum = block.Of<F>(p.grad_sum);
  const auto grad_x = block.Of<F>(p.grad_x, streams);
  const auto grad_residual = block.Of<F>(p.grad_residual, streams);
  const float* const rstd = block.Floats(p.rstd);
  const int64_t rstd_stride = block.StrideOf(p.rstd);
  ColumnSums grad_weight = *sums;
  InTwoPasses(
      block.count, width,
      [&](int64_t row) {
        const float r = rstd[row * rstd_stride];
        Dot dot;
        ForPacks(width, [&](auto at) {
          const Pack normal = Padded<F>(at, x[row].Fetch(at) * r, 0);
          const Pack dy = grad_out[row].Fetch(at);
          dot.Add(dy * gain.Load(at), normal);
          if (has_sums) grad_weight.Add(at.index, dy, normal);
        });
        grad_weight.EndRow();
        return RowGradient{r, dot.Total() / static_cast<float>(width)};
      },
      [&](int64_t row, RowGradient whole) {
        ForPacks(width, [&](auto at) {
          Pack dx = whole.InputGradient(grad_out[row].Load(at) * gain.Load(at),
                                        x[row].Load(at) * whole.rstd);
          if (grad_sum) dx = dx + grad_sum[row].Fetch(at);
          grad_x[row].Store(at, dx);
          if (grad_residual) grad_residual[row].Store(at, dx);
        });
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

  static Answer Accepts(const Context& context, const NormBackwardProblem& p) {
    return Tuned(
        TaskBytes(Tasks(context, p), ColumnSums::Floats(SumsWidth(p))));
  }

  static treadle_status Run(const Context& context,
                            const NormBackwardProblem& p) {
    const Format format = FormatOf(p.x, p.grad_out, p.grad_sum, p.grad_x,
                                   p.grad_residual, p.weight);
    const auto kernel = TREADLE_INSTANCE(NormBackwardBlock, format);
    const int64_t tasks = Tasks(context, p);
    const int64_t width = SumsWidth(p);
    const int64_t floats = ColumnSums::Floats(width);
    ParallelFor(context, p.rows.count, tasks, [&](int64_t task, Range rows) {
      ColumnSums sums(TaskFloats(context, task, floats), width);
      ForBlocks(p.rows, rows, p.width,
                [&](const Block& block) { kernel(p, block, &sums); });
      sums.Flush();
    });
    const auto store = TREADLE_INSTANCE(NarrowRow, format);
    store(SumOverTasks(context, tasks, floats, width), p.grad_weight, width);
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Norm, NormOps> kNorm;
const IsaRegistration<NormBackward, NormBackwardOps> kNormBackward;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
