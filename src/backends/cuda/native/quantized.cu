// The operators that write float8: a team keeps a row's results in registers
// until it knows their scale.
#include "backends/cuda/native/float8.cuh"
#include "backends/cuda/native/normalize.cuh"
#include "backends/cuda/native/silu.cuh"
#include "ops/quantized.h"

namespace treadle::cuda {
namespace {

struct NormParams : NormFp8Problem {
  float inverse_width;

  Lookahead ahead;
};

constexpr int kBlockLanes = kScaleBlock / kPack;

// Scales and stores a team's row.
template <typename A>
class Quantizer {
 public:
  using Index = typename A::Index;

  TREADLE_DEVICE Quantizer(const QuantizedRows& p, int64_t out_at,
                           int64_t scale_at, bool has_row)
      : p_(p),
        out_(static_cast<uint8_t*>(p.out.data) + out_at),
        scales_(static_cast<float*>(p.scale_out.data) + scale_at),
        width_(has_row ? static_cast<Index>(p.width) : 0),
        has_row_(has_row) {}

  // The results are `factor` times the values, whose largest magnitude is
  // `most`. `recompute(pack)` gives those that are not held. Whole warps call
  // this.
  template <int kHeld, typename Recompute>
  TREADLE_DEVICE void Store(const Floats (&held)[kHeld], float factor,
                            float most, Recompute recompute) const {
    if (p_.scale_block != 0) {
      TREADLE_UNROLLED (k, kHeld) StoreInBlocks(OwnPack<A>(k), held[k], factor);
      ForUnheldPacks<A, kHeld>(width_, [&](Index pack) {
        StoreInBlocks(pack, recompute(pack), factor);
      });
      return;
    }
    const float scale = ScaleFor(most * factor);
    const float gain =
        p_.scale != nullptr ? factor / *p_.scale : __fdividef(factor, scale);
    TREADLE_UNROLLED (k, kHeld) StorePack(OwnPack<A>(k), held[k], gain, gain);
    ForUnheldPacks<A, kHeld>(width_, [&](Index pack) {
      StorePack(pack, recompute(pack), gain, gain);
    });
    if (p_.scale == nullptr && has_row_ && ThreadInTeam() == 0)
      *scales_ = scale;
  }

 private:
  static TREADLE_DEVICE float ScaleFor(float most) {
    return fmaxf(most, kSmallestAmax) * (1 / kFloat8Max);
  }

  // 128 columns share a scale. They are the packs of 16 lanes under
  // Layout::kPacks, and otherwise half of the pack of each of 32 lanes.
  TREADLE_DEVICE void StoreInBlocks(Index pack, const Floats& y,
                                    float factor) const {
    constexpr int kParts = A::kPacked ? 1 : 2;
    float gains[kParts];
    TREADLE_UNROLLED (part, kParts) {
      const int first = part * kPack / kParts;
      const float scale =
          ScaleFor(factor * ReduceLanes<Max>(Amax(y, first, kPack / kParts),
                                             kBlockLanes * kParts));
      const Index column = A::Column(pack, first);
      if (column % kScaleBlock == 0 && column < width_)
        scales_[column / kScaleBlock * p_.scale_out.step] = scale;
      gains[part] = __fdividef(factor, scale);
    }
    StorePack(pack, y, gains[0], gains[kParts - 1]);
  }

  TREADLE_DEVICE void StorePack(Index pack, const Floats& y, float low_gain,
                                float high_gain) const {
    Floats scaled;
    TREADLE_UNROLLED (j, kPack)
      scaled[j] = y[j] * (j < kPack / 2 ? low_gain : high_gain);
    WriteFloat8<A>({out_, p_.out.dtype, p_.out.step}, pack, width_, scaled);
  }

