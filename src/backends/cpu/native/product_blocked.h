// The product of many rows. Blocks of both operands are copied into panels of
// 32-bit words, so one inner kernel serves every dtype and layout. A word is an
// f32, or where that is faster two bf16 values that are neighbours along k.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_PRODUCT_BLOCKED_H_
#define TREADLE_BACKENDS_CPU_NATIVE_PRODUCT_BLOCKED_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/product_panels.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// The register tile is kTileRows packs of sums, which fill three quarters of
// the registers.
inline constexpr int kTileRows = kRegisters * 3 / 8;
inline constexpr int kRowGrain = kTileRows / 3;
// A tile's rows of a stay in L1, and a slab of b stays in L2.
inline constexpr int64_t kDepth = 256;
inline constexpr int64_t kSlabColumns = kIsa == Isa::kAvx512 ? 256 : 128;
// Not a power of two, which would put all rows in a few sets of the cache.
inline constexpr int64_t kPackedStride = kDepth + 16;
inline constexpr int64_t kMostBlockRows = 1032;
inline constexpr int64_t kMostBlockColumns = 1024;

// to = from + a * b for one tile, where a null `from` is zeros.
template <int kRows, bool kPairs>
[[gnu::flatten, gnu::noinline]] void MultiplyTile(const float* a,
                                                  const float* b, int64_t depth,
                                                  const float* from, Floats to,
                                                  Lookahead* next) {
  Lookahead ahead = *next;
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
    ahead.Step();
    const Pack row = ReadPack(b + k * kPack);
    PrefetchLine(b + k * kPack, 8 * sizeof(Pack));
    if (sizeof(Pack) > kCacheLine) {
      PrefetchLine(b + k * kPack, 8 * sizeof(Pack) + kCacheLine);
    }
#pragma GCC unroll 12
    for (int i = 0; i < kRows; ++i) {
      const Vec word = Broadcast(a + i * kPackedStride + k);
      sums[i] = {AddProducts<kPairs>(row.a, word, sums[i].a),
                 AddProducts<kPairs>(row.b, word, sums[i].b)};
    }
  }
  *next = ahead;
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i) {
    WritePack(to[i],
              from != nullptr ? sums[i] + ReadPack(from + i * kPack) : sums[i]);
  }
}

template <bool kPairs>
auto TileOf(int64_t height) {
  return height > 2 * kRowGrain ? &MultiplyTile<kTileRows, kPairs>
         : height > kRowGrain   ? &MultiplyTile<2 * kRowGrain, kPairs>
                                : &MultiplyTile<kRowGrain, kPairs>;
}

// Packed panels, and where in the product they lie.
struct TileOperands {
  Range rows;
  int64_t column, k;  // The first of each.
  bool pairs;
  const float *a, *b;
  int64_t words;  // Along k.
};

// PackedPlan's steps for a left factor that is a plain matrix.
struct PlainLeftFactor {
  static void PackLeft(const Product& p, Range rows, Range depth, bool pairs,
                       float* to) {
    PackBlock(p.a.From(rows.begin, depth.begin), rows.end - rows.begin,
              depth.end - depth.begin,
              pairs ? Pairing::kColumns : Pairing::kNone,
              {to, kPackedStride, 1});
  }

  static void Multiply(const TileOperands& t, const float* from, Floats to,
                       Lookahead* next) {
    const int64_t height = t.rows.end - t.rows.begin;
    const auto tile =
        t.pairs ? TileOf<kHasPairs>(height) : TileOf<false>(height);
    tile(t.a, t.b, t.words, from, to, next);
  }
};

// The right factor of a product, as PackedPlan takes its blocks.
struct PlainFactor : PlainLeftFactor {
  void Pack(Range depth, Range columns, Pairing pairing,
            const PackedLayout& to) const {
    PackBlock(b.From(depth.begin, columns.begin), depth.end - depth.begin,
              columns.end - columns.begin, pairing, to);
  }

  Lookahead Ahead(Range depth, Range columns) const {
    return {b.From(depth.begin, columns.begin), depth.end - depth.begin,
            columns.end - columns.begin};
  }

  const Matrix& b;
};

