// Products of a few f32 rows with a matrix that is read once from memory.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_STREAMING_H_
#define TREADLE_BACKENDS_CPU_NATIVE_STREAMING_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/tasks.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

inline constexpr int kDotColumns = 4;
inline constexpr int kMostDotRows = kRegisters == 32 ? 4 : 2;

// The dot products of kRows rows of x with four rows of w. Meanwhile it asks
// for the rows `later`.
template <Format F, int kRows>
[[gnu::flatten, gnu::noinline]] void DotTile(
    Floats x, const Rows<F>& matrix, const int64_t (&columns)[kDotColumns],
    const int64_t (&later)[kDotColumns], int64_t k, Floats out) {
  const Rows<F> w[] = {matrix[columns[0]], matrix[columns[1]],
                       matrix[columns[2]], matrix[columns[3]]};
  const Rows<F> ahead[] = {matrix[later[0]], matrix[later[1]], matrix[later[2]],
                           matrix[later[3]]};
  Vec sums[kRows][kDotColumns] = {};
  ForPacks(k, [&](auto at) {
#pragma GCC unroll 4
    for (int j = 0; j < kDotColumns; ++j) {
      ahead[j].template Prefetch<2>(at);
      const Pack weight = w[j].Load(at);
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        const Pack value = ReadPack(x[i] + at.index);
        sums[i][j] = Fma(value.b, weight.b, Fma(value.a, weight.a, sums[i][j]));
      }
    }
  });
#pragma GCC unroll 4
  for (int i = 0; i < kRows; ++i) {
    const Vec dots = SumEach(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
    std::memcpy(out[i], &dots, kDotColumns * sizeof(float));
  }
}

// out [m, n] = x [m, k] * transpose(w [n, k]), where x is in whole packs of F.
// Rows of `out` are written up to a multiple of four columns. `w` has `total`
// rows, which bounds the prefetching.
template <Format F>
void DotRows(Floats x, int64_t m, const Rows<F>& w, int64_t n, int64_t total,
             int64_t k, Floats out) {
  const int64_t passes = CeilDiv(m, kMostDotRows);
  const int64_t distance = k <= 256 ? 4 * kDotColumns : kDotColumns;
  for (int64_t first = 0; first < n; first += kDotColumns) {
    for (int64_t pass = 0; pass < passes; ++pass) {
      int64_t columns[kDotColumns];
      int64_t later[kDotColumns];
      for (int64_t j = 0; j < kDotColumns; ++j) {
        columns[j] = std::min(first + j, n - 1);
        // The passes share the prefetching, so that memory is never idle.
        const bool mine =
            passes < kDotColumns ? (j & (passes > 1)) == pass : j == pass;
        later[j] =
            mine ? std::min(first + j + distance, total - 1) : columns[j];
      }
      const int64_t row = pass * kMostDotRows;
      const int64_t rows = std::min<int64_t>(m - row, kMostDotRows);
      auto tile = rows == 1 ? &DotTile<F, 1> : &DotTile<F, 2>;
      if constexpr (kMostDotRows == 4) {
        if (rows > 2) tile = rows == 3 ? &DotTile<F, 3> : &DotTile<F, 4>;
      }
      tile({x[row], x.stride}, w, columns, later, k,
           {out[row] + first, out.stride});
    }
  }
}

// Adds kAddedRows rows of b, scaled by x, to each row of the sums.
template <Format F, int kAddedRows>
[[gnu::flatten, gnu::noinline]] void AddTile(Floats x, int64_t m,
                                             const Rows<F> b, int64_t later,
                                             int64_t n, Floats sums) {
  ForPacks(n, [&](auto at) {
    Pack rows[kAddedRows];
#pragma GCC unroll 8
    for (int j = 0; j < kAddedRows; ++j) {
      b[j + later].template Prefetch<2>(at);
      rows[j] = b[j].Load(at);
    }
    for (int64_t i = 0; i < m; ++i) {
      Pack sum = ReadPack(sums[i] + at.index);
#pragma GCC unroll 8
      for (int j = 0; j < kAddedRows; ++j) sum = Fma(rows[j], x[i][j], sum);
      WritePack(sums[i] + at.index, sum);
    }
  });
}

// sums [m, n] += x [m, k] * b [k, n], where the sums are in whole packs of F.
// `b` has `total` rows, which bounds the prefetching.
template <Format F>
void AddRows(Floats x, int64_t m, const Rows<F>& b, int64_t k, int64_t total,
             int64_t n, Floats sums) {
  constexpr int kAddedRows = kRegisters / 4;
  const int64_t distance = n <= 256 ? 16 : kAddedRows;
  int64_t row = 0;
  for (; row + kAddedRows <= k; row += kAddedRows) {
    AddTile<F, kAddedRows>({x.data + row, x.stride}, m, b[row],
                           std::min(distance, total - row - kAddedRows), n,
                           sums);
  }
  for (; row < k; ++row) {
    AddTile<F, 1>({x.data + row, x.stride}, m, b[row], 0, n, sums);
  }
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_STREAMING_H_
