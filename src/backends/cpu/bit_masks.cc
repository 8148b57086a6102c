#include "backends/cpu/bit_masks.h"

#include <bit>
#include <numbers>
#include <numeric>

namespace treadle::cpu {
namespace {

constexpr std::array<uint32_t, 16> Repeated(uint32_t word) {
  std::array<uint32_t, 16> words{};
  words.fill(word);
  return words;
}

constexpr std::array<uint16_t, 64> Counting() {
  std::array<uint16_t, 64> numbers{};
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

constexpr std::array<uint16_t, 32> Interleaving() {
  std::array<uint16_t, 32> sources{};
  for (int i = 0; i < 32; ++i) sources[i] = i / 2 + i % 2 * 16;
  return sources;
}

constexpr std::array<uint32_t, 32> PowerCorrections() {
  const auto bits = [](double x) {
    return std::bit_cast<uint32_t>(static_cast<float>(x));
  };
  std::array<uint32_t, 32> corrections{};
  for (int i = 0; i < 32; ++i) {
    double power = 1;  // By Taylor's series, as std::exp2 is not constexpr.
    for (int n = 20; n > 0; --n)
      power = 1 + power * (std::numbers::ln2 * i / 32) / n;
    corrections[i] = bits(power) - bits(1 + i / 32.0);
  }
  return corrections;
}

}  // namespace

constinit const BitMasks kBitMasks{.high_half = Repeated(0xffff0000),
                                   .binade = Repeated(0xff800000),
                                   .ones = Repeated(0x00010001),
                                   .ties = Repeated(0x80008000),
                                   .unsigned_bits = Repeated(0x7fff7fff),
                                   .infinity = Repeated(0x7f807f80),
                                   .most_float8_code = Repeated(0x007e007e),
                                   .nan_float8_code = Repeated(0x007f007f),
                                   .float8_sign = Repeated(0x00800080),
                                   .nibbles_to_halves = Repeated(0x1001),
                                   .low_nibbles = Repeated(0x0f0f0f0f),
                                   .float8_last_place = Repeated(0x00800080),
                                   .top_of_exponent = Repeated(0x40004000),
                                   .power_corrections = PowerCorrections(),
                                   .interleaving = Interleaving(),
                                   .counting = Counting(),
                                   .low_half_bytes = 0x3333333333333333,
                                   .high_half_bytes = 0xcccccccccccccccc};

}  // namespace treadle::cpu
