// Causal softmax and its gradient.
#include "ops/softmax.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "backends/cpu/native/pipeline.h"
#include "backends/cpu/native/transcendental.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// From `begin` on, stores value(at) in the visible columns and zeros in the
// rest.
template <Format F, typename Value>
void StoreVisible(const RowWriter<F>& out, int64_t begin, int64_t visible,
                  int64_t width, const Value& value) {
  ForPacks(begin, width, [&](auto at) {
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

// A row's first pass is too short to wait for memory, so it is prefetched a few
// groups ahead.
int64_t RowsAhead(int64_t width) {
  return RowsAtOnce(width) *
         std::clamp<int64_t>(16384 / std::max<int64_t>(width, 1), 1, 3);
}

// Prefetches the packs that a row `ahead` rows later sees beyond `visible`.
template <Format F>
[[gnu::always_inline]] inline void PrefetchNewlyVisible(const Rows<F>& later,
                                                        int64_t visible,
                                                        int64_t ahead,
                                                        int64_t width) {
  for (Whole at{RoundUp(visible, kPack)};
       at.index < std::min(visible + ahead, width); at.index += kPack) {
    later.Prefetch(at);
  }
}

// Pipelined: one loop computes a row's exponentials and stores an earlier row.
template <Format F>
[[gnu::flatten]] void SoftmaxBlock(const SoftmaxProblem& p, const Block& block,
                                   float* scratch) {
  const int64_t width = p.width;
  const int64_t group = RowsAtOnce(width);
  const int64_t ahead = RowsAhead(width);
  const float scale = p.scale;
  const auto xs = block.Of<F>(p.x);
  const auto outs =
      block.Of<F>(p.out, CostlyOutput(p.rows.count * width, p.out, p.x));
  const Floats kept{scratch, RoundUp(width, kPack)};
  VisibleColumns measured(p, block.first);
  VisibleColumns started = measured;
  VisibleColumns finished = measured;
  Maxima maxima;
  Sums totals;
  float tops[kLanes] = {};
  float shares[kLanes] = {};
  const auto score = [&](const Rows<F>& x, auto at) {
    return Padded<F>(at, x.Load(at) * scale, -INFINITY);
  };
  const auto find_tops = [&](int64_t first) {
    const int64_t count = std::min(group, block.count - first);
    for (int64_t i = 0; i < count; ++i) {
      const auto x = xs[first + i];
      Pack top = -INFINITY;
      ForPacks(measured.Next(), [&](auto at) { top = Max(top, score(x, at)); });
      maxima.Set(i, top);
    }
    Write(tops, maxima.Results(count));
  };
  const auto take = [&](Turn turn) {
    if (turn.starts && turn.lane == 0) find_tops(turn.row);
    const int64_t visible = turn.starts ? started.Next() : 0;
    const int64_t earlier = turn.finishes ? finished.Next() : 0;
    const auto x = xs[turn.row];
    const auto next = xs[std::min(turn.row + ahead, block.count - 1)];
    PrefetchNewlyVisible(next, visible, ahead, width);
    const RowWriter out(outs[turn.earlier], width);
    float* const weights = kept[turn.lane];
    const Pack top = tops[turn.lane];
    const Pack share = shares[turn.lane];
    Pack sum = 0.0F;
    const auto weigh = [&](auto at) {
      next.Prefetch(at);
      const Pack weight = ExpOfBounded(score(x, at) - top);
      WritePack(weights + at.index, weight);
      sum = sum + weight;
    };
    const auto result = [&](auto at) {
      return ReadPack(weights + at.index) * share;
    };
    Whole at{0};
    for (; at.index + kPack <= std::min(visible, earlier); at.index += kPack) {
      out.Store(at, result(at));
      weigh(at);
    }
    if (turn.finishes) StoreVisible(out, at.index, earlier, width, result);
    ForPacks(at.index, visible, weigh);
    totals.Set(turn.lane, sum);
  };
  ForGroups(block.count, group, take, [&](int64_t /*first*/, int64_t count) {
    Write(shares, 1.0F / totals.Results(count));
  });
}

template <Format F>
[[gnu::flatten]] void SoftmaxBackwardBlock(const SoftmaxBackwardProblem& p,
                                           const Block& block) {
  const int64_t width = p.width;
  const int64_t group = RowsAtOnce(width);
  const int64_t ahead = RowsAhead(width);
  const float scale = p.scale;
  const auto ys = block.Of<F>(p.out);
  const auto dys = block.Of<F>(p.grad_out);
  const auto dxs = block.Of<F>(
      p.grad_x,
      CostlyOutput(p.rows.count * width, p.grad_x, p.out, p.grad_out));
  VisibleColumns started(p, block.first);
  VisibleColumns finished = started;
  Sums dots;
  float means[kLanes];
  const auto take = [&](Turn turn) {
    if (turn.finishes) {
      const int64_t next = std::min(turn.earlier + ahead, block.count - 1);
      const int64_t visible = finished.Next();
      PrefetchNewlyVisible(ys[next], visible, ahead, width);
      PrefetchNewlyVisible(dys[next], visible, ahead, width);
      StoreVisible(
          RowWriter(dxs[turn.earlier], width), 0, visible, width,
          [&, y = ys[turn.earlier], dy = dys[turn.earlier], next_y = ys[next],
           next_dy = dys[next], mean = means[turn.lane]](auto at) {
            next_y.Prefetch(at);
            next_dy.Prefetch(at);
            return y.Load(at) * scale * (dy.Load(at) - mean);
          });
    }
    if (!turn.starts) return;
    Pack dot = 0.0F;
    ForPacks(started.Next(),
             [&, y = ys[turn.row], dy = dys[turn.row]](auto at) {
               dot = Fma(y.Load(at), dy.Load(at), dot);
             });
    dots.Set(turn.lane, dot);
  };
  ForGroups(block.count, group, take, [&](int64_t /*first*/, int64_t count) {
    Write(means, dots.Results(count));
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
    return Tuned(
        Scratch::WorkspaceSize(CausalTasks(context, p), GroupFloats(p.width)));
  }

  static treadle_status Run(const Context& context, const SoftmaxProblem& p) {
    const Format format = FormatOf(p.x, p.out);
    const auto kernel = TREADLE_INSTANCE(SoftmaxBlock, format);
    const int64_t tasks = CausalTasks(context, p);
    ParallelFor(context, tasks, tasks, [&](int64_t task, Range /*share*/) {
      const Scratch scores(context, task, GroupFloats(p.width));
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
