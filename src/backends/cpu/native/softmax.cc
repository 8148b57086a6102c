// Causal softmax and its gradient.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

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

// Visible() for consecutive rows, with no division.
class VisibleColumns {
 public:
  VisibleColumns(const CausalRows& p, int64_t row)
      : next_(p.Visible(row)), least_(p.Visible(0)), most_(p.width) {}

  int64_t Next() {
    return std::exchange(next_, next_ < most_ ? next_ + 1 : least_);
  }

 private:
  int64_t next_, least_, most_;
};

int64_t SoftmaxFloats(int64_t width) {
  return RowsAtOnce(width) * RoundUp(width, kPack);
}

template <Format F>
[[gnu::flatten]] void SoftmaxBlock(const SoftmaxProblem& p, const Block& block,
                                   float* scratch) {
  const int64_t width = p.width;
  const int64_t group = RowsAtOnce(width);
  const float scale = p.scale;
  const auto x = block.Of<F>(p.x);
  const auto out =
      block.Of<F>(p.out, Streams(p.rows.count * width, p.out, p.x));
  const Floats scores{scratch, RoundUp(width, kPack)};
  VisibleColumns columns(p, block.first);
  for (int64_t first = 0; first < block.count; first += group) {
    const int64_t rows = std::min(group, block.count - first);
    int64_t visible[kMostRows];
    float found[kMostRows];  // The maxima, and then the reciprocal sums.
    for (int64_t i = 0; i < rows; ++i) {
      visible[i] = columns.Next();
      Pack tops = -INFINITY;
      ForPacks(visible[i], [&](auto at) {
        const Pack score =
            Padded<F>(at, x[first + i].Load(at) * scale, -INFINITY);
        WritePack(scores[i] + at.index, score);
        tops = Max(tops, score);
      });
      found[i] = MaxOf(tops);
    }
    for (int64_t i = 0; i < rows; ++i) {
      // Memory would be idle during the exponentials.
      const auto next = x[std::min(first + i + group, block.count - 1)];
      const Pack top = found[i];
      Pack sums = 0.0F;
      for (int64_t j = 0; j < visible[i]; j += kPack) {
        next.Prefetch(Whole{j});
        out[first + i].Prepare(Whole{j});
        const Pack weight = ExpOfBounded(ReadPack(scores[i] + j) - top);
        WritePack(scores[i] + j, weight);
        sums = sums + weight;
      }
      found[i] = 1 / SumOf(sums);
    }
    for (int64_t i = 0; i < rows; ++i) {
      const Pack share = found[i];
      StoreVisible(out[first + i], visible[i], width, [&](auto at) {
        return ReadPack(scores[i] + at.index) * share;
      });
    }
  }
}

template <Format F>
[[gnu::flatten]] void SoftmaxBackwardBlock(const SoftmaxBackwardProblem& p,
                                           const Block& block) {
  struct Measured {
    int64_t visible;
    float mean;
  };
  const int64_t width = p.width;
  const float scale = p.scale;
  const auto y = block.Of<F>(p.out);
  const auto dy = block.Of<F>(p.grad_out);
  const auto dx = block.Of<F>(
      p.grad_x, Streams(p.rows.count * width, p.grad_x, p.out, p.grad_out));
  VisibleColumns columns(p, block.first);
  InTwoPasses(
      block.count, width,
      [&](int64_t row) {
        const int64_t visible = columns.Next();
        Pack dot = 0.0F;
        ForPacks(visible, [&](auto at) {
          dot = Fma(y[row].Load(at), dy[row].Load(at), dot);
        });
        return Measured{visible, SumOf(dot)};
      },
      [&](int64_t row, Measured whole) {
        const int64_t next = std::min(row + RowsAtOnce(width), block.count - 1);
        StoreVisible(dx[row], whole.visible, width, [&](auto at) {
          y[next].Prefetch(at);
          dy[next].Prefetch(at);
          return y[row].Load(at) * scale * (dy[row].Load(at) - whole.mean);
        });
      });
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
    return Tuned(Scratch::WorkspaceSize(CausalTasks(context, p),
                                        SoftmaxFloats(p.width)));
  }

  static treadle_status Run(const Context& context, const SoftmaxProblem& p) {
    const Format format = FormatOf(p.x, p.out);
    const auto kernel = TREADLE_INSTANCE(SoftmaxBlock, format);
    const int64_t tasks = CausalTasks(context, p);
    ParallelFor(context, tasks, tasks, [&](int64_t task, Range /*share*/) {
      const Scratch scores(context, task, SoftmaxFloats(p.width));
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
