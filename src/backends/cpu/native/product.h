// One matrix product of a batch, and how its sums become results.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_PRODUCT_H_
#define TREADLE_BACKENDS_CPU_NATIVE_PRODUCT_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/product_few_rows.h"
#include "ops/product.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

struct Matrix {
  Vector first;  // The first row; absent if the matrix is.
  int64_t stride = 0;

  Vector At(int64_t row, int64_t column) const {
    return Offset(first, row * stride + column * first.step);
  }
  Matrix From(int64_t row, int64_t column) const {
    return {At(row, column), stride};
  }
  // Whether its rows or its columns are contiguous.
  bool HasLines() const { return first.step == 1 || stride == 1; }
  Matrix Transposed() const {
    return {{first.data, first.dtype, stride}, first.step};
  }
};

// out [m, n] = alpha * a [m, k] * b [k, n] + beta * c + bias.
struct Product {
  int64_t m, n, k;
  Matrix a, b, c, bias, out;
  float alpha, beta;

  Product Transposed() const {
    return {n,
            m,
            k,
            b.Transposed(),
            a.Transposed(),
            c.Transposed(),
            bias.Transposed(),
            out.Transposed(),
            alpha,
            beta};
  }
};

// Of a batch of such products, in the units of kWorkOfTask. Reading an element
// of b takes about as long as four multiplications.
inline int64_t WorkOf(const Product& p, int64_t batch = 1) {
  const double work =
      static_cast<double>(batch) * p.n * (p.k + 16) * (p.m + 4) / 12;
  return static_cast<int64_t>(std::min(work, 1e15));
}

inline Product ProductOf(const GemmProblem& p, int64_t entry) {
  // An axis of one entry may have any stride; 1 suits every kernel.
  const auto matrix = [&](const Matrices& x, int64_t rows, int64_t columns) {
    Vector first = p.batch.Row(x, entry);
    if (columns == 1) first.step = 1;
    return Matrix{first, rows == 1 ? 1 : x.row_stride};
  };
  return {p.m,
          p.n,
          p.k,
          matrix(p.a, p.m, p.k),
          matrix(p.b, p.k, p.n),
          matrix(p.c, p.m, p.n),
          {p.bias, 0},
          matrix(p.out, p.m, p.n),
          p.alpha,
          p.beta};
}

// Stores a block of results from its sums, which are in order and whole packs.
[[gnu::flatten, gnu::noinline]] inline void Finish(const Product& p, Range rows,
                                                   Range columns, Floats sums) {
  const int64_t width = columns.end - columns.begin;
  const auto block = [&](const Matrix& x) {
    return AnyRows(x.At(rows.begin, columns.begin), x.stride, width);
  };
  const AnyRows c = block(p.c);
  const AnyRows bias = block(p.bias);
  const AnyRows out = block(p.out);
  const float alpha = p.alpha;
  const float beta = p.beta;
  for (int64_t row = 0; row < rows.end - rows.begin; ++row) {
    ForPacks(width, [&](auto at) {
      Pack result = Padded<Format::kAny>(at, ReadPack(sums[row] + at.index), 0);
      result = result * alpha;
      if (c) result = Fma(c[row].Fetch(at), beta, result);
      if (bias) result = result + bias[row].Load(at);
      out[row].Store(at, result);
    });
  }
}

// For kernels that share out products themselves. The scratch suffices where m
// and n are at most `side`, and k is at most `depth`.
int64_t FloatsToMultiply(int64_t side, int64_t depth);
void MultiplyOnThisThread(Context context, const GemmProblem& p,
                          float* scratch);

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_PRODUCT_H_
