// The norms' gradients in one pass. Resident blocks stride over the rows, each
// keeping its partial sum of the weight's gradient in registers, and loading
// the next row while it reduces this one. Blocks that a width leaves part empty
// also prefetch the row after that. In full ones it would lower the bandwidth.
#include <algorithm>

#include "backends/cuda/native/norm.h"
#include "backends/cuda/native/norm_backward.cuh"
#include "backends/cuda/native/norm_gradient_blocks.cuh"
#include "ops/norm.h"

namespace treadle::cuda {
namespace {

using Params = GradientParams<NormBackwardProblem>;
using Plan = GradientPlan<NormBackwardProblem>;

// PlanOf gives the kernels for one 16-bit dtype only rows with small offsets.
template <typename A>
TREADLE_DEVICE int64_t OffsetOf(const Params& p, const Operand& operand,
                                int64_t row) {
  if constexpr (A::kHalf) {
    return int64_t{static_cast<int>(row)} *
           static_cast<int>(operand.strides[0]);
  }
  return RowOffsets(p.rows, row, operand)[0];
}

template <typename A, bool kAdds>
__global__ void __launch_bounds__(kGradientBlock<A>, 1)
    NormBackwardKernel(const __grid_constant__ Params p, Overlap overlap) {
  using Index = typename A::Index;
  using Pack = NormGradientPack<A, kAdds>;
  using F32 = Access<kF32, A::kLayout>;
  const auto full_width = static_cast<Index>(p.width);
  const auto count = static_cast<Index>(p.rows.count);
  const auto teams =
      static_cast<Index>(gridDim.x) * static_cast<Index>(blockDim.y);
  const Vector partial = p.OwnPartial();
  const auto rows_at = [&](Index row) {
    return [&, row](const Operand& operand) {
      return A::At(operand, OffsetOf<A>(p, operand, row));
    };
  };
  const auto width_of = [&](Index row) { return row < count ? full_width : 0; };
  typename Pack::Loaded loaded[kGradientPacks<A>];
  float next_rstd;
  const auto load = [&](Index row) {
    TREADLE_UNROLLED (k, kGradientPacks<A>)
      loaded[k] = Pack::Load(p, rows_at(row), OwnPack<A>(k), width_of(row));
    next_rstd = row < count ? static_cast<const float*>(
                                  p.rstd.data)[OffsetOf<A>(p, p.rstd, row)]
                            : 0.0F;
  };
  auto row = static_cast<Index>(TeamIndex());
  WarpExchange::Prepare();
  WaitAndLaunchNext(overlap, p.inverse_width, p.grad_x.data, p.grad_weight.data,
                    p.rstd.data, A::Address(rows_at(row)(p.x), OwnPack<A>(0)),
                    A::Address(rows_at(row)(p.grad_out), OwnPack<A>(0)),
                    A::Address(p.weight, OwnPack<A>(0)));

  load(row);

  Floats scales[kGradientPacks<A>];
  TREADLE_UNROLLED (k, kGradientPacks<A>)
    scales[k] = ScaleOf<A>(p, OwnPack<A>(k));
  Floats sums[kGradientPacks<A>] = {};
#pragma unroll 1
  for (unsigned turn = 0; row - static_cast<Index>(threadIdx.y) < count;
       row += teams, ++turn) {
    const Index width = width_of(row);
    const float rstd = next_rstd;
    float dot = 0;
    const auto reread = [&](Index pack, Floats& sum) {
      return Pack(p, pack, Pack::Load(p, rows_at(row), pack, width), rstd,
                  ScaleOf<A>(p, pack), sum, dot);
    };
    Pack held[kGradientPacks<A>];
    TREADLE_UNROLLED (k, kGradientPacks<A>)
      held[k] =
          Pack(p, OwnPack<A>(k), loaded[k], rstd, scales[k], sums[k], dot);
    load(row + teams);
    if constexpr (A::kHalf && A::kPacked) {
      PrefetchRow(p, p.x, row + 2 * teams);
      PrefetchRow(p, p.grad_out, row + 2 * teams);
      if (kAdds) PrefetchRow(p, p.grad_sum, row + 2 * teams, !!p.grad_sum);
    }
    ForUnheldPacks<A, kGradientPacks<A>>(width, [&](Index pack) {
      Floats sum = F32::Read(partial, pack,
                             p.partials == nullptr || turn == 0 ? 0 : width);
      reread(pack, sum);
      if (p.partials != nullptr) F32::Write(partial, pack, width, sum);
    });
    const float mean = ReduceTeam<Sum>(dot, turn) * p.inverse_width;

    TREADLE_UNROLLED (k, kGradientPacks<A>)
      held[k].Store(p, rows_at(row), OwnPack<A>(k), width, mean, rstd);
    ForUnheldPacks<A, kGradientPacks<A>>(width, [&](Index pack) {
      Floats unused = {};
      reread(pack, unused).Store(p, rows_at(row), pack, width, mean, rstd);
    });
  }
  if (p.grad_weight)
    WriteSums<A>(p, partial, sums, [](int k) { return OwnPack<A>(k); });
}

template <typename A>
Plan PlanFor(const NormBackwardProblem& p) {
  const auto [cluster_size, size, holds_row] = GradientTeam<A>(p.width);
  const int most_threads = cluster_size > 1 ? size : kGradientBlock<A>;

  Plan plan{NormBackwardKernel<A, true>,
            TeamGrid(p.rows.count, size, most_threads, p.device)};
  if constexpr (A::kHalf) {
    if (!p.grad_sum && !p.grad_residual)
      plan.kernel = NormBackwardKernel<A, false>;
  }
  Grid& grid = plan.grid;
  // If one block can accumulate all rows, no second kernel has to add partial
  // sums.
  const int64_t all_teams = RoundUp(p.rows.count, std::max(kWarp / size, 1));
  const int64_t teams = std::min<int64_t>(all_teams, most_threads / size);
  if (p.grad_weight && teams > 0 && all_teams == teams)
    grid = {1, dim3(size, static_cast<unsigned>(teams))};
  grid.cluster_size = cluster_size;
  const int resident = MultiprocessorsForClusters(p.device, cluster_size);
  grid.blocks =
      std::min<int64_t>(grid.blocks, std::max(resident / cluster_size, 1));
  grid.shared_bytes = BytesOfTeamSums(grid.threads, kGradientPacks<A>);
  plan.prefetches = size * static_cast<int>(grid.threads.y) < kGradientBlock<A>;

  const Profile outputs = Profile(p.width).Add(p.x).Add(p.grad_weight);
  const bool writes_weight =
      A::kGeneral || ((A::kSingles ? outputs.dense() : outputs.packed()) &&
                      (!A::kFixed || outputs.dtype() != kAnyFloat));
  plan.has_partials =
      p.grad_weight && (grid.blocks != 1 || !holds_row || !writes_weight);
  return plan;
}

Plan PlanOf(const NormBackwardProblem& p) {
  const auto operands = {&p.grad_out, &p.grad_sum, &p.x, &p.grad_x,
                         &p.grad_residual};
  const Profile profile = Profile(p.width).Add(p.rows, operands).Add(p.weight);
  if (!IsSmallOffset(p.rows.count)) return PlanFor<GeneralAccess>(p);
  const bool has_small_offsets =
      HaveSmallOffsets(p.rows, operands) && IsSmallOffset(p.rstd.strides[0]);
  return profile.Choose<kUnaligned | kQuads>([&]<typename A>(A) {
    const int largest_cluster = !HasHopperKernels(p.device.index) ? 1
                                : A::kPacked                      ? 4
                                                                  : 3;
    const bool fits = has_small_offsets &&
                      p.width <= int64_t{largest_cluster} * kGradientBlock<A> *
                                     kGradientPacks<A> * kPack;
    // With the same layout, a row's bits stay the same.
    return A::kHalf && !fits ? PlanFor<Access<kAnyFloat, A::kLayout>>(p)
                             : PlanFor<A>(p);
  });
}

struct NormBackward : NativeProvider {
  static Answer Accepts(const Context& /*context*/,
                        const NormBackwardProblem& p) {
    return Tuned(NormBackwardWorkspace(p));
  }
  static treadle_status Run(const Context& context,
                            const NormBackwardProblem& p) {
    return RunNormBackward(context, p);
  }
};
const Registration<NormBackward, NormBackwardOps> kNormBackward;

}  // namespace

size_t NormBackwardWorkspace(const NormBackwardProblem& p) {
  return HasFewRows(p) ? 0 : PlanOf(p).Workspace(p);
}

treadle_status RunNormBackward(const Context& context,
                               const NormBackwardProblem& p) {
  if (p.width == 0) return TREADLE_OK;
  if (TakesOneKernelOfFewRows(p)) return RunKernelOfFewRows(context, p);
  const Plan plan = PlanOf(p);
  if (plan.has_partials && HasFewRows(p)) {
    // This comes first, since grad_x may overwrite an input.
    TREADLE_RETURN_IF_ERROR(RunWeightGradientOfFewRows(context, p));
    NormBackwardProblem rest = p;
    rest.grad_weight = {};
    return RunNormBackward(context, rest);
  }
  return plan.Run(context, p);
}

}  // namespace treadle::cuda
