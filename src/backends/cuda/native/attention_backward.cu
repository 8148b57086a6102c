// The provider of attention's gradient.
#include <algorithm>

#include "backends/cuda/native/attention_backward.cuh"
#include "backends/cuda/native/attention_backward_general.h"

namespace treadle::cuda {
namespace {

const char* WhySlow(const AttentionBackwardProblem& p) {
  if (p.heads / p.kv_heads * p.query_tokens > int64_t{1} << 32)
    return "its tensor-core kernels take up to 2^32 queries for a key head";
  return ReasonAgainstTiles(
      p, Profile(p.key_width)
             .AddHeads({&p.query, &p.key, &p.value, &p.grad_out, &p.grad_query,
                        &p.grad_key, &p.grad_value}));
}

struct Counters {
  int* first;
  int64_t count;
};

// Unlike a memset, it overlaps with its neighbours in the stream.
__global__ void ClearCountersKernel(Counters counters, Overlap overlap) {
  WaitAndLaunchNext(overlap);
  if (GlobalThread() < counters.count) counters.first[GlobalThread()] = 0;
}

// Among how many blocks the backward divides a key's query heads, where it has
// `tiles` tiles of keys over all key heads. A causal mask's longest tile is
// twice the average, so each multiprocessor needs a few to even them out. More
// parts than that would only cost traffic.
int PartsOfGroup(const AttentionProblem& p, int64_t tiles) {
  const int64_t group = p.heads / p.kv_heads;
  const int64_t enough = int64_t{3} * InfoOf(p.device.index).sm_count;
  int64_t parts = 1;
  while (parts < group && (group % parts != 0 || tiles * parts < enough))
    ++parts;
  return static_cast<int>(parts);
}

// The workspace holds the deltas, the counters, and then the sums.
class TiledPlan {
 public:
  explicit TiledPlan(const AttentionBackwardProblem& p)
      : kernel_(p.query.dtype == kBF16 ? Bf16BackwardKernel(p)
                                       : F16BackwardKernel(p)),
        params_{p, ScoreMap(p.scoring.scale, p.scoring.softcap)} {
    const int64_t sm_count = InfoOf(p.device.index).sm_count;
    const int64_t group = p.heads / p.kv_heads;
    const int64_t tiles =
        p.batch() * p.kv_heads * CeilDiv(p.key_tokens, kernel_.tile_keys);
    const int parts = PartsOfGroup(p, tiles);
    params_.parts = parts;
    params_.heads_of_part = static_cast<int>(group / parts);
    // In a smaller section a tile would start too soon after the one before it,
    // and wait. In a larger one, the queries and their sums would have left L2.
    const int64_t section =
        512 * sm_count / kernel_.tile_keys / std::min(params_.heads_of_part, 2);
    params_.order = TileOrder({p.key_starts, p.sequences, p.key_tokens},
                              kernel_.tile_keys, p.kv_heads * parts,
                              TileOrder::kFirstToLast, sm_count, section);
    params_.query_sums = {p.sequences, p.query_tokens, p.packed(), p.heads,
                          kernel_.key_width};
    if (parts == 1) return;
    params_.key_sums = {p.sequences, p.key_tokens, p.packed(), p.kv_heads,
                        kernel_.key_width};
    params_.value_sums = {p.sequences, p.key_tokens, p.packed(), p.kv_heads,
                          kernel_.value_width};
  }

  size_t workspace_size() const {
    return sizeof(float) *
           (WordsBeforeSums() + params_.query_sums.count() +
            params_.key_sums.count() + params_.value_sums.count());
  }

  treadle_status Run(const Context& context) {
    BackwardParams& p = params_;
    auto* const deltas = static_cast<float*>(context.workspace);
    p.deltas = deltas;
    p.next_block = reinterpret_cast<int*>(deltas + DeltaCount(p));
    p.counters = p.next_block + 1;
    float* unused = deltas + WordsBeforeSums();
    for (HeadSums* sums : {&p.query_sums, &p.key_sums, &p.value_sums})
      unused = sums->PlaceAt(unused);
    TREADLE_RETURN_IF_ERROR(Launch(
        ClearCountersKernel,
        {CeilDiv(1 + p.order.blocks(), kMostThreads), kMostThreads}, context,
        p.device, Counters{p.next_block, 1 + p.order.blocks()}));
    TREADLE_RETURN_IF_ERROR(PrepareGradients(context, p, deltas));
    return Launch(kernel_.function,
                  {p.order.blocks(), kBackwardThreads, kernel_.shared_bytes},
                  context, p.device, p);
  }

 private:
  int64_t WordsBeforeSums() const {
    return RoundUp(DeltaCount(params_) + 1 + params_.order.blocks(), kWarp);
  }

  BackwardKernel kernel_;
  BackwardParams params_;
};

struct AttentionGradient : NativeProvider {
  static Answer Accepts(const Context& /*context*/,
                        const AttentionBackwardProblem& p) {
    const char* reason = WhySlow(p);
    return reason != nullptr ? Slow(reason, sizeof(float) * DeltaCount(p))
                             : Tuned(TiledPlan(p).workspace_size());
  }

  static treadle_status Run(const Context& context,
                            const AttentionBackwardProblem& p) {
    if (WhySlow(p) == nullptr) return TiledPlan(p).Run(context);
    auto* deltas = static_cast<float*>(context.workspace);
    TREADLE_RETURN_IF_ERROR(PrepareGradients(context, p, deltas));
    return LaunchGeneralBackward(context, p, deltas);
  }
};
const Registration<AttentionGradient, AttentionBackwardOps> kAttentionBackward;

}  // namespace
}  // namespace treadle::cuda
