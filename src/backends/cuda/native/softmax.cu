// Causal softmax and its gradient: a team reads a row's visible part once.
#include "backends/cuda/native/reduce.cuh"
#include "ops/softmax.h"

namespace treadle::cuda {
namespace {

template <typename Problem>
struct Params : Problem {
  Divider query_of_row;
  Lookahead ahead;
};

// A team's row: all of it is written, and the visible part is read.
template <typename A>
struct Extents {
  using Index = typename A::Index;

  template <typename P>
  TREADLE_DEVICE Extents(const P& p, int64_t row) {
    if (row >= p.rows.count) return;
    width = static_cast<Index>(p.width);
    visible =
        static_cast<Index>(p.query_of_row.Split(row) + p.width - p.queries + 1);
  }

  TREADLE_DEVICE bool Sees(Index pack) const {
    return A::Column(pack, 0) < visible;
  }

  TREADLE_DEVICE Floats Masked(Floats x, Index pack, float fill) const {
    if (A::Column(pack, kPack - 1) < visible) return x;
    TREADLE_UNROLLED (j, kPack)
      x[j] = A::Column(pack, j) < visible ? x[j] : fill;
    return x;
  }

  Index width = 0;
  Index visible = 0;
};

// Its one input needs no more registers if it is unaligned.
template <typename A, int kHeld>
__global__ void __launch_bounds__(kLargestBlock<MixedAccess, kHeld>)
    SoftmaxKernel(const __grid_constant__ Params<SoftmaxProblem> p,
                  Overlap overlap) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  const Extents<A> row(p, TeamIndex());
  const auto [x_at, out_at] = RowOffsets(p.rows, TeamIndex(), p.x, p.out);
  const Vector x = A::At(p.x, x_at);
  const Vector out = A::At(p.out, out_at);
  if (p.ahead.Serves(TeamIndex())) {
    p.ahead.template Prefetch<A>(
        x, p.x.strides[0], ThreadInTeam(),
        Extents<A>(p, TeamIndex() + p.ahead.rows()).visible);
  }
  WarpExchange::Prepare();
  WaitForPacks<A, kHeld>(overlap, p.scale, x, out);

  Raw raw[kHeld];
  TREADLE_UNROLLED (k, kHeld) raw[k] = A::Load(x, OwnPack<A>(k), row.visible);
  const auto scores = [&](Index pack, const Raw& bits) {
    Floats z = A::Widen(bits, x);
    // Never fused with the subtraction, so that the largest becomes exactly 0.
    TREADLE_UNROLLED (j, kPack) z[j] = __fmul_rn(z[j], p.scale);
    return row.Masked(z, pack, MinusInfinity());
  };
  const auto reread = [&](Index pack) {
    return scores(pack, A::Load(x, pack, row.visible));
  };

  float row_max = MinusInfinity();
  const auto update_max = [&](const Floats& z) {
    TREADLE_UNROLLED (j, kPack) row_max = fmaxf(row_max, z[j]);
  };
  Floats held[kHeld] = {};
  TREADLE_UNROLLED (k, kHeld) {
    if (row.Sees(OwnPack<A>(k)))
      update_max(held[k] = scores(OwnPack<A>(k), raw[k]));
  }
  ForUnheldPacks<A, kHeld>(row.visible,
                           [&](Index pack) { update_max(reread(pack)); });
  row_max = ReduceTeam<Max>(row_max, 0);

  float totals[kHeld] = {};
  const auto exponentiate = [&](Floats z, int k = 0) {
    TREADLE_UNROLLED (j, kPack) {
      z[j] = Exp<A::kHalf>(z[j] - row_max);
      totals[k] += z[j];
    }
    return z;
  };
  TREADLE_UNROLLED (k, kHeld) {
    if (row.Sees(OwnPack<A>(k))) held[k] = exponentiate(held[k], k);
  }
  ForUnheldPacks<A, kHeld>(row.visible,
                           [&](Index pack) { exponentiate(reread(pack)); });
  const float total = TeamSum(totals, 1);
  const float inverse = A::kHalf ? __fdividef(1, total) : __frcp_rn(total);

