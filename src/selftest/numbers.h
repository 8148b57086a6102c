// The dtypes' formats, written apart from the kernels' conversions, and seeded
// random numbers that are the same on every platform.
#ifndef TREADLE_SELFTEST_NUMBERS_H_
#define TREADLE_SELFTEST_NUMBERS_H_

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "treadle/treadle.hpp"

namespace treadle::selftest {

inline constexpr DataType kF32 = DataType::kFloat32;
inline constexpr DataType kF16 = DataType::kFloat16;
inline constexpr DataType kBF16 = DataType::kBFloat16;
inline constexpr DataType kFp8 = DataType::kFloat8E4M3FN;
inline constexpr DataType kI8 = DataType::kInt8;
inline constexpr DataType kI32 = DataType::kInt32;
inline constexpr DataType kI64 = DataType::kInt64;
inline constexpr DataType kFloatTypes[] = {kBF16, kF32, kF16};

inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Format {
  const char* name;
  int fraction_bits;
  int min_exponent;
  double largest;
  double overflow;  // What a larger magnitude becomes.
};

constexpr Format FormatOf(DataType dtype) {
  if (dtype == kF32) return {"f32", 23, -126, 0x1.fffffep127, kInfinity};
  if (dtype == kF16) return {"f16", 10, -14, 65504, kInfinity};
  if (dtype == kBF16) return {"bf16", 7, -126, 0x1.fep127, kInfinity};
  return {"fp8", 3, -6, 448, 448};
}

constexpr bool IsInteger(DataType dtype) {
  return dtype == kI8 || dtype == kI32 || dtype == kI64;
}

[[gnu::always_inline]] inline double PowerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

// The nearest value of the dtype, ties to even.
[[gnu::always_inline]] inline double Round(double value, DataType dtype) {
  if (IsInteger(dtype) || std::isnan(value)) return value;
  const Format format = FormatOf(dtype);
  const double size = std::min(std::abs(value), 0x1p200);
  const int exponent =
      std::max(static_cast<int>(std::bit_cast<uint64_t>(size) >> 52) - 1023,
               format.min_exponent);
  // Adding this number rounds a double to the dtype's precision.
  const double shift = PowerOfTwo(exponent - format.fraction_bits + 52);
  const double rounded = (size + shift) - shift;
  return std::copysign(rounded > format.largest ? format.overflow : rounded,
                       value);
}

template <typename T>
T LoadAs(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <typename T>
void StoreAs(T value, std::byte* address) {
  std::memcpy(address, &value, sizeof(T));
}

// The value of a float format's bits, less the sign.
inline double Magnitude(uint32_t bits, const Format& format) {
  const uint32_t unit = 1U << format.fraction_bits;
  const int exponent = static_cast<int>(bits >> format.fraction_bits);
  const uint32_t significand = (bits & (unit - 1)) + (exponent > 0 ? unit : 0);
  return significand * PowerOfTwo(std::max(exponent, 1) - 1 +
                                  format.min_exponent - format.fraction_bits);
}

[[gnu::always_inline]] inline double Load(const std::byte* address,
                                          DataType dtype) {
  if (dtype == kF32) return LoadAs<float>(address);
  if (dtype == kBF16) {
    return std::bit_cast<float>(uint32_t{LoadAs<uint16_t>(address)} << 16);
  }
  if (dtype == kF16) {
    const uint32_t bits = LoadAs<uint16_t>(address);
    const uint32_t size = bits & 0x7fff;
    if (size > 0x7c00) return kNaN;
    return (size == 0x7c00 ? kInfinity : Magnitude(size, FormatOf(kF16))) *
           (1 - static_cast<int>(bits >> 15) * 2);
  }
  if (dtype == kFp8) {
    const uint32_t bits = LoadAs<uint8_t>(address);
    if ((bits & 0x7f) == 0x7f) return kNaN;
    return Magnitude(bits & 0x7f, FormatOf(kFp8)) *
           (1 - static_cast<int>(bits >> 7) * 2);
  }
  if (dtype == kI8) return LoadAs<int8_t>(address);
  return dtype == kI32 ? LoadAs<int32_t>(address)
                       : static_cast<double>(LoadAs<int64_t>(address));
}

inline uint8_t Float8Bits(double rounded) {
  if (std::isnan(rounded)) return 0x7f;
  const double size = std::abs(rounded);
  const uint32_t bits =
      size < 0x1p-6
          ? static_cast<uint32_t>(size * 0x1p9)
          : (std::bit_cast<uint32_t>(static_cast<float>(size)) >> 20) -
                ((127 - 7) << 3);
  return bits | (std::signbit(rounded) ? 0x80 : 0);
}

// Rounds to the dtype.
[[gnu::always_inline]] inline void Store(double value, DataType dtype,
                                         std::byte* address) {
  if (dtype == kI8) return StoreAs(static_cast<int8_t>(value), address);
  if (dtype == kI32) return StoreAs(static_cast<int32_t>(value), address);
  if (dtype == kI64) return StoreAs(static_cast<int64_t>(value), address);
  if (dtype == kF32) return StoreAs(static_cast<float>(value), address);
  const double rounded = Round(value, dtype);
  if (dtype == kFp8) return StoreAs(Float8Bits(rounded), address);
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(rounded));
  if (dtype == kBF16) return StoreAs<uint16_t>(bits >> 16, address);
  const double size = std::abs(rounded);
  uint32_t half = ((bits & 0x7fffffff) >> 13) - ((127 - 15) << 10);
  if (size < 0x1p-14) half = static_cast<uint32_t>(size * 0x1p24);
  if (!std::isfinite(size)) half = std::isnan(size) ? 0x7e00 : 0x7c00;
  StoreAs<uint16_t>(half | ((bits >> 16) & 0x8000), address);
}

// Calls body(dtype), the common dtypes as constants, which speeds up its loops.
template <typename Body>
void WithDtype(DataType dtype, Body body) {
  if (dtype == kF32) return body(std::integral_constant<DataType, kF32>());
  if (dtype == kBF16) return body(std::integral_constant<DataType, kBF16>());
  body(dtype);
}

// Mixes two numbers into 64 evenly spread bits.
constexpr uint64_t Hash(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93;
  bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93;
  return bits ^ (bits >> 32);
}

class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  uint64_t Next() { return Hash(seed_, drawn_++); }
  // Both ends are included.
  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(Next() % (high - low + 1));
  }
  bool OneIn(int64_t count) { return Between(1, count) == 1; }
  template <typename Range>
  auto Among(const Range& range) {
    return range[Next() % std::size(range)];
  }

 private:
  uint64_t seed_;
  uint64_t drawn_ = 0;
};

}  // namespace treadle::selftest

#endif  // TREADLE_SELFTEST_NUMBERS_H_
