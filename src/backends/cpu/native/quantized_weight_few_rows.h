// Products of a few rows with a quantised weight, which is read once from
// memory and decoded in registers.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_QUANTIZED_WEIGHT_FEW_ROWS_H_
#define TREADLE_BACKENDS_CPU_NATIVE_QUANTIZED_WEIGHT_FEW_ROWS_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/int4_lookup.h"
#include "backends/cpu/native/weight_codes.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// How far ahead of its products a weight's codes are prefetched, at least.
inline constexpr int64_t kCodesAhead = PrefetchBytes(1);

[[gnu::always_inline]] inline void PrefetchRun(const void* address,
                                               int64_t begin, int64_t end) {
  for (; begin < end; begin += kCacheLine) PrefetchLine(address, begin);
}

// The scales and zero points of some rows of W as 32-bit [rows, groups], which
// the inner loop can broadcast straight from memory.
class WideGroups {
 public:
  // Every width of a tile divides this, and its values fill little of L1.
  static int64_t RowsAtOnce(const QuantizedWeight& w) {
    return 12 * std::clamp<int64_t>(96 / w.groups, 1, 8);
  }
  static int64_t Floats(const QuantizedWeight& w) {
    return 2 * RoundUp(RowsAtOnce(w) * w.groups + kPack, kPack);
  }

  WideGroups(const QuantizedWeight& w, float* memory)
      : scales(memory),
        zero_points(reinterpret_cast<int32_t*>(memory + Floats(w) / 2)),
        w_(w) {}

  // The zero points are multiplied by `factor`.
  [[gnu::flatten, gnu::noinline]] void Load(Range rows, int32_t factor) const {
    ForRuns(w_.scale, rows, [&](const Vector& run, int64_t count, int64_t to) {
      const AnyRows source(run);
      ForPacks(count, [&](auto at) {
        WritePack(scales + to + at.index, source.Load(at));
      });
    });
    if (!w_.zero_point) return;
    ForRuns(
        w_.zero_point, rows, [&](const Vector& run, int64_t count, int64_t to) {
          const auto* bytes = static_cast<const char*>(run.data);
          int64_t i = 0;
          for (; run.step == 1 && i + kLanes <= count; i += kLanes) {
            Write(zero_points + to + i, WidenBytes<int8_t>(bytes + i) * factor);
          }
          for (; i < count; ++i) {
            Write(zero_points + to + i,
                  Read<int8_t>(bytes + i * run.step) * factor);
          }
        });
  }

  // Only contiguous ones, as the others repeat or are rare.
  [[gnu::always_inline]] void Prefetch(Range rows) const {
    for (const Operand* values : {&w_.scale, &w_.zero_point}) {
      if (!*values || w_.has_block_scales || values->strides[0] != w_.groups)
        continue;
      const int64_t row_bytes = w_.groups * SizeOf(values->dtype);
      PrefetchRun(values->data, rows.begin * row_bytes, rows.end * row_bytes);
    }
  }

  float* const scales;
  int32_t* const zero_points;

 private:
  // Calls widen(run, count, to) once for all the rows, if they are evenly
  // spaced, and otherwise for each.
  template <typename Widen>
  void ForRuns(const Operand& values, Range rows, const Widen& widen) const {
    const int64_t stride = values.strides[0];
    if (!w_.has_block_scales &&
        (w_.groups == 1 || stride == w_.groups * values.step)) {
      Vector run = Offset(values, rows.begin * stride);
      if (w_.groups == 1) run.step = stride;
      return widen(run, (rows.end - rows.begin) * w_.groups, 0);
    }
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      widen(Offset(values, w_.ScaleRowOf(i) * stride), w_.groups,
            (i - rows.begin) * w_.groups);
    }
  }

  const QuantizedWeight& w_;
};

// Scaling a group's sums is cheaper than scaling its weights, unless a group is
// only a few vectors and has many rows of sums.
template <int kRows>
inline constexpr bool kScalesSums = kIsa != Isa::kAvx512 || kRows <= 2;

