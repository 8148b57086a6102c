// Products of a few rows with a quantised weight, which is read once from
// memory and decoded in registers.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_QUANTIZED_WEIGHT_FEW_ROWS_H_
#define TREADLE_BACKENDS_CPU_NATIVE_QUANTIZED_WEIGHT_FEW_ROWS_H_

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "backends/cpu/native/weight_codes.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// How far ahead of its products a weight's codes are prefetched, at least.
inline constexpr int64_t kCodesAhead = PrefetchBytes(2);

[[gnu::always_inline]] inline void PrefetchRun(const void* address,
                                               int64_t begin, int64_t end) {
  for (; begin < end; begin += kCacheLine) PrefetchLine(address, begin);
}

// The scales and zero points of some rows of W as f32 [rows, groups], which
// the inner loop can broadcast straight from memory.
class WideGroups {
 public:
  // Both widths of a tile divide this, and its values fill little of L1.
  static int64_t RowsAtOnce(const QuantizedWeight& w) {
    return 12 * std::clamp<int64_t>(96 / w.groups, 1, 8);
  }
  static int64_t Floats(const QuantizedWeight& w) {
    return 2 * RoundUp(RowsAtOnce(w) * w.groups + kPack, kPack);
  }

  WideGroups(const QuantizedWeight& w, float* memory)
      : scales(memory), zero_points(memory + Floats(w) / 2), w_(w) {
    if (w.format == WeightFormat::kInt8 && !w.zero_point)
      std::fill_n(zero_points, Floats(w) / 2, 0.0F);
  }

  [[gnu::flatten, gnu::noinline]] void Load(Range rows) const {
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
            Write(zero_points + to + i,
                  __builtin_convertvector(WidenBytes<int8_t>(bytes + i), Vec));
          }
          for (; i < count; ++i)
            zero_points[to + i] = GetInt8(run, i * run.step);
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
  float* const zero_points;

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

// out = x * transpose(those rows of W). It also writes up to three floats after
// each row of `out`, and the rows that pad x.
template <Codes kCodes, int kRows, bool kPairs>
[[gnu::flatten, gnu::noinline]] void DotCodes(const FewRows& x,
                                              const QuantizedWeight& w,
                                              const WideGroups& groups,
                                              Range rows, Floats out) {
  using Decoder = GroupDecoder<kCodes, kPairs>;
  constexpr int kColumns = kDotColumns<kRows>;
  constexpr int64_t kBytes = Decoder::kPackBytes;
  const int64_t row_bytes = w.k / kPack * kBytes;
  const int64_t group_bytes = w.group / kPack * kBytes;
  const int64_t ahead = std::max(kCodesAhead, kColumns * row_bytes);
  const int64_t zero_points = groups.zero_points - groups.scales;
  const int64_t last = rows.end - rows.begin - 1;
  const int64_t passes = kRows > kMostDotRows / 2 ? x.passes : 1;
  for (int64_t first = 0; first <= last; first += kColumns) {
    const char* codes[kColumns];
    const float* scales[kColumns];
#pragma GCC unroll 4
    for (int j = 0; j < kColumns; ++j) {
      const int64_t row = std::min(first + j, last);
      codes[j] = Decoder::RowOf(w, rows.begin + row);
      scales[j] = groups.scales + row * w.groups;
    }
    for (int64_t pass = 0; pass < passes; ++pass) {
      DotTile<kRows, kColumns, kPairs> tile;
      const float* values = pass == 0 ? x.data : x.At(1, 0);
      for (int64_t group = 0, at = 0; at < row_bytes; ++group) {
        Decoder decode[kColumns];
#pragma GCC unroll 4
        for (int j = 0; j < kColumns; ++j) {
          decode[j] = {Broadcast(scales[j] + group),
                       Decoder::kHasZeroPoints
                           ? Broadcast(scales[j] + zero_points + group)
                           : Vec{}};
        }
        const int64_t end = std::min(at + group_bytes, row_bytes);
        do {
          // The rows are read side by side, but prefetched as one run.
          PrefetchLine(codes[0], ahead + kColumns * at);
          if (kColumns * kBytes > kCacheLine)
            PrefetchLine(codes[0], ahead + kColumns * at + kCacheLine);
          tile.AddPack(values, [&](int j) { return decode[j](codes[j] + at); });
          values = Opaque(values + kRows * FewRows::Size(kPairs));
          at = Opaque(at + kBytes);
        } while (at < end);
      }
      float totals[RoundUp(4 * kRows, kLanes)];
#pragma GCC unroll 8
      for (int64_t i = 0; i < kRows; i += kLanes / 4)
        Write(totals + 4 * i, tile.Totals(i));
#pragma GCC unroll 8
      for (int64_t i = 0; i < kRows; ++i) {
        std::memcpy(out[pass * kRows + i] + first, totals + 4 * i,
                    4 * sizeof(float));
      }
    }
  }
}

template <bool kPairs>
auto DotCodesOf(const QuantizedWeight& w, int64_t height) {
  return ChooseHeight(height, [&]<int kRows>() {
    return TREADLE_CODES_INSTANCE(DotCodes, w, kRows, kPairs);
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
  const auto dot = x.pairs ? DotCodesOf<kHasPairs>(w, x.height)
                           : DotCodesOf<false>(w, x.height);
  for (int64_t j = columns.begin; j < columns.end; j += step) {
    const Range rows{j, std::min(j + step, columns.end)};
    groups.Load(rows);
    groups.Prefetch({rows.end, std::min(rows.end + step, columns.end)});
    dot(x, w, groups, rows, sums);
    Finish(p, {0, p.m}, rows, sums);
  }
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_QUANTIZED_WEIGHT_FEW_ROWS_H_
