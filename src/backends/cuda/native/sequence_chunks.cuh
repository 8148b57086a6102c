// Cuts the sequences of linear attention into chunks, without reading their
// offsets on the host.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_SEQUENCE_CHUNKS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_SEQUENCE_CHUNKS_CUH_

#include <cstdint>

#include "backends/cuda/native/outside_sequences.cuh"
#include "ops/linear_attention.h"

namespace treadle::cuda {

// Each chunk has a slot, and a sequence has at least one. A packed sequence's
// first slot follows from its offset alone, which leaves some slots empty.
template <int kTokens>
struct SequenceChunks {
  TREADLE_HOST_DEVICE int64_t slots() const {
    if (!all.starts) return all.count * OfRow();
    return all.count == 0 ? 0 : all.length / kTokens + all.count;
  }

  TREADLE_DEVICE int64_t FirstSlot(const SequenceSpan& sequence) const {
    return all.starts ? sequence.begin / kTokens + sequence.index
                      : sequence.index * OfRow();
  }

  TREADLE_DEVICE SequenceSpan SequenceOf(int64_t slot) const {
    if (!all.starts) return all[slot / OfRow()];
    int64_t low = 0;
    for (int64_t high = all.count; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (FirstSlot(all[middle]) <= slot ? low : high) = middle;
    }
    return all[low];
  }

  static TREADLE_DEVICE SequenceSpan Chunk(const SequenceSpan& sequence,
                                           int64_t index) {
    return sequence.Part(index, kTokens);
  }

  TREADLE_DEVICE SequenceSpan ChunkAt(int64_t slot) const {
    const SequenceSpan sequence = SequenceOf(slot);
    return Chunk(sequence, slot - FirstSlot(sequence));
  }

  TREADLE_HOST_DEVICE int64_t OfRow() const {
    return all.length > 0 ? CeilDiv(all.length, kTokens) : 1;
  }

  const Sequences& all;
};

template <typename Problem>
treadle_status ClearOutsideSequences(const Context& context, const Problem& p) {
  const Sequences& all = p.sequences;
  for (const TokenOutput& x : TokenOutputsOf(p)) {
    TREADLE_RETURN_IF_ERROR(FillOutside(
        context, p.device,
        {all.starts, all.count, all.length, x.heads, x.width, x, {}}));
  }
  return TREADLE_OK;
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_SEQUENCE_CHUNKS_CUH_
