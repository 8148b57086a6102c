// The norms' gradients in one pass. Resident blocks stride over the rows, each
// keeping its partial sum of the weight's gradient in registers, and loading
// the next row while it reduces this one. Blocks that a width leaves part empty
// also prefetch the row after that. In full ones it would lower the bandwidth.
#include <algorithm>

#include "backends/cuda/native/norm.h"
#include "backends/cuda/native/norm_backward.cuh"
#include "backends/cuda/native/partials.cuh"
#include "ops/norm.h"

namespace treadle::cuda {
namespace {

struct Params : NormBackwardProblem {
  float inverse_width;
  float* partials;  // Null if one block writes grad_weight, or none is wanted.
  int prefetched_rows;
};

// PlanOf gives the kernels for one 16-bit dtype only rows that have a single
// stride, with an index and a stride that fit in 32 bits.
template <typename A>
TREADLE_DEVICE int64_t OffsetOf(const Params& p, const Operand& operand,
                                int64_t row) {
  if constexpr (A::kHalf) {
    return int64_t{static_cast<int>(row)} *
           static_cast<int>(operand.strides[0]);
  }
  return RowOffsets(p.rows, row, operand)[0];
}

// Adds the sums of the block's teams, and stores them.
template <typename A>
TREADLE_DEVICE void WriteSums(const Params& p, const Vector& partial,
                              const Floats (&sums)[kGradientPacks<A>]) {
  using F32 = Access<kF32, A::kLayout>;
  const auto width = static_cast<typename A::Index>(p.width);
  if (blockDim.y == 1) {
    TREADLE_UNROLLED (k, kGradientPacks<A>) {
      if (p.partials != nullptr) {
        F32::Write(partial, OwnPack<A>(k), width, sums[k]);
      } else {
        A::Write(p.grad_weight, OwnPack<A>(k), width, sums[k]);
      }
    }
    return;
  }
  extern __shared__ float4 of_team[];
  const unsigned quads = blockDim.x * kGradientPacks<A> * kPack / 4;
  TREADLE_UNROLLED (k, kGradientPacks<A>)
    F32::Write({of_team + threadIdx.y * quads}, OwnPack<A>(k), width, sums[k]);
  __syncthreads();
  for (unsigned quad = threadIdx.y * blockDim.x + threadIdx.x; 4 * quad < width;
       quad += blockDim.x * blockDim.y) {
    float4 sum = {};
#pragma unroll 4
    for (unsigned team = 0; team < blockDim.y; ++team)
      sum = Plus(sum, of_team[team * quads + quad]);
    if (p.partials != nullptr) {
      static_cast<float4*>(partial.data)[quad] = sum;
      continue;
    }
    const float values[] = {sum.x, sum.y, sum.z, sum.w};
    TREADLE_UNROLLED (j, 4) {
      if (4 * quad + j < width) {
        StoreFloat(A::At(p.grad_weight, 0),
                   (4 * quad + j) * (A::kGeneral ? p.grad_weight.step : 1),
                   values[j]);
      }
    }
  }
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
  const Vector partial{p.partials + blockIdx.x * PartialStride(p.width)};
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
  // Each thread takes another cache line.
  [[maybe_unused]] const auto prefetch = [&](Index row) {
    const auto column = static_cast<int>(ThreadInTeam() * 64);
    const bool is_wanted = row < p.prefetched_rows && column < full_width;
    const auto line_of = [&](const Operand& operand) {
      return Advanced(static_cast<char*>(operand.data) + 2 * column, row,
                      2 * static_cast<int>(operand.strides[0]));
    };
    PrefetchToL2If(is_wanted, line_of(p.x));
    PrefetchToL2If(is_wanted, line_of(p.grad_out));
    if (kAdds) PrefetchToL2If(is_wanted && p.grad_sum, line_of(p.grad_sum));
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
    if constexpr (A::kHalf && A::kPacked) prefetch(row + 2 * teams);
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
  if (p.grad_weight) WriteSums<A>(p, partial, sums);
}

struct Plan {
  Kernel<Params> kernel = nullptr;
  Grid grid;
  bool has_partials = false;
  bool prefetches = false;
};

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
  if (grid.threads.y > 1) {
    grid.shared_bytes =
        sizeof(Floats) * kGradientPacks<A> * size * grid.threads.y;
  }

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
  const auto is_small = [](int64_t value) {
    return std::abs(value) < (1 << 30);
  };
  if (!is_small(p.rows.count)) return PlanFor<GeneralAccess>(p);
  const bool has_small_offsets =
      p.rows.rank == 1 && is_small(p.rstd.strides[0]) &&
      std::ranges::all_of(operands, [&](const Operand* operand) {
        return is_small(operand->strides[0]);
      });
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
  if (HasFewRows(p)) return 0;
  const Plan plan = PlanOf(p);
  return plan.has_partials
             ? plan.grid.blocks * PartialStride(p.width) * sizeof(float)
             : 0;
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
  auto* partials =
      plan.has_partials ? static_cast<float*>(context.workspace) : nullptr;
  TREADLE_RETURN_IF_ERROR(
      Launch(plan.kernel, plan.grid, context, p.device,
             Params{p, InverseWidth(p.width), partials,
                    plan.prefetches ? static_cast<int>(p.rows.count) : 0}));
  return plan.has_partials
             ? AddPartials(context, p.device, p.width,
                           {partials, plan.grid.blocks, p.grad_weight})
             : TREADLE_OK;
}

}  // namespace treadle::cuda
