// Common to paged_attention's kernels for sequences with few queries.
//
// The keys of all those sequences lie end to end on a line, which the kernel
// divides into slices of equal length. The grid then depends on shapes alone,
// and is balanced for any lengths. A block serves a few query heads of one KV
// head over one slice. A second kernel merges the sequences that were cut.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_PAGED_DECODE_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_PAGED_DECODE_CUH_

#include <cstdint>

#include "backends/cuda/native/decode_tiles.cuh"
#include "backends/cuda/native/divider.cuh"
#include "backends/cuda/native/float8.cuh"
#include "ops/paged.h"

namespace treadle::cuda {

inline constexpr int kSliceThreads = kTileWarps * kWarp;
inline constexpr int kShortestSlice = kTileWarps * kTileTokens;
// In floats. Reading a sector that was written in part would wait for memory.
inline constexpr int kSector = 8;

// The sequence that goes on past the end of a slice.
struct alignas(16) Cut {
  int32_t slices;  // How many it lies in; 0 if there is no such sequence.
  int32_t first_slice;
  int32_t queries;
  int64_t first_query;
};

struct PagedDecodeParams : PagedAttentionProblem {
  // blockIdx.x is decomposed by the first two, and what is left is the slice.
  Divider parts_of_group, kv_heads, heads_of_block, page_size;
  int64_t group = 0;
  int most_queries = 0;  // Longer sequences are left to the prefill.
  int team_rows = 0;
  int sequence_cost = 0;  // Of beginning and ending one, in keys.
  int slices = 0;
  int partial_rows = 0, partial_width = 0;
  Cut* cuts = nullptr;  // One for each slice. Null if there is only one.
  float* partials = nullptr;

  // A row's sums, then their total weight and the score that the weights are
  // relative to. A block has at most two sequences that are cut: one that it
  // begins, and one that it continues.
  TREADLE_HOST_DEVICE int64_t PartialOffset(int64_t block, bool begins,
                                            int row) const {
    return ((2 * block + begins) * partial_rows + row) *
           (partial_width + kSector);
  }
};

// One head of one of a sequence's queries.
struct QueryHead {
  int query;
  int64_t head;
  bool exists;
};

// The slice and the heads of this block.
struct BlockShare {
  TREADLE_DEVICE explicit BlockShare(const PagedDecodeParams& p) {
    int64_t rest = blockIdx.x;
    first_of_group = p.parts_of_group.Split(rest) * p.heads_of_block.divisor();
    kv_head = p.kv_heads.Split(rest);
    slice = static_cast<int>(rest);
  }

  TREADLE_DEVICE QueryHead RowAt(const PagedDecodeParams& p, int row,
                                 int queries) const {
    int64_t query = row;
    __builtin_assume((query | p.heads_of_block.divisor()) >> 31 == 0);
    const int64_t of_group = first_of_group + p.heads_of_block.Split(query);
    return {static_cast<int>(query), kv_head * p.group + of_group,
            query < queries && of_group < p.group};
  }

  int64_t first_of_group, kv_head;
  int slice;
};

// Gives the factor from a head's sums over all its keys to its result.
class ResultGain {
 public:
  TREADLE_DEVICE ResultGain(const PagedDecodeParams& p, const QueryHead& row,
                            float value_scale)
      : scale_(value_scale),
        sink_(p.sinks && row.exists
                  ? LoadFloat(p.sinks, row.head * p.sinks.step)
                  : MinusInfinity()) {}

  TREADLE_DEVICE float operator()(float total, float top) const {
    const float most = fmaxf(top, sink_);
    const float factor = FastExp(top - most);
    total = fmaf(total, factor, FastExp(sink_ - most));
    return total == 0 ? 0 : __fdividef(scale_ * factor, total);
  }

 private:
  float scale_, sink_;
};

struct PagedDecodeKernel {
  Kernel<PagedDecodeParams> function = nullptr;
  int value_width = 0;  // The widest that it serves.
  int token_bytes = 0;  // Of the widest key and value.
  int team_rows = 0;
  int blocks_per_sm = 0;
  int shared_bytes = 0;
};

// Its function is null unless the query has 16 bits, both caches have its dtype
// or both are FP8, and their heads are aligned and at most 256 wide. `rows`
// is how many rows are expected to share a key.
PagedDecodeKernel ChoosePagedDecode(const PagedAttentionProblem& p,
                                    int64_t rows);

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_PAGED_DECODE_CUH_
