// How a kernel walks its share of a problem, and where it keeps f32 values.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_TASKS_H_
#define TREADLE_BACKENDS_CPU_NATIVE_TASKS_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/rows.h"
#include "backends/cpu/threads.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// A block of rows that are evenly spaced in every operand.
struct Block {
  const RowShape& shape;
  int64_t first, count;
  int64_t column, width;

  template <Format F>
  Rows<F> Of(const Operand& operand, Access access = {}) const {
    return {From(shape.Row(operand, first), column), StrideOf(operand), width,
            access};
  }

  int64_t StrideOf(const Operand& operand) const {
    return operand.strides[shape.rank - 1];
  }

  // The first row of an f32 operand.
  float* Floats(const Operand& operand) const {
    return static_cast<float*>(shape.Row(operand, first).data);
  }
};

// Calls body(block) for blocks that cover a range of whole rows.
template <typename Body>
void ForBlocks(const RowShape& shape, Range rows, int64_t width,
               const Body& body) {
  const int64_t run = shape.extents[shape.rank - 1];
  while (rows.begin < rows.end) {
    const int64_t place = rows.begin < run ? rows.begin : rows.begin % run;
    const int64_t count = std::min(run - place, rows.end - rows.begin);
    body(Block{shape, rows.begin, count, 0, width});
    rows.begin += count;
  }
}

// Likewise for a range of elements, which may start and end inside rows.
template <typename Body>
void ForElementBlocks(const RowShape& shape, int64_t width, Range elements,
                      const Body& body) {
  while (elements.begin < elements.end) {
    const int64_t row = elements.begin < width ? 0 : elements.begin / width;
    const int64_t column = elements.begin - row * width;
    const int64_t left = elements.end - elements.begin;
    if (column > 0 || left <= width) {
      const int64_t columns = std::min(width - column, left);
      body(Block{shape, row, 1, column, columns});
      elements.begin += columns;
    } else {
      const int64_t rows = left / width;
      ForBlocks(shape, {row, row + rows}, width, body);
      elements.begin += rows * width;
    }
  }
}

// Calls body(range) for shares of `count` elements that start on cache lines.
// `cost` is the work for one element, in the units of kWorkOfTask.
template <typename Body>
void ShareElements(const Context& context, int64_t count, int64_t cost,
                   const Body& body) {
  const int64_t lines = CeilDiv(count, kCacheLine);
  ParallelFor(context, lines, TaskCount(context, lines, count * cost),
              [&](int64_t /*task*/, Range share) {
                body(Range{share.begin * kCacheLine,
                           std::min(share.end * kCacheLine, count)});
              });
}

// A large output gets non-temporal stores, unless it overwrites an input, whose
// lines are in the cache already.
template <typename... Inputs>
Access Output(int64_t elements, const Vector& out, const Inputs&... inputs) {
  return {.streams = BypassesCache(elements * SizeOf(out.dtype)) &&
                     ((out.data != inputs.data) && ...)};
}

// Likewise for results whose arithmetic takes as long as their memory.
template <typename... Inputs>
Access CostlyOutput(int64_t elements, const Vector& out,
                    const Inputs&... inputs) {
  Access access = Output(elements, out, inputs...);
  access.flushes = kHasPairs && PrefersPairs();
  return access;
}

// For a gate or a value, which may be the two halves of one tensor's rows.
inline Access Alongside(const Vector& own, const Vector& other) {
  return {.runs = 3,
          .partner = reinterpret_cast<intptr_t>(other.data) -
                     reinterpret_cast<intptr_t>(own.data)};
}

// A small matrix of f32 in scratch memory.
struct Floats {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

// A task's own floats in the workspace, whole cache lines apart.
inline size_t TaskBytes(int64_t tasks, int64_t floats) {
  return tasks * RoundUp(floats, kPack * 4) * sizeof(float);
}
inline float* TaskFloats(const Context& context, int64_t task, int64_t floats) {
  return static_cast<float*>(context.workspace) +
         TaskBytes(task, floats) / sizeof(float);
}

// A task's floats, padded to whole packs. They are on the stack if they are
// few, so that small calls need no workspace.
class Scratch {
 public:
  static constexpr int64_t kStackFloats = 8192;

  static size_t WorkspaceSize(int64_t tasks, int64_t floats) {
    return floats <= kStackFloats ? 0 : TaskBytes(tasks, floats);
  }

  Scratch(const Context& context, int64_t task, int64_t floats)
      : data_(floats <= kStackFloats ? stack_
                                     : TaskFloats(context, task, floats)) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  float* data() const { return data_; }

 private:
  alignas(64) float stack_[kStackFloats];
  float* data_;
};

// Sums of columns over many rows. Recent rows are summed apart from the total,
// which keeps rounding errors from growing with their number.
class ColumnSums {
 public:
  static constexpr int64_t Floats(int64_t width) {
    return 2 * RoundUp(width, kPack);
  }

  // The totals are the first floats of `memory`, once Flush() has been called.
  ColumnSums(float* memory, int64_t width)
      : totals_(memory), width_(RoundUp(width, kPack)) {
    std::fill_n(totals_, 2 * width_, 0.0F);
  }

  void Add(int64_t index, Pack x, Pack y) const {
    float* recent = totals_ + width_ + index;
    WritePack(recent, Fma(x, y, ReadPack(recent)));
  }

  void EndRows(int64_t count) {
    rows_ += count;
    if (rows_ < 256) return;
    rows_ = 0;
    Flush();
  }

  void Flush() const { MoveSums(totals_ + width_, totals_, width_); }

  // Adds `from` to `to`, and clears it.
  [[gnu::noinline]] static void MoveSums(float* from, float* to,
                                         int64_t width) {
    for (int64_t i = 0; i < width; i += kPack) {
      WritePack(to + i, ReadPack(to + i) + ReadPack(from + i));
      WritePack(from + i, 0.0F);
    }
  }

 private:
  float* totals_;
  int64_t width_;
  int64_t rows_ = 0;  // Since the last flush.
};

// Adds every task's first `width` floats to those of the first task, in order.
inline float* SumOverTasks(const Context& context, int64_t tasks,
                           int64_t floats, int64_t width) {
  float* first = TaskFloats(context, 0, floats);
  for (int64_t task = 1; task < tasks; ++task) {
    ColumnSums::MoveSums(TaskFloats(context, task, floats), first, width);
  }
  return first;
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_TASKS_H_
