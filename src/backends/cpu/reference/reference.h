// What the reference providers share. They are plain loops on one thread.
#ifndef TREADLE_BACKENDS_CPU_REFERENCE_REFERENCE_H_
#define TREADLE_BACKENDS_CPU_REFERENCE_REFERENCE_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "backends/common/provider.h"
#include "backends/cpu/isa.h"
#include "backends/cpu/scalar.h"

namespace treadle::cpu::reference {

inline Answer Plain(int64_t sums = 0) {
  return Slow("plain loops", sums * sizeof(double));
}

// The sums that Plain() asked for, set to zero.
inline double* ZeroedSums(const Context& context, int64_t count) {
  auto* sums = static_cast<double*>(context.workspace);
  std::fill_n(sums, count, 0.0);
  return sums;
}

inline void SetAll(const Vector& row, const double* sums, int64_t count) {
  for (int64_t i = 0; row && i < count; ++i) {
    Set(row, i, static_cast<float>(sums[i]));
  }
}

struct Provider : ReferenceProvider {
  static const char* Unavailable() { return IsaError(); }
  static Answer Accepts(const Context& /*context*/) { return Plain(); }
};

// Of an operand whose rows lie along one axis.
inline Vector RowOf(const Operand& matrix, int64_t row) {
  return Offset(matrix, row * matrix.strides[0]);
}
inline float At(const Operand& matrix, int64_t row, int64_t column) {
  return Get(RowOf(matrix, row), column);
}

inline float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
inline float Silu(float x) { return x / (1 + std::exp(-x)); }

inline float Gain(const Vector& weight, float offset, int64_t column) {
  return offset + (weight ? Get(weight, column) : 1);
}

inline float RstdOf(const Vector& x, int64_t width, float eps) {
  double squares = 0;
  for (int64_t i = 0; i < width; ++i) squares += Get(x, i) * Get(x, i);
  const float mean =
      width > 0 ? static_cast<float>(squares) / static_cast<float>(width) : 0;
  return 1 / std::sqrt(mean + eps);
}

inline void CopyRow(const Vector& from, const Vector& to, int64_t width) {
  for (int64_t i = 0; i < width; ++i) Set(to, i, Get(from, i));
}

inline void AddRows(const Vector& a, const Vector& b, const Vector& sum,
                    int64_t width) {
  for (int64_t i = 0; i < width; ++i) Set(sum, i, Get(a, i) + Get(b, i));
}

}  // namespace treadle::cpu::reference

#endif  // TREADLE_BACKENDS_CPU_REFERENCE_REFERENCE_H_
