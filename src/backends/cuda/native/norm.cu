// The norms: a team reads a row once, into registers.
#include "backends/cuda/native/norm.cuh"

namespace treadle::cuda {
namespace {

struct Params : NormProblem {
  float inverse_width;
  Lookahead ahead;
};

template <typename A, int kHeld, bool kAdds>
__global__ void __launch_bounds__(kMostThreads)
    NormKernel(const __grid_constant__ Params p) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  // With few packs, the weight's latency hides behind the row's.
  constexpr bool kWeightFirst = A::kHalf && (A::kPacked ? kHeld <= 2 : !kAdds);
  const int64_t row = TeamIndex();
  const bool has_row = row < p.rows.count;
  const Index width = has_row ? static_cast<Index>(p.width) : 0;
  int64_t at[5];
  Locate(p.rows, row, at, p.x, p.residual, p.sum, p.out, p.rstd);
  const Vector x = A::At(p.x, at[0]);
  const Vector residual = A::At(p.residual, at[1]);
  const Vector sum = A::At(p.sum, at[2]);
  const Vector out = A::At(p.out, at[3]);
  const Vector& source = kAdds ? sum : x;
  if (p.ahead.Serves(row)) {
    p.ahead.Prefetch<A, kHeld>(x, p.x, width);
    if constexpr (kAdds)
      p.ahead.Prefetch<A, kHeld>(residual, p.residual, width);
  }
  WarpExchange::Prepare();
  WaitForEarlierKernels();

  Raw held[kHeld];
  Raw weight[kHeld];
  const auto load_weight = [&] {
    TREADLE_UNROLLED (k, kHeld)
      weight[k] = A::LoadWeight(p.weight, OwnPack<A>(k), width);
  };
  float squares = 0;
  ReadRow<A, kAdds>(
      x, residual, sum, width, held,
      [&] {
        if (kWeightFirst) load_weight();
      },
      [&](int /*k*/, Index /*pack*/, const Floats& values) {
        squares += SumOfSquares(values);
      });
  if (!kWeightFirst) load_weight();
  const float rstd = Rstd(ReduceTeam<Sum>(squares), p.inverse_width, p.eps);

  const auto give = [&](Index pack, const Raw& raw, const Raw& raw_weight) {
    A::Write(out, pack, width,
             Normalized<A>(A::Widen(raw, source), rstd,
                           A::Scale(raw_weight, p.weight, p.weight_offset),
                           p.round_before_weight, source));
  };
  TREADLE_UNROLLED (k, kHeld) give(OwnPack<A>(k), held[k], weight[k]);
  ForSpilledPacks<A, kHeld>(width, [&](Index pack) {
    give(pack, A::Load(source, pack, width),
         A::LoadWeight(p.weight, pack, width));
  });
  if (p.rstd && has_row && Member() == 0)
    static_cast<float*>(p.rstd.data)[at[4]] = rstd;
}

template <typename A, int kHeld>
treadle_status LaunchNorm(const Context& context, const NormProblem& p) {
  return Launch(
      p.residual ? NormKernel<A, kHeld, true> : NormKernel<A, kHeld, false>,
      SplitTeamGrid(p.rows.count, TeamSize<A>(p.width, kHeld),
                    Knob("K_NORM_THREADS", 128), p.device),
      context, p.device,
      Params{p, InverseWidth(p.width),
             Lookahead(p.rows, p.width, {&p.x, &p.residual})});
}

struct Norm : AlwaysTuned {
  static treadle_status Run(const Context& context, const NormProblem& p) {
    return RunNorm(context, p);
  }
};
const Registration<Norm, NormOps> kNorm;

}  // namespace

treadle_status RunNorm(const Context& context, const NormProblem& p) {
  return Profile(p.width)
      .Add(p.rows, {&p.x, &p.residual, &p.sum, &p.out})
      .Add(p.weight)
      .Choose<kPackedF32 | kUnaligned>([&]<typename A>(A) {
        if constexpr (A::kPacked && A::kHalf) {
          if (p.width > Knob("K_NORM_4", 8192))
            return LaunchNorm<A, 4>(context, p);
        }
        return LaunchNorm<A, A::kGeneral ? 1 : 2>(context, p);
      });
}

}  // namespace treadle::cuda
