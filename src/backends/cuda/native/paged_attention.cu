// paged_attention: the plan, which depends on shapes alone, and the merging of
// the sequences that were cut.
#include <algorithm>
#include <cfloat>

#include "backends/cuda/native/paged_decode.cuh"
#include "backends/cuda/native/paged_prefill.h"

namespace treadle::cuda {
namespace {

using Params = PagedDecodeParams;

constexpr int kMergeThreads = 256;  // At most.
constexpr int kMergeRegisters = 64;
constexpr int kSlicesInFlight = 5;
constexpr int kStaticSharedBytes = 128;  // Of the first kernel.
// A block could read this much while it ends one sequence and begins the next.
constexpr int kSequenceCostInBytes = 32 << 10;
// Speculative decoding checks up to so many tokens of each sequence.
constexpr int64_t kMostDraftTokens = 8;

// Four columns of a row, over some slices.
struct PartialQuad {
  float4 sums = {};
  float total = 0, top = -FLT_MAX;

  TREADLE_DEVICE void Add(const PartialQuad& part) {
    const float factor = FastExp(part.top - top);
    sums = {
        fmaf(part.sums.x, factor, sums.x), fmaf(part.sums.y, factor, sums.y),
        fmaf(part.sums.z, factor, sums.z), fmaf(part.sums.w, factor, sums.w)};
    total = fmaf(part.total, factor, total);
  }

  // The same sums, relative to a score that is no lower.
  TREADLE_DEVICE PartialQuad RelativeTo(float score) const {
    PartialQuad raised{.top = score};
    raised.Add(*this);
    return raised;
  }

  // Merges with the lane whose number differs in this bit.
  TREADLE_DEVICE void Exchange(int bit) {
    const auto other = [&](float x) {
      return __shfl_xor_sync(kAllLanes, x, bit);
    };
    *this = RelativeTo(fmaxf(top, other(top)));
    for (float* x : {&sums.x, &sums.y, &sums.z, &sums.w, &total})
      *x += other(*x);
  }
};

// There is a block for each block of the first kernel. A sequence that lies in
// n slices has n - 1 cuts, whose blocks share its merging.
__global__ void __maxnreg__(kMergeRegisters)
    MergeCutsKernel(const __grid_constant__ Params p, Overlap overlap) {
  const BlockShare share(p);
  const auto slice_stride = static_cast<int>(p.PartialOffset(
      p.parts_of_group.divisor() * p.kv_heads.divisor(), false, 0));
  const auto begun_offset = static_cast<int>(p.PartialOffset(0, true, 0));
  const int quad_bits = __ffs(p.partial_width / 4) - 1;
  const float* partials = p.partials + p.PartialOffset(blockIdx.x, false, 0);
  const Cut* own_cut = p.cuts + share.slice;
  WaitAndLaunchNext(overlap, own_cut, partials, slice_stride, begun_offset,
                    quad_bits, p.out.data, p.out.head_stride, p.sinks.data,
                    p.cache.value_scale, p.cache.value_width,
                    share.kv_head * p.group + share.first_of_group);

  const Cut cut = *own_cut;
  if (cut.slices == 0) return;
  // 2^shift lanes divide the slices of one quad.
  const int shift = min(32 - __clz((cut.slices - 1) / kSlicesInFlight), 5);
  const int lanes = 1 << shift;
  const int lane = threadIdx.x & (lanes - 1);
  const int turn = share.slice - cut.first_slice;
  const int rows = cut.queries * static_cast<int>(p.heads_of_block.divisor());
  const unsigned threads = rows << (quad_bits + shift);
#pragma unroll 1
  for (unsigned thread = turn * blockDim.x + threadIdx.x;
       thread / kWarp * kWarp < threads;
       thread += (cut.slices - 1) * blockDim.x) {
    const int r = thread >> (shift + quad_bits);
    const int column = 4 * ((thread >> shift) - (r << quad_bits));
    const QueryHead row = share.RowAt(p, r, cut.queries);
    const ResultGain gain_of(p, row, ScaleOrOne(p.cache.value_scale));
    const int slices = row.exists ? cut.slices : 0;
    const int first =
        static_cast<int>(p.PartialOffset(0, false, r)) - turn * slice_stride;
    PartialQuad own;
#pragma unroll 1
    for (int from = lane; from < slices; from += kSlicesInFlight * lanes) {
      PartialQuad parts[kSlicesInFlight];
      TREADLE_UNROLLED (i, kSlicesInFlight) {
        const int k = min(from + i * lanes, slices - 1);
        const int at = first + (k == 0 ? begun_offset : k * slice_stride);
        const auto [total, top] =
            *reinterpret_cast<const float2*>(partials + (at + p.partial_width));
        parts[i] = {*reinterpret_cast<const float4*>(partials + (at + column)),
                    total, top};
      }
      float top = own.top;
      for (const PartialQuad& part : parts) top = fmaxf(top, part.top);
      own = own.RelativeTo(top);
      TREADLE_UNROLLED (i, kSlicesInFlight) {
        if (from + i * lanes < slices) own.Add(parts[i]);
      }
    }
#pragma unroll 1
    for (int bit = 1; bit < lanes; bit *= 2) own.Exchange(bit);
    if (!row.exists || lane != 0 || column >= p.cache.value_width) continue;
    const float gain = gain_of(own.total, own.top);
    const float sums[4] = {own.sums.x, own.sums.y, own.sums.z, own.sums.w};
    const int64_t at = p.out.Offset(0, cut.first_query + row.query, row.head) +
                       column * p.out.step;
    TREADLE_UNROLLED (j, 4)
      StoreFloat(p.out, at + j * p.out.step, sums[j] * gain);
  }
}

struct PagedPlan {
  explicit PagedPlan(const PagedAttentionProblem& problem) : params{problem} {
    Params& p = params;
    if (p.sequences == 0) return;
    p.group = p.heads / p.cache.kv_heads;
    // An average above kMostDraftTokens means prompts, beside sequences of one
    // query.
    const int64_t average = CeilDiv(p.query_tokens, p.sequences);
    const int64_t usual_queries =
        average <= kMostDraftTokens ? std::max<int64_t>(average, 1) : 1;
    kernel = ChoosePagedDecode(p, usual_queries * p.group);
    if (kernel.function == nullptr) return;
    p.team_rows = kernel.team_rows;
    const int block_rows = kTileWarps * p.team_rows;
    const int64_t parts = CeilDiv(
        p.group, std::min<int64_t>(p.team_rows, block_rows / usual_queries));
    const int64_t heads = CeilDiv(p.group, parts);
    p.parts_of_group = Divider(parts);
    p.heads_of_block = Divider(heads);
    p.kv_heads = Divider(p.cache.kv_heads);
    // No token's index reaches INT32_MAX.
    p.page_size = Divider(std::min<int64_t>(p.cache.page_size, INT32_MAX));
    p.most_queries = p.query_starts ? static_cast<int>(block_rows / heads) : 1;
    p.sequence_cost = kSequenceCostInBytes / kernel.token_bytes;

    // Blocks that start early fill the first multiprocessors that come free. So
    // each asks for enough shared memory that no further one fits.
    const DeviceInfo& info = InfoOf(p.device.index);
    const int resident =
        std::clamp(info.BlocksThatFit(kernel.shared_bytes + kStaticSharedBytes),
                   1, kernel.blocks_per_sm);
    shared_bytes =
        std::max(kernel.shared_bytes, info.shared_bytes / (resident + 1));

    // One wave of blocks, unless even full tables would leave some idle.
    const int64_t blocks_of_slice = parts * p.cache.kv_heads;
    const int64_t wave = int64_t{info.sm_count} * resident;
    const int64_t longest =
        std::min<int64_t>(p.capacity(), INT32_MAX) + p.sequence_cost;
    const int64_t useful =
        CeilDiv(std::min(p.sequences, wave) * longest, kShortestSlice);
    p.slices = static_cast<int>(
        std::clamp<int64_t>(wave / blocks_of_slice, 1, useful));
    blocks = p.slices * blocks_of_slice;
    if (p.slices == 1) return;
    p.partial_rows = static_cast<int>(p.most_queries * heads);
    p.partial_width = kernel.value_width;
    merge_threads = static_cast<unsigned>(std::min<int64_t>(
        RoundUp(usual_queries * heads * p.partial_width / 4, kWarp),
        kMergeThreads));
    workspace_size = sizeof(Cut) * p.slices +
                     sizeof(float) * p.PartialOffset(blocks, false, 0);
  }

