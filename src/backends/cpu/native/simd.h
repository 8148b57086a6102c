// Vectors of f32, and the few operations that differ between instruction sets.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_SIMD_H_
#define TREADLE_BACKENDS_CPU_NATIVE_SIMD_H_

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "backends/cpu/bit_masks.h"
#include "backends/cpu/native/target.h"
#include "backends/cpu/scalar.h"

#if defined(TREADLE_AVX)
// GCC 12 warns of the operands that its own header leaves undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(TREADLE_ISA_NEON)
#include <arm_neon.h>
#endif

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

inline constexpr int kLanes = kIsa == Isa::kAvx512 ? 16
                              : kIsa == Isa::kAvx2 ? 8
                                                   : 4;
inline constexpr int kRegisters =
    kIsa == Isa::kAvx512 || kIsa == Isa::kNeon ? 32 : 16;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
// What intrinsics take for any vector of integers.
// NOLINTNEXTLINE(google-runtime-int)
using Raw = long long __attribute__((vector_size(4 * kLanes)));

template <typename To, typename From>
To As(From from) {
  return __builtin_bit_cast(To, from);
}

inline Vec Splat(float value) { return value - Vec{}; }

template <typename T>
T Read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <typename T>
void Write(void* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

// Unlike Splat, this is sure to keep any bits as they are.
inline Vec Broadcast(const float* address) {
  return As<Vec>(Read<uint32_t>(address) + Bits{});
}

// Keeps GCC from loading a value for each use, or putting off its computation.
inline Vec InRegister(Vec value) {
#ifdef TREADLE_AVX
  asm("" : "+v"(value));
#elif defined(TREADLE_ISA_NEON)
  asm("" : "+w"(value));
#endif
  return value;
}

// Keeps GCC from deriving more counters from a loop's own.
template <typename T>
T Opaque(T counter) {
  asm("" : "+r"(counter));
  return counter;
}

// A non-temporal store of an aligned vector. ParallelFor fences such stores.
inline void Stream(void* address, Vec value) {
#ifdef TREADLE_AVX
  TREADLE_AVX(stream_ps)(static_cast<float*>(address), value);
#else
  Write(address, value);
#endif
}

inline void Stream(void* address, Halves value) {
#if defined(TREADLE_ISA_AVX512)
  _mm256_stream_si256(static_cast<__m256i*>(address), As<__m256i>(value));
#elif defined(TREADLE_ISA_AVX2)
  _mm_stream_si128(static_cast<__m128i*>(address), As<__m128i>(value));
#else
  Write(address, value);
#endif
}

inline Vec Fma(Vec x, Vec y, Vec addend) {
#if defined(TREADLE_AVX)
  return TREADLE_AVX(fmadd_ps)(x, y, addend);
#elif defined(TREADLE_ISA_NEON)
  return vfmaq_f32(addend, x, y);
#else
  return x * y + addend;
#endif
}

// With kPairs each lane of x and y is two bf16 values, of which subnormal ones
// count as 0, and both products are added. That needs PrefersPairs().
template <bool kPairs>
Vec AddProducts(Vec x, Vec y, Vec sum) {
#ifdef TREADLE_ISA_AVX512
  if constexpr (kPairs) {
    // The intrinsic would need a whole build for one more instruction set.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
    return sum;
  }
#endif
  return Fma(x, y, sum);
}
inline constexpr bool kHasPairs = kIsa == Isa::kAvx512;

#ifdef TREADLE_ISA_AVX512
// Rounds to bf16 operands of AddProducts, in order. It too needs
// PrefersPairs().
inline Vec ToPairs(Vec first, Vec second) {
  Vec pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
  return pairs;
}

// Likewise in the order of ToBFloat16, in a third of its instructions.
inline Vec ToInterleavedPairs(Vec evens, Vec odds) {
  return As<Vec>(_mm512_permutexvar_epi16(Read<Raw>(&kBitMasks.interleaving),
                                          As<Raw>(ToPairs(evens, odds))));
}
#endif

// Where either is NaN, Min and Max give the second.
inline Vec Min(Vec x, Vec y) {
#ifdef TREADLE_AVX
  return TREADLE_AVX(min_ps)(x, y);
#else
  return x < y ? x : y;
#endif
}

inline Vec Max(Vec x, Vec y) {
#ifdef TREADLE_AVX
  return TREADLE_AVX(max_ps)(x, y);
#else
  return x > y ? x : y;
#endif
}

// For low < 0 < high. A NaN becomes one of them, or stays.
inline Vec ClampNumber(Vec x, float low, float high) {
#ifdef TREADLE_ISA_AVX2
  // Comparing as integers leaves the floating-point units free.
  const Raw capped = _mm256_min_epi32(As<Raw>(x), As<Raw>(Splat(high)));
  return As<Vec>(_mm256_min_epu32(capped, As<Raw>(Splat(low))));
#else
  return Min(Splat(high), Max(Splat(low), x));
#endif
}

inline Vec Sqrt(Vec x) {
#if defined(TREADLE_AVX)
  return TREADLE_AVX(sqrt_ps)(x);
#elif defined(TREADLE_ISA_NEON)
  return vsqrtq_f32(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

inline Vec Abs(Vec x) { return As<Vec>(As<Bits>(x) & 0x7fffffff); }

// The greater of |x| and y, which is not negative. It ignores a NaN in x.
inline Vec MaxAbs(Vec x, Vec y) {
#ifdef TREADLE_ISA_AVX512
  return _mm512_range_ps(x, y, 0b1011);
#else
  return Max(Abs(x), y);
#endif
}

inline Vec IfLess(Vec x, Vec y, Vec then, Vec otherwise) {
  return x < y ? then : otherwise;
}

inline Vec IfNan(Vec x, Vec then, Vec otherwise) {
  return x != x ? then : otherwise;  // NOLINT(misc-redundant-expression)
}

// The lanes of two vectors are numbered on from the first to the second.
enum class Pattern { kEvens, kOdds, kZip, kSwap, kLows, kHighs };

constexpr int SourceLane(Pattern pattern, int size, int lane) {
  const bool high = (lane & size) != 0;
  switch (pattern) {
    case Pattern::kEvens:
      return 2 * lane;
    case Pattern::kOdds:
      return 2 * lane + 1;
    case Pattern::kZip:  // Alternates between the two, from lane `size` on.
      return size + lane / 2 + lane % 2 * kLanes;
    case Pattern::kSwap:  // Exchanges neighbouring blocks of `size`.
      return lane ^ size;
    case Pattern::kLows:  // The lower block of each pair, from each in turn.
      return high ? kLanes + lane - size : lane;
    default:
      return high ? kLanes + lane : lane + size;
  }
}

template <Pattern kPattern, int kSize, int... kLane>
Vec Shuffle(Vec x, Vec y, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, SourceLane(kPattern, kSize, kLane)...);
#else
  constexpr Bits kSources{SourceLane(kPattern, kSize, kLane)...};
  return __builtin_shuffle(x, y, kSources);
#endif
}

template <Pattern kPattern, int kSize = 0>
Vec Shuffle(Vec x, Vec y) {
  return Shuffle<kPattern, kSize>(x, y,
                                  std::make_integer_sequence<int, kLanes>());
}

// A sum, or with kTakesMax a maximum.
template <bool kTakesMax>
Vec Combine(Vec x, Vec y) {
  return kTakesMax ? Max(x, y) : x + y;
}

// Every lane becomes the combination of them all.
template <bool kTakesMax, int kSize = 1>
Vec CombineLanes(Vec x) {
  if constexpr (kSize < kLanes) {
    const Vec swapped = Shuffle<Pattern::kSwap, kSize>(x, x);
    x = CombineLanes<kTakesMax, 2 * kSize>(Combine<kTakesMax>(x, swapped));
  }
  return x;
}

template <int kSize, bool kTakesMax = false>
Vec CombineBlocks(Vec x, Vec y) {
  return Combine<kTakesMax>(Shuffle<Pattern::kLows, kSize>(x, y),
                            Shuffle<Pattern::kHighs, kSize>(x, y));
}

// In each quad of lanes, lane i becomes the sum of that quad of x[i].
inline Vec SumInQuads(const Vec (&x)[4]) {
  return CombineBlocks<2>(CombineBlocks<1>(x[0], x[1]),
                          CombineBlocks<1>(x[2], x[3]));
}

// Quad i becomes the sum of the quads of x[i].
template <int kCount = kLanes / 4>
Vec SumQuads(const Vec* x) {
  if constexpr (kCount == 1) {
    return *x;
  } else {
    return CombineBlocks<2 * kCount>(SumQuads<kCount / 2>(x),
                                     SumQuads<kCount / 2>(x + kCount / 2));
  }
}

template <int kSize = 1>
void Transpose(Vec (&rows)[kLanes]) {
  if constexpr (kSize < kLanes) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if ((i & kSize) != 0) continue;
      const Vec first = rows[i];
      const Vec second = rows[i | kSize];
      rows[i] = Shuffle<Pattern::kLows, kSize>(first, second);
      rows[i | kSize] = Shuffle<Pattern::kHighs, kSize>(first, second);
    }
    Transpose<2 * kSize>(rows);
  }
}

