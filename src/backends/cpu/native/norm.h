// The parts of RMS normalisation that several operators share.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_NORM_H_
#define TREADLE_BACKENDS_CPU_NATIVE_NORM_H_

#include <cstdint>

#include "backends/cpu/native/tasks.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// weight_offset + weight, where an absent weight is ones.
template <Format F>
class Gain {
 public:
  Gain(const Vector& weight, float offset) : weight_(weight), offset_(offset) {}

  template <typename At>
  Pack Load(At at) const {
    return (weight_ ? weight_.Load(at) : Pack(1.0F)) + offset_;
  }

 private:
  Rows<F> weight_;
  float offset_;
};

template <Format F>
float RstdOf(const Rows<F>& x, int64_t width, float eps) {
  Dot squares;
  ForPacksUnrolled(width, [&](auto at) {
    const Pack value = x.Fetch(at);
    squares.Add(value, value);
  });
  return ReciprocalRms(squares.Total(), width, eps);
}

// Stores x + residual, and measures it as stored.
template <Format F>
float RstdOfSum(const Rows<F>& x, const Rows<F>& residual, const Rows<F>& sum,
                int64_t width, float eps) {
  Dot squares;
  ForPacks(width, [&](auto at) {
    const Pack exact = x.Fetch(at) + residual.Fetch(at);
    const Pack value = sum.Round(exact);
    sum.Store(at, exact);
    squares.Add(value, value);
  });
  return ReciprocalRms(squares.Total(), width, eps);
}

// What the gradient needs to know of a whole row.
struct RowGradient {
  float rstd;
  float mean;  // Of dy * gain * normal.

  Pack InputGradient(Pack scaled_dy, Pack normal) const {
    return Fma(normal, -mean, scaled_dy) * rstd;
  }
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_NORM_H_
