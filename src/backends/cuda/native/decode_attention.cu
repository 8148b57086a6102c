// decode_attention: the plan, and the merging of splits. The number of splits
// depends on the capacity alone, so one graph serves every length.
#include <algorithm>
#include <cfloat>
#include <numbers>

#include "backends/cuda/native/decode_attention.cuh"
#include "ops/decode.h"

namespace treadle::cuda {
namespace {

using Params = AttentionParams;

constexpr int kMergeWarps = 8;
constexpr int kSplitsOfWarp = 8;

// A block merges some columns of one head. Its y axis divides the splits.
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    MergeSplitsKernel(const __grid_constant__ Params p, Overlap overlap) {
  __shared__ float3 of_thread[kMergeWarps * kWarp];
  const int splits = static_cast<int>(p.splits.divisor());
  const auto heads = static_cast<unsigned>(p.heads);
  const auto chunks = p.merge_chunks;
  const unsigned head = blockIdx.x / chunks;
  const int64_t column =
      int64_t{blockIdx.x % chunks} * blockDim.x + threadIdx.x;
  const int64_t stride = p.width + 2;
  const float* first =
      p.partials + (int64_t{head} * splits + threadIdx.y) * stride;
  const int64_t out_at =
      p.out.Offset(head / heads, head % heads) + column * p.out.step;
  WaitAndLaunchNext(overlap);

  // x is a weighted sum of values, y the sum of the weights, and z the maximum
  // score.
  const auto merge = []<int kCount>(const float3(&parts)[kCount]) {
    float3 whole = {0, 0, -FLT_MAX};
    for (const float3& part : parts) whole.z = fmaxf(whole.z, part.z);
    for (const float3& part : parts) {
      const float factor =
          exp2f((part.z - whole.z) * std::numbers::log2e_v<float>);
      whole = {fmaf(part.x, factor, whole.x), fmaf(part.y, factor, whole.y),
               whole.z};
    }
    return whole;
  };
  float3 own[kSplitsOfWarp];
  TREADLE_UNROLLED (i, kSplitsOfWarp) {
    const float* partial = first + i * blockDim.y * stride;
    own[i] = {0, 0, -FLT_MAX};
    if (static_cast<int>(threadIdx.y + i * blockDim.y) < splits &&
        column < p.width)
      own[i] = {partial[column], partial[p.width], partial[p.width + 1]};
  }
  float3 whole = merge(own);
  if (blockDim.y > 1) {
    of_thread[threadIdx.y * blockDim.x + threadIdx.x] = whole;
    __syncthreads();
    if (threadIdx.y != 0) return;
    float3 all[kMergeWarps];
    TREADLE_UNROLLED (y, kMergeWarps)
      all[y] = y < blockDim.y ? of_thread[y * blockDim.x + threadIdx.x]
                              : float3{0, 0, -FLT_MAX};
    whole = merge(all);
  }
  if (column < p.width) StoreFloat(p.out, out_at, whole.x / whole.y);
}

// Few long splits cost less to merge, but there must be enough to fill the
// chip.
int64_t SplitCount(const Context& context, int64_t capacity,
                   int64_t unsplit_blocks, int blocks_per_sm, int sm_count) {
  // Without a merge between them, the next product can stage its weight
  // meanwhile.
  const int64_t most_unsplit = 2 * unsplit_blocks >= sm_count      ? 512
                               : context.weights_are_constant != 0 ? 256
                                                                   : 128;
  if (capacity <= most_unsplit) return 1;
  const auto filling = [&](int per_sm) {
    return sm_count * per_sm / std::max<int64_t>(unsplit_blocks, 1);
  };
  const int64_t wanted =
      std::clamp(capacity / 512, filling(blocks_per_sm > 2 ? 2 : 1),
                 filling(blocks_per_sm));
  return std::clamp<int64_t>(std::min(wanted, CeilDiv(capacity, 64)), 1,
                             kMergeWarps * kSplitsOfWarp);
}

AttentionOperand OperandOf(const treadle_tensor* tensor) {
  const auto stride = [&](int axis) {
    return tensor->shape[axis] > 1 ? tensor->strides[axis] : 0;
  };
  return {VectorOf(tensor), stride(0), tensor->rank == 4 ? stride(2) : 0,
          stride(1)};
}

struct Plan {
  Plan(const Context& context, const DecodeAttentionArgs& a) {
    const int64_t batch = a.query->shape[0];
    const int64_t kv_heads = a.key->shape[1];
    Params& p = params;
    p = {OperandOf(a.query),
         OperandOf(a.key),
         OperandOf(a.value),
         OperandOf(a.key_cache),
         OperandOf(a.value_cache),
         OperandOf(a.out),
         VectorOf(a.lengths),
         a.query->shape[1],
         a.query->shape[1] / kv_heads,
         a.query->shape[2],
         a.key_cache->shape[2],
         AttentionScale(a),
         {},
         {},
         {},
         Divider(kv_heads),
         nullptr};
    const Profile profile = Profile(p.width).AddHeads(
        {&p.query, &p.key, &p.value, &p.key_cache, &p.value_cache});
    kernel = TiledAttention(profile, p.width);
    if (kernel.function == nullptr) kernel = GeneralAttention(profile, p.width);
    p.parts_of_group = Divider(CeilDiv(p.group, kernel.heads));
    p.chunks = Divider(CeilDiv(p.width, kWidestHead));
    const int64_t unsplit =
        batch * kv_heads * p.parts_of_group.divisor() * p.chunks.divisor();
    const int sm_count = InfoOf(a.query->device_index).sm_count;
    const int64_t splits = SplitCount(context, p.capacity, unsplit,
                                      kernel.blocks_per_sm, sm_count);
    p.splits = Divider(splits);
    // More blocks than that keep memory busy, and prefetching only slows them.
    p.prefetches = unsplit * splits <= sm_count;
    if (splits == 1 && kernel.for_one_split != nullptr)
      kernel.function = kernel.for_one_split;
    const int64_t depth = CeilDiv(splits, kSplitsOfWarp);
    const int64_t columns =
        std::min(kMergeWarps / depth * kWarp,
                 RoundUp(std::max<int64_t>(p.width, 1), kWarp));
    p.merge_chunks = static_cast<unsigned>(CeilDiv(p.width, columns));
    merge_grid = {
        batch * p.heads * p.merge_chunks,
        dim3(static_cast<unsigned>(columns), static_cast<unsigned>(depth))};
    grid = {unsplit * splits,
            dim3(kernel.lanes, kAttentionThreads / kernel.lanes)};
    if (splits > 1 || p.width > kWidestHead)
      workspace_size = sizeof(float) * batch * p.heads * splits * (p.width + 2);
  }

  Params params;
  AttentionKernel kernel;
  Grid grid, merge_grid;
  size_t workspace_size = 0;
};

struct DecodeAttention : NativeProvider {
  static Answer Accepts(const Context& context, const DecodeAttentionArgs& a) {
    return Tuned(Plan(context, a).workspace_size);
  }

  static treadle_status Run(const Context& context,
                            const DecodeAttentionArgs& a) {
    Plan plan(context, a);
    const Device device = DeviceOf(*a.query);
    if (plan.workspace_size > 0)
      plan.params.partials = static_cast<float*>(context.workspace);
    TREADLE_RETURN_IF_ERROR(
        Launch(plan.kernel.function, plan.grid, context, device, plan.params));
    if (plan.workspace_size == 0) return TREADLE_OK;
    return Launch(MergeSplitsKernel, plan.merge_grid, context, device,
                  plan.params);
  }
};
const Registration<DecodeAttention, DecodeAttentionOps> kDecodeAttention;

}  // namespace
}  // namespace treadle::cuda