inline Vec Join(Halves low, Halves high) {
#if defined(TREADLE_ISA_AVX512)
  return As<Vec>(_mm512_inserti64x4(_mm512_castsi256_si512(As<__m256i>(low)),
                                    As<__m256i>(high), 1));
#elif defined(TREADLE_ISA_AVX2)
  return As<Vec>(_mm256_set_m128i(As<__m128i>(high), As<__m128i>(low)));
#else
  const Halves both[2] = {low, high};
  return Read<Vec>(both);
#endif
}

// Undoes Join.
template <int kHalf>
Halves HalfOf(Shorts x) {
#if defined(TREADLE_ISA_AVX512)
  return As<Halves>(_mm512_extracti64x4_epi64(As<Raw>(x), kHalf));
#elif defined(TREADLE_ISA_AVX2)
  return As<Halves>(_mm256_extracti128_si256(As<Raw>(x), kHalf));
#else
  return Read<Halves>(reinterpret_cast<const char*>(&x) +
                      kHalf * sizeof(Halves));
#endif
}

#ifdef TREADLE_ISA_AVX512
// `to`, with the bytes that the mask names from the other halves of `from`.
inline Shorts MergeSwapped(Bits to, uint64_t bytes, Bits from) {
  const Raw swap =
      _mm512_set4_epi32(0x0d0c0f0e, 0x09080b0a, 0x05040706, 0x01000302);
  return As<Shorts>(
      _mm512_mask_shuffle_epi8(As<Raw>(to), bytes, As<Raw>(from), swap));
}
#endif