// A look-up's tables and packs take the registers of a column. So do NEON's
// constants, which cannot be operands in memory.
template <typename Decoder, int kRows>
inline constexpr int kCodeColumns =
    (Decoder::kPacks > 1 && 2 * kRows > kMostDotRows) ||
            (kIsa == Isa::kNeon && kRows == kMostDotRows)
        ? 2
        : kDotColumns<kRows>;

// The rows of W that one tile multiplies. A pointer to each would take more
// registers than x86 has.
struct CodeRows {
  const char* codes;
  const float* scales;
  const int32_t* zero_points;
  int64_t code_stride, group_stride;
  int64_t bytes, group_bytes;  // Of one row's codes.
};

// One pass of x times those rows. Inlined, it would lose vector registers to
// the loop over tiles.
template <typename Decoder, int kRows, bool kPairs>
[[gnu::flatten, gnu::noinline]] void DotCodeTile(const float* x,
                                                 const CodeRows& rows,
                                                 Floats out) {
  constexpr int kColumns = kCodeColumns<Decoder, kRows>;
  constexpr int64_t kBytes = Decoder::kBytes;
  using Tile = DotTile<kRows, kColumns, kPairs>;
  CodeRows w = rows;
  const char* const row_end = w.codes + w.bytes;
  // The rows are read side by side, but prefetched as one run.
  const char* later = w.codes + std::max(kCodesAhead, kColumns * w.bytes);
  Tile tile;
  do {
    Decoder decoders[kColumns];
#pragma GCC unroll 4
    for (int j = 0; j < kColumns; ++j) {
      decoders[j] = {w.scales + j * w.group_stride,
                     w.zero_points + j * w.group_stride};
    }
    Tile unscaled;
    const char* const end =
        w.codes + std::min(w.group_bytes, row_end - w.codes);
    do {
      PrefetchLine(later, 0);
      if (kColumns * kBytes > kCacheLine) PrefetchLine(later, kCacheLine);
      (Decoder::kScales ? tile : unscaled)
          .template AddPacks<Decoder::kPacks>(x, [&](int j) {
            return decoders[j].Step(w.codes + j * w.code_stride);
          });
      x = Opaque(x + Decoder::kPacks * kRows * FewRows::Size(kPairs));
      later = Opaque(later + kColumns * kBytes);
      w.codes = Opaque(w.codes + kBytes);
    } while (w.codes < end);
    if (!Decoder::kScales) {
      tile.AddScaled(unscaled, [&](int j) {
        return Broadcast(w.scales + j * w.group_stride);
      });
    }
    w.scales = Opaque(w.scales + 1);
    if (Decoder::kHasZeroPoints) w.zero_points = Opaque(w.zero_points + 1);
  } while (w.codes < row_end);
  tile.Store(out, Decoder::kFactor);
}

// out = x * transpose(those rows of W). It also writes up to three floats after
// each row of `out`, and the rows that pad x.
template <typename Decoder, int kRows, bool kPairs>
void DotCodes(const FewRows& x, const QuantizedWeight& w,
              const WideGroups& groups, Range rows, Floats out) {
  constexpr int64_t kStep = Decoder::kPacks * kPack;
  groups.Load(rows, Decoder::kZeroPointFactor);
  const char* const start = RowOfCodes(w, rows.begin);
  const int64_t stride = RowOfCodes(w, rows.begin + 1) - start;
  const int64_t count = rows.end - rows.begin;
  int64_t columns = kCodeColumns<Decoder, kRows>;
  CodeRows tile{.codes = start,
                .scales = groups.scales,
                .zero_points = groups.zero_points,
                .code_stride = stride,
                .group_stride = w.groups,
                .bytes = w.k / kStep * Decoder::kBytes,
                .group_bytes = w.group / kStep * Decoder::kBytes};
  for (int64_t first = 0; first < count; first += columns) {
    if (first + columns > count) {
      // Each of the last few rows fills a tile alone.
      columns = 1;
      tile.code_stride = tile.group_stride = 0;
    }
    tile.codes = start + first * stride;
    tile.scales = groups.scales + first * w.groups;
    tile.zero_points = groups.zero_points + first * w.groups;
    DotCodeTile<Decoder, kRows, kPairs>(x.data, tile,
                                        {out.data + first, out.stride});
    if (x.passes > 1) {
      DotCodeTile<Decoder, kRows, kPairs>(x.At(1, 0), tile,
                                          {out[kRows] + first, out.stride});
    }
  }
}

