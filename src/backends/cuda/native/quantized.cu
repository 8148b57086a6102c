// The operators that write float8: a team keeps a row's results in registers
// until it knows their scale.
#include <cuda_fp8.h>

#include "backends/cuda/native/activation.cuh"
#include "backends/cuda/native/norm.cuh"

namespace treadle::cuda {
namespace {

template <typename Problem>
struct Params : Problem {
  float inverse_width;
  Lookahead ahead;
};

constexpr int kBlockLanes = 128 / kPack;

TREADLE_DEVICE float Amax(const Floats& y, int first, int count,
                          float most = 0) {
  TREADLE_UNROLLED (j, count) most = fmaxf(most, fabsf(y[first + j]));
  return most;
}

// Stores a team's row, whose results are `factor` times the values it is given.
template <typename A>
class Quantizer {
 public:
  using Index = typename A::Index;

  TREADLE_DEVICE Quantizer(const QuantizedRows& p, int64_t out_at,
                           int64_t scale_at, bool has_row, float factor)
      : p_(p),
        out_(static_cast<uint8_t*>(p.out.data) + out_at),
        scales_(static_cast<float*>(p.scale_out.data) + scale_at),
        width_(has_row ? static_cast<Index>(p.width) : 0),
        has_row_(has_row),
        factor_(factor) {}

  // `most` is the row's largest magnitude, and `recompute(pack)` gives the
  // values that are not held. Whole warps call this.
  template <int kHeld, typename Recompute>
  TREADLE_DEVICE void Store(const Floats (&held)[kHeld], float most,
                            Recompute recompute) const {
    if (p_.scale_block != 0) {
      TREADLE_UNROLLED (k, kHeld) StoreInBlocks(OwnPack<A>(k), held[k]);
      ForSpilledPacks<A, kHeld>(
          width_, [&](Index pack) { StoreInBlocks(pack, recompute(pack)); });
      return;
    }
    const float gain =
        p_.scale != nullptr ? factor_ / *p_.scale : GainFor(most);
    TREADLE_UNROLLED (k, kHeld) StorePack(OwnPack<A>(k), held[k], gain, gain);
    ForSpilledPacks<A, kHeld>(width_, [&](Index pack) {
      StorePack(pack, recompute(pack), gain, gain);
    });
    if (p_.scale == nullptr && has_row_ && Member() == 0)
      *scales_ = ScaleFor(most);
  }

 private:
  TREADLE_DEVICE float ScaleFor(float most) const {
    return fmaxf(most * factor_, kSmallestAmax) * (1 / kFloat8Max);
  }
  TREADLE_DEVICE float GainFor(float most) const {
    return __fdividef(factor_, ScaleFor(most));
  }

  // A block is 16 packed packs, or half of each of a warp's other packs.
  TREADLE_DEVICE void StoreInBlocks(Index pack, const Floats& y) const {
    constexpr int kParts = A::kPacked ? 1 : 2;
    float gains[kParts];
    TREADLE_UNROLLED (part, kParts) {
      const int first = part * kPack / kParts;
      const float most = ReduceLanes<Max>(Amax(y, first, kPack / kParts),
                                          kBlockLanes * kParts);
      const Index column = A::Column(pack, first);
      if (column % 128 == 0 && column < width_)
        scales_[column / 128 * p_.scale_out.step] = ScaleFor(most);
      gains[part] = GainFor(most);
    }
    StorePack(pack, y, gains[0], gains[kParts - 1]);
  }

  TREADLE_DEVICE void StorePack(Index pack, const Floats& y, float low_gain,
                                float high_gain) const {
    uint32_t pairs[kPack / 2];
    TREADLE_UNROLLED (j, kPack / 2) {
      const float gain = j < kPack / 4 ? low_gain : high_gain;
      pairs[j] = __nv_cvt_float2_to_fp8x2(
          {y[2 * j] * gain, y[2 * j + 1] * gain}, __NV_SATFINITE, __NV_E4M3);
    }
    if constexpr (A::kPacked) {
      if (pack * kPack < width_)
        reinterpret_cast<uint2*>(out_)[pack] = {pairs[0] | pairs[1] << 16,
                                                pairs[2] | pairs[3] << 16};
    } else {
      uint32_t bytes[kPack];
      TREADLE_UNROLLED (j, kPack) bytes[j] = pairs[j / 2] >> j % 2 * 8;
      A::template Scatter<uint8_t>({out_, p_.out.dtype, p_.out.step}, pack,
                                   width_, bytes);
    }
  }

  const QuantizedRows& p_;
  uint8_t* out_;
  float* scales_;
  Index width_;
  bool has_row_;
  float factor_;
};

template <typename A, int kHeld, bool kAdds>
__global__ void __launch_bounds__(kMostThreads)
    NormFp8Kernel(const __grid_constant__ Params<NormFp8Problem> p) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  const int64_t row = TeamIndex();
  const Index width = row < p.rows.count ? static_cast<Index>(p.width) : 0;
  int64_t at[4];
  Locate(p.rows, row, at, p.x, p.residual, p.out, p.scale_out);
  const Vector x = A::At(p.x, at[0]);
  const Vector residual = A::At(p.residual, at[1]);
  const Vector source = kAdds ? residual : x;
  if (p.ahead.Serves(row)) {
    p.ahead.template Prefetch<A, kHeld>(x, p.x, width);
    if (kAdds) p.ahead.template Prefetch<A, kHeld>(residual, p.residual, width);
  }
  WarpExchange::Prepare();
  WaitForEarlierKernels();

