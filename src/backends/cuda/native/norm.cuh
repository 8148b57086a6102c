// The parts of the norms that other kernels share.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_NORM_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_NORM_CUH_

#include <cstddef>
#include <cstdint>

#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda {

inline float InverseWidth(int64_t width) {
  return width > 0 ? 1.0F / static_cast<float>(width) : 0.0F;
}

TREADLE_DEVICE float Rstd(float squares, float inverse_width, float eps) {
  return rsqrtf(fmaf(squares, inverse_width, eps));
}

// x * rstd * scale, with `rounding` giving the dtype of the optional first
// rounding.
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

// Reads a member's packs of x or, if kAdds, of the rounded x + residual, which
// it also stores. `meanwhile()` runs while the loads are in flight, and
// `note(k, pack, values)` sees each pack, with k = -1 if it is not held.
template <typename A, bool kAdds, int kHeld, typename Meanwhile, typename Note>
TREADLE_DEVICE void ReadRow(const Vector& x, const Vector& residual,
                            const Vector& sum, typename A::Index width,
                            typename A::Raw (&held)[kHeld], Meanwhile meanwhile,
                            Note note) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  Raw addend[kHeld];
  TREADLE_UNROLLED (k, kHeld) {
    held[k] = A::Load(x, OwnPack<A>(k), width);
    if constexpr (kAdds) addend[k] = A::Load(residual, OwnPack<A>(k), width);
  }
  meanwhile();
  const auto take = [&](int k, Index pack, Raw raw, const Raw& other) {
    if constexpr (kAdds) {
      raw = RoundedSum<A>(raw, x, other, residual);
      A::StoreRaw(sum, pack, width, raw);
    }
    note(k, pack, A::Widen(raw, kAdds ? sum : x));
    return raw;
  };
  TREADLE_UNROLLED (k, kHeld)
    held[k] = take(k, OwnPack<A>(k), held[k], addend[k]);
  ForSpilledPacks<A, kHeld>(width, [&](Index pack) {
    take(-1, pack, A::Load(x, pack, width),
         A::Load(residual, pack, kAdds ? width : 0));
  });
}

treadle_status RunNorm(const Context& context, const NormProblem& problem);

size_t NormBackwardWorkspace(const NormBackwardProblem& problem);
treadle_status RunNormBackward(const Context& context,
                               const NormBackwardProblem& problem);

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_NORM_CUH_
