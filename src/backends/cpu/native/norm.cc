// The RMS norms and their gradients.
#include "backends/cpu/native/norm.h"

#include <cstdint>

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// Takes each row through a sum and then a pass that needs it:
//   sum = add(row, at, sum), over the row's packs;
//   total = conclude(row, sum of the lanes);
//   apply(row, at, total), over the row's packs.
// One loop sums a later row while it applies an earlier one, so that memory is
// read and written at an even pace, and nothing waits for a reduction.
template <typename Add, typename Conclude, typename Apply>
void Pipeline(int64_t count, int64_t width, const Add& add,
              const Conclude& conclude, const Apply& apply) {
  const int64_t lag = count > 1 && width <= 256 ? 2 : 1;
  decltype(conclude(count, 0.0F)) totals[2] = {};
  for (int64_t lead = 0; lead < count + lag; ++lead) {
    const int64_t row = lead - lag;
    const auto total = totals[row & 1];
    Pack sum = 0.0F;
    ForPacks(width, [&](auto at) {
      if (lead < count) [[likely]]
        sum = add(lead, at, sum);
      if (row >= 0) [[likely]]
        apply(row, at, total);
    });
    if (lead < count) totals[lead & 1] = conclude(lead, SumOf(sum));
  }
}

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
  Pipeline(
      block.count, width,
      [&](int64_t row, auto at, Pack squares) {
        const Pack value =
            residual ? StoreSum(x[row], residual[row], normalized[row], at)
                     : x[row].Fetch(at);
        return Fma(value, value, squares);
      },
      [&](int64_t row, float squares) {
        const float r = ReciprocalRms(squares, width, eps);
        if (rstd != nullptr) rstd[row * rstd_stride] = r;
        return r;
      },
      [&](int64_t row, auto at, float r) {
        Pack normal = normalized[row].Load(at) * r;
        if (rounds) normal = normalized.Round(normal);
        out[row].Store(at, normal * gain.Load(at));
      });
}

struct Norm : Provider {
  static treadle_status Run(const Context& context, const NormProblem& p) {
    const Format format =
        FormatOf(p.x, p.residual, p.sum, p.out, UnlessFloat32(p.weight));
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
  Pipeline(
      block.count, width,
      [&](int64_t row, auto at, Pack dot) {
        const Pack normal =
            Padded<F>(at, x[row].Fetch(at) * rstd[row * rstd_stride], 0);
        return Fma(grad_out[row].Fetch(at) * gain.Load(at), normal, dot);
      },
      [&](int64_t row, float dot) {
        grad_weight.EndRow();
        return RowGradient{rstd[row * rstd_stride],
                           dot / static_cast<float>(width)};
      },
      [&](int64_t row, auto at, RowGradient whole) {
        const Pack dy = grad_out[row].Load(at);
        const Pack normal = x[row].Load(at) * whole.rstd;
        Pack dx = whole.InputGradient(dy * gain.Load(at), normal);
        if (has_sums) grad_weight.Add(at.index, dy, normal);
        if (grad_sum) dx = dx + grad_sum[row].Fetch(at);
        grad_x[row].Store(at, dx);
        if (grad_residual) grad_residual[row].Store(at, dx);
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
                                   p.grad_residual, UnlessFloat32(p.weight));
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
