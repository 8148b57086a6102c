// An expert's weight times its slots' rows. The weight is the larger factor and
// comes from memory, so it is not packed: its words are broadcast from where
// they lie, and each lane of a vector is a slot.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_EXPERTS_PRODUCT_H_
#define TREADLE_BACKENDS_CPU_NATIVE_EXPERTS_PRODUCT_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/experts_slot_rows.h"
#include "backends/cpu/native/product_few_rows.h"
#include "backends/cpu/native/squares.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// A word is an f32, or two neighbouring bf16 values. The order of a sum depends
// only on the width.
class UnpackedProduct {
 public:
  static bool Serves(const StridedRows& in, const ExpertMatrices& weight) {
    return in.step == 1 && weight.step == 1 && weight.inputs > 0 &&
           (in.dtype == DataType::kFloat32 ||
            (MultipliesPairs(in, weight) && weight.inputs % 2 == 0));
  }

  UnpackedProduct(Carver memory, int64_t most_outputs, int64_t most_width) {
    panels_ = memory.Take(kMostSlots *
                          RoundUp(std::min(most_width, kMostWords), kLanes));
    sums_ = memory.Take(kMostSlots * RoundUp(most_outputs, kPack));
    floats_ = memory.used();
  }

  int64_t floats() const { return floats_; }

  // out[i][j] = in[i] . weight[row_of(j)] + bias[row_of(j)]. The bias is
  // optional.
  template <typename RowOf>
  void Multiply(const ListedRows& in, const StridedRows& weight,
                const Vector& bias, int64_t outputs, const RowOf& row_of,
                const StridedRows& out) const {
    const int64_t in_word = 4 / SizeOf(weight.dtype),
                  depth = kMostWords * in_word;
    const int64_t most =
        RoundUp(CeilDiv(in.count, CeilDiv(in.count, kMostSlots)), kLanes);
    for (int64_t first = 0; first < in.count; first += most) {
      for (int64_t k = 0; k < in.width; k += depth) {
        const ListedRows part = in.Rows(first, most).Columns(k, depth);
        const int64_t words = part.width / in_word;
        const bool is_last = k + depth >= in.width;
        PackSlots(part, words);
        for (int64_t j = 0; j < outputs; j += kPack) {
          const int64_t count = std::min<int64_t>(kPack, outputs - j);
          const Floats sums{sums_ + (in.width > depth ? j : 0) * kMostSlots,
                            kMostSlots};
          // The last row pads the tiles.
          const char* rows[kPack + kRows];
          for (int64_t i = 0; i < kPack + kRows; ++i) {
            rows[i] = static_cast<const char*>(
                weight.At(row_of(std::min(j + i, outputs - 1)), k).data);
          }
          MultiplyStrip(rows, part.count, words, in_word == 2, k > 0, sums);
          if (!is_last) continue;
          alignas(64) float addends[kPack] = {};
          for (int64_t i = 0; bias && i < count; ++i)
            addends[i] = Get(bias, row_of(j + i));
          StoreStrip(sums, addends, part.count, count,
                     {out.At(first, j), out.stride});
        }
      }
    }
  }

 private:
  // A tile's sums fill three quarters of the registers.
  static constexpr int kRows = kRegisters / 4, kMostVectors = 3;
  static constexpr int64_t kPanelSlots = kMostVectors * kLanes;
  // The panels stay in L2.
  static constexpr int64_t kMostSlots = 3 * kPanelSlots, kMostWords = 512;

  static int64_t VectorsOf(int64_t slots) {
    return std::min<int64_t>(CeilDiv(slots, kLanes), kMostVectors);
  }
  float* PanelOf(int64_t first_slot, int64_t words) const {
    return panels_ + first_slot * RoundUp(words, kLanes);
  }

