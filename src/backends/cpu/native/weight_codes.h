// Turns the codes of a quantised weight into packs of f32.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_WEIGHT_CODES_H_
#define TREADLE_BACKENDS_CPU_NATIVE_WEIGHT_CODES_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/float8.h"
#include "backends/cpu/native/product.h"
#include "backends/cpu/weight_elements.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// A kernel is compiled for each.
enum class Codes { kFloat8, kInt8, kSymmetricInt8, kInt4, kSymmetricInt4 };

constexpr bool AreNibbles(Codes codes) {
  return codes == Codes::kInt4 || codes == Codes::kSymmetricInt4;
}
constexpr bool HaveZeroPoints(Codes codes) {
  return codes == Codes::kInt4 || codes == Codes::kInt8;
}

// Returns choose.operator()<the weight's codes>().
template <typename Choose>
auto ChooseCodes(const QuantizedWeight& w, const Choose& choose) {
  if (w.format == WeightFormat::kFloat8)
    return choose.template operator()<Codes::kFloat8>();
  if (w.format == WeightFormat::kInt8) {
    return w.zero_point ? choose.template operator()<Codes::kInt8>()
                        : choose.template operator()<Codes::kSymmetricInt8>();
  }
  return w.zero_point ? choose.template operator()<Codes::kInt4>()
                      : choose.template operator()<Codes::kSymmetricInt4>();
}

inline const char* RowOfCodes(const QuantizedWeight& w, int64_t row) {
  return static_cast<const char*>(w.codes.data) +
         row * w.codes.strides[0] * (w.format == WeightFormat::kInt4 ? 4 : 1);
}

// Whether each pack of a row's codes is contiguous and lies within one group.
inline bool HasPacks(const QuantizedWeight& w) {
  return w.codes.step == 1 && (w.groups == 1 || w.group % kPack == 0);
}

// Decodes the packs of one group. With kScalesWeights each weight is rounded to
// f32, and with kPairs then to bf16. Without, it is exact, but still lacks its
// scale and kFactor.
template <Codes kCodes, bool kPairs, bool kScalesWeights = true>
class GroupDecoder {
 public:
  static constexpr bool kScales = kScalesWeights;
  static constexpr float kFactor =
      kCodes == Codes::kFloat8 && !kScales ? kFloat8InFloat16 : 1;
  static constexpr bool kNibbles = AreNibbles(kCodes);
  static constexpr bool kHasZeroPoints = HaveZeroPoints(kCodes);
  static constexpr int32_t kZeroPointFactor = 1;
  static constexpr int kPacks = 1;  // In a step, which has kBytes.
  static constexpr int64_t kBytes = kNibbles ? kPack / 2 : kPack;
  // A byte's two nibbles are an even element and an odd one.
  static constexpr Format kArrangement =
      kNibbles ? Format::kBFloat16 : Format::kFloat32;

  GroupDecoder() = default;
  GroupDecoder(const float* scale, const int32_t* zero_point)
      : GroupDecoder(Broadcast(scale), kHasZeroPoints ? *zero_point : 0) {}
  GroupDecoder(Vec scale, int32_t zero_point)
      : scale_(scale), zero_(zero_point + Ints{}) {
    // This overflows only for a scale whose largest weight would.
    if (kCodes == Codes::kFloat8) scale_ *= kFloat8InFloat16;
    if (kNibbles) zero_ += kInt4Offset;
#ifdef TREADLE_ISA_AVX512
    if (!kNibbles) return;
    Ints codes = __builtin_convertvector(Columns<Format::kFloat32>().a, Ints) -
                 kInt4Offset;
    if (kHasZeroPoints) codes -= zero_point;
    table_ = Scaled(__builtin_convertvector(codes, Vec));
    if (kPairs) table_ = ToPairs(table_, table_);
#endif
  }

  // As Int4Lookup's.
  auto Step(const char* codes) const {
    return [this, codes](int /*pack*/) { return (*this)(codes); };
  }

  // A Pack, or with kPairs a vector of bf16 values in order.
  auto operator()(const char* codes) const {
    if constexpr (kPairs) {
      return Pairs(codes);
    } else {
      return Widened(codes);
    }
  }

 private:
  Pack Widened(const char* codes) const {
    if constexpr (kCodes == Codes::kFloat8) {
      const Vector row{const_cast<char*>(codes), DataType::kFloat8E4M3FN};
      const Pack values = LoadSmallFloat8(row, Whole{0});
      return {Scaled(values.a), Scaled(values.b)};
    } else if constexpr (!kNibbles) {
#ifdef TREADLE_ISA_NEON
      // Arm's cores convert integers on few of their units. So a code, made
      // positive, becomes the low half of the f32 2^23 instead.
      constexpr int kOffset = 256;
      const int16x8_t low =
          vaddw_s8(vdupq_n_s16(kOffset - zero_[0]), Read<int8x8_t>(codes));
      const int16x8_t high = vdupq_n_s16(As<uint32_t>(0x1p23F) >> 16);
      return {Scaled(As<Vec>(vzip1q_s16(low, high)) - (0x1p23F + kOffset)),
              Scaled(As<Vec>(vzip2q_s16(low, high)) - (0x1p23F + kOffset))};
#else
      return {Weights(WidenBytes<int8_t>(codes)),
              Weights(WidenBytes<int8_t>(codes + kLanes))};
#endif
    } else {
      const Ints bytes = WidenBytes<uint8_t>(codes);
#ifdef TREADLE_ISA_AVX512
      // A permutation ignores the higher bits of its indices.
      return {_mm512_permutexvar_ps(As<Raw>(bytes), table_),
              _mm512_permutexvar_ps(As<Raw>(bytes >> 4), table_)};
#else
      return {Weights(bytes & 15), Weights(bytes >> 4)};
#endif
    }
  }

