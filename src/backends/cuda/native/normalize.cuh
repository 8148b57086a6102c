// The steps of RMS normalisation, for any kernel that includes one.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_NORMALIZE_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_NORMALIZE_CUH_

#include <cstdint>

#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda {

TREADLE_HOST_DEVICE inline float InverseWidth(int64_t width) {
  return width > 0 ? 1.0F / static_cast<float>(width) : 0.0F;
}

TREADLE_DEVICE float Rstd(float squares, float inverse_width, float eps) {
  return rsqrtf(fmaf(squares, inverse_width, eps));
}

// x * rstd * scale, where, if `rounds`, x * rstd is first rounded to the dtype
// of `rounding`.
template <typename A>
TREADLE_DEVICE Floats Normalized(Floats x, float rstd, const Floats& scale,
                                 bool rounds, const Vector& rounding) {
  TREADLE_UNROLLED (j, kPack) x[j] *= rstd;
  if (rounds) x = A::Round(x, rounding);
  TREADLE_UNROLLED (j, kPack) x[j] *= scale[j];
  return x;
}

// x + residual, in the residual's dtype.
template <typename A>
TREADLE_DEVICE typename A::Raw RoundedSum(const typename A::Raw& x,
                                          const Vector& x_row,
                                          const typename A::Raw& residual,
                                          const Vector& residual_row) {
  Floats sum = A::Widen(x, x_row);
  const Floats addend = A::Widen(residual, residual_row);
  TREADLE_UNROLLED (j, kPack) sum[j] += addend[j];
  return A::Narrow(sum, residual_row);
}

// A thread's packs of x or, if kAdds, of the rounded x + residual.
template <typename A, int kHeld, bool kAdds>
class NormInput {
 public:
  using Index = typename A::Index;
  using Raw = typename A::Raw;

  TREADLE_DEVICE NormInput(const Vector& x, const Vector& residual,
                           const Vector& sum, Index width)
      : x_(x), residual_(residual), sum_(sum), width_(width) {}

  template <typename P>
  TREADLE_DEVICE void Prefetch(const P& p) const {
    if (!p.ahead.Serves(TeamIndex())) return;
    p.ahead.template Prefetch<A>(x_, p.x.strides[0], ThreadInTeam(), width_);
    if (kAdds) {
      p.ahead.template Prefetch<A>(residual_, p.residual.strides[0],
                                   ThreadInTeam(), width_);
    }
  }

  template <typename P, typename... Rows>
  TREADLE_DEVICE void Wait(Overlap overlap, const P& p,
                           const Rows&... others) const {
    WarpExchange::Prepare();
    WaitForPacks<A, kHeld>(overlap, p.eps + p.inverse_width, x_,
                           kAdds ? residual_ : p.weight, others...);
  }

  TREADLE_DEVICE void Load() {
    TREADLE_UNROLLED (k, kHeld) {
      held_[k] = A::Load(x_, OwnPack<A>(k), width_);
      if constexpr (kAdds)
        addend_[k] = A::Load(residual_, OwnPack<A>(k), width_);
    }
  }

  // Call one of these once for each pack: it adds the residual and stores the
  // sum.
  TREADLE_DEVICE Floats TakeHeld(int k) {
    held_[k] = Take(OwnPack<A>(k), held_[k], addend_[k]);
    return A::Widen(held_[k], source());
  }
  TREADLE_DEVICE Floats TakeUnheld(Index pack) const {
    return A::Widen(Take(pack, A::Load(x_, pack, width_),
                         A::Load(residual_, pack, kAdds ? width_ : 0)),
                    source());
  }

  // The same values again, after that.
  TREADLE_DEVICE Floats Held(int k) const {
    Raw raw = held_[k];
    if constexpr (kHeld == 4 && !A::kSingles) {
      // threadIdx.z is 0, but the compiler does not know it. It would otherwise
      // keep the 32 floats of the first use, and spill registers.
      for (uint32_t& word : raw.word) word ^= threadIdx.z;
    }
    return A::Widen(raw, source());
  }
  TREADLE_DEVICE Floats Unheld(Index pack) const {
    return A::Read(source(), pack, width_);
  }

  TREADLE_DEVICE const Vector& source() const { return kAdds ? sum_ : x_; }

 private:
  TREADLE_DEVICE Raw Take(Index pack, Raw raw, const Raw& addend) const {
    if constexpr (kAdds) {
      raw = RoundedSum<A>(raw, x_, addend, residual_);
      A::StoreRaw(sum_, pack, width_, raw);
    }
    return raw;
  }

  Vector x_, residual_, sum_;
  Index width_;
  Raw held_[kHeld];
  Raw addend_[kHeld] = {};
};

template <typename A, typename P>
TREADLE_DEVICE Floats ScaleOf(const P& p, typename A::Index pack) {
  return A::Scale(
      A::LoadWeight(p.weight, pack, static_cast<typename A::Index>(p.width)),
      p.weight, p.weight_offset);
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_NORMALIZE_CUH_
