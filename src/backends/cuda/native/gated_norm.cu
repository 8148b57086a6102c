// The gated norm and its gradient. A team of threads reads each row once, into
// registers:
//
//   n = x * rstd, out = n * weight * silu(gate)
//   g = grad_out * weight * silu(gate), grad_x = rstd * (g - n * mean(g * n))
//   grad_gate = grad_out * weight * n * silu'(gate)
//   grad_weight = the sum over rows of grad_out * silu(gate) * n
#include <algorithm>
#include <type_traits>

#include "backends/cuda/native/normalize.cuh"
#include "backends/cuda/native/partials.cuh"
#include "backends/cuda/native/silu.cuh"
#include "ops/gated_norm.h"

namespace treadle::cuda {
namespace {

// Unaligned rows need fewer registers, and gain from staying in one block.
template <typename A>
constexpr int kBlock = A::kHalf && A::kSingles ? 640 : 512;

template <typename A>
constexpr int kHeld = A::kHalf && A::kPacked ? 2 : 1;

// The weight's dtype is read at run time, so that an f32 weight leaves 16-bit
// rows their own kernel.
template <typename A>
using WeightAccess = Access<kAnyFloat, A::kLayout>;

// Calls body(access, grid), with blocks of about `threads` threads. A kernel
// for one 16-bit dtype needs the whole row in registers, so a wide row's team
// spans a cluster. The others read what does not fit again.
template <typename Body>
auto ChooseTeam(const GatedNormInputs& p, Profile profile, int threads,
                Body body) {
  const auto with = [&]<typename A>(A access, int64_t cluster_size) {
    const int size =
        TeamSize<A>(CeilDiv(A::PackCount(p.width), cluster_size) * kPack,
                    kHeld<A>, 1, kBlock<A>);
    Grid grid = TeamGrid(p.rows.count, size, threads, p.device);
    grid.cluster_size = static_cast<unsigned>(cluster_size);
    return body(access, grid);
  };
  profile.RequireForPacks(Profile(p.width).Add(p.weight).packed());
  return profile.Choose<kUnaligned>([&]<typename A>(A access) {
    const int64_t blocks_of_row = std::max<int64_t>(
        CeilDiv(A::PackCount(p.width), kHeld<A> * kBlock<A>), 1);
    return A::kHalf &&
                   blocks_of_row <= (HasHopperKernels(p.device.index) ? 4 : 1)
               ? with(access, blocks_of_row)
               : with(Access<kAnyFloat, A::kLayout>(), 1);
  });
}

struct Params : GatedNormProblem {
  float inverse_width;
};

struct PrefetchingParams : Params {
  Lookahead ahead;
};

template <typename A, typename P>
TREADLE_DEVICE void NormalizeRow(const P& p, Overlap overlap) {
  LaunchNextEarly(overlap);
  using Index = typename A::Index;
  using W = WeightAccess<A>;
  const int64_t row = TeamIndex();
  const Index width = row < p.rows.count ? static_cast<Index>(p.width) : 0;
  const auto [x_at, gate_at, out_at] =
      RowOffsets(p.rows, row, p.x, p.gate, p.out);
  const Vector x = A::At(p.x, x_at);
  const Vector gate = A::At(p.gate, gate_at);
  const Vector out = A::At(p.out, out_at);
  struct RawPack {
    typename A::Raw x, gate;
    typename W::Raw weight;
  };
  const auto load = [&](Index pack) {
    return RawPack{A::Load(x, pack, width), A::Load(gate, pack, width),
                   W::LoadWeight(p.weight, pack, width)};
  };
  if constexpr (std::is_same_v<P, PrefetchingParams>) {
    if (p.ahead.Serves(row)) {
      p.ahead.template Prefetch<A>(x, p.x.strides[0], ThreadInTeam(), width);
      p.ahead.template Prefetch<A>(gate, p.gate.strides[0], ThreadInTeam(),
                                   width);
    }
  }
  WarpExchange::Prepare();
  WaitForPacks<A, kHeld<A>>(overlap, p.eps + p.inverse_width, x, gate, out);

  RawPack held[kHeld<A>];
  TREADLE_UNROLLED (k, kHeld<A>) held[k] = load(OwnPack<A>(k));
  float squares = 0;
  TREADLE_UNROLLED (k, kHeld<A>)
    squares += SumOfSquares(A::Widen(held[k].x, x));
  ForUnheldPacks<A, kHeld<A>>(width, [&](Index pack) {
    squares += SumOfSquares(A::Read(x, pack, width));
  });
  const float rstd = Rstd(ReduceTeam<Sum>(squares), p.inverse_width, p.eps);

  const auto store = [&](Index pack, const RawPack& raw) {
    Floats y = Normalized<A>(A::Widen(raw.x, x), rstd,
                             W::Scale(raw.weight, p.weight, 0), false, x);
    const Floats silu = Silu<A::kHalf>(A::Widen(raw.gate, gate));
    TREADLE_UNROLLED (j, kPack) y[j] *= silu[j];
    A::Write(out, pack, width, y);
  };
  TREADLE_UNROLLED (k, kHeld<A>) store(OwnPack<A>(k), held[k]);
  ForUnheldPacks<A, kHeld<A>>(width,
                              [&](Index pack) { store(pack, load(pack)); });
}

template <typename A>
__global__ void __launch_bounds__(kBlock<A>, 2)
    GatedNormKernel(const __grid_constant__ Params p, Overlap overlap) {
  NormalizeRow<A>(p, overlap);
}

// For unaligned rows, and those that span a cluster. Others lose by
// prefetching.
template <typename A>
__global__ void __maxnreg__(A::kSingles ? 56 : 64)
    PrefetchingGatedNormKernel(const __grid_constant__ PrefetchingParams p,
                               Overlap overlap) {
  NormalizeRow<A>(p, overlap);
}

struct GatedNorm : AlwaysTuned {
  static treadle_status Run(const Context& context, const GatedNormProblem& p) {
    const Profile profile =
        Profile(p.width).Add(p.rows, {&p.x, &p.gate, &p.out});
    return ChooseTeam(p, profile, 128, [&]<typename A>(A, const Grid& grid) {
      const Params params{p, InverseWidth(p.width)};
      if constexpr (A::kHalf) {
        if (A::kSingles || grid.cluster_size > 1) {
          const Lookahead ahead(p.rows, p.width, {&p.x, &p.gate});
          return Launch(PrefetchingGatedNormKernel<A>, grid, context, p.device,
                        PrefetchingParams{params, ahead});
        }
      }
      // Unaligned 16-bit rows have left above, and need no second kernel.
      using Plain = std::conditional_t<A::kSingles, GeneralAccess, A>;
      return Launch(GatedNormKernel<Plain>, grid, context, p.device, params);
    });
  }
};
const Registration<GatedNorm, GatedNormOps> kGatedNorm;

struct BackwardParams : GatedNormBackwardProblem {
  float inverse_width;
  // A row for each block. Null if one block writes grad_weight, or none is
  // wanted.
  float* partials;
};

// Adds up the sums of the block's teams, and stores them.
template <typename A>
TREADLE_DEVICE void WriteSums(const BackwardParams& p,
                              const Floats (&sums)[kHeld<A>],
                              typename A::Index width, float* partial) {
  extern __shared__ __align__(16) float of_team[];
  if (blockDim.y == 1 && p.partials == nullptr) {
    TREADLE_UNROLLED (k, kHeld<A>)
      WeightAccess<A>::Write(p.grad_weight, OwnPack<A>(k), width, sums[k]);
    return;
  }
  const unsigned columns = blockDim.x * kHeld<A> * kPack;
  float* const own =
      blockDim.y == 1 ? partial : of_team + threadIdx.y * columns;
  TREADLE_UNROLLED (k, kHeld<A>)
    Access<kF32, A::kLayout>::Write({own}, OwnPack<A>(k), width, sums[k]);
  if (blockDim.y == 1) return;
  __syncthreads();
  for (unsigned column = threadIdx.y * blockDim.x + threadIdx.x; column < width;
       column += blockDim.x * blockDim.y) {
    float sum = 0;
#pragma unroll 4
    for (unsigned team = 0; team < blockDim.y; ++team)
      sum += of_team[team * columns + column];
    if (p.partials != nullptr) {
      partial[column] = sum;
    } else {
      StoreFloat(p.grad_weight, column * p.grad_weight.step, sum);
    }
  }
}

// A pack's part in the gradients, once its row's rstd is known.
struct PackGradient {
  Floats normal, g, grad_gate;
};

// Also adds to the pack's columns of grad_weight, and to the sum of g * n.
template <bool kFast>
TREADLE_DEVICE PackGradient Differentiate(const Floats& x, const Floats& gate,
                                          const Floats& grad_out,
                                          const Floats& weight, float rstd,
                                          Floats& sums, float& dot) {
  PackGradient pack;
  TREADLE_UNROLLED (j, kPack) {
    const float sigmoid = TimesSigmoid<kFast>(1, gate[j]);
    const float silu = gate[j] * sigmoid;
    const float normal = x[j] * rstd;
    const float scaled = grad_out[j] * weight[j];
    pack.normal[j] = normal;
    pack.g[j] = scaled * silu;
    pack.grad_gate[j] = scaled * normal * fmaf(silu, 1 - sigmoid, sigmoid);
    sums[j] = fmaf(grad_out[j] * silu, normal, sums[j]);
    dot = fmaf(pack.g[j], normal, dot);
  }
  return pack;
}

// Resident blocks stride over the rows. Each keeps its partial sum of the
// weight's gradient in registers, and loads the next row while it finishes this
// one.
template <typename A>
__global__ void __launch_bounds__(kBlock<A>, 1)
    GatedNormBackwardKernel(const __grid_constant__ BackwardParams p,
                            Overlap overlap) {
  LaunchNextEarly(overlap);
  using Index = typename A::Index;
  using W = WeightAccess<A>;
  using F32 = Access<kF32, A::kLayout>;
  const auto full_width = static_cast<Index>(p.width);
  const int64_t teams = int64_t{gridDim.x} * blockDim.y;
  const Vector partial{p.partials + blockIdx.x * PartialStride(p.width)};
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
    float squares = 0;
    TREADLE_UNROLLED (k, kHeld<A>)
      squares += SumOfSquares(A::Widen(raw[k].x, p.x));
    ForUnheldPacks<A, kHeld<A>>(width, [&](Index pack) {
      squares += SumOfSquares(A::Widen(loader(row)(pack).x, p.x));
    });
    squares = ReduceTeam<Sum>(squares, turn);
    const float rstd = width > 0 ? Rstd(squares, p.inverse_width, p.eps) : 0.0F;

    float dot = 0;
    const auto differentiate = [&](const RawPack& bits, const Floats& weight,
                                   Floats& sum) {
      return Differentiate<A::kHalf>(
          A::Widen(bits.x, p.x), A::Widen(bits.gate, p.gate),
          A::Widen(bits.grad_out, p.grad_out), weight, rstd, sum, dot);
    };
    const auto [grad_x_at, grad_gate_at] =
        RowOffsets(p.rows, row, p.grad_x, p.grad_gate);
    const Vector grad_x = A::At(p.grad_x, grad_x_at);
    const Vector grad_gate = A::At(p.grad_gate, grad_gate_at);
    PackGradient held[kHeld<A>];
    TREADLE_UNROLLED (k, kHeld<A>) {
      held[k] = differentiate(raw[k], weights[k], sums[k]);
      A::Write(grad_gate, OwnPack<A>(k), width, held[k].grad_gate);
    }
    load_held(loader(row + teams));
    ForUnheldPacks<A, kHeld<A>>(width, [&](Index pack) {
      Floats sum = F32::Read(partial, pack,
                             p.partials != nullptr && row >= teams ? width : 0);
      differentiate(loader(row)(pack), weight_of(pack), sum);
      if (p.partials != nullptr) F32::Write(partial, pack, width, sum);
    });
    const float mean = ReduceTeam<Sum>(dot, turn + 1) * p.inverse_width;

    const auto store = [&](Index pack, PackGradient in) {
      TREADLE_UNROLLED (j, kPack)
        in.g[j] = rstd * fmaf(-mean, in.normal[j], in.g[j]);
      A::Write(grad_x, pack, width, in.g);
    };
    TREADLE_UNROLLED (k, kHeld<A>) store(OwnPack<A>(k), held[k]);
    // Either gradient may overwrite an input, so these wait for their last
    // read.
    ForUnheldPacks<A, kHeld<A>>(width, [&](Index pack) {
      Floats unused = {};
      const PackGradient again =
          differentiate(loader(row)(pack), weight_of(pack), unused);
      A::Write(grad_gate, pack, width, again.grad_gate);
      store(pack, again);
    });
  }
  if (p.grad_weight)
    WriteSums<A>(p, sums, full_width, static_cast<float*>(partial.data));
}

struct GatedNormBackward : NativeProvider {
  struct Plan {
    Kernel<BackwardParams> kernel;
    Grid grid;
    bool has_partials;
  };

