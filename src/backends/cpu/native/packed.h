// The product of many rows. Blocks of both operands are widened to f32, so one
// inner kernel serves every dtype and layout.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_PACKED_H_
#define TREADLE_BACKENDS_CPU_NATIVE_PACKED_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/product.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// A tile of sums is kTileRows packs, and fills three quarters of the registers.
inline constexpr int kTileRows = kRegisters * 3 / 8;
inline constexpr int kRowGrain = kTileRows / 3;
// A tile's rows of a stay in L1, and a slab of b stays in L2.
inline constexpr int64_t kDepth = 256;
inline constexpr int64_t kSlabColumns = kIsa == Isa::kAvx512 ? 256 : 128;
// Not a power of two, which would put all rows in a few sets of the cache.
inline constexpr int64_t kPackedStride = kDepth + 16;
inline constexpr int64_t kMostBlockRows = 1032;
inline constexpr int64_t kMostBlockColumns = 1024;

// Where packing puts its packs.
struct PackedLayout {
  float* data;
  int64_t row_stride;
  int64_t column_stride;  // Between packs, for each column of a pack.

  float* At(int64_t row, int64_t column) const {
    const int64_t lane = column & (kPack - 1);
    return data + row * row_stride + (column - lane) * column_stride + lane;
  }
};

template <Format F>
[[gnu::flatten]] void PackRows(const Matrix& x, int64_t rows, int64_t columns,
                               const PackedLayout to) {
  const Rows<F> from(x.first, x.stride, columns);
  for (int64_t row = 0; row < rows; ++row) {
    const auto later = from[std::min(row + 4, rows - 1)];
    ForPacks(columns, [&](auto at) {
      later.Prefetch(at);
      WritePack(to.At(row, at.index), InOrder<F>(from[row].Load(at)));
    });
  }
}

// Writes up to a whole pack of rows too.
template <Format F>
[[gnu::flatten]] void PackColumns(const Matrix& x, int64_t rows,
                                  int64_t columns, const PackedLayout to) {
  const Matrix transposed = x.Transposed();
  const Rows<F> from(transposed.first, transposed.stride, rows);
  for (int64_t first = 0; first < RoundUp(columns, kPack); first += kLanes) {
    for (int64_t row = 0; row < rows; row += kPack) {
      Vec halves[2][kLanes];
      for (int64_t i = 0; i < kLanes; ++i) {
        const auto column = from[std::min(first + i, columns - 1)];
        from[std::min(first + i + kLanes, columns - 1)].Prefetch(Whole{row});
        const Pack pack = row + kPack <= rows
                              ? column.Load(Whole{row})
                              : column.Load(Part{row, rows - row});
        halves[0][i] = pack.a;
        halves[1][i] = pack.b;
      }
      for (int64_t half = 0; half < 2; ++half) {
        Transpose(halves[half]);
        const bool split = F == Format::kBFloat16;
        float* target = to.At(row + (split ? half : half * kLanes), first);
#pragma GCC unroll 16
        for (int64_t i = 0; i < kLanes; ++i) {
          Write(target + i * (split ? 2 : 1) * to.row_stride, halves[half][i]);
        }
      }
    }
  }
}

// Widens a block. Its columns are padded to a whole pack with harmless values.
inline void PackBlock(const Matrix& x, int64_t rows, int64_t columns,
                      const PackedLayout& to) {
  if (rows == 0 || columns == 0) return;
  const bool by_columns = x.first.step != 1 && x.stride == 1;
  const Format format = FormatOf(by_columns ? x.Transposed().first : x.first);
  (by_columns ? TREADLE_INSTANCE(PackColumns, format)
              : TREADLE_INSTANCE(PackRows, format))(x, rows, columns, to);
}

// to = from + a * b for one tile, where a null `from` is zeros.
template <int kRows>
[[gnu::flatten, gnu::noinline]] void MultiplyTile(const float* a,
                                                  const float* b, int64_t depth,
                                                  const float* from,
                                                  Floats to) {
  Pack sums[kRows];
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i) {
    sums[i] = 0.0F;
    if (from != nullptr) {
      PrefetchLine(from + i * kPack, 0);
      if (sizeof(Pack) > kCacheLine) PrefetchLine(from + i * kPack, kCacheLine);
    }
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    const Pack row = ReadPack(b + k * kPack);
    PrefetchLine(b + k * kPack, 8 * sizeof(Pack));
    if (sizeof(Pack) > kCacheLine) {
      PrefetchLine(b + k * kPack, 8 * sizeof(Pack) + kCacheLine);
    }
#pragma GCC unroll 12
    for (int i = 0; i < kRows; ++i) {
      sums[i] = Fma(row, a[i * kPackedStride + k], sums[i]);
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i) {
    WritePack(to[i],
              from != nullptr ? sums[i] + ReadPack(from + i * kPack) : sums[i]);
  }
}

