// experts and its gradients. A task gathers some of an expert's rows, and
// multiplies them on its own thread.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_EXPERTS_H_
#define TREADLE_BACKENDS_CPU_NATIVE_EXPERTS_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/activation.h"
#include "backends/cpu/native/experts_gradient.h"
#include "backends/cpu/native/experts_product.h"
#include "backends/cpu/native/product.h"
#include "backends/cpu/product_vendor.h"
#include "backends/cpu/slots.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// Of what a task multiplies at once.
inline constexpr int kMostSlots = 516;
inline constexpr int64_t kMostOutputs = 1024;
// Tasks share out the columns in these units. The last also takes the rest.
inline constexpr int64_t kColumnUnit = 32;

struct GatedPack {
  Pack active, slope, factor;
};

// Only SiLU has options.
inline GatedPack GatedOf(const ExpertGate& form, Pack gate, Pack up) {
  const ClampedSilu silu{form.options};
  if (form.activation != Activation::kSilu) {
    const Pack gating = Gating(form.activation, gate);
    const Pack active = Activate(form.activation, gate, gating);
    return {active, SlopeOf(form.activation, gate, gating, active), up};
  }
  const Pack gating = silu.Gating(gate);
  const Pack sigmoid = 1.0F / gating, active = silu.Gate(gate) / gating;
  return {active, Fma(active * (1.0F - sigmoid), silu.alpha, sigmoid),
          silu.Factor(up)};
}

[[gnu::flatten, gnu::noinline]] inline void ActivateRow(
    const ExpertGate& form, const StridedRows& projected, int row,
    const Vector& to) {
  const AnyRows gate(form.Gate(projected, row)), up(form.Up(projected, row));
  const AnyRows hidden(to);
  ForPacks(form.inner, [&](auto at) {
    const GatedPack x = GatedOf(form, gate.Load(at), up.Load(at));
    hidden.Store(at, x.active * x.factor);
  });
}

// Returns the hidden row's part of the weight's gradient.
[[gnu::flatten, gnu::noinline]] inline float DifferentiateRow(
    const GateGradients& p, int slot, float weight) {
  const ExpertGate& form = p.gate;
  const AnyRows gates(form.Gate(p.projected, slot));
  const AnyRows ups(form.Up(p.projected, slot)), hidden(p.hidden.At(slot));
  const AnyRows grad_gate(form.Gate(p.grad_projected, slot));
  const AnyRows grad_up(form.Up(p.grad_projected, slot));
  const float limit = form.options.limit;
  Pack sum = 0.0F;
  ForPacks(form.inner, [&](auto at) {
    const Pack gate = gates.Load(at), up = ups.Load(at);
    const GatedPack x = GatedOf(form, gate, up);
    const Pack unweighted = hidden.Load(at), grad = unweighted * weight;
    sum = Fma(unweighted, x.active * x.factor, sum);
    grad_gate.Store(at, IfLess(limit, gate, 0.0F, grad * x.factor * x.slope));
    grad_up.Store(at, IfLess(limit, Abs(up), 0.0F, grad * x.active));
    hidden.Store(at, x.active * x.factor * weight);
  });
  return SumOf(sum);
}

[[gnu::flatten, gnu::noinline]] inline float DotOfRows(const Vector& a,
                                                       const Vector& b,
                                                       int64_t width) {
  const AnyRows left(a), right(b);
  Pack sum = 0.0F;
  ForPacks(width,
           [&](auto at) { sum = Fma(left.Load(at), right.Load(at), sum); });
  return SumOf(sum);
}

// The sums are whole packs.
[[gnu::flatten, gnu::noinline]] inline void AddWeightedRow(const Vector& row,
                                                           float weight,
                                                           int64_t width,
                                                           float* sums) {
  const AnyRows x(row);
  ForPacks(width, [&](auto at) {
    WritePack(sums + at.index,
              Fma(x.Load(at), weight, ReadPack(sums + at.index)));
  });
}

inline Matrices AsMatrices(const StridedRows& x) { return {{x}, x.stride}; }
inline StridedRows Across(const StridedRows& x) {
  return {{x.data, x.dtype, x.stride}, x.step};
}

// The rows of a weight that give a task's results: one run of them, or one of
// gates and one of ups.
struct WeightRuns {
  int64_t operator()(int64_t output) const {
    return output < length ? firsts[0] + output : firsts[1] + output - length;
  }

  int64_t firsts[2];
  int64_t length, outputs;
};

// What a task multiplies at once.
struct ProductPart {
  int expert;
  ListedRows in;
  WeightRuns runs;
  Vector bias;  // Of all outputs.
  StridedRows results;
  float *copy, *memory;  // Room for a copy of `in`, and the scratch after it.
};