// How a product's results are cut into blocks, and what a task needs for one.
class PackedPlan {
 public:
  // Blocks shrink until the tasks can share them evenly. A round takes a
  // multiple of `grain` words of k.
  PackedPlan(const Product& p, int64_t batch, int64_t tasks,
             int64_t grain = kPack)
      : pairs_(MultipliesPairs(p.a.first, p.b.first) && p.a.HasLines() &&
               p.b.HasLines()),
        words_(pairs_ ? CeilDiv(p.k, 2) : p.k),
        depth_(RoundUp(
            CeilDiv(words_, std::max<int64_t>(CeilDiv(words_, kDepth), 1)),
            grain)) {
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
           (words_ > depth_ ? RoundUp(rows_, kTileRows) * columns_ : 0);
  }

  // A bound on that for any product whose m and n are at most `side`.
  static int64_t MostScratchFloats(int64_t side) {
    const int64_t rows = std::min(side, kMostBlockRows) + 2 * kTileRows + 32;
    const int64_t columns = std::min(RoundUp(side, kPack), kMostBlockColumns);
    return rows * (kPackedStride + columns) + kTileRows * kSlabColumns +
           (kDepth + 1) * std::min(kSlabColumns, columns);
  }

  template <typename Factor>
  void Multiply(const Product& p, const Factor& factor, int64_t block,
                float* memory) const {
    const int64_t row = block / across_ * rows_;
    const int64_t column = block % across_ * columns_;
    const int64_t m = std::min(rows_, p.m - row);
    const int64_t n = std::min(columns_, p.n - column);
    float* const a = memory;
    float* const b = a + AFloats();
    float* const strip = b + BFloats();
    const int64_t step = std::max<int64_t>(pairs_ ? 2 * depth_ : depth_, 1);
    // With k = 0 there is still one round, which stores the results.
    for (int64_t k = 0; k == 0 || k < p.k; k += step) {
      const int64_t depth = std::min(step, p.k - k);
      const bool last = k + depth == p.k;
      factor.PackLeft(p, {row, row + m}, {k, k + depth}, pairs_, a);
      std::fill(a + m * kPackedStride,
                a + RoundUp(m, kRowGrain) * kPackedStride, 0.0F);
      float* partial = strip + kTileRows * kSlabColumns;
      for (int64_t j = 0; j < n; j += kSlabColumns) {
        const int64_t width = std::min(kSlabColumns, n - j);
        factor.Pack({k, k + depth}, {column + j, column + j + width},
                    pairs_ ? Pairing::kRows : Pairing::kNone,
                    {b, kPack, PanelRows()});
        const int64_t next_j = j + width < n ? j + width : 0;
        const int64_t next_k = next_j > 0 ? k : k + depth;
        Lookahead next = factor.Ahead(
            {next_k, std::min(next_k + step, p.k)},
            {column + next_j, column + std::min(next_j + kSlabColumns, n)});
        for (int64_t i = 0; i < m; i += kTileRows) {
          const Range rows{row + i, row + std::min(i + kTileRows, m)};
          for (int64_t t = 0; t < width; t += kPack) {
            factor.Multiply(
                {rows, column + j + t, k, pairs_, a + i * kPackedStride,
                 b + t * PanelRows(), pairs_ ? CeilDiv(depth, 2) : depth},
                k > 0 ? partial : nullptr,
                last ? Floats{strip + t, kSlabColumns} : Floats{partial, kPack},
                &next);
            if (words_ > depth_) partial += kTileRows * kPack;
          }
          if (!last) continue;
          Finish(p, rows, {column + j, column + j + width},
                 {strip, kSlabColumns});
        }
      }
    }
  }

 private:
  int64_t AFloats() const {
    return RoundUp(rows_ + kRowGrain, 32) * kPackedStride;
  }
  // A row of padding spreads the panels over the cache's sets.
  int64_t PanelRows() const { return depth_ + 1; }
  int64_t BFloats() const {
    return PanelRows() * std::min(kSlabColumns, columns_);
  }

  bool pairs_;
  int64_t words_, depth_;   // Along k: in all, and in one round.
  int64_t rows_, columns_;  // Of a block.
  int64_t across_, blocks_;
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_PRODUCT_BLOCKED_H_
