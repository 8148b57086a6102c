// The epilogue that takes the exponentials of logits, and the kernels around
// it.
#include <cuda_bf16.h>

#include <cfloat>

#include "backends/cuda/hopper/held_tile.cuh"
#include "backends/cuda/hopper/product_loss.h"
#include "backends/cuda/hopper/product_operands.h"
#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda::hopper {
namespace {

using Packs = Access<kBF16, Layout::kPacks>;

// How far a logit may lie above its reference. A row's sum is then far from
// overflow, and its inverse times x from underflow.
constexpr float kRoom = 32;
constexpr int kRowThreads = 128;

TREADLE_DEVICE Vector RowOf(const DenseRows& x, int64_t row) {
  return {x.data + row * x.stride, kBF16, 1};
}

// A warp for each row. The reference errs below the logit as the product will
// round it, or all of a row's exponentials might be zero.
__global__ void __launch_bounds__(kRowThreads)
    ReferenceKernel(const __grid_constant__ ExponentRows p, Overlap overlap) {
  const int64_t row = GlobalThread() / kWarp;
  WaitAndLaunchNext(overlap);
  if (row >= p.rows.rows) return;
  const auto [at] =
      RowOffsets(p.rows.target_shape, p.rows.first_row + row, p.rows.targets);
  const int64_t target = LoadIndex(p.rows.targets, at);
  RowTarget result{RowTarget::kInvalid, -MinusInfinity()};
  if (target == p.rows.ignore_index) {
    result.column = RowTarget::kIgnored;
  } else if (target >= 0 && target < p.rows.vocabulary) {
    float logit = 0, size = 0;
#pragma unroll 4
    for (int pack = Lane(); pack * kPack < p.width; pack += kWarp) {
      const Floats x = Packs::Read(RowOf(p.x, row), pack, p.width);
      const Floats w = Packs::Read(RowOf(p.weight, target), pack, p.width);
      TREADLE_UNROLLED (j, kPack) {
        logit = fmaf(x[j], w[j], logit);
        size = fmaf(fabsf(x[j]), fabsf(w[j]), size);
      }
    }
    logit = Sum::OverWarp(logit);
    logit -= 0x1p-7F * fabsf(logit) + 0x1p-14F * Sum::OverWarp(size);
    result = {static_cast<int>(target), isfinite(logit) ? logit : -FLT_MAX};
  }
  if (Lane() == 0) p.results.targets[row] = result;
}

class ExponentEpilogue : public HeldTile<kBF16> {
 public:
  using Results = ExponentResults;
  static constexpr bool kHasTwoWeights = false, kIsLinear = false,
                        kIsHeavy = true;
  // The references, two units at a time, and the totals.
  static constexpr int kChores = 2 + kTileUnits / 2;

  TREADLE_DEVICE ExponentEpilogue(const Results& p, InputQueue& /*inputs*/)
      : p_(p) {}

  TREADLE_DEVICE void Begin(const ProductPlan& plan, const ProductItem& item,
                            int warp) {
    next_ = UnitPlaces(plan.members[0], item, warp);
    columns_ = plan.columns;
  }

  TREADLE_DEVICE void DoChore(int chore) {
    if (chore == 0) return RaiseReferences();
    if (chore == kChores - 1) return StoreTotals();
    TREADLE_UNROLLED (i, 2) Exponentiate(2 * (chore - 1) + i);
  }

