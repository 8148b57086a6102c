// What the CPU's providers of linear attention share.
#ifndef TREADLE_BACKENDS_CPU_SEQUENCES_H_
#define TREADLE_BACKENDS_CPU_SEQUENCES_H_

#include <cstdint>

#include "backends/cpu/scalar.h"
#include "ops/linear_attention.h"

namespace treadle::cpu {

template <typename Problem>
void ClearOutsideSequences(const Problem& p) {
  for (const int side : {0, 1}) {
    const Span outside = p.sequences.Outside(side);
    for (int64_t token = outside.begin; token < outside.end; ++token) {
      for (const TokenOutput& x : TokenOutputsOf(p)) {
        for (int64_t i = 0; i < x.heads * x.width; ++i)
          Set(x.Row(0, token, i / x.width), i % x.width, 0);
      }
    }
  }
}

// The channels of a convolution's input or of its gradient, at a token that may
// be one of the taps - 1 before the sequence. Those are absent with no state.
inline Vector RowOrState(const Heads& x, const Heads& state, int taps,
                         const SequenceSpan& sequence, int64_t token) {
  if (token >= sequence.begin) return x.Row(sequence.batch, token, 0);
  if (!state) return {};
  return state.Row(sequence.index, token - sequence.begin + taps - 1, 0);
}

// The row of the new state that holds a token's input; absent if none does.
inline Vector RowOfNewState(const Heads& state, int taps,
                            const SequenceSpan& sequence, int64_t token) {
  const int64_t row = token - sequence.end + taps - 1;
  return state && row >= 0 ? state.Row(sequence.index, row, 0) : Vector{};
}

}  // namespace treadle::cpu

#endif  // TREADLE_BACKENDS_CPU_SEQUENCES_H_