  // rstd joins the scale, so that the squares and the maximum take one pass.
  const auto weighted = [&](Floats values, const Raw& raw_weight) {
    const Floats scale = A::Scale(raw_weight, p.weight, p.weight_offset);
    TREADLE_UNROLLED (j, kPack) values[j] *= scale[j];
    return values;
  };
  Raw raw[kHeld];
  Raw weight[kHeld];
  Floats held[kHeld];
  float squares = 0;
  float most = 0;
  const auto load_weight = [&] {
    TREADLE_UNROLLED (k, kHeld)
      weight[k] = A::LoadWeight(p.weight, OwnPack<A>(k), width);
  };
  ReadRow<A, kAdds>(
      x, residual, residual, width, raw, load_weight,
      [&](int k, Index pack, const Floats& values) {
        squares += SumOfSquares(values);
        const Floats y = weighted(
            values, k < 0 ? A::LoadWeight(p.weight, pack, width) : weight[k]);
        most = Amax(y, 0, kPack, most);
        if (k >= 0) held[k] = y;
      });
  ReduceSumAndMax(squares, most);
  Quantizer<A>(p, at[2], at[3], row < p.rows.count,
               Rstd(squares, p.inverse_width, p.eps))
      .Store(held, most, [&](Index pack) {
        return weighted(A::Read(source, pack, width),
                        A::LoadWeight(p.weight, pack, width));
      });
}

template <typename A, int kHeld>
__global__ void __launch_bounds__(kMostThreads) SiluAndMulFp8Kernel(
    const __grid_constant__ Params<SiluAndMulFp8Problem> p) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  const int64_t row = TeamIndex();
  const Index width = row < p.rows.count ? static_cast<Index>(p.width) : 0;
  int64_t at[3];
  Locate(p.rows, row, at, p.x, p.out, p.scale_out);
  const Vector gate = A::At(p.x, at[0]);
  const Vector value = A::At(gate, p.width * gate.step);
  if (p.ahead.Serves(row)) {
    p.ahead.template Prefetch<A, kHeld>(gate, p.x, width);
    p.ahead.template Prefetch<A, kHeld>(value, p.x, width);
  }
  WarpExchange::Prepare();
  WaitForEarlierKernels();

  Raw raw_gate[kHeld];
  Raw raw_value[kHeld];
  TREADLE_UNROLLED (k, kHeld) {
    raw_gate[k] = A::Load(gate, OwnPack<A>(k), width);
    raw_value[k] = A::Load(value, OwnPack<A>(k), width);
  }
  const auto result = [&](const Raw& gate_bits, const Raw& value_bits) {
    Floats y = Activate<A::kHalf>(A::Widen(gate_bits, gate), Activation::kSilu);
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
    ForSpilledPacks<A, kHeld>(width, [&](Index pack) {
      most = Amax(recompute(pack), 0, kPack, most);
    });
    most = ReduceTeam<Max>(most);
  }
  Quantizer<A>(p, at[1], at[2], row < p.rows.count, 1)
      .Store(held, most, recompute);
}

// Calls kernel_for(access, held) for the kernel, and launches it.
template <typename Problem, typename KernelFor>
treadle_status LaunchRows(const Context& context, const Problem& p,
                          Profile profile, Lookahead ahead,
                          KernelFor kernel_for) {
  bool out_is_packed = reinterpret_cast<uintptr_t>(p.out.data) % kPack == 0;
  for (int axis = 0; axis < p.rows.rank; ++axis)
    out_is_packed = out_is_packed && p.out.strides[axis] % kPack == 0;
  const auto launch = [&]<typename A, int kHeld>(
                          A access, std::integral_constant<int, kHeld> held) {
    const int team_size =
        TeamSize<A>(p.width, kHeld, p.scale_block != 0 ? kBlockLanes : 1);
    return Launch(kernel_for(access, held),
                  SplitTeamGrid(p.rows.count, team_size,
                                Knob("K_FP8_THREADS", 128), p.device),
                  context, p.device,
                  Params<Problem>{p, InverseWidth(p.width), ahead});
  };
  if (p.out.step != 1)
    return launch(GeneralAccess(), std::integral_constant<int, 1>());
  return profile.RequireForPacks(out_is_packed)
      .template Choose<kUnaligned>([&]<typename A>(A access) {
        if constexpr (A::kPacked && A::kHalf) {
          if (p.width > Knob("K_FP8_4", 4096))
            return launch(access, std::integral_constant<int, 4>());
        }
        return launch(access,
                      std::integral_constant<int, A::kGeneral ? 1 : 2>());
      });
}

struct NormFp8 : AlwaysTuned {
  static treadle_status Run(const Context& context, const NormFp8Problem& p) {
    return LaunchRows(
        context, p,
        Profile(p.width).Add(p.rows, {&p.x, &p.residual}).Add(p.weight),
        Lookahead(p.rows, p.width, {&p.x, &p.residual}),
        [&]<typename A, typename Held>(A, Held) {
          return p.residual ? NormFp8Kernel<A, Held::value, true>
                            : NormFp8Kernel<A, Held::value, false>;
        });
  }
};
const Registration<NormFp8, NormFp8Ops> kNormFp8;

struct SiluAndMulFp8 : AlwaysTuned {
  static treadle_status Run(const Context& context,
                            const SiluAndMulFp8Problem& p) {
    return LaunchRows(context, p, Profile(p.width).Add(p.rows, {&p.x}),
                      Lookahead(p.rows, 2 * p.width, {&p.x}),
                      []<typename A, typename Held>(A, Held) {
                        return SiluAndMulFp8Kernel<A, Held::value>;
                      });
  }
};
const Registration<SiluAndMulFp8, SiluAndMulFp8Ops> kSiluAndMulFp8;

}  // namespace
}  // namespace treadle::cuda
