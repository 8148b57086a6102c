// The RMS norms. A team of threads reads each row once, into registers:
//
//   h = x + residual
//   rstd = 1 / sqrt(mean(h^2) + eps)
//   out = h * rstd * (weight_offset + weight)
#include "backends/cuda/native/norm.h"
#include "backends/cuda/native/normalize.cuh"
#include "ops/norm.h"

namespace treadle::cuda {
namespace {

struct Params : NormProblem {
  float inverse_width;
  Lookahead ahead;
};

// 64 registers let a block have 1024 threads. The plain norm of unaligned
// 16-bit rows fits in fewer, so that more blocks are resident.
template <typename A, bool kAdds>
constexpr int kRegisters = A::kHalf && A::kSingles && !kAdds ? 56 : 64;

// A thread's packs of weight_offset + weight. There are registers for two at a
// time.
template <typename A, int kHeld, bool kAdds>
class NormScale {
 public:
  TREADLE_DEVICE NormScale(const Params& p, typename A::Index width)
      : p_(p), width_(width) {}

  // Only one of these two loads: the first if there are registers to spare,
  // since the weight's latency then hides behind the row's.
  TREADLE_DEVICE void LoadWithRow() {
    if (kLoadsWithRow) Load(0);
  }
  TREADLE_DEVICE void LoadAfterRow() {
    if (!kLoadsWithRow) Load(0);
  }

  // For k = 0, 1, 2... in that order.
  TREADLE_DEVICE Floats Held(int k) {
    if (k % 2 == 0 && k > 0) Load(k);
    return A::Scale(weight_[k % 2], p_.weight, p_.weight_offset);
  }

 private:
  static constexpr bool kLoadsWithRow =
      kHeld <= 2 && ((A::kHalf && A::kPacked) || (A::kFixed && !kAdds));

  TREADLE_DEVICE void Load(int first) {
    TREADLE_UNROLLED (k, std::min(kHeld, 2))
      weight_[k] = A::LoadWeight(p_.weight, OwnPack<A>(first + k), width_);
  }

  const Params& p_;
  typename A::Index width_;
  typename A::Raw weight_[2];
};

template <typename A, int kHeld, bool kAdds>
__global__ void __maxnreg__((kRegisters<A, kAdds>))
    NormKernel(const __grid_constant__ Params p, Overlap overlap) {
  LaunchNextEarly(overlap);
  using Index = typename A::Index;
  const int64_t row = TeamIndex();
  const Index width = row < p.rows.count ? static_cast<Index>(p.width) : 0;
  const auto [x_at, residual_at, sum_at, out_at, rstd_at] =
      RowOffsets(p.rows, row, p.x, p.residual, p.sum, p.out, p.rstd);
  NormInput<A, kHeld, kAdds> h(A::At(p.x, x_at), A::At(p.residual, residual_at),
                               A::At(p.sum, sum_at), width);
  NormScale<A, kHeld, kAdds> scale(p, width);
  const Vector out = A::At(p.out, out_at);
  h.Prefetch(p);
  h.Wait(overlap, p, out);

  // rstd = 1 / sqrt(mean(h^2) + eps)
  h.Load();
  scale.LoadWithRow();
  float squares[kHeld];
  TREADLE_UNROLLED (k, kHeld) squares[k] = SumOfSquares(h.TakeHeld(k));
  ForUnheldPacks<A, kHeld>(width, [&](Index pack) {
    squares[0] += SumOfSquares(h.TakeUnheld(pack));
  });
  scale.LoadAfterRow();
  const float rstd = Rstd(TeamSum(squares), p.inverse_width, p.eps);

  // out = h * rstd * scale
  const auto store = [&](Index pack, const Floats& values,
                         const Floats& scales) {
    A::Write(
        out, pack, width,
        Normalized<A>(values, rstd, scales, p.round_before_weight, h.source()));
  };
  TREADLE_UNROLLED (k, kHeld) {
    const Floats scales = scale.Held(k);
    store(OwnPack<A>(k), h.Held(k), scales);
  }
  ForUnheldPacks<A, kHeld>(width, [&](Index pack) {
    store(pack, h.Unheld(pack), ScaleOf<A>(p, pack));
  });
  if (p.rstd && ThreadInTeam() == 0 && row < p.rows.count)
    static_cast<float*>(p.rstd.data)[rstd_at] = rstd;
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
  // With a residual, bandwidth is the limit, so saving instructions gains
  // nothing.
  return ChooseTeams<kQuads | kAllF32>(
      profile, p.rows.count, p.width, p.device,
      {.from_width = 4097, .enabled = !p.residual},
      [&]<typename A, typename Held>(A, Held, const Grid& grid) {
        using Aligning = typename A::AligningStores;
        return Launch(p.residual ? NormKernel<Aligning, Held::value, true>
                                 : NormKernel<Aligning, Held::value, false>,
                      grid, context, p.device,
                      Params{p, InverseWidth(p.width),
                             Lookahead(p.rows, p.width, {&p.x, &p.residual})});
      });
}

}  // namespace treadle::cuda
