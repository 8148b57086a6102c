#include "backends/cuda/native/experts.h"

#include <algorithm>

namespace treadle::cuda {
namespace {

// Every block of the sort reads all chunks' counts, so there must be few.
constexpr int kMostChunks = 128, kLeastChunkSlots = 1024;

const Registration<ExpertsProvider<ExpertSteps, NativeProvider>, ExpertsOps>
    kExperts;

}  // namespace

bool StreamsExperts(const Context& context, const ExpertsProblem& p) {
  // Its warps split the inner axis, which other kernels walk in order.
  return !IsBatchInvariant(context) && SizeOf(p.dtype) == 2 &&
         p.choices.slots() <= 4 * p.choices.experts &&
         HasAlignedRows(p.x, p.width) && HasAlignedRows(p.gate_up) &&
         HasAlignedRows(p.down);
}

ExpertSteps::ExpertSteps(const Context& context, const ExpertsBlock& p,
                         ExpertsMemory& memory, int tile_rows)
    : context_(context),
      device_(p.device),
      dtype_(p.dtype),
      sorted_(memory.TakeLists(tile_rows)),
      chunk_slots_(static_cast<int>(std::max<int64_t>(
          CeilDiv(p.choices.slots(), kMostChunks), kLeastChunkSlots))),
      chunks_(static_cast<int>(
          std::max<int64_t>(CeilDiv(p.choices.slots(), chunk_slots_), 1))),
      chunk_counts_(memory.Take<int>(int64_t{chunks_} * p.choices.experts)) {}

}  // namespace treadle::cuda
