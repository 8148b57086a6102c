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
  int64_t rows_ahead;
};

constexpr int kBlockLanes = 128 / kPack;

TREADLE_DEVICE float Amax(const Floats& y, int first, int count, float most = kSmallestAmax) {
  TREADLE_UNROLLED(j, count) most = fmaxf(most, fabsf(y[first + j]));
  return most;
}

// Scales and stores a team's row.
template <typename A>
class Quantizer {
 public:
  using Index = typename A::Index;

  TREADLE_DEVICE Quantizer(const QuantizedRows& p, int64_t out_at, int64_t scale_at, bool has_row)
      : p_(p), out_(static_cast<uint8_t*>(p.out.data) + out_at), scales_(static_cast<float*>(p.scale_out.data) + scale_at),
        width_(has_row ? static_cast<Index>(p.width) : 0), has_row_(has_row) {}

  // `recompute(pack)` gives the results that are not held. The whole block calls this.
  template <int kHeld, typename Recompute>
  TREADLE_DEVICE void Store(const Floats (&held)[kHeld], Recompute recompute) const {
    if (p_.scale_block != 0) {
      TREADLE_UNROLLED(k, kHeld) StoreInBlocks(OwnPack<A>(k), held[k]);
      ForSpilledPacks<A>(kHeld, width_, [&](Index pack) { StoreInBlocks(pack, recompute(pack)); });
      return;
    }
    float scale;
    if (p_.scale != nullptr) {
      scale = *p_.scale;
    } else {
      float most = kSmallestAmax;
      TREADLE_UNROLLED(k, kHeld) most = Amax(held[k], 0, kPack, most);
      ForSpilledPacks<A>(kHeld, width_, [&](Index pack) { most = Amax(recompute(pack), 0, kPack, most); });
      scale = ReduceTeam<Max>(most, 1) / kFloat8Max;
      if (has_row_ && threadIdx.x == 0) *scales_ = scale;
    }
    const float inverse = __frcp_rn(scale);
    TREADLE_UNROLLED(k, kHeld) StorePack(OwnPack<A>(k), held[k], inverse, inverse);
    ForSpilledPacks<A>(kHeld, width_, [&](Index pack) { StorePack(pack, recompute(pack), inverse, inverse); });
  }

 private:
  // A block is 16 packed packs, or half of each of a warp's other packs.
  TREADLE_DEVICE void StoreInBlocks(Index pack, const Floats& y) const {
    constexpr int kParts = A::kPacked ? 1 : 2;
    float inverses[kParts];
    TREADLE_UNROLLED(part, kParts) {
      const int first = part * kPack / kParts;
      const float most = ReduceLanes<Max>(Amax(y, first, kPack / kParts), kBlockLanes * kParts);
      const Index column = A::Column(pack, first);
      if (column % 128 == 0 && column < width_) scales_[column / 128 * p_.scale_out.step] = most * (1 / kFloat8Max);
      inverses[part] = __fdividef(kFloat8Max, most);
    }
    StorePack(pack, y, inverses[0], inverses[kParts - 1]);
  }

  TREADLE_DEVICE void StorePack(Index pack, const Floats& y, float low_inverse, float high_inverse) const {
    uint32_t pairs[kPack / 2];
    TREADLE_UNROLLED(j, kPack / 2) {
      const float inverse = j < kPack / 4 ? low_inverse : high_inverse;
      pairs[j] = __nv_cvt_float2_to_fp8x2({y[2 * j] * inverse, y[2 * j + 1] * inverse}, __NV_SATFINITE, __NV_E4M3);
    }
    if constexpr (A::kPacked) {
      if (pack * kPack < width_) reinterpret_cast<uint2*>(out_)[pack] = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
    } else {
      TREADLE_UNROLLED(j, kPack) {
        const Index column = A::Column(pack, j);
        if (column < width_) out_[A::kGeneral ? column * p_.out.step : column] = static_cast<uint8_t>(pairs[j / 2] >> j % 2 * 8);
      }
    }
  }

  const QuantizedRows& p_;
  uint8_t* out_;
  float* scales_;
  Index width_;
  bool has_row_;
};

template <typename A, int kHeld>
__global__ void __launch_bounds__(kMostThreads) NormFp8Kernel(const __grid_constant__ Params<NormFp8Problem> p) {
  using Index = typename A::Index;
  const int64_t row = TeamIndex();
  const Index width = row < p.rows.count ? static_cast<Index>(p.width) : 0;
  int64_t at[4];
  Locate(p.rows, row, at, p.x, p.residual, p.out, p.scale_out);
  const Vector x = A::At(p.x, at[0]);
  const Vector residual = A::At(p.residual, at[1]);
  const Vector source = p.residual ? residual : x;
  WaitForEarlierKernels();

  typename A::Raw raw[kHeld];
  const auto prefetch = [&] {
    PrefetchAhead<A, kHeld>(p, row, x, p.x, width);
    if (p.residual) PrefetchAhead<A, kHeld>(p, row, residual, p.residual, width);
  };
  const float squares = p.residual ? ReadRow<A, true>(x, residual, residual, width, raw, prefetch) : ReadRow<A, false>(x, residual, residual, width, raw, prefetch);
  typename A::Raw weight[kHeld];
  TREADLE_UNROLLED(k, kHeld) weight[k] = A::LoadWeight(p.weight, OwnPack<A>(k), width);
  const float rstd = Rstd(ReduceTeam<Sum>(squares), p.inverse_width, p.eps);
  const auto result = [&](const typename A::Raw& value, const typename A::Raw& raw_weight) {
    return Normalized<A>(A::Widen(value, source), rstd, A::Scale(raw_weight, p.weight, p.weight_offset), false, source);
  };
  Floats held[kHeld];
  TREADLE_UNROLLED(k, kHeld) held[k] = result(raw[k], weight[k]);
  Quantizer<A>(p, at[2], at[3], row < p.rows.count).Store(held, [&](Index pack) {
    return result(A::Load(source, pack, width), A::LoadWeight(p.weight, pack, width));
  });
}

