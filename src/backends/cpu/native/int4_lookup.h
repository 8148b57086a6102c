// Decodes int4 codes by looking up their values as bf16, which holds them
// exactly.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_INT4_LOOKUP_H_
#define TREADLE_BACKENDS_CPU_NATIVE_INT4_LOOKUP_H_

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "backends/cpu/native/product_few_rows.h"
#include "ops/quantized_weight.h"

namespace treadle::cpu::TREADLE_ISA {

// For each zero point, what the 16 nibbles stand for. AVX-512 looks up whole
// values, and the others the low bytes and then the high ones. Each part is
// there twice, for both halves of a vector.
inline constexpr int64_t kInt4TableBytes = 64;
alignas(64) inline constexpr auto kInt4Tables = [] {
  std::array<uint8_t, 256 * kInt4TableBytes> tables{};
  for (int zero_point = INT8_MIN; zero_point <= INT8_MAX; ++zero_point) {
    uint8_t* const table = &tables[(zero_point - INT8_MIN) * kInt4TableBytes];
    for (int i = 0; i < 32; ++i) {
      const auto value = static_cast<float>(i % 16 - kInt4Offset - zero_point);
      const auto bits = std::bit_cast<uint32_t>(value);
      table[kIsa == Isa::kAvx512 ? 2 * i : i] = bits >> 16;
      table[kIsa == Isa::kAvx512 ? 2 * i + 1 : 32 + i] = bits >> 24;
    }
  }
  return tables;
}();

TREADLE_BEGIN_KERNELS

// AVX-512 looks up f32 values as cheaply, so it gains only for pairs.
template <bool kPairs>
inline constexpr bool kLooksUpInt4 =
    kIsa == Isa::kAvx512 ? kPairs : kIsa != Isa::kBaseline;

// Decodes two packs at a time, without their scale. It leaves the weights in
// the order that takes the fewest shuffles, and Reorder gives x the same one.
template <bool kAsymmetric, bool kPairs>
class Int4Lookup {
 public:
  static constexpr bool kHasZeroPoints = kAsymmetric;
  static constexpr bool kScales = false;
  static constexpr float kFactor = 1;
  // It takes zero points times this, as offsets into kInt4Tables.
  static constexpr int32_t kZeroPointFactor = kInt4TableBytes;
  static constexpr int kPacks = 2;
  static constexpr int64_t kBytes = kPack;

  // The rows of x must be arranged as kBFloat16.
  [[gnu::noinline]] static void Reorder(const FewRows& x) {
    using Element = std::conditional_t<kPairs, uint16_t, float>;
    constexpr int64_t kSize = FewRows::Size(kPairs);
    static constexpr auto kSources = Sources();
    const int64_t next = x.height * kSize;
    const float* const end = x.At(x.passes, 0);
    for (float* step = x.data; step < end; step += kPacks * next) {
      for (float* pack = step; pack < step + next; pack += kSize) {
        Element before[kPacks * kPack];
        std::memcpy(before, pack, kSize * sizeof(float));
        std::memcpy(before + kPack, pack + next, kSize * sizeof(float));
#pragma GCC unroll 64
        for (int i = 0; i < kPacks * kPack; ++i) {
          auto* const to = reinterpret_cast<char*>(pack + i / kPack * next);
          Write(to + i % kPack * sizeof(Element), before[kSources[i]]);
        }
      }
    }
  }

  Int4Lookup() = default;
  Int4Lookup(const float* /*scale*/, const int32_t* zero_point) {
    const uint8_t* const table = &kInt4Tables[-INT8_MIN * kInt4TableBytes] +
                                 (kHasZeroPoints ? *zero_point : 0);
    table_ = Read<Vec>(table);
    if (kIsa == Isa::kAvx512) {
      table_ = InRegister(table_);
    } else {
      high_table_ = Read<Vec>(table + 32);
    }
  }

  // A function that gives each Pack, or with kPairs its vector of bf16 values.
  auto Step(const char* codes) const {
    return [values = LookUp(codes)](int pack) {
      if constexpr (kPairs) {
        return values[pack];
      } else {
        return SplitBFloat16(As<Bits>(values[pack]));
      }
    };
  }

 private:
  // Which of the step's codes becomes this element of LookUp's result.
  static constexpr int CodeAt(int pack, int element) {
    const int half = element / kLanes, place = element % kLanes;
    if (kIsa == Isa::kAvx512) return 4 * place + 2 * half + pack;
    if (kIsa == Isa::kAvx2) return pack * kPack + 2 * place + half;
    return 2 * element + pack;
  }

  static constexpr std::array<int, kPacks * kPack> Sources() {
    // Where an element lies, once its pack has been split into evens and odds.
    const auto lane = [](int i) {
      return kPairs ? i : i / kPack * kPack + i % 2 * kLanes + i % kPack / 2;
    };
    std::array<int, kPacks * kPack> sources{};
    for (int i = 0; i < kPacks * kPack; ++i)
      sources[lane(i)] = lane(CodeAt(i / kPack, i % kPack));
    return sources;
  }

  // Each half of a vector gets all the codes, and shifts down its own.
  std::array<Vec, kPacks> LookUp([[maybe_unused]] const char* codes) const {
#if defined(TREADLE_ISA_AVX512)
    // The table is there twice, so an index's fifth bit does not matter.
    const Raw twice = _mm512_broadcast_i64x4(Read<__m256i>(codes));
    const Raw first = _mm512_srlv_epi64(twice, Raw{0, 0, 0, 0, 8, 8, 8, 8});
    const Raw second = _mm512_srli_epi16(first, 4);
    return {As<Vec>(_mm512_permutexvar_epi16(first, As<Raw>(table_))),
            As<Vec>(_mm512_permutexvar_epi16(second, As<Raw>(table_)))};
#elif defined(TREADLE_ISA_AVX2)
    const Raw twice = _mm256_broadcastsi128_si256(Read<__m128i>(codes));
    const Raw nibbles = _mm256_srlv_epi64(twice, Raw{0, 0, 4, 4}) &
                        Read<Raw>(&kBitMasks.low_nibbles);
    const Raw low = _mm256_shuffle_epi8(As<Raw>(table_), nibbles);
    const Raw high = _mm256_shuffle_epi8(As<Raw>(high_table_), nibbles);
    return {As<Vec>(_mm256_unpacklo_epi8(low, high)),
            As<Vec>(_mm256_unpackhi_epi8(low, high))};
#elif defined(TREADLE_ISA_NEON)
    const uint64x2_t twice = vdupq_n_u64(Read<uint64_t>(codes));
    const uint8x16_t nibbles =
        As<uint8x16_t>(vshlq_u64(twice, int64x2_t{0, -4})) & 15;
    const uint8x16_t low = vqtbl1q_u8(As<uint8x16_t>(table_), nibbles);
    const uint8x16_t high = vqtbl1q_u8(As<uint8x16_t>(high_table_), nibbles);
    return {As<Vec>(vzip1q_u8(low, high)), As<Vec>(vzip2q_u8(low, high))};
#else
    return {};
#endif
  }

  Vec table_, high_table_;
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_INT4_LOOKUP_H_