  const QuantizedRows& p_;
  uint8_t* out_;
  float* scales_;
  Index width_;
  bool has_row_;
};

template <typename A, int kHeld, bool kAdds>
__global__ void __launch_bounds__(kLargestBlock<A, kHeld>)
    NormFp8Kernel(const __grid_constant__ NormParams p, Overlap overlap) {
  using Index = typename A::Index;
  const int64_t row = TeamIndex();
  const Index width = row < p.rows.count ? static_cast<Index>(p.width) : 0;
  const auto [x_at, residual_at, out_at, scale_at] =
      RowOffsets(p.rows, row, p.x, p.residual, p.out, p.scale_out);
  const Vector residual = A::At(p.residual, residual_at);
  NormInput<A, kHeld, kAdds> input(A::At(p.x, x_at), residual, residual, width);
  input.Prefetch(p);
  input.Wait(overlap, p);

  input.Load();
  typename A::Raw weight[kHeld];
  TREADLE_UNROLLED (k, kHeld)
    weight[k] = A::LoadWeight(p.weight, OwnPack<A>(k), width);

  // rstd is applied later, with the float8 scale, so that one pass finds both
  // the sum of squares and the maximum.
  const auto weighted = [&](Floats values, const Floats& scale) {
    TREADLE_UNROLLED (j, kPack) values[j] *= scale[j];
    return values;
  };
  float squares[kHeld];
  Floats held[kHeld];
  const auto take = [&](auto scale_of) {
    TREADLE_UNROLLED (k, kHeld) {
      const Floats values = input.TakeHeld(k);
      squares[k] = SumOfSquares(values);
      held[k] = weighted(values, scale_of(weight[k]));
    }
  };
  // This kernel is bound by its instructions, so the usual case skips adding an
  // offset of 0.
  if (kHeld == 4 && !kAdds && p.weight && p.weight_offset == 0) {
    take([&](const typename A::Raw& raw) { return A::Widen(raw, p.weight); });
  } else {
    take([&](const typename A::Raw& raw) {
      return A::Scale(raw, p.weight, p.weight_offset);
    });
  }
  float most = 0;
  TREADLE_UNROLLED (k, kHeld)
    most = fmaxf(most, Amax(held[k], 1, kPack - 1, fabsf(held[k][0])));
  ForUnheldPacks<A, kHeld>(width, [&](Index pack) {
    const Floats values = input.TakeUnheld(pack);
    squares[0] += SumOfSquares(values);
    most = Amax(weighted(values, ScaleOf<A>(p, pack)), 0, kPack, most);
  });
  const float rstd = Rstd(TeamSum(squares, 0, &most), p.inverse_width, p.eps);
  Quantizer<A>(p, out_at, scale_at, row < p.rows.count)
      .Store(held, rstd, most, [&](Index pack) {
        return weighted(input.Unheld(pack), ScaleOf<A>(p, pack));
      });
}

template <typename A, int kHeld>
__global__ void __launch_bounds__(kLargestBlock<A, kHeld>)
    SiluAndMulFp8Kernel(const __grid_constant__ SiluAndMulFp8Problem p,
                        Overlap overlap) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  const int64_t row = TeamIndex();
  const Index width = row < p.rows.count ? static_cast<Index>(p.width) : 0;
  const auto [x_at, out_at, scale_at] =
      RowOffsets(p.rows, row, p.x, p.out, p.scale_out);
  const Vector gate = A::At(p.x, x_at);
  const Vector value = A::At(gate, p.width * gate.step);
  WarpExchange::Prepare();
  WaitForPacks<A, kHeld>(overlap,
                         static_cast<float>(static_cast<int>(p.scale_block)),
                         gate, value);

  Raw raw_gate[kHeld];
  Raw raw_value[kHeld];
  TREADLE_UNROLLED (k, kHeld) {
    raw_gate[k] = A::Load(gate, OwnPack<A>(k), width);
    raw_value[k] = A::Load(value, OwnPack<A>(k), width);
  }
  const auto result = [&](const Raw& gate_bits, const Raw& value_bits) {
    Floats y = Silu<A::kHalf>(A::Widen(gate_bits, gate));
    const Floats factor = A::Widen(value_bits, gate);
    TREADLE_UNROLLED (j, kPack) y[j] *= factor[j];
    return y;
  };
  const auto recompute = [&](Index pack) {
    return result(A::Load(gate, pack, width), A::Load(value, pack, width));
  };
  Floats held[kHeld];
  TREADLE_UNROLLED (k, kHeld) held[k] = result(raw_gate[k], raw_value[k]);
  float most = 0;
  if (p.scale == nullptr && p.scale_block == 0) {
    TREADLE_UNROLLED (k, kHeld) most = Amax(held[k], 0, kPack, most);
    ForUnheldPacks<A, kHeld>(width, [&](Index pack) {
      most = Amax(recompute(pack), 0, kPack, most);
    });
    most = ReduceTeam<Max>(most);
  }
  Quantizer<A>(p, out_at, scale_at, row < p.rows.count)
      .Store(held, 1, most, recompute);
}

template <typename Body>
treadle_status WithTeams(const QuantizedRows& p, Profile profile,
                         int64_t doubled_from, Body body) {
  profile.RequireDense(p.out.step == 1)
      .RequireForPacks(reinterpret_cast<uintptr_t>(p.out.data) % kPack == 0);
  for (int axis = 0; axis < p.rows.rank; ++axis)
    profile.RequireForPacks(p.out.strides[axis] % kPack == 0);
  return ChooseTeams<kDoubledUnaligned>(
      profile, p.rows.count, p.width, p.device,
      {.from_width = doubled_from,
       .least_team = p.scale_block != 0 ? kBlockLanes : 1},
      body);
}

struct NormFp8 : AlwaysTuned {
  static treadle_status Run(const Context& context, const NormFp8Problem& p) {
    const Profile profile =
        Profile(p.width).Add(p.rows, {&p.x, &p.residual}).Add(p.weight);
    // Four unaligned packs with their residuals do not fit in the registers.
    const int64_t doubled_from = !p.residual        ? 128
                                 : profile.packed() ? 4097
                                                    : INT64_MAX;
    return WithTeams(
        p, profile, doubled_from,
        [&]<typename A, typename Held>(A, Held, const Grid& grid) {
          return Launch(
              p.residual ? NormFp8Kernel<A, Held::value, true>
                         : NormFp8Kernel<A, Held::value, false>,
              grid, context, p.device,
              NormParams{p, InverseWidth(p.width),
                         Lookahead(p.rows, p.width, {&p.x, &p.residual})});
        });
  }
};
const Registration<NormFp8, NormFp8Ops> kNormFp8;

struct SiluAndMulFp8 : AlwaysTuned {
  static treadle_status Run(const Context& context,
                            const SiluAndMulFp8Problem& p) {
    return WithTeams(p, Profile(p.width).Add(p.rows, {&p.x}), 4096,
                     [&]<typename A, typename Held>(A, Held, const Grid& grid) {
                       return Launch(SiluAndMulFp8Kernel<A, Held::value>, grid,
                                     context, p.device, p);
                     });
  }
};
const Registration<SiluAndMulFp8, SiluAndMulFp8Ops> kSiluAndMulFp8;

}  // namespace
}  // namespace treadle::cuda
