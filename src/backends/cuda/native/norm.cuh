// The parts of the norms that other kernels share.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_NORM_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_NORM_CUH_

#include <cstddef>
#include <cstdint>

#include "backends/cuda/native/teams.cuh"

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
  TREADLE_UNROLLED(j, kPack) x[j] *= rstd;
  if (rounds) x = A::Round(x, rounding);
  TREADLE_UNROLLED(j, kPack) x[j] *= scale[j];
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
  TREADLE_UNROLLED(j, kPack) sum[j] += addend[j];
  return A::Narrow(sum, residual_row);
}

// Reads a member's packs of x or, if kAdds, of the rounded x + residual, which
// it also stores. Returns their sum of squares. `meanwhile()` runs while the
// loads are in flight.
template <typename A, bool kAdds, int kHeld, typename Meanwhile>
TREADLE_DEVICE float ReadRow(const Vector& x, const Vector& residual,
                             const Vector& sum, typename A::Index width,
                             typename A::Raw (&held)[kHeld],
                             Meanwhile meanwhile) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  Raw addend[kHeld];
  TREADLE_UNROLLED(k, kHeld) {
    held[k] = A::Load(x, OwnPack<A>(k), width);
    if constexpr (kAdds) addend[k] = A::Load(residual, OwnPack<A>(k), width);
  }
  meanwhile();
  float squares = 0;
  const auto take = [&](Index pack, Raw raw, const Raw& other) {
    if constexpr (kAdds) {
      raw = RoundedSum<A>(raw, x, other, residual);
      A::StoreRaw(sum, pack, width, raw);
    }
    squares += SumOfSquares(A::Widen(raw, kAdds ? sum : x));
    return raw;
  };
  TREADLE_UNROLLED(k, kHeld) held[k] = take(OwnPack<A>(k), held[k], addend[k]);
  ForSpilledPacks<A>(kHeld, width, [&](Index pack) {
    take(pack, A::Load(x, pack, width),
         A::Load(residual, pack, kAdds ? width : 0));
  });
  return squares;
}

treadle_status RunNorm(const Context& context, const NormProblem& problem);

size_t NormBackwardWorkspace(const NormBackwardProblem& problem);
treadle_status RunNormBackward(const Context& context,
                               const NormBackwardProblem& problem);

// Blocks' shares of a weight's gradient: `count` rows of f32, `stride` apart.
struct Partials {
  const float* data = nullptr;
  int64_t count = 0;
  int64_t stride = 0;
  Vector total;  // If it is absent, there is nothing to do.
};

// Adds up one or two sets of rows, each in a fixed order.
treadle_status AddPartials(const Context& context, Device device, int64_t width,
                           const Partials& first, const Partials& second = {});

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_NORM_CUH_