  Params params;
  PagedDecodeKernel kernel;
  int64_t blocks = 0;
  unsigned merge_threads = 0;
  size_t shared_bytes = 0, workspace_size = 0;
};

struct PagedAttentionKernels : NativeProvider {
  static Answer Accepts(const Context& /*context*/,
                        const PagedAttentionProblem& p) {
    const PagedPlan plan(p);
    if (plan.blocks > 0) return Tuned(plan.workspace_size);
    return Slow(
        "the tensor cores take aligned heads up to 256 wide, a 16-bit query, "
        "and caches of its dtype or FP8");
  }

  static treadle_status Run(const Context& context,
                            const PagedAttentionProblem& problem) {
    PagedPlan plan(problem);
    Params& p = plan.params;
    // max_query may be wrong, so it cannot spare this launch.
    if (p.query_starts || plan.blocks == 0) {
      TREADLE_RETURN_IF_ERROR(
          LaunchPagedPrefill(context, p, p.most_queries + 1));
    }
    if (plan.blocks == 0) return TREADLE_OK;
    if (p.slices > 1) {
      p.cuts = static_cast<Cut*>(context.workspace);
      p.partials = reinterpret_cast<float*>(p.cuts + p.slices);
    }
    TREADLE_RETURN_IF_ERROR(
        Launch(plan.kernel.function,
               {plan.blocks, dim3(kWarp, kTileWarps), plan.shared_bytes},
               context, p.device, p));
    if (p.slices == 1) return TREADLE_OK;
    return Launch(MergeCutsKernel, {plan.blocks, dim3(plan.merge_threads)},
                  context, p.device, p);
  }
};
const Registration<PagedAttentionKernels, PagedAttentionOps> kPagedAttention;

}  // namespace
}  // namespace treadle::cuda
