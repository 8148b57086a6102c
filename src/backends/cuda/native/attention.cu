// decode_attention. A block serves a few query heads of one key head over one
// share of the tokens; a second kernel merges the shares. The number of shares
// depends on the capacity alone, so one graph serves every length.
#include <algorithm>
#include <cfloat>

#include "backends/cuda/native/teams.cuh"

namespace treadle::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTokens = 4;              // That a team has in flight.
constexpr int kWidest = kWarp * kPack;  // Wider heads take several blocks.
constexpr int kMostShares = kThreads;

struct Params {
  Heads query, key, value, key_cache, value_cache, out;
  Vector lengths;
  int64_t heads, group, width, capacity;
  float scale;
  // A block's index holds these, the fastest first.
  Divider parts_of_group, chunks, shares, kv_heads;
  // For each head and share: its unnormalised sums, their total weight, and the
  // score that the weights are relative to. Null if one block does it all.
  float* partials;
};

// Reads one head of a cache, as it is once the new entry is in it.
template <typename A>
struct CacheHead {
  using Index = typename A::Index;

  TREADLE_DEVICE CacheHead(const Heads& cache, const Heads& entry,
                           int64_t batch, int64_t head)
      : first(A::At(cache, cache.Offset(batch, 0, head))),
        fresh(A::At(entry, entry.Offset(batch, 0, head))),
        stride(cache.token_stride) {}

  TREADLE_DEVICE typename A::Raw Load(int token, int length, Index pack,
                                      Index width) const {
    if constexpr (!A::kFixed) {
      if (token == length) return A::Narrow(A::Read(fresh, pack, width), first);
    }
    Vector row = A::At(first, token * stride);
    if (token == length) row.data = fresh.data;
    return A::Load(row, pack, width);
  }

  TREADLE_DEVICE void Append(int length, Index pack, Index width) const {
    A::StoreRaw(A::At(first, length * stride), pack, width,
                Load(length, length, pack, width));
  }

  Vector first, fresh;
  int64_t stride;
};

TREADLE_DEVICE float Dot(const Floats& a, const Floats& b) {
  float sum = 0;
  TREADLE_UNROLLED(j, kPack) sum = fmaf(a[j], b[j], sum);
  return sum;
}

// A softmax-weighted sum of values, to which tokens are added as they come.
struct Running {
  float top = -FLT_MAX;
  float total = 0;
  Floats sums = {};
};

template <typename A>
TREADLE_DEVICE float Exp(float x) {
  return A::kHalf ? __expf(x) : expf(x);
}

// Merges the teams' sums for one head, and stores them.
template <typename A>
TREADLE_DEVICE void MergeTeams(const Params& p, const Running& own,
                               int64_t batch, int64_t head, int64_t share,
                               int64_t first_column, bool valid) {
  __shared__ float tops[kThreads];
  __shared__ float totals[kThreads];
  __shared__ float sums[kThreads * kPack];
  const int columns = blockDim.x * kPack;
  __syncthreads();
  if (threadIdx.x == 0) {
    tops[threadIdx.y] = own.top;
    totals[threadIdx.y] = own.total;
  }
  TREADLE_UNROLLED(j, kPack)
  sums[threadIdx.y * columns + A::Column(static_cast<int>(threadIdx.x), j)] =
      own.sums[j];
  __syncthreads();
  for (int column = threadIdx.y * blockDim.x + threadIdx.x;
       column < columns && first_column + column < p.width;
       column += kThreads) {
    float top = -FLT_MAX;
    for (unsigned team = 0; team < blockDim.y; ++team)
      top = fmaxf(top, tops[team]);
    float total = valid ? 0 : NotANumber();
    float sum = 0;
    for (unsigned team = 0; team < blockDim.y; ++team) {
      const float factor = Exp<A>(tops[team] - top);
      total = fmaf(totals[team], factor, total);
      sum = fmaf(sums[team * columns + column], factor, sum);
    }
    if (p.partials == nullptr) {
      StoreFloat(p.out, p.out.Offset(batch, 0, head) + column * p.out.step,
                 sum / total);
      continue;
    }
    float* partial =
        p.partials +
        ((batch * p.heads + head) * p.shares.divisor() + share) * (p.width + 2);
    partial[first_column + column] = sum;
    if (first_column + column == 0) {
      partial[p.width] = total;
      partial[p.width + 1] = top;
    }
  }
}

