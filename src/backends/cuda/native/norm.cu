// The norms: a team reads a row once, into registers.
#include "backends/cuda/native/norm.cuh"

namespace treadle::cuda {
namespace {

struct Params : NormProblem {
  float inverse_width;
  int64_t rows_ahead;
};

template <typename A, int kHeld, bool kAdds>
__global__ void __launch_bounds__(kMostThreads)
    NormKernel(const __grid_constant__ Params p) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  // With few packs, the weight's latency hides behind the row's.
  constexpr bool kWeightFirst = kHeld <= 2 && A::kPacked;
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
  WaitForEarlierKernels();

  Raw held[kHeld];
  Raw weight[kHeld];
  const auto meanwhile = [&] {
    if constexpr (kWeightFirst) {
      TREADLE_UNROLLED(k, kHeld)
      weight[k] = A::LoadWeight(p.weight, OwnPack<A>(k), width);
    }
    PrefetchAhead<A, kHeld>(p, row, x, p.x, width);
    if constexpr (kAdds)
      PrefetchAhead<A, kHeld>(p, row, residual, p.residual, width);
  };
  const float squares =
      ReadRow<A, kAdds>(x, residual, sum, width, held, meanwhile);
  const float rstd = Rstd(ReduceTeam<Sum>(squares), p.inverse_width, p.eps);

  const auto give = [&](Index pack, const Raw& raw, const Raw& raw_weight) {
    A::Write(out, pack, width,
             Normalized<A>(A::Widen(raw, source), rstd,
                           A::Scale(raw_weight, p.weight, p.weight_offset),
                           p.round_before_weight, source));
  };
  if constexpr (!kWeightFirst) {
    TREADLE_UNROLLED(k, kHeld)
    weight[k] = A::LoadWeight(p.weight, OwnPack<A>(k), width);
  }
  TREADLE_UNROLLED(k, kHeld) give(OwnPack<A>(k), held[k], weight[k]);
  ForSpilledPacks<A>(kHeld, width, [&](Index pack) {
    give(pack, A::Load(source, pack, width),
         A::LoadWeight(p.weight, pack, width));
  });
  if (p.rstd && has_row && threadIdx.x == 0)
    static_cast<float*>(p.rstd.data)[at[4]] = rstd;
}

template <typename A, int kHeld>
treadle_status LaunchNorm(const Context& context, const NormProblem& p) {
  const int team_size = TeamSize<A>(p.width, kHeld);
  return Launch(
      p.residual ? NormKernel<A, kHeld, true> : NormKernel<A, kHeld, false>,
      TeamGrid(p.rows.count, team_size, Knob("K_NORM_THREADS", 128), p.device),
      context, p.device,
      Params{p, InverseWidth(p.width), RowsAhead(p.rows, team_size, p.device)});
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
          if (p.width <= Knob("K_NORM_1", 0))
            return LaunchNorm<A, 1>(context, p);
        }
        return LaunchNorm<A, A::kGeneral ? 1 : 2>(context, p);
      });
}

}  // namespace treadle::cuda
