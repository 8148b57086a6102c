// decode_attention: the plan, and the merging of shares. The number of shares
// depends on the capacity alone, so one graph serves every length.
#include <algorithm>
#include <cfloat>

#include "backends/cuda/native/attention.cuh"

namespace treadle::cuda {
namespace {

using Params = AttentionParams;

constexpr int kThreads = kAttentionThreads;
constexpr int kMostShares = kThreads;

// A block to a head.
__global__ void __launch_bounds__(kThreads)
    MergeSharesKernel(const __grid_constant__ Params p) {
  __shared__ float factors[kMostShares];
  const int shares = static_cast<int>(p.shares.divisor());
  const int64_t stride = p.width + 2;
  const float* partials = p.partials + int64_t{blockIdx.x} * shares * stride;
  const int64_t out_at =
      p.out.Offset(blockIdx.x / static_cast<unsigned>(p.heads), 0,
                   blockIdx.x % static_cast<unsigned>(p.heads));
  WaitForEarlierKernels();
  const bool has_share = static_cast<int>(threadIdx.x) < shares;
  const float total =
      has_share ? partials[threadIdx.x * stride + p.width] : 0.0F;
  const float top =
      has_share ? partials[threadIdx.x * stride + p.width + 1] : -FLT_MAX;
  // These loads overlap the reductions.
  constexpr int kEarly = 16;
  float early[kEarly];
  TREADLE_UNROLLED (share, kEarly)
    early[share] = share < shares && threadIdx.x < p.width
                       ? partials[share * stride + threadIdx.x]
                       : 0.0F;
  const float factor = expf(top - ReduceTeam<Max>(top, 0));
  factors[threadIdx.x] = factor;
  const float whole = ReduceTeam<Sum>(total * factor, 1);
  for (int64_t column = threadIdx.x; column < p.width; column += kThreads) {
    float sum = 0;
    if (column < kThreads) {
      TREADLE_UNROLLED (share, kEarly)
        sum = fmaf(early[share], factors[share], sum);
    }
#pragma unroll 16
    for (int share = column < kThreads ? kEarly : 0; share < shares; ++share)
      sum = fmaf(partials[share * stride + column], factors[share], sum);
    StoreFloat(p.out, out_at + column * p.out.step, sum / whole);
  }
}

Heads HeadsOf(const treadle_tensor* tensor) {
  const auto stride = [&](int axis) {
    return tensor->shape[axis] > 1 ? tensor->strides[axis] : 0;
  };
  return {VectorOf(tensor), stride(0), tensor->rank == 4 ? stride(2) : 0,
          stride(1)};
}

struct Plan {
  explicit Plan(const DecodeAttentionArgs& a) {
    const int64_t batch = a.query->shape[0];
    const int64_t kv_heads = a.key->shape[1];
    Params& p = params;
    p = {HeadsOf(a.query),
         HeadsOf(a.key),
         HeadsOf(a.value),
         HeadsOf(a.key_cache),
         HeadsOf(a.value_cache),
         HeadsOf(a.out),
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
    Profile profile(p.width);
    for (const Heads* heads :
         {&p.query, &p.key, &p.value, &p.key_cache, &p.value_cache})
      profile.Add(*heads, {heads->batch_stride, heads->token_stride,
                           heads->head_stride});
    kernel = TiledAttention(profile, p.width);
    if (kernel.function == nullptr) kernel = GeneralAttention(profile, p.width);
    p.parts_of_group = Divider(CeilDiv(p.group, kernel.heads));
    p.chunks = Divider(CeilDiv(p.width, kWidestHead));
    const int64_t unshared =
        batch * kv_heads * p.parts_of_group.divisor() * p.chunks.divisor();
    const int64_t wanted = InfoOf(a.query->device_index).sm_count *
                           Knob("K_ATT_BLOCKS", kernel.blocks_per_sm) /
                           std::max<int64_t>(unshared, 1);
    int64_t shares = std::clamp<int64_t>(
        std::min(wanted, CeilDiv(p.capacity, Knob("K_ATT_TOKENS", 64))), 1,
        kMostShares);
    if (p.capacity <= Knob("K_ATT_ONE", 128)) shares = 1;
    p.shares = Divider(shares);
    grid = {unshared * shares, dim3(kernel.lanes, kThreads / kernel.lanes)};
    if (shares > 1 || p.width > kWidestHead)
      workspace_size = sizeof(float) * batch * p.heads * shares * (p.width + 2);
  }

  Params params;
  AttentionKernel kernel;
  Grid grid;
  size_t workspace_size = 0;
};

struct DecodeAttention : NativeProvider {
  static Answer Accepts(const Context& /*context*/,
                        const DecodeAttentionArgs& a) {
    return Tuned(Plan(a).workspace_size);
  }

  static treadle_status Run(const Context& context,
                            const DecodeAttentionArgs& a) {
    Plan plan(a);
    const Device device = DeviceOf(*a.query);
    if (plan.workspace_size > 0)
      plan.params.partials = static_cast<float*>(context.workspace);
    TREADLE_RETURN_IF_ERROR(
        Launch(plan.kernel.function, plan.grid, context, device, plan.params));
    if (plan.workspace_size == 0) return TREADLE_OK;
    return Launch(MergeSharesKernel,
                  {a.query->shape[0] * plan.params.heads, dim3(kThreads)},
                  context, device, plan.params);
  }
};
const Registration<DecodeAttention, DecodeAttentionOps> kDecodeAttention;

}  // namespace
}  // namespace treadle::cuda
