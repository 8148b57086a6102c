// Common to decode_attention's kernels. A block serves a few query heads of one
// KV head over one split of the cached tokens; a second kernel merges the
// splits.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_DECODE_ATTENTION_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_DECODE_ATTENTION_CUH_

#include <cstdint>

#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda {

inline constexpr int kAttentionThreads = 128;

// A cache, or one token's heads.
struct AttentionOperand : Vector {
  int64_t batch_stride, token_stride, head_stride;

  // Where a head's first token starts, in elements.
  TREADLE_DEVICE int64_t Offset(int64_t batch, int64_t head) const {
    return batch * batch_stride + head * head_stride;
  }
};

struct AttentionParams {
  AttentionOperand query, key, value, key_cache, value_cache, out;
  Vector lengths;
  int64_t heads, group, width, capacity;
  float scale;
  // blockIdx.x is decomposed by these, the fastest-varying first.
  Divider parts_of_group, chunks, splits, kv_heads;
  // For each head and split: its unnormalised sums, their total weight, and the
  // score that the weights are relative to. Null if one block does it all.
  float* partials;
  unsigned merge_chunks = 0;  // Blocks per head in the merging kernel.
  bool prefetches = false;    // Each warp of the tiled kernel, its next tile.
};

// Stores one column of a block's result.
TREADLE_DEVICE void StoreSplit(const AttentionParams& p, int64_t batch,
                               int64_t head, int64_t split, int64_t column,
                               float sum, float total, float top) {
  if (p.partials == nullptr) {
    return StoreFloat(p.out, p.out.Offset(batch, head) + column * p.out.step,
                      __fdividef(sum, total));
  }
  float* partial =
      p.partials +
      ((batch * p.heads + head) * p.splits.divisor() + split) * (p.width + 2);
  partial[column] = sum;
  if (column == 0) {
    partial[p.width] = total;
    partial[p.width + 1] = top;
  }
}

struct AttentionKernel {
  Kernel<AttentionParams> function = nullptr;
  int heads = 0;  // Query heads per block.
  int lanes = kWarp;
  int blocks_per_sm = 0;
  Kernel<AttentionParams> for_one_split = nullptr;  // Optional.
};

// Its function is null unless the heads are packed, of 16 bits and 64, 128 or
// 256 wide.
AttentionKernel TiledAttention(const Profile& profile, int64_t width);
AttentionKernel GeneralAttention(Profile profile, int64_t width);

// Wider heads take several blocks of the general kernel.
inline constexpr int kWidestHead = kWarp * kPack;

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_DECODE_ATTENTION_CUH_
