// The transcendental functions. An exponential is good to 1 + |x| / 4 ulps.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_TRANSCENDENTAL_H_
#define TREADLE_BACKENDS_CPU_NATIVE_TRANSCENDENTAL_H_

#include <numbers>

#include "backends/cpu/native/simd_pack.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// Evaluates a polynomial whose coefficients start with the highest.
template <typename... Rest>
Pack Polynomial(Pack x, Pack sum, Rest... rest) {
  ((sum = Fma(sum, x, rest)), ...);
  return sum;
}

// exp(x) = power * (1 + rest * slope).
struct ExpParts {
  Pack power, rest, slope;

  Pack Mantissa() const { return Fma(rest, slope, 1.0F); }
};

// At these arguments an exponential's power is 0, and infinity.
inline constexpr float kLeastExponent = -127 * std::numbers::ln2_v<float>;
inline constexpr float kMostExponent = 128 * std::numbers::ln2_v<float>;

// Splits exp(sign * x), whose argument must lie between those two. With
// kLooksUp the power is a whole number of 32nds, which leaves less to compute.
template <bool kLooksUp = kIsa == Isa::kAvx512>
ExpParts SplitExp(Pack x, float sign = 1) {
  // Adding this leaves the biased exponent in the lowest bits.
  constexpr float kRounder = (kLooksUp ? 0x1.8p18F : 0x1.8p23F) + 127;
  const float factor = sign * std::numbers::log2e_v<float>;
  const Pack biased = Fma(x, factor, kRounder);
  const Pack rest = Fma(x, factor, kRounder - biased);
  // Each slope is a minimax fit of (2^rest - 1) / rest.
#ifdef TREADLE_ISA_AVX512
  if constexpr (kLooksUp) {
    const auto power = [&](Vec lowest) {
      const uint32_t* const table = kBitMasks.power_corrections.data();
      const Raw correction = _mm512_permutex2var_epi32(
          Read<Raw>(table), As<Raw>(lowest), Read<Raw>(table + kLanes));
      return As<Vec>((As<Bits>(lowest) << 18) + As<Bits>(correction));
    };
    return {{power(biased.a), power(biased.b)},
            rest,
            Fma(rest, 0.240228453F, 0.693157344F)};
  }
#endif
  return {
      {As<Vec>(As<Bits>(biased.a) << 23), As<Vec>(As<Bits>(biased.b) << 23)},
      rest,
      Polynomial(rest, 0.00015353362F, 0.0013398875F, 0.00961843692F,
                 0.0555033237F, 0.240226477F, 0.693147182F)};
}

// For x up to kMostExponent. Results too small for a normal f32 may be 0.
inline Pack ExpOfBounded(Pack x) {
  const ExpParts parts = SplitExp(Max(kLeastExponent, x));
  return parts.power * parts.Mantissa();
}

// 1 + exp(-x), or any number if x is NaN. Dividing by it keeps SiLU within an
// ulp or two of PyTorch's.
inline Pack InverseSigmoid(Pack x) {
  const auto clamped = [&](Vec v) {
    return ClampNumber(v, -kMostExponent, -kLeastExponent);
  };
  const ExpParts parts = SplitExp({clamped(x.a), clamped(x.b)}, -1);
  return Fma(parts.power, parts.Mantissa(), 1.0F);
}

inline Pack Tanh(Pack x) {
  // Near 0, only the longer polynomial gives exp(x) - 1 all its digits.
  const ExpParts parts = SplitExp<false>(Min(20.0F, Max(-20.0F, x + x)));
  const Pack expm1 =
      Fma(parts.power, parts.rest * parts.slope, parts.power - 1.0F);
  return expm1 / (expm1 + 2.0F);
}

inline Pack Bell(Pack x) { return ExpOfBounded(x * x * -0.5F); }

// The density of the standard normal distribution.
inline Pack NormalDensity(Pack x) {
  constexpr float kPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  return Bell(x) * kPeak;
}

inline Pack NormalBelow(Pack x) {
  // A minimax fit of tail / (bell * t), with a relative error of 1.2e-7.
  const Pack t = 1.0F / Fma(Abs(x), 0.3F, 1.0F);
  const Pack tail =
      Bell(x) * t *
      Polynomial(t, 0.0360358804F, -0.158711806F, 0.208961383F, -0.0560928546F,
                 0.129841775F, 0.0995235741F, 0.120816804F, 0.119625174F);
  return IfLess(x, 0.0F, tail, 1.0F - tail);
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_TRANSCENDENTAL_H_