template <typename A, int kHeld>
__global__ void __launch_bounds__(kMostThreads) SiluAndMulFp8Kernel(const __grid_constant__ Params<SiluAndMulFp8Problem> p) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  const int64_t row = TeamIndex();
  const Index width = row < p.rows.count ? static_cast<Index>(p.width) : 0;
  int64_t at[3];
  Locate(p.rows, row, at, p.x, p.out, p.scale_out);
  const Vector gate = A::At(p.x, at[0]);
  const Vector value = A::At(gate, p.width * gate.step);
  WaitForEarlierKernels();

  Raw raw_gate[kHeld];
  Raw raw_value[kHeld];
  TREADLE_UNROLLED(k, kHeld) {
    raw_gate[k] = A::Load(gate, OwnPack<A>(k), width);
    raw_value[k] = A::Load(value, OwnPack<A>(k), width);
  }
  PrefetchAhead<A, kHeld>(p, row, gate, p.x, width);
  PrefetchAhead<A, kHeld>(p, row, value, p.x, width);
  const auto result = [&](const Raw& gate_bits, const Raw& value_bits) {
    Floats y = Activate<A::kHalf>(A::Widen(gate_bits, gate), Activation::kSilu);
    const Floats factor = A::Widen(value_bits, gate);
    TREADLE_UNROLLED(j, kPack) y[j] *= factor[j];
    return y;
  };
  Floats held[kHeld];
  TREADLE_UNROLLED(k, kHeld) held[k] = result(raw_gate[k], raw_value[k]);
  Quantizer<A>(p, at[1], at[2], row < p.rows.count).Store(held, [&](Index pack) {
    return result(A::Load(gate, pack, width), A::Load(value, pack, width));
  });
}

// Calls kernel_for(access, held) for the kernel, and launches it.
template <typename Problem, typename KernelFor>
treadle_status LaunchRows(const Context& context, const Problem& p, Profile profile, KernelFor kernel_for) {
  bool out_is_packed = reinterpret_cast<uintptr_t>(p.out.data) % kPack == 0;
  for (int axis = 0; axis < p.rows.rank; ++axis) out_is_packed = out_is_packed && p.out.strides[axis] % kPack == 0;
  const auto launch = [&]<typename A, int kHeld>(A access, std::integral_constant<int, kHeld> held) {
    const int team_size = TeamSize<A>(p.width, kHeld, p.scale_block != 0 ? kBlockLanes : 1);
    return Launch(kernel_for(access, held), TeamGrid(p.rows.count, team_size, Knob("K_FP8_THREADS", 128), p.device), context, p.device,
                  Params<Problem>{p, InverseWidth(p.width), RowsAhead(p.rows, team_size, p.device)});
  };
  if (p.out.step != 1) return launch(GeneralAccess(), std::integral_constant<int, 1>());
  return profile.RequireForPacks(out_is_packed).template Choose<kUnaligned>([&]<typename A>(A access) {
    if constexpr (A::kPacked && A::kHalf) {
      if (p.width > Knob("K_FP8_4", 4096)) return launch(access, std::integral_constant<int, 4>());
    }
    return launch(access, std::integral_constant<int, A::kGeneral ? 1 : 2>());
  });
}

struct NormFp8 : AlwaysTuned {
  static treadle_status Run(const Context& context, const NormFp8Problem& p) {
    return LaunchRows(context, p, Profile(p.width).Add(p.rows, {&p.x, &p.residual}).Add(p.weight),
                      []<typename A, typename Held>(A, Held) { return NormFp8Kernel<A, Held::value>; });
  }
};
const Registration<NormFp8, NormFp8Ops> kNormFp8;

struct SiluAndMulFp8 : AlwaysTuned {
  static treadle_status Run(const Context& context, const SiluAndMulFp8Problem& p) {
    return LaunchRows(context, p, Profile(p.width).Add(p.rows, {&p.x}),
                      []<typename A, typename Held>(A, Held) { return SiluAndMulFp8Kernel<A, Held::value>; });
  }
};
const Registration<SiluAndMulFp8, SiluAndMulFp8Ops> kSiluAndMulFp8;

}  // namespace
}  // namespace treadle::cuda
