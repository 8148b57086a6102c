// The parts of RMS normalisation that several operators share.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_NORM_H_
#define TREADLE_BACKENDS_CPU_NATIVE_NORM_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/tasks.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// Widens offset + weight into whole packs, where an absent weight is ones.
template <Format F>
[[gnu::noinline, gnu::flatten]] void WidenGain(const Vector& weight,
                                               float offset, int64_t width,
                                               float* packs) {
  if (!weight) {
    std::fill_n(packs, RoundUp(width, kPack), offset + 1);
  } else if (FormatOf(weight) == F) {
    const Rows<F> row(weight);
    ForPacks(width, [&](auto at) {
      WritePack(packs + at.index, row.Load(at) + offset);
    });
  } else {
    WidenRow<F>(weight, width, packs);
    for (int64_t i = 0; i < width; i += kPack)
      WritePack(packs + i, ReadPack(packs + i) + offset);
  }
}

// Stores x + residual, and returns it as stored.
template <Format F, typename At>
Pack StoreSum(const Rows<F>& x, const Rows<F>& residual, const Rows<F>& sum,
              At at) {
  const Pack exact = x.Fetch(at) + residual.Fetch(at);
  const Pack stored = sum.Round(exact);
  sum.Store(at, exact);
  return stored;
}

// A weight may be f32 under any format, so only another bears on the choice.
inline Vector UnlessFloat32(const Vector& weight) {
  return FormatOf(weight) == Format::kFloat32 ? Vector() : weight;
}

// weight_offset + weight, where an absent weight is ones.
template <Format F>
class Gain {
 public:
  Gain(const Vector& weight, float offset)
      : weight_(UnlessFloat32(weight)), wide_(weight), offset_(offset) {}

  template <typename At>
  Pack Load(At at) const {
    Pack weight = 1.0F;
    if (F != Format::kFloat32 && weight_) {
      weight = weight_.Load(at);
    } else if (wide_) {
      weight = Arranged<F>(wide_.Load(at));
    }
    return weight + offset_;
  }

 private:
  Rows<F> weight_;
  Rows<Format::kFloat32> wide_;
  float offset_;
};

// Of the row that x(at) gives.
template <typename Values>
float RstdOf(int64_t width, float eps, const Values& x) {
  Pack squares = 0.0F;
  ForPacks(width, [&](auto at) {
    const Pack value = x(at);
    squares = Fma(value, value, squares);
  });
  return ReciprocalRms(SumOf(squares), width, eps);
}

// What the gradient needs to know of a whole row.
struct RowGradient {
  float rstd;
  float mean;  // Of dy * gain * normal.

  // `dot` is the sum of dy * gain * x.
  static RowGradient Of(float rstd, float dot, int64_t width) {
    return {rstd, dot * rstd / static_cast<float>(width)};
  }

  Pack InputGradient(Pack scaled_dy, Pack normal) const {
    return Fma(normal, -mean, scaled_dy) * rstd;
  }
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_NORM_H_