class ExpertSteps {
 public:
  ExpertSteps(const Context& context, const ExpertsBlock& p,
              ExpertsMemory& memory, int64_t least_product_floats = 0)
      : context_(context),
        dtype_(p.dtype),
        choices_(p.choices),
        sorted_(memory.TakeLists(kMostSlots)),
        widest_(std::max(p.width, 2 * p.gate.inner)),
        side_(std::min(widest_, kMostOutputs + 2 * kColumnUnit)) {
    const int64_t rows = std::min(p.choices.slots(), kMostSlots);
    result_floats_ = rows * PaddedStride(side_);
    copy_floats_ = std::max<int64_t>(rows, 1) * PaddedStride(widest_);
    const int64_t of_product =
        std::max(copy_floats_ +
                     std::max(least_product_floats,
                              FloatsToMultiply(std::max(rows, side_), widest_)),
                 UnpackedProduct(Carver(nullptr), side_, widest_).floats());
    task_floats_ = RoundUp(
        std::max(
            result_floats_ + of_product,
            WeightGradient(Carver(nullptr), side_, choices_.slots()).floats()),
        32);
    const double work = (p.choices.slots() + 4.0 * p.choices.experts) *
                        static_cast<double>(p.width * p.gate.inner) / 4;
    tasks_ = TaskCount(context, kMaxWorkers,
                       static_cast<int64_t>(std::min(work, 1e15)));
    scratch_ = memory.Take<float>(tasks_ * task_floats_);
  }

  static Answer Judge(const ExpertsBlock& p) {
    return VendorIsFaster(p.choices.slots() / p.choices.experts, p.width,
                          p.gate.inner, p.dtype)
               ? Slow("a vendor library multiplies this dtype faster")
               : Tuned();
  }

  treadle_status Sort() const { return SortSlots(sorted_); }

  treadle_status Run(const GroupedProduct& p) const {
    return ShareProduct(
        p, [&](const ProductPart& part) { MultiplyPlain(p, part); });
  }

  treadle_status Run(const Combination& p) const {
    return Share(choices_.tokens, [&](int64_t task, int64_t token) {
      float* const sums = ZeroedRow(task, p.width);
      for (int j = 0; j < choices_.top_k; ++j) {
        const int slot = static_cast<int>(token) * choices_.top_k + j;
        if (ExpertOf(choices_, slot) < 0) {
          ClearProjected(p, slot);
          continue;
        }
        AddWeightedRow(p.rows.At(slot), WeightOf(choices_, p.weights, slot),
                       p.width, sums);
      }
      NarrowRow<Format::kAny>(sums, p.out.At(token), p.width);
    });
  }

  treadle_status Run(const GateGradients& p) const {
    return Share(choices_.tokens, [&](int64_t /*task*/, int64_t token) {
      for (int j = 0; j < choices_.top_k; ++j) {
        const int slot = static_cast<int>(token) * choices_.top_k + j;
        const int expert = ExpertOf(choices_, slot);
        const float weight = WeightOf(choices_, choices_.weights, slot);
        float sum = expert < 0 ? 0 : DifferentiateRow(p, slot, weight);
        if (!p.grad_weights) continue;
        if (expert >= 0 && p.down_bias) {
          sum +=
              DotOfRows(p.grad_out.At(token), p.down_bias.At(expert), p.width);
        }
        Set(p.grad_weights.At(token), j, sum);
      }
    });
  }

  treadle_status Run(const GroupedGradient& given) const {
    const GroupedGradient p = given.out.step == 1 ? given : given.Transposed();
    const int64_t down = CeilDiv(p.out.outputs, kMostOutputs);
    const int64_t across = CeilDiv(p.out.inputs, kMostOutputs);
    if (down == 0 || across == 0) return TREADLE_OK;
    // Blocks start on cache lines, as non-temporal stores must.
    const int64_t height = CeilDiv(p.out.outputs, down);
    const int64_t width = RoundUp(CeilDiv(p.out.inputs, across), kColumnUnit);
    const Access access =
        Output(choices_.experts * p.out.outputs * p.out.inputs, p.out);
    const int64_t blocks = down * across;
    return Share(choices_.experts * blocks, [&](int64_t task, int64_t item) {
      const int64_t expert = item / blocks;
      const int first = sorted_.starts[expert];
      const int count = sorted_.starts[expert + 1] - first;
      const int64_t row = item / across % down * height;
      const int64_t column = item % across * width;
      const ListedRows left =
          Listed(p.left, first, count, p.out.outputs).Columns(row, height);
      const ListedRows right =
          Listed(p.right, first, count, p.out.inputs).Columns(column, width);
      WeightGradient(Carver(Scratch(task)), side_, choices_.slots())
          .Multiply(left, right,
                    AnyRows(p.out.Of(expert).At(row, column), p.out.stride,
                            right.width, access));
    });
  }

  treadle_status Run(const BiasGradient& p) const {
    const int* const rows = p.rows.RowNumbers(sorted_);
    return Share(choices_.experts, [&](int64_t task, int64_t expert) {
      float* const sums = ZeroedRow(task, p.width);
      for (int at = sorted_.starts[expert]; at < sorted_.starts[expert + 1];
           ++at) {
        AddWeightedRow(p.rows.At(rows[at]),
                       WeightOf(choices_, p.weights, sorted_.slots[at]),
                       p.width, sums);
      }
      NarrowRow<Format::kAny>(sums, p.out.At(expert), p.width);
    });
  }

