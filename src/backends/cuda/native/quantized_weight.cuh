// What the kernels of quantised weights share: reading codes and scales.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_QUANTIZED_WEIGHT_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_QUANTIZED_WEIGHT_CUH_

#include <cstdint>

#include "backends/cuda/native/float8.cuh"
#include "backends/cuda/native/quantized_product.h"

namespace treadle::cuda {

inline constexpr WeightFormat kInt4 = WeightFormat::kInt4;
inline constexpr WeightFormat kInt8 = WeightFormat::kInt8;
inline constexpr WeightFormat kE4M3 = WeightFormat::kFloat8;

// Returns body.operator()<format>().
template <typename Body>
auto ChooseFormat(WeightFormat format, Body body) {
  return format == kInt4   ? body.template operator()<kInt4>()
         : format == kInt8 ? body.template operator()<kInt8>()
                           : body.template operator()<kE4M3>();
}

// (word & mask) ^ flipped in one instruction, where the compiler takes two.
TREADLE_DEVICE uint32_t MaskAndFlip(uint32_t word, uint32_t mask,
                                    uint32_t flipped) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flipped));
  return word;
}

// What makes an integer code unsigned.
constexpr TREADLE_DEVICE int CodeOffset(WeightFormat format) {
  return format == kInt4 ? kInt4Offset : 128;
}

// Code minus zero point, of the code in the lowest bits. An integer is put in
// the fraction of 2^23, which is faster than a conversion.
template <WeightFormat kFormat>
TREADLE_DEVICE float Centered(uint32_t code, float zero_point) {
  if constexpr (kFormat == kE4M3) {
    return WidenHalf(Float8PairToF16(code, false), false, kF16);
  } else {
    const uint32_t bits = kFormat == kInt4
                              ? MaskAndFlip(code, 0xf, 0x4b000000)
                              : MaskAndFlip(code, 0xff, 0x4b000080);
    return __uint_as_float(bits) -
           (zero_point + (0x1p23F + CodeOffset(kFormat)));
  }
}

constexpr TREADLE_DEVICE uint32_t Halves(uint32_t low, uint32_t high) {
  return low | high << 16;
}

template <DataType kDtype>
TREADLE_DEVICE uint32_t MultiplyAddPairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kDtype == kBF16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  }
  return a;
}

// What a product's sums are multiplied by, to make up for IntegerPair.
constexpr TREADLE_DEVICE float GainOf(WeightFormat format, DataType dtype) {
  return format != kE4M3 && dtype == kBF16 ? 64 : 1;
}

// Turns an integer code in each half of a word into code minus zero point, in
// two instructions and exactly. The codes lie kLow and kHigh bits up.
//
// In f16 they are put in the fraction of 1024. The fraction of bf16 is one bit
// too short, but its 256 smallest values are evenly spaced. No factor takes
// those all the way to whole numbers, so the results are 64 times too small.
template <WeightFormat kFormat, DataType kDtype, int kLow = 0, int kHigh = kLow>
struct IntegerPair {
  static TREADLE_DEVICE uint32_t OffsetOf(int zero_point) {
    const auto offset = [&](int shift) {
      const int power = kDtype == kBF16 ? 0 : 1024 >> shift;
      return (power + CodeOffset(kFormat) + zero_point) *
             -(1 / GainOf(kFormat, kDtype));
    };
    return NarrowPair(offset(kLow), offset(kHigh), kDtype);
  }

  static TREADLE_DEVICE uint32_t Center(uint32_t word, uint32_t offset) {
    constexpr uint32_t kCode = kFormat == kInt4 ? 0xf : 0xff;
    constexpr uint32_t kFlipped =
        (kDtype == kBF16 ? 0 : 0x6400) | (kFormat == kInt4 ? 0 : 0x80);
    constexpr auto kFactor = [](uint32_t shift) {
      return kDtype == kBF16 ? (254 - shift) << 7 : (15 - shift) << 10;
    };
    return MultiplyAddPairs<kDtype>(
        MaskAndFlip(word, Halves(kCode << kLow, kCode << kHigh),
                    Halves(kFlipped, kFlipped)),
        Halves(kFactor(kLow), kFactor(kHigh)), offset);
  }
};

// Turns a lane's eight codes of a slice into 16-bit pairs. Integers are taken
// from both halves of a word at once, so a pair's are not neighbours.
template <WeightFormat kFormat, DataType kDtype>
struct Codes {
  using Low = IntegerPair<kFormat, kDtype>;

