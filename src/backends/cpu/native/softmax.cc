// Causal softmax and its gradient.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "backends/cpu/native/functions.h"
#include "backends/cpu/native/tasks.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// Stores value(at) in the visible columns and zeros in the rest.
template <Format F, typename Value>
void StoreVisible(const Rows<F>& out, int64_t visible, int64_t width,
                  const Value& value) {
  ForPacks(width, [&](auto at) {
    Pack result = 0.0F;
    if (at.index + kPack <= visible) {
      result = value(Whole{at.index});
    } else if (at.index < visible) {
      const Part last{at.index, visible - at.index};
      result = Padded<F>(last, value(last), 0);
    }
    out.Store(at, result);
  });
}

template <Format F>
[[gnu::flatten]] void SoftmaxBlock(const SoftmaxProblem& p, const Block& block,
                                   float* scores) {
  const float scale = p.scale;
  const auto x = block.Of<F>(p.x);
  const auto out =
      block.Of<F>(p.out, Streams(p.rows.count * p.width, p.out, p.x));
  int64_t visible = p.Visible(block.first);
  for (int64_t row = 0; row < block.count; ++row) {
    Pack tops = -INFINITY;
    ForPacks(visible, [&](auto at) {
      const Pack score = Padded<F>(at, x[row].Load(at) * scale, -INFINITY);
      WritePack(scores + at.index, score);
      tops = Max(tops, score);
    });
    const float top = MaxOf(tops);
    Pack sums = 0.0F;
    // Memory would be idle during the exponentials.
    const auto next = x[std::min(row + 1, block.count - 1)];
    for (int64_t i = 0; i < visible; i += kPack) {
      next.Prefetch(Whole{i});
      out[row].Prepare(Whole{i});
      const Pack weight = ExpOfBounded(ReadPack(scores + i) - top);
      WritePack(scores + i, weight);
      sums = sums + weight;
    }
    const float share = 1 / SumOf(sums);
    StoreVisible(out[row], visible, p.width,
                 [&](auto at) { return ReadPack(scores + at.index) * share; });
    visible = visible < p.width ? visible + 1 : p.width - p.queries + 1;
  }
}

template <Format F>
[[gnu::flatten]] void SoftmaxBackwardBlock(const SoftmaxBackwardProblem& p,
                                           const Block& block) {
  const float scale = p.scale;
  const auto y = block.Of<F>(p.out);
  const auto dy = block.Of<F>(p.grad_out);
  const auto dx = block.Of<F>(
      p.grad_x, Streams(p.rows.count * p.width, p.grad_x, p.out, p.grad_out));
  for (int64_t row = 0; row < block.count; ++row) {
    const int64_t visible = p.Visible(block.first + row);
    Dot dot;
    ForPacks(visible,
             [&](auto at) { dot.Add(y[row].Load(at), dy[row].Load(at)); });
    const float mean = dot.Total();
    const int64_t next = std::min(row + 1, block.count - 1);
    StoreVisible(dx[row], visible, p.width, [&](auto at) {
      y[next].Prefetch(at);
      dy[next].Prefetch(at);
      return y[row].Load(at) * scale * (dy[row].Load(at) - mean);
    });
  }
}

int64_t CausalTasks(const Context& context, const CausalRows& p) {
  return TaskCount(context, p.rows.count, 2 * p.rows.count * p.width);
}

// Later rows are longer, so tasks take stripes of rows in turn.
template <typename Body>
void ForStripes(const CausalRows& p, int64_t tasks, int64_t task,
                const Body& body) {
  const int64_t turns = tasks > 1 && p.rows.count >= 64 * tasks ? 8 : 1;
  for (int64_t turn = 0; turn < turns; ++turn) {
    const int64_t place = turn % 2 == 0 ? task : tasks - 1 - task;
    ForBlocks(p.rows, Share(p.rows.count, turns * tasks, turn * tasks + place),
              p.width, body);
  }
}

struct Softmax : Provider {
  static Answer Accepts(const Context& context, const SoftmaxProblem& p) {
    return Tuned(Scratch::WorkspaceSize(CausalTasks(context, p), p.width));
  }

  static treadle_status Run(const Context& context, const SoftmaxProblem& p) {
    const Format format = FormatOf(p.x, p.out);
    const auto kernel = TREADLE_INSTANCE(SoftmaxBlock, format);
    const int64_t tasks = CausalTasks(context, p);
    ParallelFor(context, tasks, tasks, [&](int64_t task, Range /*share*/) {
      const Scratch scores(context, task, p.width);
      ForStripes(p, tasks, task,
                 [&](const Block& block) { kernel(p, block, scores.data()); });
    });
    return TREADLE_OK;
  }
};

struct SoftmaxBackward : Provider {
  static treadle_status Run(const Context& context,
                            const SoftmaxBackwardProblem& p) {
    const Format format = FormatOf(p.out, p.grad_out, p.grad_x);
    const auto kernel = TREADLE_INSTANCE(SoftmaxBackwardBlock, format);
    const int64_t tasks = CausalTasks(context, p);
    ParallelFor(context, tasks, tasks, [&](int64_t task, Range /*share*/) {
      ForStripes(p, tasks, task, [&](const Block& block) { kernel(p, block); });
    });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Softmax, SoftmaxOps> kSoftmax;
const IsaRegistration<SoftmaxBackward, SoftmaxBackwardOps> kSoftmaxBackward;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
