// Two vectors of f32: as many elements as one vector of 16-bit values holds.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_SIMD_PACK_H_
#define TREADLE_BACKENDS_CPU_NATIVE_SIMD_PACK_H_

#include "backends/cpu/native/simd.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

inline constexpr int kPack = 2 * kLanes;

struct Pack {
  // GCC 12 keeps a const object in memory, unless a member is mutable.
  mutable Vec a, b;

  Pack() = default;
  Pack(Vec first, Vec second) : a(first), b(second) {}
  // NOLINTNEXTLINE(google-explicit-constructor): formulas mix in scalars.
  Pack(float value) : a(Splat(value)), b(a) {}
};

inline Pack operator+(Pack x, Pack y) { return {x.a + y.a, x.b + y.b}; }
inline Pack operator-(Pack x, Pack y) { return {x.a - y.a, x.b - y.b}; }
inline Pack operator*(Pack x, Pack y) { return {x.a * y.a, x.b * y.b}; }
inline Pack operator/(Pack x, Pack y) { return {x.a / y.a, x.b / y.b}; }
inline Pack operator-(Pack x) { return {-x.a, -x.b}; }
inline Pack Min(Pack x, Pack y) { return {Min(x.a, y.a), Min(x.b, y.b)}; }
inline Pack Max(Pack x, Pack y) { return {Max(x.a, y.a), Max(x.b, y.b)}; }
inline Pack Abs(Pack x) { return {Abs(x.a), Abs(x.b)}; }
inline Pack MaxAbs(Pack x, Pack y) {
  return {MaxAbs(x.a, y.a), MaxAbs(x.b, y.b)};
}
inline Pack Sqrt(Pack x) { return {Sqrt(x.a), Sqrt(x.b)}; }
inline Pack Fma(Pack x, Pack y, Pack addend) {
  return {Fma(x.a, y.a, addend.a), Fma(x.b, y.b, addend.b)};
}
inline Pack IfLess(Pack x, Pack y, Pack then, Pack otherwise) {
  return {IfLess(x.a, y.a, then.a, otherwise.a),
          IfLess(x.b, y.b, then.b, otherwise.b)};
}
inline Pack IfNan(Pack x, Pack then, Pack otherwise) {
  return {IfNan(x.a, then.a, otherwise.a), IfNan(x.b, then.b, otherwise.b)};
}
inline float SumOf(Pack x) { return CombineLanes<false>(x.a + x.b)[0]; }
inline float MaxOf(Pack x) { return CombineLanes<true>(Max(x.a, x.b))[0]; }

template <bool kTakesMax, int kCount>
Vec CombinePacks(const Pack* x) {
  if constexpr (kCount == 1) {
    return Combine<kTakesMax>(x->a, x->b);
  } else {
    return CombineBlocks<kCount / 2, kTakesMax>(
        CombinePacks<kTakesMax, kCount / 2>(x),
        CombinePacks<kTakesMax, kCount / 2>(x + kCount / 2));
  }
}

// Up to kLanes packs, whose lanes are combined for all of them at once. The
// order of a pack's sum depends neither on its place nor on the count.
template <bool kTakesMax>
class Reduction {
 public:
  void Set(int64_t i, Pack x) { packs_[i] = x; }

  // Lane i is the result for pack i.
  Vec Results(int64_t count) {
    if (count > 1) return OfSeveral(count);
    return CombineLanes<kTakesMax>(CombinePacks<kTakesMax, 1>(packs_));
  }

 private:
  [[gnu::noinline, gnu::flatten]] Vec OfSeveral(int64_t count) {
    const int64_t used = count <= 4 ? 4 : kLanes;
    for (int64_t i = count; i < used; ++i) packs_[i] = 1.0F;
    if (count > 4) return CombinePacks<kTakesMax, kLanes>(packs_);
    return CombineLanes<kTakesMax, 4>(CombinePacks<kTakesMax, 4>(packs_));
  }

  Pack packs_[kLanes];
};
using Sums = Reduction<false>;
using Maxima = Reduction<true>;

// Puts the even elements in `a` and the odd ones in `b`; Zip undoes it.
inline Pack Unzip(Pack x) {
  return {Shuffle<Pattern::kEvens>(x.a, x.b),
          Shuffle<Pattern::kOdds>(x.a, x.b)};
}
inline Pack Zip(Pack x) {
  return {Shuffle<Pattern::kZip, 0>(x.a, x.b),
          Shuffle<Pattern::kZip, kLanes / 2>(x.a, x.b)};
}

inline Pack ReadPack(const float* address) {
  return {Read<Vec>(address), Read<Vec>(address + kLanes)};
}
inline void WritePack(float* address, Pack x) {
  Write(address, x.a);
  Write(address + kLanes, x.b);
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_SIMD_PACK_H_
