// The gated norm's gradient:
//
//   n = x * rstd, g = grad_out * weight * silu(gate)
//   grad_x = rstd * (g - n * mean(g * n))
//   grad_gate = grad_out * weight * n * silu'(gate)
//   grad_weight = the sum over rows of grad_out * silu(gate) * n
#include <algorithm>

#include "backends/cuda/native/gated_norm.cuh"
#include "backends/cuda/native/norm_gradient_blocks.cuh"
#include "backends/cuda/native/silu.cuh"

namespace treadle::cuda::gated_norm {
namespace {

using Params = GradientParams<GatedNormBackwardProblem>;
using Plan = GradientPlan<GatedNormBackwardProblem>;

// One pack's gradients, in three steps. The first needs no sum over the row.
template <bool kFast>
class PackGradient {
 public:
  PackGradient() = default;

  TREADLE_DEVICE PackGradient(const Floats& x, const Floats& gate,
                              const Floats& grad_out, const Floats& weight)
      : x_(x) {
    TREADLE_UNROLLED (j, kPack) {
      const float sigmoid = TimesSigmoid<kFast>(1, gate[j]);
      const float silu = gate[j] * sigmoid;
      const float scaled = grad_out[j] * weight[j];
      g_[j] = scaled * silu;
      to_gate_[j] = scaled * fmaf(silu, 1 - sigmoid, sigmoid);
      to_weight_[j] = grad_out[j] * silu;
    }
  }

  // The sum of g * x.
  TREADLE_DEVICE float Dot() const {
    float dot = 0;
    TREADLE_UNROLLED (j, kPack) dot = fmaf(g_[j], x_[j], dot);
    return dot;
  }

  // Returns grad_gate, and adds to the pack's columns of grad_weight.
  TREADLE_DEVICE Floats Normalize(float rstd, Floats& grad_weight) {
    Floats grad_gate;
    TREADLE_UNROLLED (j, kPack) {
      x_[j] *= rstd;
      grad_gate[j] = to_gate_[j] * x_[j];
      grad_weight[j] = fmaf(to_weight_[j], x_[j], grad_weight[j]);
    }
    return grad_gate;
  }

  // `mean` is that of g * n over the row.
  TREADLE_DEVICE Floats GradX(float rstd, float mean) const {
    Floats grad_x;
    TREADLE_UNROLLED (j, kPack) grad_x[j] = rstd * fmaf(-mean, x_[j], g_[j]);
    return grad_x;
  }

