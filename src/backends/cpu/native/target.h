// Compiles this folder's code for one instruction set.
//
// No compiler flag names the set. It applies only between TREADLE_BEGIN_KERNELS
// and TREADLE_END_KERNELS, inside a namespace of its own, so an inline function
// that other files share never gets its instructions. Put every #include, and
// every registration, outside that region.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_TARGET_H_
#define TREADLE_BACKENDS_CPU_NATIVE_TARGET_H_

#include "backends/common/provider.h"
#include "backends/cpu/isa.h"

#if defined(TREADLE_ISA_AVX512)
#define TREADLE_ISA avx512
#define TREADLE_ISA_VALUE kAvx512
#define TREADLE_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define TREADLE_AVX(name) _mm512_##name
#elif defined(TREADLE_ISA_AVX2)
#define TREADLE_ISA avx2
#define TREADLE_ISA_VALUE kAvx2
#define TREADLE_FEATURES "avx2,fma,f16c"
#define TREADLE_AVX(name) _mm256_##name
#elif defined(TREADLE_ISA_NEON)
#define TREADLE_ISA neon
#define TREADLE_ISA_VALUE kNeon
#else
#define TREADLE_ISA baseline
#define TREADLE_ISA_VALUE kBaseline
#endif

#define TREADLE_PRAGMA_TEXT(text) _Pragma(#text)
#define TREADLE_PRAGMA(text) TREADLE_PRAGMA_TEXT(text)

#if !defined(TREADLE_FEATURES)
#define TREADLE_BEGIN_KERNELS
#define TREADLE_END_KERNELS
#elif defined(__clang__)
#define TREADLE_BEGIN_KERNELS          \
  TREADLE_PRAGMA(clang attribute push( \
      __attribute__((target(TREADLE_FEATURES))), apply_to = function))
#define TREADLE_END_KERNELS TREADLE_PRAGMA(clang attribute pop)
#else
#define TREADLE_BEGIN_KERNELS      \
  TREADLE_PRAGMA(GCC push_options) \
  TREADLE_PRAGMA(GCC target(TREADLE_FEATURES))
#define TREADLE_END_KERNELS TREADLE_PRAGMA(GCC pop_options)
#endif

namespace treadle::cpu::TREADLE_ISA {

inline constexpr Isa kIsa = Isa::TREADLE_ISA_VALUE;

struct Provider : NativeProvider {
  static const char* Unavailable() { return IsaError(); }
  static Answer Accepts(const Context& /*context*/) { return Tuned(); }
};

// Only the active instruction set registers, so a call makes no further choice.
template <typename OneProvider, typename Ops>
struct IsaRegistration {
  IsaRegistration() {
    if (ActiveIsa() == kIsa) Registration<OneProvider, Ops>();
  }
};

}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_TARGET_H_
