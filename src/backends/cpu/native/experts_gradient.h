// The gradient of an expert's weight. It is large and its sums are short, so
// writing it takes much of the time: each tile goes to memory as it is made.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_EXPERTS_GRADIENT_H_
#define TREADLE_BACKENDS_CPU_NATIVE_EXPERTS_GRADIENT_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/experts_slot_rows.h"
#include "backends/cpu/native/product_blocked.h"
#include "backends/cpu/native/squares.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

class WeightGradient {
 public:
  // For results of at most `side` rows and columns, from at most `slots` slots.
  WeightGradient(Carver memory, int64_t side, int64_t slots) {
    const int64_t rows = RoundUp(side + kTileRows, kPack);
    copy_ = memory.Take(std::min(slots, 2 * kDepth) * PaddedStride(side));
    left_ = memory.Take(rows * kPackedStride);
    right_ = memory.Take(kSlabFloats);
    partial_ = memory.Take(slots > kDepth ? rows * RoundUp(side, kPack) : 0);
    floats_ = memory.used();
  }

  int64_t floats() const { return floats_; }

  // out = transpose(left) * right.
  void Multiply(const ListedRows& left, const ListedRows& right,
                const AnyRows& out) const {
    if (left.count == 0) return Clear(out, left.width, right.width);
    const bool pairs =
        MultipliesPairs(left.matrix, right.matrix) && right.matrix.step == 1;
    const int64_t most =
        CeilDiv(left.count, CeilDiv(left.count, (pairs ? 2 : 1) * kDepth));
    for (int64_t first = 0; first < left.count; first += most) {
      const ListedRows some = left.Rows(first, most);
      const Round round{left.width, pairs ? CeilDiv(some.count, 2) : some.count,
                        pairs, first == 0, first + most >= left.count};
      PackLeft(some, round);
      const int64_t slab = kSlabFloats / (round.words + 1) / kPack * kPack;
      for (int64_t j = 0; j < right.width; j += slab) {
        const ListedRows part = right.Rows(first, most).Columns(j, slab);
        PackRight(part, round);
        MultiplySlab(round, {j, j + part.width}, out);
      }
    }
  }

 private:
  static constexpr int64_t kSlabFloats = (kDepth + 1) * kSlabColumns;

  // Some of the slots.
  struct Round {
    int64_t rows, words;
    bool pairs, is_first, is_last;
  };

  [[gnu::flatten, gnu::noinline]] static void Clear(const AnyRows& out,
                                                    int64_t rows,
                                                    int64_t columns) {
    for (int64_t i = 0; i < rows; ++i)
      ForPacks(columns, [row = out[i]](auto at) { row.Store(at, 0.0F); });
  }

  void PackLeft(const ListedRows& x, const Round& round) const {
    const StridedRows copy = x.CopiedTo(copy_);
    PackBlock(Matrix{copy, copy.stride}.Transposed(), x.width, x.count,
              round.pairs ? Pairing::kColumns : Pairing::kNone,
              {left_, kPackedStride, 1});
    std::fill(left_ + x.width * kPackedStride,
              left_ + RoundUp(x.width, kRowGrain) * kPackedStride, 0.0F);
  }

  // Any two rows are a matrix, so these need no copy first.
  void PackRight(const ListedRows& x, const Round& round) const {
    for (int64_t word = 0; word < round.words; ++word) {
      const ListedRows own =
          round.pairs ? x.Rows(2 * word, 2) : x.Rows(word, 1);
      const int64_t apart = own.numbers[own.count - 1] - own.numbers[0];
      PackBlock({own[0], apart * x.matrix.stride}, own.count, x.width,
                round.pairs ? Pairing::kRows : Pairing::kNone,
                {right_ + word * kPack, kPack, round.words + 1});
    }
  }

  [[gnu::flatten, gnu::noinline]] void MultiplySlab(const Round& round,
                                                    Range columns,
                                                    const AnyRows& out) const {
    alignas(64) float tile[kTileRows * kPack];
    Lookahead nothing;
    for (int64_t i = 0; i < round.rows; i += kTileRows) {
      const int64_t end = std::min(i + kTileRows, round.rows);
      ForPacks(columns.begin, columns.end, [&](auto at) {
        float* const partial =
            round.is_first && round.is_last
                ? nullptr
                : partial_ + at.index * RoundUp(round.rows, kTileRows) +
                      i * kPack;
        PlainLeftFactor::Multiply(
            {{i, end},
             at.index,
             0,
             round.pairs,
             left_ + i * kPackedStride,
             right_ + (at.index - columns.begin) * (round.words + 1),
             round.words},
            round.is_first ? nullptr : partial,
            {round.is_last ? tile : partial, kPack}, &nothing);
        for (int64_t row = i; round.is_last && row < end; ++row)
          out[row].Store(at, ReadPack(tile + (row - i) * kPack));
      });
    }
  }

  float *copy_, *left_, *right_, *partial_;
  int64_t floats_;
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_EXPERTS_GRADIENT_H_
