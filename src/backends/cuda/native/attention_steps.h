// The steps around attention's main kernels, which every provider shares.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_STEPS_H_
#define TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_STEPS_H_

#include <cstdint>

#include "backends/cuda/runtime.h"
#include "ops/attention.h"

namespace treadle::cuda {

// Gives the packed tokens that lie in no sequence an out of 0 and an lse of
// minus infinity. For a batch it launches nothing.
treadle_status FillOutsideSequences(const Context& context,
                                    const AttentionProblem& p);

// A query's delta is grad_out . out. They are dense f32 [batch, heads, tokens],
// where packed tensors have a batch of 1.
inline int64_t DeltaCount(const AttentionProblem& p) {
  return p.batch() * p.heads * p.query_tokens;
}
TREADLE_HOST_DEVICE inline int64_t DeltaOffset(const AttentionProblem& p,
                                               int64_t sequence, int64_t head) {
  return ((p.packed() ? 0 : sequence) * p.heads + head) * p.query_tokens;
}

// Computes the deltas and grad_sinks, and zeroes the gradients of the tokens
// that are in no sequence's `queries` or `keys`, and of the queries that see no
// key. It also writes any `float8`.
treadle_status PrepareGradients(const Context& context,
                                const AttentionBackwardProblem& p,
                                float* deltas);

// The steps for `float8`. They need heads of 64, 128 or 256 in 16 bits that
// fill whole tiles, and aligned operands with a row for each token.
//
// Writes zeros in the rows of the padding, and of the tokens in no sequence.
treadle_status FillFloat8OutsideSequences(const Context& context,
                                          const AttentionProblem& p);
// PrepareGradients' work on the queries.
treadle_status PrepareQueriesInTiles(const Context& context,
                                     const AttentionBackwardProblem& p,
                                     float* deltas);

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_STEPS_H_