 private:
  static TREADLE_DEVICE uint32_t Larger(uint32_t a, uint32_t b) {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  // Whether the thread's row, 0 or 1, is in the result.
  static TREADLE_DEVICE bool HasRow(const UnitPlaces& places, int row) {
    // The first of a row's four lanes has units if any has.
    const int has = __shfl_sync(kAllLanes, places.has, Lane() / 4 * 4);
    return (has >> 8 * row & 0xff) != 0;
  }

  TREADLE_DEVICE void RaiseReferences() {
    constexpr uint32_t kMinusInfinities = 0xff80ff80;
    const int left = columns_ - held_.column / kTileColumns * kTileColumns;
    if (left < kTileColumns) {
      TREADLE_UNROLLED (unit, kTileUnits) {
        uint4& w = words_[unit];
        const int first = UnitColumn(unit);
        w = {first < left ? w.x : kMinusInfinities,
             first + 8 < left ? w.y : kMinusInfinities,
             first + 16 < left ? w.z : kMinusInfinities,
             first + 24 < left ? w.w : kMinusInfinities};
      }
    }
    uint32_t tops[2] = {kMinusInfinities, kMinusInfinities};
    TREADLE_UNROLLED (unit, kTileUnits) {
      const uint4& w = words_[unit];
      uint32_t& top = tops[UnitRow(unit) / 8];
      top = Larger(top, Larger(Larger(w.x, w.y), Larger(w.z, w.w)));
    }
    uint32_t both = Larger(__byte_perm(tops[0], tops[1], 0x5410),
                           __byte_perm(tops[0], tops[1], 0x7632));
    both = Larger(both, __shfl_xor_sync(kAllLanes, both, 1));
    both = Larger(both, __shfl_xor_sync(kAllLanes, both, 2));
    TREADLE_UNROLLED (row, 2) {
      const float top = WidenHalf(both, row == 1, kBF16);
      if (top - targets_[row].reference > kRoom) targets_[row].reference = top;
      sums_[row] = 0;
    }
  }

  TREADLE_DEVICE void Exponentiate(int unit) {
    const int row = UnitRow(unit) / 8;
    const uint4 logits = Unit(unit);
    const unsigned at = targets_[row].column - held_.column - UnitColumn(unit);
    const uint32_t pair = at & 4 ? (at & 2 ? logits.w : logits.z)
                                 : (at & 2 ? logits.y : logits.x);
    if (at < kUnitElements)
      p_.target_logits[held_.row + 8 * row] = WidenHalf(pair, at & 1, kBF16);
    Floats x = WidenUnit<kBF16>(logits);
    TREADLE_UNROLLED (i, kPack) x[i] = FastExp(x[i] - targets_[row].reference);
    sums_[row] +=
        ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
    held_.Store(p_.out, unit, NarrowUnit<kBF16>([&](int i) { return x[i]; }));
  }

  // The next tile's targets are loaded here, long before their use.
  TREADLE_DEVICE void StoreTotals() {
    TREADLE_UNROLLED (row, 2) {
      const float sum = ReduceLanes<Sum>(sums_[row], 4);
      if (HasRow(held_, row) && Lane() % 4 == 0) {
        p_.totals[int64_t{held_.row + 8 * row} * p_.tiles_across +
                  held_.column / kTileColumns] = {targets_[row].reference, sum};
      }
      targets_[row] = kNoTarget;
      if (HasRow(next_, row)) targets_[row] = p_.targets[next_.row + 8 * row];
    }
  }

  static constexpr RowTarget kNoTarget{RowTarget::kIgnored, 0};

  const Results& p_;
  int columns_ = 0;
  RowTarget targets_[2] = {kNoTarget, kNoTarget};  // Of the held tile's rows.
  float sums_[2] = {};
};

// Makes a row's exponentials relative to `top`, or zero if it has no target.
TREADLE_DEVICE void Rescale(const ExponentRows& p, const TileTotal* totals,
                            float top, bool has_target) {
  const Vector row = RowOf(p.results.out, blockIdx.x);
  const auto columns = static_cast<int>(p.rows.vocabulary);
#pragma unroll 4
  for (int pack = threadIdx.x; pack * kPack < columns; pack += kRowThreads) {
    const float factor =
        FastExp(totals[pack * kPack / kTileColumns].reference - top);
    Floats x = Packs::Read(row, pack, columns);
    TREADLE_UNROLLED (j, kPack) x[j] = has_target ? x[j] * factor : 0;
    Packs::Write(row, pack, columns, x);
  }
  __syncthreads();
}

// A block for each row.
__global__ void __launch_bounds__(kRowThreads)
    FinishRowsKernel(const __grid_constant__ ExponentRows p, Overlap overlap) {
  const int64_t row = blockIdx.x;
  const int tiles = p.results.tiles_across;
  const TileTotal* const totals = p.results.totals + row * tiles;
  WaitAndLaunchNext(overlap);
  const RowTarget target = p.results.targets[row];
  const bool has_target = target.column >= 0;
  const float logit = has_target ? p.results.target_logits[row] : 0;
  float top = target.reference;
  for (int tile = threadIdx.x; tile < tiles; tile += kRowThreads)
    top = fmaxf(top, totals[tile].reference);
  top = ReduceTeam<Max>(top, 0);
  float sum = 0;
  for (int tile = threadIdx.x; tile < tiles; tile += kRowThreads) {
    const auto [reference, own] = totals[tile];
    sum += reference == top ? own : own * FastExp(reference - top);
  }
  sum = ReduceTeam<Sum>(sum, 1);

  const float of_target = FastExp(logit - top);
  const bool is_raised = top != target.reference;
  const float absent = target.column == RowTarget::kIgnored ? 0 : NotANumber();
  if (p.rows.losses != nullptr && threadIdx.x == 0) {
    p.rows.losses[row] = !has_target ? absent
                         : is_raised ? (top - logit) + logf(sum)
                                     : logf(sum / of_target);
  }
  if (!p.rows.write_gradient) return;

  if (has_target ? is_raised : sum != 0) Rescale(p, totals, top, has_target);
  float factor = absent, factor_of_x = absent, rest = 0;
  if (has_target) {
    factor =
        (p.rows.row_weights != nullptr ? p.rows.row_weights[row] : 1) / sum;
    // The target's term is the largest. x makes up for its rounding, so that
    // the weight's gradient has one rounding there, as with stored gradients.
    const float exact = of_target - sum;
    const __nv_bfloat16 stored = __float2bfloat16(exact);
    factor_of_x =
        exact == 0 ? factor : factor * (exact / __bfloat162float(stored));
    rest = factor * (exact - __bfloat162float(stored));
    if (threadIdx.x == 0) {
      p.results.out.data[row * p.results.out.stride + target.column] =
          __bfloat16_as_ushort(stored);
    }
  }
  if (threadIdx.x == 0)
    p.gradients[row] = {factor, rest, max(target.column, 0)};
  for (int pack = threadIdx.x; pack * kPack < p.width; pack += kRowThreads) {
    Floats x = Packs::Read(RowOf(p.x, row), pack, p.width);
    TREADLE_UNROLLED (j, kPack) x[j] = has_target ? x[j] * factor_of_x : absent;
    Packs::Write(RowOf(p.scaled_x, row), pack, p.width, x);
  }
}

// A block for each row. The gradient may have any alignment.
__global__ void __launch_bounds__(kRowThreads)
    HiddenGradientKernel(const __grid_constant__ HiddenGradientStep p,
                         Overlap overlap) {
  constexpr int kAtOnce = 8;
  float* const gradient = p.gradient + int64_t{blockIdx.x} * p.width;
  WaitAndLaunchNext(overlap);
  const RowGradient row = p.rows[blockIdx.x];
  const Vector weight = RowOf(p.weight, row.column);
  for (int first = threadIdx.x; first < p.width;
       first += kAtOnce * kRowThreads) {
    float sums[kAtOnce], weights[kAtOnce];
    TREADLE_UNROLLED (i, kAtOnce) {
      const int column = min(first + i * kRowThreads, p.width - 1);
      sums[i] = column == first + i * kRowThreads ? gradient[column] : 0;
      weights[i] = LoadFloat(weight, column);
    }
    TREADLE_UNROLLED (i, kAtOnce) {
      const int column = first + i * kRowThreads;
      if (column < p.width)
        gradient[column] = fmaf(row.factor, sums[i], row.rest * weights[i]);
    }
  }
}

}  // namespace

treadle_status RunStep(const Context& context, const HiddenGradientStep& step) {
  return Launch(HiddenGradientKernel, {step.count, kRowThreads}, context,
                step.device, step);
}

treadle_status RunStep(const Context& context, const ExponentStep& step) {
  const Terms terms(&step.logits, 1);
  Product product;
  TREADLE_RETURN_IF_ERROR(MapProduct(terms, {terms, kTileColumns}, &product));
  TREADLE_RETURN_IF_ERROR(Launch(
      ReferenceKernel, {CeilDiv(step.count, kRowThreads / kWarp), kRowThreads},
      context, product.device, step.kernels));
  TREADLE_RETURN_IF_ERROR(
      (LaunchProduct<kBF16, DenseAxes::kInnerInner, ExponentEpilogue>(
          context, product, step.kernels.results)));
  return Launch(FinishRowsKernel, {step.count, kRowThreads}, context,
                product.device, step.kernels);
}

}  // namespace treadle::cuda::hopper