  // A panel has, for each word in turn, its vectors of slots.
  [[gnu::flatten, gnu::noinline]] void PackSlots(const ListedRows& x,
                                                 int64_t words) const {
    for (int64_t first = 0; first < x.count; first += kLanes) {
      const int64_t panel = first / kPanelSlots * kPanelSlots;
      const int64_t stride = VectorsOf(x.count - panel) * kLanes;
      float* const to = PanelOf(panel, words) + first - panel;
      const char* rows[kLanes];
      for (int64_t i = 0; i < kLanes; ++i) {
        rows[i] =
            static_cast<const char*>(x[std::min(first + i, x.count - 1)].data);
      }
      for (int64_t k = 0; k < words; k += kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          PrefetchLine(rows[i], 4 * k + 4 * kCacheLine);
          square[i] = k + kLanes <= words
                          ? Read<Vec>(rows[i] + 4 * k)
                          : ReadFirst(rows[i] + 4 * k, 4 * (words - k));
        }
        Transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          Write(to + (k + i) * stride, square[i]);
      }
    }
  }

  // `rows` has those of this tile, and then those of the next, which it
  // prefetches.
  template <int kVectors, bool kPairs>
  [[gnu::flatten, gnu::noinline]] static void MultiplyTile(
      const char* const* rows, const float* panel, int64_t words, bool adds,
      Floats to) {
    Vec sums[kRows][kVectors] = {};
    const char* own[kRows];
    std::copy_n(rows, kRows, own);
    for (int64_t line = 0; line < 4 * words; line += kCacheLine) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) PrefetchLine<2>(rows[kRows + i], line);
      const int64_t end = std::min(line + kCacheLine, 4 * words);
      for (int64_t at = line; at < end;
           at = Opaque(at + 4), panel += kVectors * kLanes) {
        Vec slots[kVectors];
#pragma GCC unroll 3
        for (int v = 0; v < kVectors; ++v) {
          PrefetchLine(panel + v * kLanes, 8 * kVectors * sizeof(Vec));
          slots[v] = InRegister(Read<Vec>(panel + v * kLanes));
        }
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
          const Vec word = As<Vec>(Read<uint32_t>(own[i] + at) + Bits{});
#pragma GCC unroll 3
          for (int v = 0; v < kVectors; ++v)
            sums[i][v] = AddProducts<kPairs>(slots[v], word, sums[i][v]);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) {
        float* const total = to[i] + v * kLanes;
        Write(total, adds ? Read<Vec>(total) + sums[i][v] : sums[i][v]);
      }
    }
  }

  template <bool kPairs>
  static auto TileOf(int64_t vectors) {
    return vectors == 3   ? &MultiplyTile<3, kPairs>
           : vectors == 2 ? &MultiplyTile<2, kPairs>
                          : &MultiplyTile<1, kPairs>;
  }

  // For a pack of outputs.
  void MultiplyStrip(const char* const* rows, int64_t slots, int64_t words,
                     bool pairs, bool adds, Floats sums) const {
    for (int64_t i = 0; i < kPack; i += kRows) {
      for (int64_t first = 0; first < slots; first += kPanelSlots) {
        const int64_t vectors = VectorsOf(slots - first);
        (pairs ? TileOf<kHasPairs>(vectors) : TileOf<false>(vectors))(
            rows + i, PanelOf(first, words), words, adds,
            {sums[i] + first, sums.stride});
      }
    }
  }

  [[gnu::flatten, gnu::noinline]] static void StoreStrip(
      Floats sums, const float* addends, int64_t slots, int64_t outputs,
      const StridedRows& out) {
    const Pack bias = ReadPack(addends);
    for (int64_t first = 0; first < slots; first += kLanes) {
      Vec halves[2][kLanes];
      for (int half = 0; half < 2; ++half) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          square[i] = Read<Vec>(sums[half * kLanes + i] + first);
        Transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) halves[half][i] = square[i];
      }
      for (int64_t i = 0; i < std::min<int64_t>(kLanes, slots - first); ++i) {
        ForPacks(outputs, [&, row = AnyRows(out.At(first + i))](auto at) {
          row.Store(at, Pack(halves[0][i], halves[1][i]) + bias);
        });
      }
    }
  }

  float *panels_, *sums_;
  int64_t floats_;
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_EXPERTS_PRODUCT_H_