  // `offset` is Low's.
  static TREADLE_DEVICE uint4 Widen(uint2 codes, uint32_t offset) {
    if constexpr (kFormat == kInt4) {
      using High = IntegerPair<kFormat, kDtype, 4>;
      // In f16 the two offsets are 1024 - 64 apart.
      const uint32_t of_high =
          kDtype == kBF16
              ? offset
              : MultiplyAddPairs<kF16>(offset, NarrowPair(1, 1, kF16),
                                       NarrowPair(960, 960, kF16));
      return {Low::Center(codes.x, offset), High::Center(codes.x, of_high),
              Low::Center(codes.x >> 8, offset),
              High::Center(codes.x >> 8, of_high)};
    } else if constexpr (kFormat == kInt8) {
      return {Low::Center(codes.x, offset), Low::Center(codes.x >> 8, offset),
              Low::Center(codes.y, offset), Low::Center(codes.y >> 8, offset)};
    } else {
      const auto narrow = [](uint32_t pair) {
        return kDtype == kF16 ? pair
                              : NarrowPair(WidenHalf(pair, false, kF16),
                                           WidenHalf(pair, true, kF16), kBF16);
      };
      const uint4 pairs = Float8PackToF16(codes);
      return {narrow(pairs.x), narrow(pairs.y), narrow(pairs.z),
              narrow(pairs.w)};
    }
  }

  // Pairs eight inputs as Widen() pairs their codes.
  static TREADLE_DEVICE uint4 Reorder(uint4 x) {
    const auto low = [](uint32_t a, uint32_t b) {
      return __byte_perm(a, b, 0x5410);
    };
    const auto high = [](uint32_t a, uint32_t b) {
      return __byte_perm(a, b, 0x7632);
    };
    if (kFormat == kE4M3) return x;
    if (kFormat == kInt4)
      return {low(x.x, x.z), high(x.x, x.z), low(x.y, x.w), high(x.y, x.w)};
    return {low(x.x, x.y), high(x.x, x.y), low(x.z, x.w), high(x.z, x.w)};
  }
};

// Calls body(Bits()), with the unsigned type that has the size of a scale.
template <typename Body>
TREADLE_DEVICE void WithScaleBits(const QuantizedProduct& p, Body body) {
  if (p.scales.dtype == kF32) return body(uint32_t{0});
  body(uint16_t{0});
}

// A group's scale and zero point as they were loaded. Nothing waits for them
// until they are converted.
template <typename Bits>
struct LoadedGroup {
  TREADLE_DEVICE float Scale(const QuantizedProduct& p) const {
    if (sizeof(Bits) == 4) return __uint_as_float(scale_bits);
    const float of_f16 = WidenHalf(scale_bits, false, kF16);
    return p.scales.dtype == kF16 ? of_f16
                                  : WidenHalf(scale_bits, false, kBF16);
  }

  uint32_t scale_bits;
  int zero_point;
};

// The groups that hold one slice of each column. Beyond the weight, they are
// those of its last slice and column.
class SliceGroups {
 public:
  TREADLE_DEVICE SliceGroups(const QuantizedProduct& p, int slice) : p_(p) {
    const GroupScales& s = p.scales;
    const int group = min(slice >> s.slice_shift, s.groups - 1);
    scales_ = Advanced(s.scale.data, group, s.scale.step);
    zero_points_ = Advanced(s.zero_point.data, group, s.zero_point.step);
  }

  template <WeightFormat kFormat, typename Bits>
  TREADLE_DEVICE LoadedGroup<Bits> Load(int column) const {
    const bool has_zero_point =
        kFormat != kE4M3 && p_.scales.zero_point.data != nullptr;
    return {*reinterpret_cast<const Bits*>(ScaleAt(column)),
            has_zero_point ? *ZeroPointAt(column) : 0};
  }

  TREADLE_DEVICE void Prefetch(int column) const {
    PrefetchToL2(ScaleAt(column));
    if (p_.scales.zero_point.data != nullptr) PrefetchToL2(ZeroPointAt(column));
  }

 private:
  TREADLE_DEVICE int RowOf(int column) const {
    return min(column, p_.columns - 1) >> p_.scales.column_shift;
  }
  TREADLE_DEVICE const int8_t* ScaleAt(int column) const {
    return Advanced(scales_, RowOf(column), p_.scales.scale.stride);
  }
  TREADLE_DEVICE const int8_t* ZeroPointAt(int column) const {
    return Advanced(zero_points_, RowOf(column), p_.scales.zero_point.stride);
  }

  const QuantizedProduct& p_;
  const int8_t *scales_, *zero_points_;
};

// Of these slices of a column, a sector of 16-bit scales at a time.
TREADLE_DEVICE void PrefetchGroups(const QuantizedProduct& p, int column,
                                   int first_slice, int end_slice) {
#pragma unroll 1
  for (int slice = first_slice; slice < end_slice;
       slice += 16 << p.scales.slice_shift)
    SliceGroups(p, slice).Prefetch(column);
}

TREADLE_DEVICE const uint8_t* CodesOf(const QuantizedProduct& p, int column) {
  return p.codes + int64_t{column} * p.codes_stride;
}

// The bias, or -0, which adds nothing.
TREADLE_DEVICE float BiasOf(const QuantizedProduct& p, int column) {
  return p.bias && column < p.columns ? LoadFloat(p.bias, column * p.bias.step)
                                      : -0.0F;
}

// `dtype` is the result's, which a caller may know when it is compiled.
TREADLE_DEVICE void StoreResult(const QuantizedProduct& p, DataType dtype,
                                int row, int column, float value) {
  if (column >= p.columns) return;
  StoreFloat({p.out.data, dtype}, row * p.out_stride + column * p.out.step,
             value);
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_QUANTIZED_WEIGHT_CUH_
