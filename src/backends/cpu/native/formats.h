// How packs are read from memory and written to it.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_FORMATS_H_
#define TREADLE_BACKENDS_CPU_NATIVE_FORMATS_H_

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "backends/cpu/native/simd_pack.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// A kernel is compiled for operands that all have one dtype and unit step, and
// once more for any mix and any step.
//
// Under kBFloat16 a pack holds the even elements in `a` and the odd ones in
// `b`, which needs no shuffle. Under the others it holds them in order.
enum class Format { kFloat32, kFloat16, kBFloat16, kAny };

inline Format FormatOf(const Vector& row) {
  if (row.step != 1) return Format::kAny;
  if (row.dtype == DataType::kFloat32) return Format::kFloat32;
  return row.dtype == DataType::kFloat16 ? Format::kFloat16 : Format::kBFloat16;
}

// The format of all those that are present.
template <typename... Others>
Format FormatOf(const Vector& first, const Others&... others) {
  const bool same =
      ((!others || (others.dtype == first.dtype && others.step == 1)) && ...);
  return same ? FormatOf(first) : Format::kAny;
}

// The baseline set is a last resort, so it gets only the general kernel.
constexpr Format Compiled(Format format) {
  return kIsa == Isa::kBaseline ? Format::kAny : format;
}

// The instance of a function template that serves a format.
#define TREADLE_INSTANCE(kernel, format)                                 \
  ((format) == Format::kBFloat16  ? &kernel<Compiled(Format::kBFloat16)> \
   : (format) == Format::kFloat32 ? &kernel<Compiled(Format::kFloat32)>  \
   : (format) == Format::kFloat16 ? &kernel<Compiled(Format::kFloat16)>  \
                                  : &kernel<Format::kAny>)

// Convert between elements in column order and a format's order of lanes.
template <Format F>
Pack Arranged(Pack in_order) {
  return F == Format::kBFloat16 ? Unzip(in_order) : in_order;
}
template <Format F>
Pack InOrder(Pack arranged) {
  return F == Format::kBFloat16 ? Zip(arranged) : arranged;
}

// Each lane's column within its pack.
template <Format F>
Pack Columns() {
  Vec lanes = {};
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) lanes[i] = static_cast<float>(i);
  return Arranged<F>({lanes, lanes + static_cast<float>(kLanes)});
}

inline Pack SplitBFloat16(Bits pairs) {
  return {As<Vec>(pairs << 16),
          As<Vec>(pairs & Read<Bits>(&kBitMasks.high_half))};
}

inline Bits ToBFloat16InOrder(Pack x) {
#ifdef TREADLE_ISA_AVX2
  // Permuting across the vector's 128-bit halves once, at the end, saves three
  // shuffles.
  const Bits pairs = ToBFloat16(_mm256_shuffle_ps(x.a, x.b, 0x88),
                                _mm256_shuffle_ps(x.a, x.b, 0xdd));
  return As<Bits>(_mm256_permute4x64_epi64(As<Raw>(pairs), 0xd8));
#else
  const Pack split = Unzip(x);
  return ToBFloat16(split.a, split.b);
#endif
}

// For values that are copied, not computed: a signalling f32 NaN could round to
// a bf16 infinity.
template <Format F>
Pack Quieted(Pack x) {
  return F == Format::kAny ? IfNan(x, __builtin_nanf(""), x) : x;
}

// Reads a pack stored as kStored into the arrangement of F.
template <Format kStored, Format F = kStored>
Pack Widen(const char* address) {
  if constexpr (kStored == Format::kFloat32) {
    return {Read<Vec>(address), Read<Vec>(address + sizeof(Vec))};
  } else if constexpr (F == Format::kBFloat16) {
    return SplitBFloat16(As<Bits>(InRegister(Read<Vec>(address))));
  } else {
    const auto first = Read<Halves>(address);
    const auto second = Read<Halves>(address + sizeof(Halves));
    if (kStored == Format::kFloat16) {
      return {FromFloat16(first), FromFloat16(second)};
    }
    return {FromBFloat16(first), FromBFloat16(second)};
  }
}

// The bytes of a pack stored as kStored; a 16-bit one takes only `a`.
template <Format kStored, Format F = kStored>
Pack Narrow(Pack x) {
  if constexpr (kStored == Format::kFloat16) {
    x.a = Join(ToFloat16(x.a), ToFloat16(x.b));
  } else if constexpr (kStored == Format::kBFloat16) {
    x.a = As<Vec>(F == kStored ? ToBFloat16(x.a, x.b) : ToBFloat16InOrder(x));
  }
  return x;
}

inline Pack NarrowInOrder(DataType dtype, Pack x) {
  if (dtype == DataType::kFloat32) return x;
  return dtype == DataType::kFloat16
             ? Narrow<Format::kFloat16>(x)
             : Narrow<Format::kBFloat16, Format::kAny>(x);
}

