// The gated norm: out = x * rstd * weight * silu(gate).
#include <type_traits>

#include "backends/cuda/native/gated_norm.cuh"
#include "backends/cuda/native/silu.cuh"

namespace treadle::cuda::gated_norm {
namespace {

struct Params : GatedNormProblem {
  float inverse_width;
};

struct PrefetchingParams : Params {
  Lookahead ahead;
};

// The row of this thread's team. One past the last has no columns.
template <typename A>
struct Row {
  TREADLE_DEVICE explicit Row(const Params& p) {
    const int64_t row = TeamIndex();
    const auto [x_at, gate_at, out_at] =
        RowOffsets(p.rows, row, p.x, p.gate, p.out);
    x = A::At(p.x, x_at);
    gate = A::At(p.gate, gate_at);
    out = A::At(p.out, out_at);
    width = row < p.rows.count ? static_cast<typename A::Index>(p.width) : 0;
  }

  TREADLE_DEVICE void Store(typename A::Index pack, const Floats& values,
                            float rstd, const Floats& weight,
                            const Floats& silu) const {
    Floats y = Normalized<A>(values, rstd, weight, false, x);
    TREADLE_UNROLLED (j, kPack) y[j] *= silu[j];
    A::Write(out, pack, width, y);
  }

  Vector x, gate, out;
  typename A::Index width;
};

// W is the weight's Access.
template <typename A, typename W, int kPacks, typename P>
TREADLE_DEVICE void NormalizeRow(const P& p, Overlap overlap) {
  LaunchNextEarly(overlap);
  using Index = typename A::Index;
  const Row<A> row(p);
  const Vector& x = row.x;
  const Vector& gate = row.gate;
  const Index width = row.width;
  struct RawPack {
    typename A::Raw x, gate;
    typename W::Raw weight;
  };
  // Two unaligned packs leave no registers for the weight.
  constexpr bool kLoadsWeightLate = A::kHalf && A::kSingles && kPacks == 2;
  const auto load_weight = [&](Index pack) {
    return W::LoadWeight(p.weight, pack, width);
  };
  const auto load = [&](Index pack) {
    return RawPack{A::Load(x, pack, width), A::Load(gate, pack, width),
                   kLoadsWeightLate ? typename W::Raw() : load_weight(pack)};
  };
  if constexpr (std::is_same_v<P, PrefetchingParams>) {
    if (p.ahead.Serves(TeamIndex())) {
      p.ahead.template Prefetch<A>(x, p.x.strides[0], ThreadInTeam(), width);
      p.ahead.template Prefetch<A>(gate, p.gate.strides[0], ThreadInTeam(),
                                   width);
    }
  }
  WarpExchange::Prepare();
  WaitForPacks<A, kPacks>(overlap, p.eps + p.inverse_width, x, gate, row.out);

  RawPack held[kPacks];
  TREADLE_UNROLLED (k, kPacks) held[k] = load(OwnPack<A>(k));
  float squares = 0;
  TREADLE_UNROLLED (k, kPacks) squares += SumOfSquares(A::Widen(held[k].x, x));
  ForUnheldPacks<A, kPacks>(width, [&](Index pack) {
    squares += SumOfSquares(A::Read(x, pack, width));
  });
  const float rstd = Rstd(ReduceTeam<Sum>(squares), p.inverse_width, p.eps);

  const auto store = [&](Index pack, const RawPack& raw) {
    row.Store(pack, A::Widen(raw.x, x), rstd, W::Scale(raw.weight, p.weight, 0),
              Silu<A::kHalf>(A::Widen(raw.gate, gate)));
  };
  TREADLE_UNROLLED (k, kPacks) {
    if (kLoadsWeightLate) held[k].weight = load_weight(OwnPack<A>(k));
    store(OwnPack<A>(k), held[k]);
  }
  ForUnheldPacks<A, kPacks>(width,
                            [&](Index pack) { store(pack, load(pack)); });
}

template <typename A, typename W>
__global__ void __launch_bounds__(kBlock<A>, 2)
    GatedNormKernel(const __grid_constant__ Params p, Overlap overlap) {
  NormalizeRow<A, W, kHeld<A>>(p, overlap);
}

template <typename A, typename W, int kPacks>
__global__ void __maxnreg__(kPacks == 1 ? 56 : 64)
    PrefetchingGatedNormKernel(const __grid_constant__ PrefetchingParams p,
                               Overlap overlap) {
  NormalizeRow<A, W, kPacks>(p, overlap);
}

template <typename A, typename W>
__global__ void __launch_bounds__(kMostThreads)
    GatedNormOfFewRowsKernel(const __grid_constant__ Params p,
                             Overlap overlap) {
  LaunchNextEarly(overlap);
  const Row<A> row(p);
  const int pack = PackOfDoubledTeam();
  WarpExchange::Prepare();
  WaitAndLaunchNext(overlap, p.eps + p.inverse_width, A::Address(row.x, pack),
                    A::Address(row.gate, pack), A::Address(row.out, pack),
                    W::Address(p.weight, pack));

  const auto raw_x = A::Load(row.x, pack, row.width);
  const auto raw_gate = A::Load(row.gate, pack, row.width);
  const auto raw_weight = W::LoadWeight(p.weight, pack, row.width);
  const Floats x = A::Widen(raw_x, row.x);
  const Floats silu = Silu<true>(A::Widen(raw_gate, row.gate));
  const Floats weight = W::Scale(raw_weight, p.weight, 0);
  const float squares = ReduceTeam<Sum>(SumOfSquares(x));
  row.Store(pack, x, Rstd(squares, p.inverse_width, p.eps), weight, silu);
}

// With two packs, a multiprocessor holds twice as many wide rows. Narrow rows
// would leave threads idle.
int UnalignedPacks(int64_t width) { return width > 2048 ? 2 : 1; }

template <typename A, typename W>
treadle_status LaunchTeams(const Context& context, const GatedNormProblem& p,
                           const SpanningTeam& team) {
  const Params params{p, InverseWidth(p.width)};
  const Grid grid = TeamGrid(p.rows.count, team, 128, p.device);
  const auto launch_plain = [&](Kernel<Params> kernel) {
    return Launch(kernel, grid, context, p.device, params);
  };
  if constexpr (!A::kHalf) {
    return launch_plain(GatedNormKernel<A, W>);
  } else {
    if constexpr (A::kPacked) {
      if (DoublesTeam(p, team, 64)) {
        return Launch(
            GatedNormOfFewRowsKernel<A, W>,
            SplitTeamGrid(p.rows.count, 2 * team.threads_of_block, p.device),
            context, p.device, params);
      }
      // A multiprocessor holds at least four such blocks. It then always has
      // loads in flight, and prefetching only slows it.
      if (team.threads_of_block <= 256)
        return launch_plain(GatedNormKernel<A, W>);
    }
    const Lookahead ahead(p.rows, p.width, {&p.x, &p.gate});
    return Launch(A::kSingles && UnalignedPacks(p.width) == 2
                      ? PrefetchingGatedNormKernel<A, W, 2>
                      : PrefetchingGatedNormKernel<A, W, kHeld<A>>,
                  grid, context, p.device, PrefetchingParams{params, ahead});
  }
}

struct GatedNorm : AlwaysTuned {
  static treadle_status Run(const Context& context, const GatedNormProblem& p) {
    const Profile profile =
        Profile(p.width).Add(p.rows, {&p.x, &p.gate, &p.out});
    return ChooseTeam(p, profile, UnalignedPacks(p.width),
                      [&]<typename A>(A, const SpanningTeam& team) {
                        return IsLikeRows(p, p.weight)
                                   ? LaunchTeams<A, A>(context, p, team)
                                   : LaunchTeams<A, AnyDtype<A>>(context, p,
                                                                 team);
                      });
  }
};
const Registration<GatedNorm, GatedNormOps> kGatedNorm;

}  // namespace
}  // namespace treadle::cuda::gated_norm