// These two interleave the high or the low halves of two vectors' lanes.
inline Shorts HighHalves(Bits evens, Bits odds) {
#if defined(TREADLE_ISA_AVX512)
  return MergeSwapped(odds, kBitMasks.low_half_bytes, evens);
#elif defined(TREADLE_ISA_AVX2)
  return As<Shorts>(_mm256_blend_epi16(_mm256_srli_si256(As<Raw>(evens), 2),
                                       As<Raw>(odds), 0xaa));
#else
  return As<Shorts>(evens >> 16 | (odds & 0xffff0000));
#endif
}

inline Shorts LowHalves(Bits evens, Bits odds) {
#if defined(TREADLE_ISA_AVX512)
  return MergeSwapped(evens, kBitMasks.high_half_bytes, odds);
#elif defined(TREADLE_ISA_AVX2)
  return As<Shorts>(_mm256_blend_epi16(
      As<Raw>(evens), _mm256_slli_si256(As<Raw>(odds), 2), 0xaa));
#else
  return As<Shorts>((evens & 0xffff) | odds << 16);
#endif
}

// Of values below 256.
inline Halves LowBytes(Shorts x) {
#if defined(TREADLE_ISA_AVX512)
  return As<Halves>(_mm512_maskz_cvtepi16_epi8(~0U, As<Raw>(x)));
#elif defined(TREADLE_ISA_AVX2)
  return As<Halves>(_mm_packus_epi16(_mm256_castsi256_si128(As<Raw>(x)),
                                     _mm256_extracti128_si256(As<Raw>(x), 1)));
#else
  using Bytes = uint8_t __attribute__((vector_size(2 * kLanes)));
  return As<Halves>(__builtin_convertvector(x, Bytes));
#endif
}

// Each byte of x, as a signed number, shifted left.
template <int kShift>
Shorts SignExtended(Halves x) {
#if defined(TREADLE_ISA_AVX512)
  return As<Shorts>(_mm512_cvtepi8_epi16(As<__m256i>(x))) << kShift;
#elif defined(TREADLE_ISA_AVX2)
  return As<Shorts>(_mm256_cvtepi8_epi16(As<__m128i>(x))) << kShift;
#elif defined(TREADLE_ISA_NEON)
  return vshll_n_s8(As<int8x8_t>(x), kShift);
#else
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(As<Bytes>(x), Shorts) << kShift;
#endif
}