// The values as a tensor of this dtype would hold them, in any arrangement.
inline Pack RoundTo(DataType dtype, Pack x) {
  if (dtype == DataType::kFloat32) return x;
  if (dtype == DataType::kBFloat16) return SplitBFloat16(ToBFloat16(x.a, x.b));
  return {FromFloat16(ToFloat16(x.a)), FromFloat16(ToFloat16(x.b))};
}

// Likewise and faster, for values below 2^111, as normalised ones are.
inline Pack RoundBoundedTo(DataType dtype, Pack x) {
  if (dtype != DataType::kBFloat16) return RoundTo(dtype, x);
  // Rounding 65536 x - x keeps eight bits of x. A zero loses its sign.
  return Fma(x, 65536.0F, x * -65535.0F);
}

#ifdef TREADLE_ISA_AVX512
inline uint64_t FirstBytes(int64_t count) {
  if (count >= 64) return ~uint64_t{0};
  return count > 0 ? (uint64_t{1} << count) - 1 : 0;
}
#endif

// The first bytes of a vector, an even number of them. The rest is 0.
inline Vec ReadFirst(const char* from, int64_t bytes) {
#if defined(TREADLE_ISA_AVX512)
  return As<Vec>(_mm512_maskz_loadu_epi8(FirstBytes(bytes), from));
#elif defined(TREADLE_ISA_AVX2)
  const Raw ends = _mm256_setr_epi32(3, 7, 11, 15, 19, 23, 27, 31);
  const Raw count = _mm256_set1_epi32(static_cast<int>(bytes));
  Raw words = _mm256_maskload_epi32(reinterpret_cast<const int*>(from),
                                    _mm256_cmpgt_epi32(count, ends));
  if (bytes % 4 > 0) {
    const Raw last = _mm256_set1_epi32(Read<uint16_t>(from + bytes - 2));
    words |= last & _mm256_cmpeq_epi32(count | _mm256_set1_epi32(1), ends);
  }
  return As<Vec>(words);
#else
  Vec result = {};
  if (bytes > 0)
    std::memcpy(&result, from, std::min<size_t>(bytes, sizeof(Vec)));
  return result;
#endif
}

// Copies up to a pack's bytes to a buffer, whose rest becomes 0.
inline void CopyIn(char* buffer, const char* from, int64_t bytes) {
  constexpr int64_t kSize = sizeof(Vec);
  Write(buffer, ReadFirst(from, bytes));
  Write(buffer + kSize, ReadFirst(from + kSize, bytes - kSize));
}

inline void CopyOut(char* to, const char* buffer, int64_t bytes) {
#ifdef TREADLE_ISA_AVX512
  _mm512_mask_storeu_epi8(to, FirstBytes(bytes), Read<Raw>(buffer));
  if (bytes > 64) {
    _mm512_mask_storeu_epi8(to + 64, FirstBytes(bytes - 64),
                            Read<Raw>(buffer + 64));
  }
#else
  std::memcpy(to, buffer, bytes);
#endif
}

template <typename T>
void CopyElements(char* to, int64_t to_step, const char* from,
                  int64_t from_step, int64_t count) {
  constexpr int64_t kSize = sizeof(T);
  for (int64_t i = 0; i < count; ++i) {
    Write(to + i * to_step * kSize, Read<T>(from + i * from_step * kSize));
  }
}

// Up to a pack of elements of any dtype and step, in order.
[[gnu::noinline]] inline Pack Gather(const char* address, DataType dtype,
                                     int64_t step, int64_t count) {
  alignas(64) char buffer[sizeof(Pack)] = {};
  if (step == 1) {
    CopyIn(buffer, address, count * SizeOf(dtype));
  } else if (dtype == DataType::kFloat32) {
    CopyElements<float>(buffer, 1, address, step, count);
  } else {
    CopyElements<uint16_t>(buffer, 1, address, step, count);
  }
  if (dtype == DataType::kFloat32) return Widen<Format::kFloat32>(buffer);
  if (dtype == DataType::kFloat16) return Widen<Format::kFloat16>(buffer);
  return Widen<Format::kBFloat16, Format::kAny>(buffer);
}

[[gnu::noinline]] inline void Scatter(char* address, DataType dtype,
                                      int64_t step, int64_t count, Vec first,
                                      Vec second) {
  alignas(64) char buffer[sizeof(Pack)];
  Write(buffer, NarrowInOrder(dtype, {first, second}));
  if (step == 1) {
    CopyOut(address, buffer, count * SizeOf(dtype));
  } else if (dtype == DataType::kFloat32) {
    CopyElements<float>(address, step, buffer, 1, count);
  } else {
    CopyElements<uint16_t>(address, step, buffer, 1, count);
  }
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_FORMATS_H_
