// The tokens before the first packed sequence and after the last.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_OUTSIDE_SEQUENCES_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_OUTSIDE_SEQUENCES_CUH_

#include <cstdint>

#include "backends/cuda/native/access.cuh"
#include "ops/heads.h"

namespace treadle::cuda {

// The tokens that lie in some sequence.
TREADLE_DEVICE Span PackedTokens(const Vector& starts, int64_t sequences,
                                 int64_t tokens) {
  return ClampedSpan(static_cast<const int32_t*>(starts.data),
                     sequences * starts.step, tokens);
}

template <typename Problem>
TREADLE_DEVICE Span QueriesInside(const Problem& p) {
  return p.packed() ? PackedTokens(p.query_starts, p.sequences, p.query_tokens)
                    : Span{0, p.query_tokens};
}

TREADLE_DEVICE bool Contains(Span span, int64_t token) {
  return token >= span.begin && token < span.end;
}

// From the sum of a query's |out|. Such a query's grad_out may be NaN, so its
// gradient is zeroed beforehand. If another query has an out of 0, the main
// kernel overwrites those zeros.
TREADLE_DEVICE bool SeesNoKey(float magnitude, Span inside, int64_t token) {
  return magnitude == 0 || !Contains(inside, token);
}

// `lanes` threads share the head that starts at `offset`.
TREADLE_DEVICE void ZeroHead(const Heads& heads, int64_t offset, int64_t width,
                             int lane, int lanes) {
  const int64_t size = heads.dtype == kF32 ? 4 : 2;
  char* const first = static_cast<char*>(heads.data) + offset * size;
  if (heads.step == 1 && width * size % 16 == 0 &&
      reinterpret_cast<uintptr_t>(first) % 16 == 0) {
#pragma unroll 1
    for (int64_t i = lane; i < width * size / 16; i += lanes)
      reinterpret_cast<uint4*>(first)[i] = {};
  } else {
#pragma unroll 1
    for (int64_t i = lane; i < width; i += lanes)
      StoreFloat(heads, offset + i * heads.step, 0);
  }
}

struct PackedResults {
  Vector starts;
  int64_t sequences, tokens, heads, width;
  Heads out, lse;  // The lse may be absent.
};

// Gives the tokens in no sequence an out of 0 and an lse of minus infinity.
// Without `starts` it launches nothing.
treadle_status FillOutside(const Context& context, Device device,
                           const PackedResults& results);

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_OUTSIDE_SEQUENCES_CUH_