 protected:
  // Calls multiply(part) for each ProductPart, and then stores its results.
  template <typename Multiplier>
  treadle_status ShareProduct(const GroupedProduct& p,
                              const Multiplier& multiply) const {
    const int64_t tiles = *sorted_.tile_count, columns = p.columns();
    if (tiles == 0 || columns == 0) return TREADLE_OK;
    // Each part gathers the rows again. None is so narrow that it would take
    // another kernel, so the bits do not depend on their number.
    constexpr int64_t kItemsOfTask = 8, kLeastUnits = 3;
    const int64_t units = std::max<int64_t>(columns / kColumnUnit, 1);
    const int64_t most = p.is_gated ? kMostOutputs / 2 : kMostOutputs;
    const int64_t parts =
        std::max(CeilDiv(units, most / kColumnUnit),
                 std::min(kItemsOfTask * tasks_ / tiles, units / kLeastUnits));
    return Share(tiles * parts, [&](int64_t task, int64_t item) {
      const Range own = cpu::Share(units, parts, item % parts);
      const int64_t first = own.begin * kColumnUnit;
      const int64_t end = own.end == units ? columns : own.end * kColumnUnit;
      RunPart(p, sorted_.tiles[item / parts], {first, end}, task, multiply);
    });
  }

  const Context& context_;

 private:
  float* Scratch(int64_t task) const { return scratch_ + task * task_floats_; }

  float* ZeroedRow(int64_t task, int64_t width) const {
    float* const sums = Scratch(task);
    std::fill_n(sums, RoundUp(width, kPack), 0.0F);
    return sums;
  }

  template <typename Body>
  treadle_status Share(int64_t items, const Body& body) const {
    ParallelItems(context_, items, tasks_, body);
    return TREADLE_OK;
  }

  ListedRows Listed(const SlotRows& x, int first, int count,
                    int64_t width) const {
    return {x, x.RowNumbers(sorted_) + first, count, width};
  }

  // A gated product has these columns of both halves.
  template <typename Multiplier>
  void RunPart(const GroupedProduct& p, const SlotTile& tile, Range columns,
               int64_t task, const Multiplier& multiply) const {
    const int64_t first = columns.begin, width = columns.end - first;
    const int64_t outputs = p.is_gated ? 2 * width : width;
    const WeightRuns runs{
        {p.gate.GateColumn(first), p.gate.UpColumn(first)},
        p.is_gated && !p.gate.is_interleaved ? width : outputs,
        outputs};
    const StridedRows results{{Scratch(task), dtype_, 1},
                              PaddedStride(outputs)};
    float* const copy = Scratch(task) + result_floats_;
    multiply(ProductPart{
        tile.expert, Listed(p.in, tile.first, tile.rows, p.weight.inputs), runs,
        p.bias.At(tile.expert), results, copy, copy + copy_floats_});
    const int* const slots = sorted_.slots + tile.first;
    ExpertGate part = p.gate;
    part.inner = width;
    for (int i = 0; i < tile.rows; ++i) {
      for (int64_t j = 0; p.out && j < outputs; j += runs.length)
        CopyRow(results.At(i, j), p.out.At(slots[i], runs(j)), runs.length);
      if (p.is_gated)
        ActivateRow(part, results, i, p.hidden.At(slots[i], first));
    }
  }

  void MultiplyPlain(const GroupedProduct& p, const ProductPart& part) const {
    const StridedRows weight = p.weight.Of(part.expert);
    const WeightRuns& runs = part.runs;
    // Dot products suit a few rows better, but sum in another order.
    if (UnpackedProduct::Serves(p.in, p.weight) &&
        (part.in.count > kMostDotRows || IsBatchInvariant(context_))) {
      UnpackedProduct(Carver(part.copy), side_, widest_)
          .Multiply(part.in, weight, part.bias, runs.outputs, runs,
                    part.results);
      return;
    }
    GemmProblem product;
    product.m = part.in.count;
    product.n = runs.length;
    product.k = part.in.width;
    product.a = AsMatrices(part.in.CopiedTo(part.copy));
    for (int64_t j = 0; j < runs.outputs; j += runs.length) {
      product.b = AsMatrices(Across({weight.At(runs(j)), weight.stride}));
      product.out = AsMatrices({part.results.At(0, j), part.results.stride});
      product.bias = StridedRows{part.bias}.At(0, runs(j));
      MultiplyOnThisThread(context_, product, part.memory);
    }
  }

  DataType dtype_;
  Choices choices_;
  SortedSlots sorted_;
  int64_t widest_, side_;  // Of any matrix, and of a task's results.
  // A product's scratch starts with its results, and then a copy of its rows.
  int64_t result_floats_ = 0, copy_floats_ = 0;
  int64_t task_floats_ = 0, tasks_ = 1;
  float* scratch_ = nullptr;
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_EXPERTS_H_
