// Constants of the conversions and stores, as wide as the widest vector. Where
// GCC 12 sees their values, it rebuilds them with shuffles in every iteration
// of a loop. Defined in another file, each costs at most a load.
#ifndef TREADLE_BACKENDS_CPU_BIT_MASKS_H_
#define TREADLE_BACKENDS_CPU_BIT_MASKS_H_

#include <array>
#include <cstdint>

namespace treadle::cpu {

struct alignas(64) BitMasks {
  std::array<uint32_t, 16> high_half;
  std::array<uint32_t, 16> binade;  // The sign and the exponent of an f32.
  std::array<uint32_t, 16> ones;    // 1 in each 16 bits.
  std::array<uint32_t, 16> ties;    // 0x8000 in each.
  // These two are of bf16 values, two to a word.
  std::array<uint32_t, 16> unsigned_bits, infinity;
  std::array<uint32_t, 16> most_float8_code, nan_float8_code, float8_sign;
  std::array<uint32_t, 16> nibbles_to_halves;  // 0x1001, a multiplier.
  std::array<uint32_t, 16> low_nibbles;        // 0x0f in each byte.
  // These two are of f16 values, two to a word.
  std::array<uint32_t, 16> float8_last_place, top_of_exponent;
  // What turns the bits of the f32 1 + i / 32 into those of 2^(i / 32).
  std::array<uint32_t, 32> power_corrections;
  std::array<uint16_t, 32> interleaving;     // 0, 16, 1, 17 and so on.
  std::array<uint16_t, 64> counting;         // From 0 up.
  uint64_t low_half_bytes, high_half_bytes;  // A bit for each byte.
};

[[gnu::visibility("hidden")]] extern const BitMasks kBitMasks;

}  // namespace treadle::cpu

#endif  // TREADLE_BACKENDS_CPU_BIT_MASKS_H_
