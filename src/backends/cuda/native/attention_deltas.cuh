// A query's delta, which attention's backward needs before its main kernels.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_DELTAS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_DELTAS_CUH_

#include <cstdint>

#include "backends/cuda/native/attention_steps.h"
#include "backends/cuda/native/outside_sequences.cuh"

namespace treadle::cuda {

struct QueryPlace {
  int64_t batch, token, head;
};

// Parts of grad_out . out, and of the sum of |out|.
struct DeltaParts {
  TREADLE_DEVICE void Add(float out, float grad_out) {
    delta = fmaf(out, grad_out, delta);
    magnitude += fabsf(out);
  }
  TREADLE_DEVICE void Add(const Floats& out, const Floats& grad_out) {
    TREADLE_UNROLLED (j, kPack) Add(out[j], grad_out[j]);
  }

  // Each of `lanes` threads has the whole sums.
  TREADLE_DEVICE void Store(const AttentionBackwardProblem& p, float* deltas,
                            Span inside, QueryPlace at, int lane,
                            int lanes) const {
    const bool sees_no_key = SeesNoKey(magnitude, inside, at.token);
    if (sees_no_key) {
      ZeroHead(p.grad_query, p.grad_query.Offset(at.batch, at.token, at.head),
               p.key_width, lane, lanes);
    }
    if (lane == 0) {
      deltas[DeltaOffset(p, at.batch, at.head) + at.token] =
          sees_no_key ? 0 : delta;
    }
  }

  float delta = 0, magnitude = 0;
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_DELTAS_CUH_