  static Plan PlanOf(const GatedNormBackwardProblem& p) {
    const Profile profile = Profile(p.width).Add(
        p.rows, {&p.x, &p.gate, &p.grad_out, &p.grad_x, &p.grad_gate});
    return ChooseTeam(p, profile, 256, [&]<typename A>(A, Grid grid) {
      // If one block takes all rows, no second kernel has to add partial sums.
      const int64_t all_teams =
          RoundUp(p.rows.count, std::max(kWarp / grid.threads.x, 1U));
      const bool is_one_block =
          A::kHalf && p.grad_weight && all_teams > 0 &&
          (all_teams == 1 || all_teams * grid.threads.x <= 256) &&
          (A::kSingles || Profile(p.width).Add(p.grad_weight).packed());
      if (is_one_block) {
        grid.blocks = 1;
        grid.threads.y = static_cast<unsigned>(all_teams);
      }
      const int threads = static_cast<int>(grid.threads.x * grid.threads.y);
      // A cluster must lie within one GPC, so large ones leave multiprocessors
      // idle.
      const int sm_count = InfoOf(p.device.index).sm_count;
      const int resident =
          kBlock<A> / threads *
          (grid.cluster_size > 2 ? sm_count * 7 / 8 : sm_count);
      grid.blocks = std::min<int64_t>(
          grid.blocks, std::max(resident / grid.cluster_size, 1U));
      if (grid.threads.y > 1)
        grid.shared_bytes = sizeof(Floats) * kHeld<A> * threads;
      return Plan{GatedNormBackwardKernel<A>, grid,
                  p.grad_weight && !is_one_block};
    });
  }

  static Answer Accepts(const Context& /*context*/,
                        const GatedNormBackwardProblem& p) {
    const Plan plan = PlanOf(p);
    if (!plan.has_partials) return Tuned();
    return Tuned(plan.grid.blocks * PartialStride(p.width) * sizeof(float));
  }

  static treadle_status Run(const Context& context,
                            const GatedNormBackwardProblem& p) {
    const auto [kernel, grid, has_partials] = PlanOf(p);
    auto* const partials =
        has_partials ? static_cast<float*>(context.workspace) : nullptr;
    TREADLE_RETURN_IF_ERROR(
        Launch(kernel, grid, context, p.device,
               BackwardParams{p, InverseWidth(p.width), partials}));
    if (!has_partials) return TREADLE_OK;
    return AddPartials(context, p.device, p.width,
                       {partials, grid.blocks, p.grad_weight});
  }
};
const Registration<GatedNormBackward, GatedNormBackwardOps> kGatedNormBackward;

}  // namespace
}  // namespace treadle::cuda