 private:
  Floats x_;  // n, after Normalize.
  Floats g_;
  Floats to_gate_, to_weight_;  // Those gradients, without their factor n.
};

// A row past the last has an rstd of 0, so that it adds nothing to grad_weight.
TREADLE_DEVICE float RstdOf(const Params& p, int64_t row, float squares) {
  return row < p.rows.count ? Rstd(squares, p.inverse_width, p.eps) : 0.0F;
}

// W is the Access of the weight and its gradient.
template <typename A, typename W>
__global__ void __launch_bounds__(kMostThreads)
    GatedNormBackwardOfFewRowsKernel(const __grid_constant__ Params p,
                                     Overlap overlap) {
  LaunchNextEarly(overlap);
  const int64_t row = TeamIndex();
  const int width = row < p.rows.count ? static_cast<int>(p.width) : 0;
  const int pack = PackOfDoubledTeam();
  const auto [x_at, gate_at, grad_out_at, grad_x_at, grad_gate_at] =
      RowOffsets(p.rows, row, p.x, p.gate, p.grad_out, p.grad_x, p.grad_gate);
  const Vector x = A::At(p.x, x_at);
  const Vector gate = A::At(p.gate, gate_at);
  const Vector grad_out = A::At(p.grad_out, grad_out_at);
  const Vector grad_x = A::At(p.grad_x, grad_x_at);
  const Vector grad_gate = A::At(p.grad_gate, grad_gate_at);
  const Vector partial = p.OwnPartial();
  WarpExchange::Prepare();
  WaitAndLaunchNext(overlap, p.eps + p.inverse_width, A::Address(x, pack),
                    A::Address(gate, pack), A::Address(grad_out, pack),
                    A::Address(grad_x, pack), A::Address(grad_gate, pack),
                    W::Address(p.weight, pack), p.grad_weight.data,
                    partial.data);

  const auto raw_x = A::Load(x, pack, width);
  const auto raw_gate = A::Load(gate, pack, width);
  const auto raw_grad_out = A::Load(grad_out, pack, width);
  const auto raw_weight = W::LoadWeight(p.weight, pack, width);
  const Floats values = A::Widen(raw_x, x);
  PackGradient<true> gradient(values, A::Widen(raw_gate, gate),
                              A::Widen(raw_grad_out, grad_out),
                              W::Scale(raw_weight, p.weight, 0));
  // Starting from 0 turns a -0 into +0, as the kernel for many rows does.
  const auto [squares, dot] =
      TwoTeamSums(SumOfSquares(values), 0.0F + gradient.Dot());
  const float rstd = RstdOf(p, row, squares);
  Floats sums[1] = {};
  A::Write(grad_gate, pack, width, gradient.Normalize(rstd, sums[0]));
  A::Write(grad_x, pack, width,
           gradient.GradX(rstd, dot * rstd * p.inverse_width));
  // A single row's terms are grad_weight itself.
  const bool is_sum = p.rows.count > 1 || p.partials != nullptr;
  W::Write(p.grad_weight, pack, p.grad_weight && !is_sum ? width : 0, sums[0]);
  if (p.grad_weight && is_sum)
    WriteSums<W>(p, partial, sums, [&](int) { return pack; });
}

// Resident blocks stride over the rows. Each keeps its partial sum of the
// weight's gradient in registers, and loads the next row while it finishes this
// one. It has no registers to load it sooner, so it prefetches it into L2.
template <typename A>
__global__ void __launch_bounds__(kBlock<A>, 1)
    GatedNormBackwardKernel(const __grid_constant__ Params p, Overlap overlap) {
  LaunchNextEarly(overlap);
  using Index = typename A::Index;
  using W = AnyDtype<A>;
  using F32 = Access<kF32, A::kLayout>;
  const auto full_width = static_cast<Index>(p.width);
  const int64_t teams = int64_t{gridDim.x} * blockDim.y;
  const Vector partial = p.OwnPartial();
  const auto width_of = [&](int64_t row) {
    return row < p.rows.count ? full_width : 0;
  };
  const auto weight_of = [&](Index pack) {
    return W::Scale(W::LoadWeight(p.weight, pack, full_width), p.weight, 0);
  };
  struct RawPack {
    typename A::Raw x, gate, grad_out;
  };
  const auto loader = [&](int64_t row) {
    return [&, width = width_of(row),
            offsets =
                RowOffsets(p.rows, row, p.x, p.gate, p.grad_out)](Index pack) {
      const auto [x_at, gate_at, grad_out_at] = offsets;
      return RawPack{A::Load(A::At(p.x, x_at), pack, width),
                     A::Load(A::At(p.gate, gate_at), pack, width),
                     A::Load(A::At(p.grad_out, grad_out_at), pack, width)};
    };
  };
  RawPack raw[kHeld<A>];
  const auto load_held = [&](const auto& load) {
    TREADLE_UNROLLED (k, kHeld<A>) raw[k] = load(OwnPack<A>(k));
  };
  int64_t row = TeamIndex();
  const auto load_first = loader(row);
  WarpExchange::Prepare();
  WaitAndLaunchNext(overlap, p.x.data, p.gate.data, p.grad_out.data,
                    p.weight.data, p.grad_x.data, p.grad_gate.data,
                    p.grad_weight.data, p.partials, p.eps);

  load_held(load_first);
  typename W::Raw raw_weights[kHeld<A>];
  TREADLE_UNROLLED (k, kHeld<A>)
    raw_weights[k] = W::LoadWeight(p.weight, OwnPack<A>(k), full_width);
  Floats weights[kHeld<A>];
  TREADLE_UNROLLED (k, kHeld<A>)
    weights[k] = W::Scale(raw_weights[k], p.weight, 0);
  Floats sums[kHeld<A>] = {};
#pragma unroll 1
  for (unsigned turn = 0; row - threadIdx.y < p.rows.count;
       row += teams, turn += 2) {
    const Index width = width_of(row);
    if constexpr (A::kHalf) {
      const auto next = static_cast<unsigned>(row + teams);
      PrefetchRow(p, p.x, next);
      PrefetchRow(p, p.gate, next);
      PrefetchRow(p, p.grad_out, next);
    }
    float squares = 0;
    TREADLE_UNROLLED (k, kHeld<A>)
      squares += SumOfSquares(A::Widen(raw[k].x, p.x));
    ForUnheldPacks<A, kHeld<A>>(width, [&](Index pack) {
      squares += SumOfSquares(A::Widen(loader(row)(pack).x, p.x));
    });
    squares = ReduceTeam<Sum>(squares, turn);
    const float rstd = RstdOf(p, row, squares);

    const auto gradient_of = [&](const RawPack& bits, const Floats& weight) {
      return PackGradient<A::kHalf>(
          A::Widen(bits.x, p.x), A::Widen(bits.gate, p.gate),
          A::Widen(bits.grad_out, p.grad_out), weight);
    };
    const auto [grad_x_at, grad_gate_at] =
        RowOffsets(p.rows, row, p.grad_x, p.grad_gate);
    const Vector grad_x = A::At(p.grad_x, grad_x_at);
    const Vector grad_gate = A::At(p.grad_gate, grad_gate_at);
    float dot = 0;
    PackGradient<A::kHalf> held[kHeld<A>];
    TREADLE_UNROLLED (k, kHeld<A>) {
      held[k] = gradient_of(raw[k], weights[k]);
      dot += held[k].Dot();
      A::Write(grad_gate, OwnPack<A>(k), width,
               held[k].Normalize(rstd, sums[k]));
    }
    load_held(loader(row + teams));
    ForUnheldPacks<A, kHeld<A>>(width, [&](Index pack) {
      Floats sum = F32::Read(partial, pack,
                             p.partials != nullptr && row >= teams ? width : 0);
      auto gradient = gradient_of(loader(row)(pack), weight_of(pack));
      dot += gradient.Dot();
      gradient.Normalize(rstd, sum);
      if (p.partials != nullptr) F32::Write(partial, pack, width, sum);
    });
    const float mean = ReduceTeam<Sum>(dot, turn + 1) * rstd * p.inverse_width;

    TREADLE_UNROLLED (k, kHeld<A>)
      A::Write(grad_x, OwnPack<A>(k), width, held[k].GradX(rstd, mean));
    // Either gradient may overwrite an input, so these wait for their last
    // read.
    ForUnheldPacks<A, kHeld<A>>(width, [&](Index pack) {
      Floats unused = {};
      auto again = gradient_of(loader(row)(pack), weight_of(pack));
      A::Write(grad_gate, pack, width, again.Normalize(rstd, unused));
      A::Write(grad_x, pack, width, again.GradX(rstd, mean));
    });
  }
  if (p.grad_weight)
    WriteSums<W>(p, partial, sums, [](int k) { return OwnPack<A>(k); });
}

// No second kernel has to add partial sums if there is one team, or if all
// teams fit in a block of `most_threads`.
template <typename A>
Plan PlanWith(const GatedNormBackwardProblem& p, Kernel<Params> kernel,
              Grid grid, int packs_of_thread, int most_threads) {
  const int64_t all_teams =
      RoundUp(p.rows.count, std::max(kWarp / grid.threads.x, 1U));
  const bool fits =
      all_teams == 1 || (all_teams > 0 && grid.cluster_size == 1 &&
                         all_teams <= most_threads / grid.threads.x);
  const bool is_one_block =
      A::kHalf && p.grad_weight && fits &&
      (A::kSingles || Profile(p.width).Add(p.grad_weight).packed());
  if (is_one_block) {
    grid.blocks = 1;
    grid.threads.y = static_cast<unsigned>(all_teams);
  }
  grid.shared_bytes = BytesOfTeamSums(grid.threads, packs_of_thread);
  return {kernel, grid, p.grad_weight && !is_one_block};
}

template <typename A>
Plan PlanOfFewRows(const GatedNormBackwardProblem& p,
                   const SpanningTeam& team) {
  const int threads = 2 * team.threads_of_block;
  Grid grid = SplitTeamGrid(p.rows.count, threads, p.device);
  // Larger blocks leave fewer partial sums.
  if (grid.cluster_size == 1)
    grid = TeamGrid(p.rows.count, threads, 512, p.device);
  return PlanWith<A>(p,
                     IsLikeRows(p, p.weight) && IsLikeRows(p, p.grad_weight)
                         ? GatedNormBackwardOfFewRowsKernel<A, A>
                         : GatedNormBackwardOfFewRowsKernel<A, AnyDtype<A>>,
                     grid, 1, 512);
}

template <typename A>
Plan PlanOfResidentBlocks(const GatedNormBackwardProblem& p,
                          const SpanningTeam& team) {
  Grid grid = TeamGrid(p.rows.count, team, 256, p.device);
  const int resident = kBlock<A> /
                       static_cast<int>(grid.threads.x * grid.threads.y) *
                       MultiprocessorsForClusters(p.device, team.blocks);
  grid.blocks =
      std::min<int64_t>(grid.blocks, std::max(resident / team.blocks, 1));
  Plan plan = PlanWith<A>(p, GatedNormBackwardKernel<A>, grid, kHeld<A>, 256);
  // Teams within a warp meet at no barrier, so their loads are spread already.
  plan.prefetches = team.threads_of_block > kWarp &&
                    HaveSmallOffsets(p.rows, {&p.x, &p.gate, &p.grad_out});
  return plan;
}

Plan PlanOf(const GatedNormBackwardProblem& p) {
  const Profile profile = Profile(p.width).Add(
      p.rows, {&p.x, &p.gate, &p.grad_out, &p.grad_x, &p.grad_gate});
  return ChooseTeam(p, profile, /*unaligned_packs=*/1,
                    [&]<typename A>(A, const SpanningTeam& team) {
                      if constexpr (A::kHalf && A::kPacked) {
                        if (DoublesTeam(p, team, 256))
                          return PlanOfFewRows<A>(p, team);
                      }
                      return PlanOfResidentBlocks<A>(p, team);
                    });
}

struct GatedNormBackward : NativeProvider {
  static Answer Accepts(const Context& /*context*/,
                        const GatedNormBackwardProblem& p) {
    return Tuned(PlanOf(p).Workspace(p));
  }

  static treadle_status Run(const Context& context,
                            const GatedNormBackwardProblem& p) {
    return PlanOf(p).Run(context, p);
  }
};
const Registration<GatedNormBackward, GatedNormBackwardOps> kGatedNormBackward;

}  // namespace
}  // namespace treadle::cuda::gated_norm