// Reads an int8_t or a uint8_t for each lane.
template <typename Byte>
Ints WidenBytes(const char* address) {
#ifdef TREADLE_AVX
  __m128i bytes = {};
  if constexpr (kLanes == 16) {
    bytes = Read<__m128i>(address);
  } else {
    bytes = _mm_loadu_si64(address);
  }
  return As<Ints>(std::is_signed_v<Byte> ? TREADLE_AVX(cvtepi8_epi32)(bytes)
                                         : TREADLE_AVX(cvtepu8_epi32)(bytes));
#elif defined(TREADLE_ISA_NEON)
  const uint8x8_t bytes = vcreate_u8(Read<uint32_t>(address));
  if (std::is_signed_v<Byte>)
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(bytes))));
  return As<Ints>(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
#else
  const auto* bytes = reinterpret_cast<const Byte*>(address);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

inline Vec FromFloat16(Halves x) {
#if defined(TREADLE_ISA_AVX512)
  return _mm512_cvtph_ps(As<__m256i>(x));
#elif defined(TREADLE_ISA_AVX2)
  return _mm256_cvtph_ps(As<__m128i>(x));
#elif defined(TREADLE_ISA_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(x));
#else
  uint16_t lanes[kLanes];
  Write(lanes, x);
  const Vector row{lanes, DataType::kFloat16};
  return Vec{Get(row, 0), Get(row, 1), Get(row, 2), Get(row, 3)};
#endif
}

inline Halves ToFloat16(Vec x) {
#if defined(TREADLE_ISA_AVX512)
  return As<Halves>(_mm512_maskz_cvtps_ph(0xffff, x, 0));
#elif defined(TREADLE_ISA_AVX2)
  return As<Halves>(_mm256_cvtps_ph(x, 0));
#elif defined(TREADLE_ISA_NEON)
  return vreinterpret_u16_f16(vcvt_f16_f32(x));
#else
  uint16_t lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) Set({lanes, DataType::kFloat16}, i, x[i]);
  return Read<Halves>(lanes);
#endif
}

inline Vec FromBFloat16(Halves x) {
#if defined(TREADLE_ISA_AVX512)
  return As<Vec>(As<Bits>(_mm512_cvtepu16_epi32(As<__m256i>(x))) << 16);
#elif defined(TREADLE_ISA_AVX2)
  return As<Vec>(As<Bits>(_mm256_cvtepu16_epi32(As<__m128i>(x))) << 16);
#else
  return As<Vec>(__builtin_convertvector(x, Bits) << 16);
#endif
}

// Rounds to nearest even, and interleaves. A quiet NaN stays a NaN: the carry
// saturates, and the maximum undoes a wrap to zero.
inline Bits ToBFloat16(Vec evens, Vec odds) {
#ifdef TREADLE_AVX
  const Raw kept = As<Raw>(HighHalves(As<Bits>(evens), As<Bits>(odds)));
  const Raw rest = As<Raw>(LowHalves(As<Bits>(evens), As<Bits>(odds)));
  const Raw one = Read<Raw>(&kBitMasks.ones);
#endif
#if defined(TREADLE_ISA_AVX512)
  const __mmask32 up =
      _mm512_cmpgt_epu16_mask(_mm512_ternarylogic_epi32(rest, kept, one, 0xf8),
                              Read<Raw>(&kBitMasks.ties));
  return As<Bits>(
      _mm512_mask_max_epu16(kept, up, kept, _mm512_adds_epi16(kept, one)));
#elif defined(TREADLE_ISA_AVX2)
  // The top bit of the dropped half says to round up. Subtracting 1 first,
  // where the kept half is even, makes a tie round down.
  const Raw is_even = _mm256_andnot_si256(kept, one);
  const Raw up = _mm256_srli_epi16(_mm256_subs_epu16(rest, is_even), 15);
  return As<Bits>(_mm256_max_epu16(kept, _mm256_adds_epi16(kept, up)));
#else
  const auto round = [](Vec x) {
    const Bits bits = As<Bits>(x);
    return As<Bits>(IfNan(x, x, As<Vec>(bits + 0x7fff + (bits >> 16 & 1))));
  };
  return round(evens) >> 16 | (round(odds) & 0xffff0000);
#endif
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_SIMD_H_