  Vec Weights(Ints codes) const {
    if (kNibbles || kHasZeroPoints) codes -= zero_;
    return Scaled(__builtin_convertvector(codes, Vec));
  }

  Vec Scaled(Vec values) const { return kScales ? values * scale_ : values; }

  Vec Pairs([[maybe_unused]] const char* codes) const {
#ifdef TREADLE_ISA_AVX512
    if constexpr (kNibbles) {
      // This copies each byte's high nibble to the lane's upper half. The table
      // is there twice, so an index's fifth bit does not matter.
      const Ints indices = WidenBytes<uint8_t>(codes) *
                           As<Ints>(Read<Bits>(&kBitMasks.nibbles_to_halves));
      return As<Vec>(
          _mm512_permutexvar_epi16(As<Raw>(indices), As<Raw>(table_)));
    }
    const Pack weights = Widened(codes);
    return ToPairs(weights.a, weights.b);
#else
    return Vec{};
#endif
  }

  Vec scale_;
  Ints zero_;
  Vec table_;  // Under AVX-512, the group's sixteen int4 weights.
};

// The scale of a group, in every lane.
inline Vec ScaleOf(const QuantizedWeight& w, int64_t row, int64_t group) {
  const int64_t at = OffsetAt(w.scale, w.ScaleRowOf(row), group);
  if (w.scale.dtype == DataType::kFloat32)
    return Broadcast(static_cast<const float*>(w.scale.data) + at);
  const uint16_t bits = static_cast<const uint16_t*>(w.scale.data)[at];
  if (w.scale.dtype == DataType::kFloat16) return FromFloat16(bits + Halves{});
  return As<Vec>((uint32_t{bits} << 16) + Bits{});
}

// With kPairs, F is kBFloat16.
template <Codes kCodes, Format F, bool kPairs>
[[gnu::flatten, gnu::noinline]] void DequantizePacks(
    const QuantizedWeight& weight, Range rows, Range packs, const Matrix& to) {
  using Decoder = GroupDecoder<kCodes, kPairs>;
  const QuantizedWeight w = weight;  // No store can change a copy.
  const int64_t group_packs = CeilDiv(w.group, kPack);
  const int64_t first_group = packs.begin / group_packs;
  const Rows<F> out(to.first, to.stride, (packs.end - packs.begin) * kPack);
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    const char* const codes = RowOfCodes(w, i);
    const Rows<F> target = out[i - rows.begin];
    int64_t pack = packs.begin;
    for (int64_t group = first_group; pack < packs.end; ++group) {
      const Decoder decode(ScaleOf(w, i, group),
                           Decoder::kHasZeroPoints
                               ? static_cast<int32_t>(ZeroPointOf(w, i, group))
                               : 0);
      const int64_t end = std::min((group + 1) * group_packs, packs.end);
      do {
        const auto values = decode(codes + pack * Decoder::kBytes);
        const Whole at{(pack - packs.begin) * kPack};
        if constexpr (kPairs) {
          target.StoreBits(at, values);
        } else if constexpr (F == Decoder::kArrangement) {
          target.Store(at, values);
        } else {
          target.Store(at, Arranged<F>(InOrder<Decoder::kArrangement>(values)));
        }
      } while (++pack < end);
    }
  }
}

// Writes a rectangle of W, whose first column is a multiple of kPack. `pairs`
// says that it is an operand of the bf16 dot product.
inline void DequantizeBlock(const QuantizedWeight& w, Range rows, Range columns,
                            const Matrix& to, bool pairs = false) {
  constexpr Format kHalf = Compiled(Format::kBFloat16);
  int64_t done = columns.begin;
  if (HasPacks(w)) {
    const auto kernel = ChooseCodes(w, [&]<Codes kCodes>() {
      if (pairs) return &DequantizePacks<kCodes, kHalf, kHasPairs>;
      return FormatOf(to.first) == Format::kBFloat16
                 ? &DequantizePacks<kCodes, kHalf, false>
                 : &DequantizePacks<kCodes, Format::kAny, false>;
    });
    kernel(w, rows, {columns.begin / kPack, columns.end / kPack}, to);
    done = columns.end / kPack * kPack;
  }
  for (int64_t i = rows.begin; done < columns.end && i < rows.end; ++i) {
    const Vector row = to.At(i - rows.begin, 0);
    for (int64_t k = done; k < columns.end; ++k)
      Set(row, k - columns.begin, WeightAt(w, i, k));
  }
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_WEIGHT_CODES_H_
