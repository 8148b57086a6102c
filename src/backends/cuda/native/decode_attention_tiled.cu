// decode_attention on tensor cores, for up to eight query heads in a block.
#include "backends/cuda/native/decode_attention.cuh"
#include "backends/cuda/native/decode_tiles.cuh"

namespace treadle::cuda {
namespace {

constexpr int kEarlyTokens = 128;
static_assert(kTileWarps * kWarp == kAttentionThreads);

// One head of a packed 16-bit cache, with the new token's entry at index
// `length`.
struct PackedCacheHead {
  TREADLE_DEVICE PackedCacheHead(const AttentionOperand& cache,
                                 const AttentionOperand& entry, int64_t batch,
                                 int64_t head)
      : first(static_cast<uint16_t*>(cache.data) + cache.Offset(batch, head)),
        fresh(static_cast<const uint16_t*>(entry.data) +
              entry.Offset(batch, head)),
        stride(cache.token_stride) {}

  // Packs `pack`, `pack + step` and so on of one token; zeros past the last
  // token.
  template <int kCount>
  TREADLE_DEVICE void Load(unsigned token, unsigned length, int pack, int step,
                           uint4 (&packs)[kCount]) const {
    const uint16_t* row =
        (token == length ? fresh : first + token * stride) + pack * kPack;
    TREADLE_UNROLLED (i, kCount) {
      packs[i] = {};
      if (token <= length) packs[i] = LoadOnce(row + i * step * kPack);
    }
  }

  TREADLE_DEVICE void Append(unsigned length, int pack) const {
    reinterpret_cast<uint4*>(first + length * stride)[pack] =
        reinterpret_cast<const uint4*>(fresh)[pack];
  }

