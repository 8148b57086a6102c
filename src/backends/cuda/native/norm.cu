// The norms: a team reads a row once, into registers.
#include "backends/cuda/native/norm.cuh"

namespace treadle::cuda {
namespace {

struct Params : NormProblem {
  float inverse_width;
  Lookahead ahead;
};

template <typename A, int kHeld, bool kAdds>
__global__ void __maxnreg__(A::kHalf&& A::kSingles && !kAdds ? 56 : 64)
    NormKernel(const __grid_constant__ Params p) {
  LaunchNextEarly();
  using Index = typename A::Index;
  // Where registers allow, the weight's latency hides behind the row's.
  constexpr bool kWeightFirst =
      kHeld <= 2 && ((A::kHalf && A::kPacked) || (A::kFixed && !kAdds));
  const int64_t row = TeamIndex();
  const Index width = row < p.rows.count ? static_cast<Index>(p.width) : 0;
  int64_t at[5];
  Locate(p.rows, row, at, p.x, p.residual, p.sum, p.out, p.rstd);
  NormInput<A, kHeld, kAdds> input(A::At(p.x, at[0]), A::At(p.residual, at[1]),
                                   A::At(p.sum, at[2]), width);
  const Vector out = A::At(p.out, at[3]);
  input.Prefetch(p);
  input.Wait(p, out);

  input.Load();
  // Two packs at a time, for which there are registers.
  typename A::Raw weight[2];
  const auto load_weight = [&](int first) {
    TREADLE_UNROLLED (k, std::min(kHeld, 2))
      weight[k] = A::LoadWeight(p.weight, OwnPack<A>(first + k), width);
  };
  if (kWeightFirst) load_weight(0);
  float squares[kHeld];
  TREADLE_UNROLLED (k, kHeld) squares[k] = SumOfSquares(input.TakeHeld(k));
  ForSpilledPacks<A, kHeld>(width, [&](Index pack) {
    squares[0] += SumOfSquares(input.TakeSpilled(pack));
  });
  if (!kWeightFirst) load_weight(0);
  const float rstd = Rstd(TeamSum(squares), p.inverse_width, p.eps);

  const auto give = [&](Index pack, const Floats& values, const Floats& scale) {
    A::Write(out, pack, width,
             Normalized<A>(values, rstd, scale, p.round_before_weight,
                           input.source()));
  };
  TREADLE_UNROLLED (k, kHeld) {
    if (k % 2 == 0 && k > 0) load_weight(k);
    give(OwnPack<A>(k), input.Held(k),
         A::Scale(weight[k % 2], p.weight, p.weight_offset));
  }
  ForSpilledPacks<A, kHeld>(width, [&](Index pack) {
    give(pack, input.Spilled(pack), ScaleOf<A>(p, pack));
  });
  if (p.rstd && Member() == 0 && row < p.rows.count)
    static_cast<float*>(p.rstd.data)[at[4]] = rstd;
}

struct Norm : AlwaysTuned {
  static treadle_status Run(const Context& context, const NormProblem& p) {
    return RunNorm(context, p);
  }
};
const Registration<Norm, NormOps> kNorm;

}  // namespace

treadle_status RunNorm(const Context& context, const NormProblem& p) {
  const Profile profile = Profile(p.width)
                              .Add(p.rows, {&p.x, &p.residual, &p.sum, &p.out})
                              .Add(p.weight);
  // With a residual, memory is the limit anyway.
  return ChooseTeams<kQuads | kAllF32>(
      profile, p.rows.count, p.width, p.device,
      {.from_width = 4097, .enabled = !p.residual},
      [&]<typename A, typename Held>(A, Held, const Grid& grid) {
        return Launch(p.residual ? NormKernel<A, Held::value, true>
                                 : NormKernel<A, Held::value, false>,
                      grid, context, p.device,
                      Params{p, InverseWidth(p.width),
                             Lookahead(p.rows, p.width, {&p.x, &p.residual})});
      });
}

}  // namespace treadle::cuda
