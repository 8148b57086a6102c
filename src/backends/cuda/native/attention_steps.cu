#include "backends/cuda/native/attention_deltas.cuh"
#include "backends/cuda/native/attention_steps.h"
#include "backends/cuda/native/outside_sequences.cuh"
#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda {
namespace {

constexpr int kLanes = 8;    // On one token's head.
constexpr int kTokens = 32;  // Of a block.

struct PrepareParams : AttentionBackwardProblem {
  float* deltas;
  // The first blocks each serve one head of some queries. The rest each serve
  // all heads of some keys.
  int64_t query_blocks;
  Divider head_count, query_tiles, key_tiles;
};

TREADLE_DEVICE void ZeroUnusedKeys(const PrepareParams& p, int64_t batch) {
  const int64_t token = p.key_tiles.Split(batch) * kTokens + threadIdx.y;
  const Span inside =
      p.packed() ? PackedTokens(p.key_starts, p.sequences, p.key_tokens)
                 : p.SequenceAt(batch).keys;
  if (token >= p.key_tokens || Contains(inside, token)) return;
  for (int64_t head = 0; head < p.kv_heads; ++head) {
    ZeroHead(p.grad_key, p.grad_key.Offset(batch, token, head), p.key_width,
             threadIdx.x, kLanes);
    ZeroHead(p.grad_value, p.grad_value.Offset(batch, token, head),
             p.value_width, threadIdx.x, kLanes);
  }
}

template <typename A>
TREADLE_DEVICE DeltaParts SumHead(const PrepareParams& p, int64_t out_at,
                                  int64_t grad_at) {
  DeltaParts sums;
  if constexpr (!A::kHalf) {
    for (int64_t i = threadIdx.x; i < p.value_width; i += kLanes) {
      sums.Add(LoadFloat(p.out, out_at + i * p.out.step),
               LoadFloat(p.grad_out, grad_at + i * p.grad_out.step));
    }
  } else {
    const Vector out = A::At(p.out, out_at), grad = A::At(p.grad_out, grad_at);
    const int width = static_cast<int>(p.value_width);
#pragma unroll 1
    for (int pack = threadIdx.x; pack * kPack < width; pack += 2 * kLanes) {
      typename A::Raw outs[2], grads[2];
      TREADLE_UNROLLED (i, 2) {
        outs[i] = A::Load(out, pack + i * kLanes, width);
        grads[i] = A::Load(grad, pack + i * kLanes, width);
      }
      TREADLE_UNROLLED (i, 2)
        sums.Add(A::Widen(outs[i], out), A::Widen(grads[i], grad));
    }
  }
  return sums;
}

template <typename A>
__global__ void __launch_bounds__(kLanes* kTokens, 6)
    PrepareKernel(const __grid_constant__ PrepareParams p, Overlap overlap) {
  WaitAndLaunchNext(overlap);
  int64_t batch = blockIdx.x;
  if (batch >= p.query_blocks) return ZeroUnusedKeys(p, batch - p.query_blocks);
  const int64_t head = p.head_count.Split(batch);
  const int64_t token = p.query_tiles.Split(batch) * kTokens + threadIdx.y;
  const bool exists = token < p.query_tokens;
  // The heads' loads do not wait for those of the offsets.
  const Span inside = QueriesInside(p);
  const DeltaParts sums =
      exists ? SumHead<A>(p, p.out.Offset(batch, token, head),
                          p.grad_out.Offset(batch, token, head))
             : DeltaParts{};
  const DeltaParts total{ReduceLanes<Sum>(sums.delta, kLanes),
                         ReduceLanes<Sum>(sums.magnitude, kLanes)};
  if (exists)
    total.Store(p, p.deltas, inside, {batch, token, head}, threadIdx.x, kLanes);
}

// A block serves one head. A sink is a key whose value is 0, so its score's
// gradient is minus its weight times the delta.
__global__ void __launch_bounds__(kMostThreads)
    SinkGradientKernel(const __grid_constant__ PrepareParams p,
                       Overlap overlap) {
  __shared__ float of_warp[kWarp];
  WaitAndLaunchNext(overlap);
  const int64_t head = blockIdx.x;
  const float sink = LoadFloat(p.sinks, head * p.sinks.step);
  const Span inside = QueriesInside(p);
  float sum = 0;
  for (int64_t batch = 0; batch < p.batch(); ++batch) {
    const float* deltas = p.deltas + DeltaOffset(p, batch, head);
#pragma unroll 4
    for (int64_t token = inside.begin + threadIdx.x; token < inside.end;
         token += kMostThreads) {
      const float lse = static_cast<const float*>(
          p.lse.data)[p.lse.Offset(batch, token, head)];
      const float term = expf(sink - lse) * deltas[token];
      sum -= lse == MinusInfinity() ? 0 : term;
    }
  }
  sum = Sum::OverWarp(sum);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = sum;
  __syncthreads();
  sum = Sum::OverWarp(of_warp[threadIdx.x % kWarp]);
  if (threadIdx.x == 0) StoreFloat(p.grad_sinks, head * p.grad_sinks.step, sum);
}

}  // namespace

treadle_status FillOutsideSequences(const Context& context,
                                    const AttentionProblem& p) {
  if (p.float8.values)
    TREADLE_RETURN_IF_ERROR(FillFloat8OutsideSequences(context, p));
  return FillOutside(context, p.device,
                     {p.query_starts, p.sequences, p.query_tokens, p.heads,
                      p.value_width, p.out, p.lse});
}

treadle_status PrepareGradients(const Context& context,
                                const AttentionBackwardProblem& p,
                                float* deltas) {
  const bool is_tiled = static_cast<bool>(p.float8.values);
  if (is_tiled)
    TREADLE_RETURN_IF_ERROR(PrepareQueriesInTiles(context, p, deltas));
  const int64_t batch = p.batch();
  const int64_t query_tiles = is_tiled ? 0 : CeilDiv(p.query_tokens, kTokens);
  const int64_t key_tiles =
      p.packed() || p.key_spans ? CeilDiv(p.key_tokens, kTokens) : 0;
  const PrepareParams params{p,
                             deltas,
                             batch * query_tiles * p.heads,
                             Divider(p.heads),
                             Divider(query_tiles),
                             Divider(key_tiles)};
  const Profile profile =
      Profile(p.value_width).AddHeads({&p.out, &p.grad_out});
  const DataType dtype = profile.packed() ? profile.dtype() : kAnyFloat;
  TREADLE_RETURN_IF_ERROR(
      Launch(dtype == kBF16  ? PrepareKernel<Access<kBF16, Layout::kPacks>>
             : dtype == kF16 ? PrepareKernel<Access<kF16, Layout::kPacks>>
                             : PrepareKernel<GeneralAccess>,
             {params.query_blocks + batch * key_tiles, dim3(kLanes, kTokens)},
             context, p.device, params));
  if (!p.grad_sinks) return TREADLE_OK;
  return Launch(SinkGradientKernel, {p.heads, dim3(kMostThreads)}, context,
                p.device, params);
}

}  // namespace treadle::cuda
