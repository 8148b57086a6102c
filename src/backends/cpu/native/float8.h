// Packs of float8_e4m3fn.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_FLOAT8_H_
#define TREADLE_BACKENDS_CPU_NATIVE_FLOAT8_H_

#include <cstdint>

#include "backends/cpu/native/rows.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

inline bool IsFloat8(const Vector& row) {
  return row.dtype == DataType::kFloat8E4M3FN;
}

// Adding 2^20 times a value's power of two rounds it to three fraction bits.
// The sum's low half then holds the value in eighths of that power, and its
// high half the exponent. Only under AVX-512 does it keep the sign.
inline Bits RoundedInLowHalf(Vec x) {
  // The factor's own low half takes away the exponent's bias, modulo 2^16.
  const Vec factor = Splat(0x1p20F + (65536 - 8 * (127 + 20 - 6)) / 8.0F);
  const Vec least = Splat(0x1p-6F);
#ifdef TREADLE_ISA_AVX512
  const Vec binade = As<Vec>(As<Bits>(x) & Read<Bits>(&kBitMasks.binade));
  // The one of greater magnitude, with the sign of the first.
  return As<Bits>(Fma(_mm512_range_ps(binade, least, 0b0011), factor, x));
#else
  const Vec binade = As<Vec>(As<Bits>(x) & 0x7f800000);
  return As<Bits>(Fma(Max(binade, least), factor, Abs(x)));
#endif
}

// The float8_e4m3fn codes of even elements and odd ones, in order, saturating.
inline Halves ToFloat8(Pack x) {
  using Unsigned = uint16_t __attribute__((vector_size(sizeof(Shorts))));
  const Bits evens = RoundedInLowHalf(x.a);
  const Bits odds = RoundedInLowHalf(x.b);
  const Shorts low = LowHalves(evens, odds);
  Shorts size = HighHalves(evens, odds);
  const Shorts signs =
      kIsa == Isa::kAvx512 ? size : HighHalves(As<Bits>(x.a), As<Bits>(x.b));
  if (kIsa == Isa::kAvx512) size &= Read<Shorts>(&kBitMasks.unsigned_bits);
  const auto most = Read<Shorts>(&kBitMasks.most_float8_code);
  Shorts code = As<Shorts>(As<Unsigned>(low) + (As<Unsigned>(size) >> 4));
  // GCC 12 fails with an internal error where it may fuse these two choices.
  code = As<Shorts>(InRegister(As<Vec>(code < most ? code : most)));
  code = size > Read<Shorts>(&kBitMasks.infinity)
             ? Read<Shorts>(&kBitMasks.nan_float8_code)
             : code;
  return LowBytes(code | (signs >> 8 & Read<Shorts>(&kBitMasks.float8_sign)));
}

[[gnu::noinline]] inline void ScatterBytes(Halves codes, int64_t count,
                                           char* to, int64_t step) {
  char bytes[kPack];
  Write(bytes, codes);
  CopyElements<char>(to, step, bytes, 1, count);
}

[[gnu::noinline]] inline Halves GatherBytes(const char* from, int64_t step,
                                            int64_t count) {
  char bytes[kPack] = {};
  CopyElements<char>(bytes, 1, from, step, count);
  return Read<Halves>(bytes);
}

// Moved into an f16, a code's bits stand for a value this many times too small.
inline constexpr float kFloat8InFloat16 = 256;

// A pack of a float8 row, as those f16 values.
template <typename At>
Shorts Float8InFloat16(const Vector& row, At at) {
  const char* from = static_cast<const char*>(row.data) + at.index * row.step;
  const Halves codes = at.count == kPack && row.step == 1
                           ? Read<Halves>(from)
                           : GatherBytes(from, row.step, at.count);
  // This leaves a copy of the sign in the exponent's top bit. Only NaN's code
  // carries into that bit, so only there does the sum not cancel it.
  const Shorts bits = SignExtended<7>(codes);
  return bits ^ ((bits + Read<Shorts>(&kBitMasks.float8_last_place)) &
                 Read<Shorts>(&kBitMasks.top_of_exponent));
}

// Likewise, widened.
template <typename At>
Pack LoadSmallFloat8(const Vector& row, At at) {
  const Shorts halves = Float8InFloat16(row, at);
#ifdef TREADLE_ISA_NEON
  const auto values = As<float16x8_t>(halves);
  return {vcvt_f32_f16(vget_low_f16(values)), vcvt_high_f32_f16(values)};
#else
  return {FromFloat16(HalfOf<0>(halves)), FromFloat16(HalfOf<1>(halves))};
#endif
}

template <typename At>
Pack LoadFloat8(const Vector& row, At at) {
  return LoadSmallFloat8(row, at) * kFloat8InFloat16;
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_FLOAT8_H_
