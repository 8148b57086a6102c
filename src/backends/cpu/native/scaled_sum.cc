// Weighted sums over some axes, and scaled copies.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "backends/cpu/native/tasks.h"
#include "backends/cpu/steps.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// The axes of x that are kept, or those that are summed, as rows.
struct Axes {
  RowShape rows;
  int64_t width = 0;
  Operand x, weights, out;
};

Axes AxesOf(const ScaledSum& step, bool summed) {
  Tensor x = step.x;
  Tensor weights = step.weights != nullptr ? *step.weights : Tensor();
  for (int axis = 0; axis < x.rank; ++axis) {
    if ((step.out.shape[axis] == 1) != summed) x.shape[axis] = 1;
  }
  Axes axes;
  axes.width = BindElements(
      x,
      {{&x, &axes.x},
       {step.weights != nullptr ? &weights : nullptr, &axes.weights},
       {summed ? nullptr : &step.out, &axes.out}},
      &axes.rows);
  return axes;
}

// A row of weights, which are often one value, or absent.
class Weights {
 public:
  explicit Weights(const Vector& row)
      : row_(row),
        varies_(row && row.step != 0),
        value_(row ? *static_cast<const float*>(row.data) : 1) {}

  template <typename At>
  Pack Load(At at) const {
    return varies_ ? row_.Load(at) : Pack(value_);
  }

 private:
  AnyRows row_;
  bool varies_;
  float value_;
};

// Adjacent elements of the result, and the first term of each.
struct SumTargets {
  Vector x, weights, out;
  int64_t width;
};

[[gnu::flatten]] void ScaleRow(const SumTargets& t, float factor) {
  const AnyRows x(t.x, 0, t.width);
  const AnyRows out(t.out, 0, t.width);
  const Weights weights(t.weights);
  ForPacks(t.width, [&](auto at) {
    out.Store(at, x.Fetch(at) * weights.Load(at) * factor);
  });
}

// The first term's row of `operand`, moved to another term.
Vector AtTerm(const Vector& first, const Axes& terms, const Operand& operand,
              int64_t row, int64_t column) {
  return Offset(first, terms.rows.Offset(operand, row) + column * operand.step);
}

// Vectorised over adjacent results.
[[gnu::flatten]] void SumDown(const SumTargets& t, const Axes& terms,
                              float factor) {
  constexpr int64_t kStretch = 2048;
  alignas(64) float memory[ColumnSums::Floats(kStretch)];
  // The gradient of a sum has equal terms, whose roundings do not cancel. Runs
  // of this length keep both chains of additions short.
  const auto run = std::max<int64_t>(
      32, std::llround(std::sqrt(terms.rows.count * terms.width)));
  for (int64_t begin = 0; begin < t.width; begin += kStretch) {
    const int64_t width = std::min(kStretch, t.width - begin);
    const ColumnSums sums(memory, width);
    int64_t added = 0;
    for (int64_t row = 0; row < terms.rows.count; ++row) {
      for (int64_t i = 0; i < terms.width; ++i) {
        const AnyRows x(AtTerm(From(t.x, begin), terms, terms.x, row, i),
                        terms.x.step, width);
        const Weights weights(
            AtTerm(From(t.weights, begin), terms, terms.weights, row, i));
        ForPacks(width, [&](auto at) {
          sums.Add(at.index, x.Fetch(at), weights.Load(at));
        });
        if (++added % run == 0) sums.Flush();
      }
    }
    sums.Flush();
    ScaleRow({{memory}, {}, From(t.out, begin), width}, factor);
  }
}

// Vectorised over the terms of one result.
[[gnu::flatten]] void SumAlong(const SumTargets& t, const Axes& terms,
                               float factor) {
  constexpr int64_t kStretch = 8192;
  for (int64_t i = 0; i < t.width; ++i) {
    double total = 0;
    for (int64_t row = 0; row < terms.rows.count; ++row) {
      for (int64_t begin = 0; begin < terms.width; begin += kStretch) {
        const auto stretch = [&](const Vector& first, const Operand& operand) {
          Vector result = AtTerm(From(first, i), terms, operand, row, begin);
          result.step = operand.step;
          return result;
        };
        const AnyRows x(stretch(t.x, terms.x));
        const Weights weights(stretch(t.weights, terms.weights));
        Pack dot = 0.0F;
        ForPacks(std::min(kStretch, terms.width - begin), [&](auto at) {
          dot = Fma(x.Load(at), Padded<Format::kAny>(at, weights.Load(at), 0),
                    dot);
        });
        total += SumOf(dot);
      }
    }
    Set(t.out, i, static_cast<float>(total * factor));
  }
}

void Sum(const Context& context, const ScaledSum& step) {
  const Axes kept = AxesOf(step, false);
  const Axes terms = AxesOf(step, true);
  const int64_t count = terms.rows.count * terms.width;
  const bool along = terms.x.step == 1 && terms.width > 1;
  const auto run = [&](const Block& block) {
    for (int64_t row = block.first; row < block.first + block.count; ++row) {
      const auto of = [&](const Operand& operand) {
        return From(kept.rows.Row(operand, row), block.column);
      };
      const SumTargets targets{of(kept.x), of(kept.weights), of(kept.out),
                               block.width};
      if (count == 1) {
        ScaleRow(targets, step.factor);
      } else {
        // With no terms the result is 0, whatever the factor.
        (along ? SumAlong : SumDown)(targets, terms,
                                     count > 0 ? step.factor : 0);
      }
    }
  };
  ShareElements(context, kept.rows.count * kept.width, count, [&](Range share) {
    ForElementBlocks(kept.rows, kept.width, share, run);
  });
}

TREADLE_END_KERNELS

[[maybe_unused]] const bool kHasScaledSum =
    ActiveIsa() == kIsa && (run_scaled_sum = &Sum) != nullptr;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
