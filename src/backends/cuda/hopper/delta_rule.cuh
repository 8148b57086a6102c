// The gated delta rule's kernels on Hopper. They follow `native`'s first
// kernel, and keep its formulas and its workspace.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_DELTA_RULE_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_DELTA_RULE_CUH_

#include <cstdint>

#include "backends/cuda/hopper/copy.cuh"
#include "backends/cuda/native/delta_rule_chunks.cuh"

namespace treadle::cuda::hopper {

// The ScannedChunks are mapped as one matrix, with a head's width.
inline constexpr int kScannedRowBytes = 2 * kHeadWidth;
inline constexpr int kScannedRows = sizeof(ScannedChunk) / kScannedRowBytes;

// The first row of the member that has this offset.
TREADLE_DEVICE int ScannedRow(int entry, int offset) {
  return entry * kScannedRows + offset / kScannedRowBytes;
}

inline HeadShape ShapeOf(const DeltaRuleInputs& p, int64_t heads) {
  const Sequences& all = p.sequences;
  return {all.starts ? 1 : all.count, all.length, heads, kHeadWidth};
}

TREADLE_DEVICE HeadPlace PlaceOf(const SequenceSpan& tokens, const HeadMap& map,
                                 int head) {
  return map.Place(static_cast<int>(tokens.batch), head,
                   static_cast<int>(tokens.end));
}

inline const Heads& OutOf(const DeltaRuleProblem& p) { return p.out; }
inline const Heads& OutOf(const DeltaRuleBackwardProblem& p) {
  return p.grad_out;
}

template <typename Problem>
struct MappedChunks : Chunked<Problem> {
  // A box has a chunk's rows, and `columns` of the values and of `out`.
  treadle_status Map(int columns) {
    const Problem& p = *this;
    const DeviceGuard guard(p.device.index);  // Tensor maps need a context.
    TREADLE_RETURN_IF_ERROR(guard.status());
    const HeadShape keys = ShapeOf(p, p.key_heads),
                    values = ShapeOf(p, p.heads);
    TREADLE_RETURN_IF_ERROR(
        MapHeads(p.query, keys, kChunk, kHeadWidth, &query_map));
    TREADLE_RETURN_IF_ERROR(
        MapHeads(p.key, keys, kChunk, kHeadWidth, &key_map));
    TREADLE_RETURN_IF_ERROR(
        MapHeads(p.value, values, kChunk, columns, &value_map));
    TREADLE_RETURN_IF_ERROR(
        MapHeads(OutOf(p), values, kChunk, columns, &out_map));
    if (!Problem::kIsBackward) return TREADLE_OK;
    const auto map_scanned = [&](int box_rows, CUtensorMap* to) {
      const MapAxis axes[] = {
          {kHeadWidth, 2, kPanelColumns},
          {static_cast<cuuint64_t>(ChunkMemory::Entries(p) * kScannedRows),
           kScannedRowBytes, box_rows}};
      return EncodeMap(this->memory.scanned, axes, to);
    };
    TREADLE_RETURN_IF_ERROR(map_scanned(kWarpRows, &scanned_by_warp));
    return map_scanned(kChunk, &scanned_by_chunk);
  }

  // In the backward `out_map` is of the output's gradient.
  HeadMap query_map, key_map, value_map, out_map;
  CUtensorMap scanned_by_warp, scanned_by_chunk;
};

// A number for each token of a chunk. A thread has those of its columns.
class TokenGains {
 public:
  TREADLE_DEVICE explicit TokenGains(const float (&gains)[kChunk]) {
    TREADLE_UNROLLED (i, kChunk / 8)
      pairs_[i] = reinterpret_cast<const float2*>(gains)[4 * i + Lane() % 4];
  }

  // For an entry of Sums<kChunk>.
  TREADLE_DEVICE float operator[](int i) const {
    return i % 2 == 0 ? pairs_[i / 4].x : pairs_[i / 4].y;
  }

 private:
  float2 pairs_[kChunk / 8];
};

// What was entry i of a thread's sums.
template <int kColumns>
TREADLE_DEVICE float At(const Fragments<kColumns>& x, int i) {
  return WidenHalf(x.words[i / 2], i % 2 == 1, kBF16);
}

treadle_status ScanByWarpgroups(const Context& context,
                                const Chunked<DeltaRuleProblem>& p);
treadle_status ScanByWarpgroups(const Context& context,
                                const Chunked<DeltaRuleBackwardProblem>& p);
treadle_status DifferentiateByWarpgroups(
    const Context& context, const Chunked<DeltaRuleBackwardProblem>& p);

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_DELTA_RULE_CUH_
