// The queries of a warp in paged decoding. Four lanes hold each row.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_PAGED_QUERIES_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_PAGED_QUERIES_CUH_

#include <cstdint>

#include "backends/cuda/native/paged_slices.cuh"

namespace treadle::cuda {

// Turns a row of bf16, which four lanes hold, into f16. It is first scaled by a
// power of two to fit, so only entries under 2^-31 of the largest are rounded.
// Returns the factor that undoes the scaling.
template <int kPacks>
TREADLE_DEVICE float RescaleToF16(uint4 (&packs)[kPacks]) {
  const auto for_words = [&](auto body) {
    for (uint4& pack : packs) {
      body(pack.x);
      body(pack.y);
      body(pack.z);
      body(pack.w);
    }
  };
  float most = 0;
  for_words([&](uint32_t word) {
    most = fmaxf(most, fmaxf(fabsf(WidenHalf(word, false, kBF16)),
                             fabsf(WidenHalf(word, true, kBF16))));
  });
  // The biased exponent of the factor that takes 2^14 to about `most`.
  const int exponent =
      max((__float_as_int(ReduceLanes<Max>(most, 4)) >> 23) - 14, 1);
  const float gain = __int_as_float((254 - exponent) << 23);
  for_words([&](uint32_t& word) {
    word = NarrowPair(WidenHalf(word, false, kBF16) * gain,
                      WidenHalf(word, true, kBF16) * gain, kF16);
  });
  return __int_as_float(exponent << 23);
}

// A lane has the same packs of a query as of a Key.
template <typename Key, int kSets>
struct WarpQueries {
  static TREADLE_DEVICE QueryHead OwnRow(const PagedDecodeParams& p,
                                         const BlockShare& share,
                                         const Work& work, int set) {
    const int first = (work.TeamOfWarp() * kSets + set) * kTileRows;
    return share.RowAt(p, first + threadIdx.x / 4, work.queries);
  }

  TREADLE_DEVICE WarpQueries(const PagedDecodeParams& p,
                             const BlockShare& share, const Work& work) {
    if (work.queries == 0) return;
    const auto width = static_cast<int>(p.cache.key_width);
    TREADLE_UNROLLED (set, kSets) {
      const QueryHead row = OwnRow(p, share, work, set);
      const auto* from = reinterpret_cast<const uint4*>(
          static_cast<const uint16_t*>(p.query.data) +
          p.query.Offset(0, work.sequence.queries.begin + row.query, row.head));
      TREADLE_UNROLLED (i, Key::kPacks) {
        const int pack = Key::PackOf(threadIdx.x % 4, i);
        if (row.exists && pack * kPack < width) packs[set][i] = from[pack];
      }
    }
  }

  uint4 packs[kSets][Key::kPacks] = {};
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_PAGED_QUERIES_CUH_
