// The norms: a team reads a row once, into registers.
#include "backends/cuda/native/norm.cuh"

namespace treadle::cuda {
namespace {

struct Params : NormProblem {
  float inverse_width;
  int repeats;
  Lookahead ahead;
};

template <typename A, bool kAdds>
__global__ void __launch_bounds__(kMostThreads)
    NormKernel(const __grid_constant__ Params p) {
  using Index = typename A::Index;
  using Input = NormInput<A, kAdds>;
  constexpr int kHeld = Input::kHeld;
  // Where registers allow, the weight's latency hides behind the row's.
  constexpr bool kWeightFirst = A::kHalf && (A::kPacked || !kAdds);
  int64_t row = TeamIndex(p.repeats);
  Index width = row < p.rows.count ? static_cast<Index>(p.width) : 0;
  int64_t at[5];
  Locate(p.rows, row, at, p.x, p.residual, p.sum, p.out, p.rstd);
  Input input(A::At(p.x, at[0]), A::At(p.residual, at[1]), A::At(p.sum, at[2]));
  Vector out = A::At(p.out, at[3]);
  input.Prefetch(p, row);
  WarpExchange::Prepare();
  WaitForEarlierKernels();

  input.Load(width);
  Floats scales[kHeld];
  const auto load_scales = [&] {
    TREADLE_UNROLLED (k, kHeld) scales[k] = ScaleOf<A>(p, OwnPack<A>(k));
  };
  if (kWeightFirst) load_scales();
#pragma unroll 1
  for (int turn = 0;;) {
    Floats held[kHeld];
    float squares = 0;
    TREADLE_UNROLLED (k, kHeld)
      squares += SumOfSquares(held[k] = input.TakeHeld(k, width));
    ForSpilledPacks<A, kHeld>(width, [&](Index pack) {
      squares += SumOfSquares(input.TakeSpilled(pack, width));
    });
    if (!kWeightFirst) load_scales();
    const float rstd =
        Rstd(ReduceTeam<Sum>(squares, turn), p.inverse_width, p.eps);

    const auto give = [&](Index pack, const Floats& values,
                          const Floats& scale) {
      A::Write(out, pack, width,
               Normalized<A>(values, rstd, scale, p.round_before_weight,
                             input.source()));
    };
    TREADLE_UNROLLED (k, kHeld) give(OwnPack<A>(k), held[k], scales[k]);
    ForSpilledPacks<A, kHeld>(width, [&](Index pack) {
      give(pack, A::Read(input.source(), pack, width), ScaleOf<A>(p, pack));
    });
    if (p.rstd && Member() == 0 && row < p.rows.count)
      static_cast<float*>(
          p.rstd.data)[at[4] + turn * blockDim.y * p.rstd.strides[0]] = rstd;

    if (!Input::kRepeats || ++turn == p.repeats) return;
    row += blockDim.y;
    if (row >= p.rows.count) width = 0;
    input.LoadNext(p, row, width);
    Advance<A>(out, p.out);
  }
}

template <typename A>
treadle_status LaunchNorm(const Context& context, const NormProblem& p) {
  const int team_size =
      TeamSize<A>(p.width, kNormHeld<A>, 1, LargestTeam(p.device));
  Grid grid = SplitTeamGrid(p.rows.count, team_size,
                            Knob("K_NORM_THREADS", 128), p.device);
  const int repeats =
      A::kHalf && !p.residual ? RepeatTeams(p.rows, 2, p.device, &grid) : 1;
  return Launch(p.residual ? NormKernel<A, true> : NormKernel<A, false>, grid,
                context, p.device,
                Params{p, InverseWidth(p.width), repeats,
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
  const Profile profile = Profile(p.width)
                              .Add(p.rows, {&p.x, &p.residual, &p.sum, &p.out})
                              .Add(p.weight);
  return ChooseForTeams<kPackedF32>(
      profile, p.width, 2, p.device,
      [&]<typename A>(A) { return LaunchNorm<A>(context, p); });
}

}  // namespace treadle::cuda