  const auto store = [&](Index pack, Floats y) {
    TREADLE_UNROLLED (j, kPack) y[j] *= inverse;
    // A NaN total would otherwise spread to the masked columns.
    if (isnan(total)) y = row.Masked(y, pack, 0);
    A::Write(out, pack, row.width, y);
  };
  TREADLE_UNROLLED (k, kHeld) store(OwnPack<A>(k), held[k]);
  ForUnheldPacks<A, kHeld>(
      row.width, [&](Index pack) { store(pack, exponentiate(reread(pack))); });
}

template <typename A, int kHeld>
__global__ void __launch_bounds__(kLargestBlock<A, kHeld>)
    SoftmaxBackwardKernel(
        const __grid_constant__ Params<SoftmaxBackwardProblem> p,
        Overlap overlap) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  const Extents<A> row(p, TeamIndex());
  const auto [grad_out_at, out_at, grad_x_at] =
      RowOffsets(p.rows, TeamIndex(), p.grad_out, p.out, p.grad_x);
  const Vector grad_out = A::At(p.grad_out, grad_out_at);
  const Vector out = A::At(p.out, out_at);
  const Vector grad_x = A::At(p.grad_x, grad_x_at);
  WarpExchange::Prepare();
  WaitForPacks<A, kHeld>(overlap, p.scale, grad_out, out);

  struct Pair {
    Raw grad, y;
  };
  const auto load = [&](Index pack) {
    return Pair{A::Load(grad_out, pack, row.visible),
                A::Load(out, pack, row.visible)};
  };
  Pair held[kHeld];
  TREADLE_UNROLLED (k, kHeld) held[k] = load(OwnPack<A>(k));

  float dots[kHeld] = {};
  const auto accumulate = [&](Index pack, const Pair& pair, float& dot) {
    if (!row.Sees(pack)) return;
    Floats terms = A::Widen(pair.grad, grad_out);
    const Floats y = A::Widen(pair.y, out);
    TREADLE_UNROLLED (j, kPack) terms[j] = __fmul_rn(terms[j], y[j]);
    terms = row.Masked(terms, pack, 0);
    TREADLE_UNROLLED (j, kPack) dot += terms[j];
  };
  TREADLE_UNROLLED (k, kHeld) accumulate(OwnPack<A>(k), held[k], dots[k]);
  ForUnheldPacks<A, kHeld>(
      row.visible, [&](Index pack) { accumulate(pack, load(pack), dots[0]); });
  const float dot = TeamSum(dots);

  const auto store = [&](Index pack, const Pair& pair) {
    Raw bits = {};
    if (row.Sees(pack)) {
      Floats grad = A::Widen(pair.grad, grad_out);
      const Floats y = A::Widen(pair.y, out);
      TREADLE_UNROLLED (j, kPack) grad[j] = p.scale * y[j] * (grad[j] - dot);
      bits = A::Narrow(row.Masked(grad, pack, 0), grad_x);
    }
    A::StoreRaw(grad_x, pack, row.width, bits);
  };
  TREADLE_UNROLLED (k, kHeld) store(OwnPack<A>(k), held[k]);
  ForUnheldPacks<A, kHeld>(row.width,
                           [&](Index pack) { store(pack, load(pack)); });
}

// Calls kernel_for(access, held) for the kernel, and launches it.
template <typename Problem, typename KernelFor>
treadle_status LaunchRows(const Context& context, const Problem& p,
                          const Profile& profile, Lookahead ahead,
                          KernelFor kernel_for) {
  return ChooseTeams<kQuads | kHalfQuads | kDoubledUnaligned,
                     /*kToOneWarp=*/true>(
      profile, p.rows.count, p.width, p.device, {.from_width = 128},
      [&](auto access, auto held, const Grid& grid) {
        return Launch(kernel_for(access, held), grid, context, p.device,
                      Params<Problem>{p, Divider(p.queries), ahead});
      });
}

struct Softmax : AlwaysTuned {
  static treadle_status Run(const Context& context, const SoftmaxProblem& p) {
    return LaunchRows(context, p, Profile(p.width).Add(p.rows, {&p.x, &p.out}),
                      Lookahead(p.rows, p.width, {&p.x}),
                      []<typename A, typename Held>(A, Held) {
                        return SoftmaxKernel<A, Held::value>;
                      });
  }
};
const Registration<Softmax, SoftmaxOps> kSoftmax;

struct SoftmaxBackward : AlwaysTuned {
  static treadle_status Run(const Context& context,
                            const SoftmaxBackwardProblem& p) {
    return LaunchRows(
        context, p,
        Profile(p.width).Add(p.rows, {&p.grad_out, &p.out, &p.grad_x}),
        Lookahead(), []<typename A, typename Held>(A, Held) {
          return SoftmaxBackwardKernel<A, Held::value>;
        });
  }
};
const Registration<SoftmaxBackward, SoftmaxBackwardOps> kSoftmaxBackward;

}  // namespace
}  // namespace treadle::cuda
