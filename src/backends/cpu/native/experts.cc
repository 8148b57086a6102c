// experts and its gradients. A task gathers some of an expert's rows, and
// multiplies them on its own thread.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "backends/cpu/native/activation.h"
#include "backends/cpu/native/product.h"
#include "backends/cpu/product_vendor.h"
#include "backends/cpu/slots.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// Of what a task multiplies at once.
constexpr int kMostSlots = 516;
constexpr int64_t kMostOutputs = 1024;

struct GatedPack {
  Pack active, slope, factor;
};

// Only SiLU has options.
GatedPack GatedOf(const ExpertGate& form, Pack gate, Pack up) {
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

[[gnu::flatten, gnu::noinline]] void ActivateRow(const ExpertGate& form,
                                                 const StridedRows& projected,
                                                 int row, const Vector& to) {
  const AnyRows gate(form.Gate(projected, row)), up(form.Up(projected, row));
  const AnyRows hidden(to);
  ForPacks(form.inner, [&](auto at) {
    const GatedPack x = GatedOf(form, gate.Load(at), up.Load(at));
    hidden.Store(at, x.active * x.factor);
  });
}

// Returns the hidden row's part of the weight's gradient.
[[gnu::flatten, gnu::noinline]] float DifferentiateRow(const GateGradients& p,
                                                       int slot, float weight) {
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

[[gnu::flatten, gnu::noinline]] float DotOfRows(const Vector& a,
                                                const Vector& b,
                                                int64_t width) {
  const AnyRows left(a), right(b);
  Pack sum = 0.0F;
  ForPacks(width,
           [&](auto at) { sum = Fma(left.Load(at), right.Load(at), sum); });
  return SumOf(sum);
}

// The sums are whole packs.
[[gnu::flatten, gnu::noinline]] void AddWeightedRow(const Vector& row,
                                                    float weight, int64_t width,
                                                    float* sums) {
  const AnyRows x(row);
  ForPacks(width, [&](auto at) {
    WritePack(sums + at.index,
              Fma(x.Load(at), weight, ReadPack(sums + at.index)));
  });
}

Matrices AsMatrices(const StridedRows& x) { return {{x}, x.stride}; }
StridedRows Across(const StridedRows& x) {
  return {{x.data, x.dtype, x.stride}, x.step};
}

class ExpertSteps {
 public:
  ExpertSteps(const Context& context, const ExpertsBlock& p,
              ExpertsMemory& memory)
      : context_(context),
        dtype_(p.dtype),
        choices_(p.choices),
        sorted_(memory.TakeLists(kMostSlots)) {
    const int64_t widest = std::max(p.width, 2 * p.gate.inner);
    const int64_t rows = std::min(p.choices.slots(), kMostSlots);
    const int64_t side = std::min(widest, kMostOutputs);
    floats_[kLeft] = std::max<int64_t>(rows, 1) * Padded(widest);
    floats_[kRight] = rows * Padded(side);
    floats_[kSums] = p.choices.slots() > kMostSlots ? side * Padded(side) : 0;
    floats_[kOfProduct] =
        FloatsToMultiply(std::max(rows, side), std::max(rows, widest));
    for (int64_t& each : floats_) task_floats_ += each = RoundUp(each, 32);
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
    const int64_t tiles = *sorted_.tile_count, columns = p.columns();
    if (tiles == 0 || columns == 0) return TREADLE_OK;
    // The number of threads plays no part, since it would change the bits.
    constexpr int64_t kEnoughItems = 128, kLeastColumns = 96;
    const int64_t most = p.is_gated ? kMostOutputs / 2 : kMostOutputs;
    const int64_t parts =
        std::max(CeilDiv(columns, most),
                 std::min(kEnoughItems / tiles, columns / kLeastColumns));
    const int64_t width = RoundUp(CeilDiv(columns, parts), 32);
    const int64_t across = CeilDiv(columns, width);
    return Share(tiles * across, [&](int64_t task, int64_t item) {
      const int64_t first = item % across * width;
      Multiply(p, sorted_.tiles[item / across], first,
               std::min(width, columns - first), task);
    });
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
    return Share(choices_.experts * down * across,
                 [&](int64_t task, int64_t item) {
                   MultiplyAcrossSlots(
                       p, item / (down * across),
                       cpu::Share(p.out.outputs, down, item / across % down),
                       cpu::Share(p.out.inputs, across, item % across), task);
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

 private:
  // The parts of a task's scratch.
  enum Buffer { kLeft, kRight, kSums, kOfProduct, kBuffers };

  // Rows that are a power of two apart would share a few sets of the cache.
  static int64_t Padded(int64_t width) { return RoundUp(width, 64) + 32; }

  float* Scratch(int64_t task, Buffer buffer) const {
    return scratch_ + task * task_floats_ +
           std::reduce(floats_, floats_ + buffer);
  }

  float* ZeroedRow(int64_t task, int64_t width) const {
    float* const sums = Scratch(task, kLeft);
    std::fill_n(sums, RoundUp(width, kPack), 0.0F);
    return sums;
  }

  // Items are uneven, so each goes to whichever task is free.
  template <typename Body>
  treadle_status Share(int64_t items, const Body& body) const {
    const int64_t tasks = std::clamp<int64_t>(items, 1, tasks_);
    std::atomic<int64_t> next = 0;
    ParallelFor(context_, tasks, tasks, [&](int64_t task, Range /*share*/) {
      for (int64_t item = next++; item < items; item = next++) body(task, item);
    });
    return TREADLE_OK;
  }

  StridedRows Gathered(const SlotRows& x, int first, int rows, Range columns,
                       float* memory) const {
    const int64_t width = columns.end - columns.begin;
    const StridedRows to{{memory, dtype_, 1}, Padded(width)};
    const int* const numbers = x.RowNumbers(sorted_) + first;
    for (int i = 0; i < rows; ++i)
      CopyRow(x.At(numbers[i], columns.begin), to.At(i), width);
    return to;
  }

  // For `width` columns from `first`. A gated product has them of both halves.
  void Multiply(const GroupedProduct& p, const SlotTile& tile, int64_t first,
                int64_t width, int64_t task) const {
    const StridedRows in = Gathered(p.in, tile.first, tile.rows,
                                    {0, p.weight.inputs}, Scratch(task, kLeft));
    const int runs = p.is_gated && !p.gate.is_interleaved ? 2 : 1;
    const int64_t outputs = p.is_gated ? 2 * width : width;
    const int64_t length = outputs / runs;
    const StridedRows results{{Scratch(task, kRight), dtype_, 1},
                              Padded(outputs)};
    const StridedRows weight = p.weight.Of(tile.expert);
    const int* const slots = sorted_.slots + tile.first;
    for (int run = 0; run < runs; ++run) {
      const int64_t column =
          run == 0 ? p.gate.GateColumn(first) : p.gate.UpColumn(first);
      GemmProblem product;
      product.m = tile.rows;
      product.n = length;
      product.k = p.weight.inputs;
      product.a = AsMatrices(in);
      product.b = AsMatrices(Across({weight.At(column), weight.stride}));
      product.out = AsMatrices({results.At(0, run * length), results.stride});
      product.bias = p.bias.At(tile.expert, column);
      MultiplyOnThisThread(context_, product, Scratch(task, kOfProduct));
      for (int i = 0; p.out && i < tile.rows; ++i) {
        CopyRow(results.At(i, run * length), p.out.At(slots[i], column),
                length);
      }
    }
    ExpertGate part = p.gate;
    part.inner = width;
    for (int i = 0; p.is_gated && i < tile.rows; ++i)
      ActivateRow(part, results, i, p.hidden.At(slots[i], first));
  }

  // For one block of an expert's gradient.
  void MultiplyAcrossSlots(const GroupedGradient& p, int64_t expert, Range rows,
                           Range columns, int64_t task) const {
    GemmProblem product;
    product.m = rows.end - rows.begin;
    product.n = columns.end - columns.begin;
    const Matrices sums = AsMatrices(
        {{Scratch(task, kSums), DataType::kFloat32, 1}, Padded(product.n)});
    const Matrices out = AsMatrices(
        {p.out.Of(expert).At(rows.begin, columns.begin), p.out.stride});
    int first = sorted_.starts[expert];
    const int end = sorted_.starts[expert + 1];
    if (first == end) {
      const Vector zeros{
          std::memset(Scratch(task, kLeft), 0, product.n * SizeOf(dtype_)),
          dtype_};
      for (int64_t row = rows.begin; row < rows.end; ++row)
        CopyRow(zeros, p.out.Of(expert).At(row, columns.begin), product.n);
    }
    while (first < end) {
      const int count = std::min(kMostSlots, end - first);
      product.k = count;
      product.a = AsMatrices(
          Across(Gathered(p.left, first, count, rows, Scratch(task, kLeft))));
      product.b = AsMatrices(
          Gathered(p.right, first, count, columns, Scratch(task, kRight)));
      first += count;
      product.out = first == end ? out : sums;
      MultiplyOnThisThread(context_, product, Scratch(task, kOfProduct));
      product.c = sums;
      product.beta = 1;
    }
  }

  const Context& context_;
  DataType dtype_;
  Choices choices_;
  SortedSlots sorted_;
  int64_t floats_[kBuffers] = {};
  int64_t task_floats_ = 0, tasks_ = 1;
  float* scratch_ = nullptr;
};

TREADLE_END_KERNELS

const IsaRegistration<ExpertsProvider<ExpertSteps, Provider>, ExpertsOps>
    kExperts;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