// How a product's results are cut into blocks, and what a task needs for one.
class PackedPlan {
 public:
  // Blocks shrink until the tasks can share them evenly.
  PackedPlan(const Product& p, int64_t batch, int64_t tasks) : k_(p.k) {
    int64_t down = CeilDiv(p.m, kMostBlockRows);
    int64_t across = CeilDiv(p.n, kMostBlockColumns);
    while (true) {
      rows_ = RoundUp(CeilDiv(p.m, down), kRowGrain);
      columns_ = RoundUp(CeilDiv(p.n, across), kPack);
      across_ = CeilDiv(p.n, columns_);
      blocks_ = CeilDiv(p.m, rows_) * across_;
      const int64_t all = batch * blocks_;
      const bool even = 16 * all >= 15 * RoundUp(all, tasks);
      if (even || (rows_ <= 4 * kTileRows && columns_ <= 2 * kPack)) break;
      const bool narrower =
          rows_ <= 4 * kTileRows || (columns_ > 2 * kPack && columns_ >= rows_);
      ++(narrower ? across : down);
    }
  }

  int64_t blocks() const { return blocks_; }

  int64_t ScratchFloats() const {
    return AFloats() + BFloats() + kTileRows * kSlabColumns +
           (k_ > kDepth ? RoundUp(rows_, kTileRows) * columns_ : 0);
  }

  void Multiply(const Product& p, int64_t block, float* memory) const {
    const int64_t row = block / across_ * rows_;
    const int64_t column = block % across_ * columns_;
    const int64_t m = std::min(rows_, p.m - row);
    const int64_t n = std::min(columns_, p.n - column);
    float* const a = memory;
    float* const b = a + AFloats();
    float* const strip = b + BFloats();
    // With k = 0 there is still one round, which stores the results.
    for (int64_t k = 0; k == 0 || k < p.k; k += kDepth) {
      const int64_t depth = std::min(kDepth, p.k - k);
      const bool last = k + depth == p.k;
      PackBlock(p.a.From(row, k), m, depth, {a, kPackedStride, 1});
      std::fill(a + m * kPackedStride,
                a + RoundUp(m, kRowGrain) * kPackedStride, 0.0F);
      float* partial = strip + kTileRows * kSlabColumns;
      for (int64_t j = 0; j < n; j += kSlabColumns) {
        const int64_t width = std::min(kSlabColumns, n - j);
        PackBlock(p.b.From(k, column + j), depth, width,
                  {b, kPack, PanelRows()});
        for (int64_t i = 0; i < m; i += kTileRows) {
          const int64_t height = std::min<int64_t>(kTileRows, m - i);
          const auto tile = height > 2 * kRowGrain ? &MultiplyTile<kTileRows>
                            : height > kRowGrain ? &MultiplyTile<2 * kRowGrain>
                                                 : &MultiplyTile<kRowGrain>;
          for (int64_t t = 0; t < width; t += kPack) {
            tile(a + i * kPackedStride, b + t * PanelRows(), depth,
                 k > 0 ? partial : nullptr,
                 last ? Floats{strip + t, kSlabColumns}
                      : Floats{partial, kPack});
            if (p.k > kDepth) partial += kTileRows * kPack;
          }
          if (!last) continue;
          Finish(p, {row + i, row + i + height},
                 {column + j, column + j + width}, {strip, kSlabColumns});
        }
      }
    }
  }

 private:
  int64_t AFloats() const {
    return RoundUp(rows_ + kRowGrain, 32) * kPackedStride;
  }
  // One more than it holds, again to spread the panels over the cache's sets.
  int64_t PanelRows() const { return RoundUp(std::min(kDepth, k_), kPack) + 1; }
  int64_t BFloats() const {
    return PanelRows() * std::min(kSlabColumns, columns_);
  }

  int64_t k_;
  int64_t rows_, columns_;  // Of a block.
  int64_t across_, blocks_;
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_PACKED_H_