template <typename A, int kHeads>
__global__ void __launch_bounds__(kThreads, A::kHalf ? 4 : 2)
    AttentionKernel(const __grid_constant__ Params p) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  int64_t batch = blockIdx.x;
  const int64_t first_of_group = p.parts_of_group.Split(batch) * kHeads;
  const int64_t chunk = p.chunks.Split(batch);
  const int64_t share = p.shares.Split(batch);
  const int64_t kv_head = p.kv_heads.Split(batch);
  const int64_t first_head = kv_head * p.group + first_of_group;
  const auto width = static_cast<Index>(p.width);
  const auto pack = static_cast<Index>(chunk * kWarp + threadIdx.x);
  const CacheHead<A> keys(p.key_cache, p.key, batch, kv_head);
  const CacheHead<A> values(p.value_cache, p.value, batch, kv_head);
  const auto read_query = [&](int h, Index at) {
    return A::Read(A::At(p.query, p.query.Offset(batch, 0, first_head + h)), at,
                   first_of_group + h < p.group ? width : 0);
  };
  WaitForEarlierKernels();

  const int length =
      static_cast<const int32_t*>(p.lengths.data)[batch * p.lengths.step];
  Floats query[kHeads];
  TREADLE_UNROLLED(h, kHeads) query[h] = read_query(h, pack);
  const bool valid = length >= 0 && length < p.capacity;
  const unsigned count = valid ? length + 1U : 0;
  const unsigned round = kTokens * blockDim.y;
  const unsigned per_round = static_cast<unsigned>(p.shares.divisor()) * round;
  const unsigned span = (count + per_round - 1) / per_round * round;
  const unsigned begin = static_cast<unsigned>(share) * span;
  const unsigned end = min(begin + span, count);

  Running running[kHeads];
  for (unsigned first = begin; first < end; first += round) {
    const auto token = [&](int t) {
      return first + t * blockDim.y + threadIdx.y;
    };
    const auto load = [&](const CacheHead<A>& cache, int t, Index at) {
      return cache.Load(static_cast<int>(token(t)), length, at,
                        token(t) < end ? width : 0);
    };
    Raw raw_keys[kTokens];
    Raw raw_values[kTokens];
    TREADLE_UNROLLED(t, kTokens) raw_keys[t] = load(keys, t, pack);
    TREADLE_UNROLLED(t, kTokens) raw_values[t] = load(values, t, pack);
    float scores[kHeads][kTokens];
    TREADLE_UNROLLED(t, kTokens) {
      const Floats key = A::Widen(raw_keys[t], keys.first);
      TREADLE_UNROLLED(h, kHeads) scores[h][t] = Dot(query[h], key);
      if constexpr (A::kGeneral) {
        // Every chunk's block must form the same score, so all use one order.
        if (p.width > kWidest) {
          TREADLE_UNROLLED(h, kHeads) {
            scores[h][t] = 0;
#pragma unroll 1
            for (Index at = threadIdx.x; at < A::PackCount(width); at += kWarp)
              scores[h][t] += Dot(read_query(h, at),
                                  A::Widen(load(keys, t, at), keys.first));
          }
        }
      }
    }
    for (unsigned gap = 1; gap < blockDim.x; gap *= 2) {
      TREADLE_UNROLLED(h, kHeads) {
        TREADLE_UNROLLED(t, kTokens)
        scores[h][t] += __shfl_xor_sync(0xffffffffU, scores[h][t], gap);
      }
    }
    TREADLE_UNROLLED(h, kHeads) {
      Running& own = running[h];
      float top = own.top;
      TREADLE_UNROLLED(t, kTokens) {
        scores[h][t] =
            token(t) < end ? __fmul_rn(scores[h][t], p.scale) : MinusInfinity();
        top = fmaxf(top, scores[h][t]);
      }
      const float factor = Exp<A>(own.top - top);
      own.top = top;
      own.total *= factor;
      TREADLE_UNROLLED(j, kPack) own.sums[j] *= factor;
    }
    TREADLE_UNROLLED(t, kTokens) {
      const Floats value = A::Widen(raw_values[t], values.first);
      TREADLE_UNROLLED(h, kHeads) {
        const float weight = Exp<A>(scores[h][t] - running[h].top);
        running[h].total += weight;
        TREADLE_UNROLLED(j, kPack)
        running[h].sums[j] = fmaf(weight, value[j], running[h].sums[j]);
      }
    }
  }

  // No block reads the cache at this index.
  if (valid && share == 0 && first_of_group == 0) {
    if (threadIdx.y == 0) keys.Append(length, pack, width);
    if (threadIdx.y == 1) values.Append(length, pack, width);
  }
  TREADLE_UNROLLED(h, kHeads) {
    if (first_of_group + h < p.group)
      MergeTeams<A>(p, running[h], batch, first_head + h, share,
                    chunk * kWidest, valid);
  }
}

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
  const float factor = expf(top - ReduceTeam<Max>(top, 0));
  factors[threadIdx.x] = factor;
  const float whole = ReduceTeam<Sum>(total * factor, 1);
  for (int64_t column = threadIdx.x; column < p.width; column += kThreads) {
    float sum = 0;
#pragma unroll 16
    for (int share = 0; share < shares; ++share)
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
    int heads_of_block = 2;
    int lanes = kWarp;
    profile.RequireForPacks(p.width <= kWidest)
        .Choose<kNoExtras>([&]<typename A>(A) {
          kernel = AttentionKernel<A, 2>;
          if constexpr (A::kHalf) {
            if (p.group > 2) heads_of_block = 4;
            if (p.group > 2) kernel = AttentionKernel<A, 4>;
          }
          lanes = std::min(TeamSize<A>(p.width, 1), kWarp);
        });
    p.parts_of_group = Divider(CeilDiv(p.group, heads_of_block));
    p.chunks = Divider(CeilDiv(p.width, kWidest));
    const int64_t unshared =
        batch * kv_heads * p.parts_of_group.divisor() * p.chunks.divisor();
    const int64_t wanted = InfoOf(a.query->device_index).sm_count *
                           Knob("K_ATT_BLOCKS", 4) /
                           std::max<int64_t>(unshared, 1);
    const int64_t shares = std::clamp<int64_t>(
        std::min(wanted, CeilDiv(p.capacity, Knob("K_ATT_TOKENS", 64))), 1,
        kMostShares);
    p.shares = Divider(shares);
    grid = {unshared * shares, dim3(lanes, kThreads / lanes)};
    if (shares > 1 || p.width > kWidest)
      workspace_size = sizeof(float) * batch * p.heads * shares * (p.width + 2);
  }

  Params params;
  void (*kernel)(Params) = nullptr;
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
        Launch(plan.kernel, plan.grid, context, device, plan.params));
    if (plan.workspace_size == 0) return TREADLE_OK;
    return Launch(MergeSharesKernel,
                  {a.query->shape[0] * plan.params.heads, dim3(kThreads)},
                  context, device, plan.params);
  }
};
const Registration<DecodeAttention, DecodeAttentionOps> kDecodeAttention;

}  // namespace
}  // namespace treadle::cuda