  uint16_t* first;
  const uint16_t* fresh;
  int64_t stride;
};

// Blocks per multiprocessor. With `loads_first`, a tile's loads are issued
// before its iteration of the loop, which hides latency for short sequences but
// takes registers.
constexpr int Resident(int width, bool loads_first) {
  return width == 64 ? 4 : width == 128 && !loads_first ? 3 : 2;
}

template <DataType kDtype, int kWidth, bool kLoadsFirst>
__global__ void __launch_bounds__(kAttentionThreads,
                                  Resident(kWidth, kLoadsFirst))
    TiledAttentionKernel(const __grid_constant__ AttentionParams p,
                         Overlap overlap) {
  __shared__ WarpSums<kWidth> of_warps;
  const int warp = threadIdx.y;
  const int g = threadIdx.x / 4;
  const int c = threadIdx.x % 4;
  int64_t batch = blockIdx.x;
  const int64_t first_of_group = p.parts_of_group.Split(batch) * kTileRows;
  const auto split = static_cast<unsigned>(p.splits.Split(batch));
  const int64_t kv_head = p.kv_heads.Split(batch);
  const int64_t first_head = kv_head * p.group + first_of_group;
  const int heads =
      static_cast<int>(min(p.group - first_of_group, int64_t{kTileRows}));
  const PackedCacheHead keys(p.key_cache, p.key, batch, kv_head);
  const PackedCacheHead values(p.value_cache, p.value, batch, kv_head);
  const auto* query_row = reinterpret_cast<const uint4*>(
      static_cast<const uint16_t*>(p.query.data) +
      p.query.Offset(batch, first_head + g));
  const unsigned step =
      static_cast<unsigned>(p.splits.divisor()) * kTileWarps * kTileTokens;
  unsigned first = (split * kTileWarps + warp) * kTileTokens;
  // The length cannot be read before the wait, so only the first tokens are
  // prefetched, which costs little if they are unused.
  const auto early =
      static_cast<unsigned>(min(p.capacity, int64_t{kEarlyTokens}));
  const auto prefetch = [&](unsigned token) {
    for (int column = threadIdx.x % 2 * 64; column < kWidth; column += 128) {
      PrefetchToL2(keys.first + token * keys.stride + column);
      PrefetchToL2(values.first + token * values.stride + column);
    }
  };
  for (unsigned token = first + threadIdx.x / 2; token < early; token += step)
    prefetch(token);
  WaitAndLaunchNext(overlap, keys.first, keys.fresh, values.first, values.fresh,
                    query_row);

  const unsigned length =
      static_cast<const int32_t*>(p.lengths.data)[batch * p.lengths.step];
  uint4 query[kWidth / 32] = {};
  TREADLE_UNROLLED (i, kWidth / 32) {
    if (g < heads) query[i] = query_row[c + 4 * i];
  }
  const bool valid = length <= INT32_MAX && length < p.capacity;
  TileSoftmax<kDtype, kWidth> softmax;
  if (!valid) softmax.Invalidate();
  const auto token = [&](int t) { return first + TokenInTile(t); };
  uint4 key[2][kWidth / 32];
  uint4 value[4][kWidth / 64];
  const auto load = [&] {
    TREADLE_UNROLLED (half, 2)
      keys.Load(first + 8 * half + g, length, c, 4, key[half]);
    TREADLE_UNROLLED (t, 4) values.Load(token(t), length, g, 8, value[t]);
  };
  if (kLoadsFirst && valid) load();
  // No race: every block reads the new token from the arguments, not from the
  // cache.
  if (valid && split == 0 && first_of_group == 0 &&
      threadIdx.x < kWidth / kPack) {
    if (warp == kTileWarps - 1) keys.Append(length, threadIdx.x);
    if (warp == kTileWarps - 2) values.Append(length, threadIdx.x);
  }
#pragma unroll 1
  while (valid && first <= length) {
    if (!kLoadsFirst) load();
    const unsigned next = first + step + threadIdx.x / 2;
    if (p.prefetches && next >= early && next < length) prefetch(next);
    float products[2][4] = {};
    TREADLE_UNROLLED (i, kWidth / 32) {
      TREADLE_UNROLLED (half, 2)
        MultiplyAdd32<kDtype>(query[i], {}, key[half][i], products[half]);
    }
    float scores[4];
    TREADLE_UNROLLED (t, 4)
      scores[t] = token(t) <= length
                      ? __fmul_rn(products[t / 2][t % 2], p.scale)
                      : MinusInfinity();
    softmax.Add(scores, [&](int t, int i) { return value[t][i]; });
    first += step;
    if (kLoadsFirst && first <= length) load();
  }

  softmax.Post(of_warps, [&](int i) { return g + 8 * i; });
  __syncthreads();
  for (int head = warp; head < heads; head += kTileWarps) {
    const RowSums<kWidth> row = of_warps.Merge(head);
    TREADLE_UNROLLED (i, kWidth / kWarp)
      StoreSplit(p, batch, first_head + head, split, i * kWarp + threadIdx.x,
                 row.sums[i], row.total, row.top);
  }
}

template <DataType kDtype, int kWidth>
AttentionKernel KernelOf() {
  return {TiledAttentionKernel<kDtype, kWidth, kWidth == 64>, kTileRows, kWarp,
          Resident(kWidth, false),
          TiledAttentionKernel<kDtype, kWidth, kWidth != 256>};
}

template <int kWidth>
AttentionKernel OfWidth(DataType dtype) {
  return dtype == kBF16 ? KernelOf<kBF16, kWidth>() : KernelOf<kF16, kWidth>();
}

}  // namespace

AttentionKernel TiledAttention(const Profile& profile, int64_t width) {
  const DataType dtype = profile.dtype();
  if (!profile.packed() || (dtype != kBF16 && dtype != kF16)) return {};
  if (width == 64) return OfWidth<64>(dtype);
  if (width == 128) return OfWidth<128>(dtype);
  return width == 256 ? OfWidth<256>(dtype) : AttentionKernel();
}

}  // namespace treadle::cuda