// Chooses the kernel, and puts x in the order that it takes.
template <bool kPairs>
auto PrepareDotCodes(const FewRows& x, const QuantizedWeight& w) {
  return ChooseHeight(x.height, [&]<int kRows>() {
    return ChooseCodes(w, [&]<Codes kCodes>() {
      if constexpr (AreNibbles(kCodes) && kLooksUpInt4<kPairs> &&
                    kScalesSums<kRows>) {
        using Lookup = Int4Lookup<HaveZeroPoints(kCodes), kPairs>;
        constexpr int64_t kStep = Lookup::kPacks * kPack;
        if (w.group % kStep == 0 && w.k % kStep == 0) {
          Lookup::Reorder(x);
          return &DotCodes<Lookup, kRows, kPairs>;
        }
      }
      // Under AVX-512, int4's scale goes into its table.
      constexpr bool kScalesWeights =
          !kScalesSums<kRows> || (AreNibbles(kCodes) && kIsa == Isa::kAvx512);
      return &DotCodes<GroupDecoder<kCodes, kPairs, kScalesWeights>, kRows,
                       kPairs>;
    });
  });
}

// Room for the sums of any WideGroups::RowsAtOnce.
inline constexpr int64_t kCodeSums = 128;

// The scratch memory of StreamCodes.
inline int64_t StreamedCodesFloats(int64_t m, const QuantizedWeight& w) {
  return 2 * kMostDotRows * kCodeSums + WideGroups::Floats(w) +
         FewRows::Floats(m, w.k);
}

// Computes some columns of the result. W HasPacks, and its rows are whole ones.
inline void StreamCodes(const Product& p, const QuantizedWeight& w,
                        Range columns, float* scratch) {
  const Floats sums{scratch, kCodeSums};
  const WideGroups groups(w, sums[2 * kMostDotRows]);
  const int64_t step = WideGroups::RowsAtOnce(w);
  groups.Prefetch({columns.begin, std::min(columns.begin + step, columns.end)});
  PrefetchRun(Offset(w.codes, columns.begin * w.codes.strides[0]).data, 0,
              kCodesAhead);
  float* const memory = groups.scales + WideGroups::Floats(w);
  const auto row_of = [&](int64_t i) { return p.a.At(i, 0); };
  const bool pairs =
      p.a.first.step == 1 && MultipliesPairs(p.a.first, p.b.first);
  const FewRows x =
      pairs || w.format == WeightFormat::kInt4
          ? FewRows::Of<Format::kBFloat16>(p.m, p.k, row_of, p.b.first, memory)
          : FewRows::Of<Format::kFloat32>(p.m, p.k, row_of, p.b.first, memory);
  const auto dot =
      x.pairs ? PrepareDotCodes<kHasPairs>(x, w) : PrepareDotCodes<false>(x, w);
  for (int64_t j = columns.begin; j < columns.end; j += step) {
    const Range rows{j, std::min(j + step, columns.end)};
    groups.Prefetch({rows.end, std::min(rows.end + step, columns.end)});
    dot(x, w, groups, rows, sums);
    Finish(p, {0, p.m}, rows, sums);
  }
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_QUANTIZED_WEIGHT_FEW_ROWS_H_
