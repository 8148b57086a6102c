// paged_attention of sequences with few queries, over one slice of their keys.
#include "backends/cuda/native/paged_decode.cuh"
#include "backends/cuda/native/paged_loads.cuh"
#include "backends/cuda/native/paged_queries.cuh"
#include "backends/cuda/native/paged_slices.cuh"
#include "backends/cuda/native/profile.cuh"

namespace treadle::cuda {
namespace {

using Params = PagedDecodeParams;

// A warp has one or two sets of eight rows.
template <DataType kCache, int kKeyWidth, int kValueWidth, int kRowSets>
struct Decoder {
  using Key = CachedHead<kCache, kKeyWidth, 4>;
  using Value = CachedHead<kCache, kValueWidth, 8>;
  static constexpr DataType kDtype = kCache == kFloat8 ? kF16 : kCache;
  using Softmax = TileSoftmax<kDtype, kValueWidth>;

  static constexpr int kSets = kRowSets;
  static constexpr int kTeamRows = kSets * kTileRows;
  static constexpr int kWidth = kValueWidth;
  static constexpr int kElementBytes = Key::kPackBytes / kPack;
  static constexpr int kTokenBytes = (kKeyWidth + kValueWidth) * kElementBytes;
  // Of a warp's step.
  static constexpr int kTiles =
      kTokenBytes <= 256 && kSets * kWidth <= 128 ? 2 : 1;
  static constexpr int kResident = kSets == 1 && kTokenBytes == 128 ? 3 : 2;
  static constexpr int kRegisters = kResident == 2 ? 255 : 168;  // Of a thread.
  static constexpr unsigned kEarlyTokens = (32 << 10) / kTokenBytes;
  // The next step can be copied during this one if the registers hold all of
  // it.
  static constexpr bool kRefillsFirst = kTokenBytes < 1024;

  using Loader = TileLoader<Key, Value, kTiles>;
  using Queries = WarpQueries<Key, kSets>;

  struct Memory {
    typename Loader::Stage stages[kTileWarps];
    WarpSums<kWidth> sums[kSets];
  };

  // Brings the slice's first keys and values into L2.
  static TREADLE_DEVICE void PrefetchSlice(const Params& p,
                                           const BlockShare& share,
                                           Slice slice) {
    const Work work = slice.SeekWork(p);
    const unsigned begin = work.KeyAt(-slice.start);
    const unsigned end =
        min(work.KeyAt(slice.size - slice.start), begin + kEarlyTokens);
#pragma unroll 1
    for (unsigned token = begin + ThreadInBlock(); token < end;
         token += kSliceThreads) {
      const TokenPlace place(p, work.index, token);
      place.Prefetch(p, p.cache.keys, share.kv_head, kElementBytes,
                     p.cache.key_width, kKeyWidth);
      place.Prefetch(p, p.cache.values, share.kv_head, kElementBytes,
                     p.cache.value_width, kValueWidth);
    }
  }

  // Row g's products with this lane's four tokens, for each set.
  static TREADLE_DEVICE void Multiply(const uint4 (&query)[kSets][Key::kPacks],
                                      const Key (&keys)[2],
                                      float (&products)[kSets][4]) {
    float upper[2][4] = {};
    float lower[2][4] = {};
    TREADLE_UNROLLED (i, Key::kPacks) {
      const uint4& q = query[0][i];
      TREADLE_UNROLLED (half, 2) {
        const uint4 k = keys[half][i];
        if constexpr (kSets == 2) {
          MultiplyAdd32<kDtype>(q, query[1][i], k, upper[half]);
        } else {
          // The pack fills both halves of the tensor core's rows, so it stays
          // in its registers, and each product has one half that is of use.
          MultiplyAdd16<kDtype>({q.x, q.y}, {q.z, q.w}, {k.x, k.y},
                                upper[half]);
          MultiplyAdd16<kDtype>({q.x, q.y}, {q.z, q.w}, {k.z, k.w},
                                lower[half]);
        }
      }
    }
    TREADLE_UNROLLED (t, 4) {
      if constexpr (kSets == 2) {
        TREADLE_UNROLLED (set, 2)
          products[set][t] = upper[t / 2][2 * set + t % 2];
      } else {
        products[0][t] = upper[t / 2][t % 2] + lower[t / 2][2 + t % 2];
      }
    }
  }

  // Adds the warp's keys to `softmax`.
  static TREADLE_DEVICE void Attend(const Params& p, const BlockShare& share,
                                    const Work& work, WarpKeys own,
                                    Queries queries, float key_scale,
                                    Loader& loader, Softmax (&softmax)[kSets]) {
    const float cap = p.scoring.softcap;
    float scale[kSets];
    unsigned first_seen[kSets];
    unsigned seen_count[kSets];
    TREADLE_UNROLLED (set, kSets) {
      const int64_t token = work.sequence.queries.begin +
                            Queries::OwnRow(p, share, work, set).query;
      Span seen = work.sequence.KeysOf({token, token + 1}, p.scoring);
      seen.end = min(seen.end, int64_t{own.end});
      first_seen[set] = static_cast<unsigned>(seen.begin);
      seen_count[set] = static_cast<unsigned>(seen.size());
      scale[set] = p.scoring.scale * key_scale;
      if (kCache == kFloat8 && p.query.dtype == kBF16)
        scale[set] *= RescaleToF16(queries.packs[set]);
      if (cap != 0) scale[set] /= cap;
    }

    bool valid = work.valid;
#pragma unroll 1
    while (own.first < own.end) {
      Key keys[kTiles][2];
      Value values[kTiles][4];
      valid &= loader.Read(keys, values);
      if (kRefillsFirst) loader.Refill();
      float scores[kTiles][kSets][4];
      TREADLE_UNROLLED (k, kTiles) {
        Multiply(queries.packs, keys[k], scores[k]);
        TREADLE_UNROLLED (set, kSets) {
          for (float& score : scores[k][set])
            score = __fmul_rn(score, scale[set]);
        }
      }
      if (cap != 0) {
        TREADLE_UNROLLED (k, kTiles) {
          TREADLE_UNROLLED (set, kSets) {
            for (float& score : scores[k][set]) score = cap * tanhf(score);
          }
        }
      }
      TREADLE_UNROLLED (k, kTiles) {
        TREADLE_UNROLLED (set, kSets) {
          TREADLE_UNROLLED (t, 4) {
            if (own.first + TokenInTile(t) - first_seen[set] >= seen_count[set])
              scores[k][set][t] = MinusInfinity();
          }
          softmax[set].Add(scores[k][set],
                           [&](int t, int i) { return values[k][t][i]; });
        }
        own.first += own.step;
      }
      if (!kRefillsFirst) loader.Refill();
    }
    if (__all_sync(kAllLanes, valid)) return;
    for (Softmax& each : softmax) each.Invalidate();
  }

  static TREADLE_DEVICE void Post(const Softmax (&softmax)[kSets],
                                  WarpSums<kWidth> (&to)[kSets]) {
    // The other warps may still be reading the sums of the sequence before.
    __syncthreads();
    TREADLE_UNROLLED (set, kSets) {
      softmax[set].Post(
          to[set], [](int i) { return Value::PackOf(threadIdx.x / 4, i); });
    }
    __syncthreads();
  }

  // Merges the warps' sums into results, or else into the block's partial sums.
  static TREADLE_DEVICE void Finish(const Params& p, const BlockShare& share,
                                    const Work& work, bool begins, bool ends,
                                    float value_scale,
                                    const WarpSums<kWidth> (&from)[kSets]) {
    constexpr float kInverseUnit = 1 / Softmax::kUnit;
    const int team_size = kTileWarps >> work.shift;
#pragma unroll 1
    for (int r = threadIdx.y; r < work.rows; r += kTileWarps) {
      const QueryHead row = share.RowAt(p, r, work.queries);
      if (!row.exists) continue;
      const RowSums<kWidth> merged = from[r / kTileRows % kSets].Merge(
          r % kTileRows, r / kTeamRows * team_size, team_size);
      const float total = merged.total * kInverseUnit;
      if (begins && ends) {
        const float gain = ResultGain(p, row, value_scale)(total, merged.top);
        const int64_t at =
            p.out.Offset(0, work.sequence.queries.begin + row.query, row.head);
        TREADLE_UNROLLED (i, kWidth / kWarp) {
          const int column = i * kWarp + threadIdx.x;
          if (column < p.cache.value_width) {
            StoreFloat(p.out, at + column * p.out.step,
                       merged.sums[i] * kInverseUnit * gain);
          }
        }
      } else {
        float* partial = p.partials + p.PartialOffset(blockIdx.x, begins, r);
        TREADLE_UNROLLED (i, kWidth / kWarp)
          partial[i * kWarp + threadIdx.x] = merged.sums[i] * kInverseUnit;
        if (threadIdx.x < kSector)
          partial[kWidth + threadIdx.x] = threadIdx.x == 0 ? total : merged.top;
      }
    }
  }
};

template <typename D>
__global__ void __maxnreg__(D::kRegisters)
    PagedDecodeSliceKernel(const __grid_constant__ Params p, Overlap overlap) {
  auto& memory = SharedMemory<typename D::Memory>();
  const BlockShare share(p);
  // An earlier kernel may still change the lengths and the table, though few
  // do. So what is read before the wait is only a guess.
  const int64_t guess = OwnCost(p);
  Slice slice = FindSlice(p, share.slice, guess);
  D::PrefetchSlice(p, share, slice);
  WaitAndLaunchNext(overlap);
  const float key_scale = ScaleOrOne(p.cache.key_scale);
  const float value_scale = ScaleOrOne(p.cache.value_scale);
  if (const int64_t cost = OwnCost(p); __syncthreads_or(cost != guess))
    slice = FindSlice(p, share.slice, cost);

  Work next = slice.SeekWork(p);
  typename D::Loader loader(p, share.kv_head, slice, next,
                            memory.stages[threadIdx.y]);
  typename D::Queries queries(p, share, next);
  loader.Begin();
  const bool notes_cut = p.cuts != nullptr && share.kv_head == 0 &&
                         share.first_of_group == 0 && ThreadInBlock() == 0;
#pragma unroll 1
  while (next.queries > 0) {
    const Work work = next;
    typename D::Softmax softmax[D::kSets];
    D::Attend(p, share, work, WarpKeys(p, work, slice), queries, key_scale,
              loader, softmax);
    const int64_t start = slice.start;
    const int64_t end = start + work.extent();
    // The next queries arrive while this sequence is finished.
    slice.Pass(p, work);
    next = slice.SeekWork(p);
    queries = {p, share, next};
    D::Post(softmax, memory.sums);
    D::Finish(p, share, work, start >= 0, end <= slice.size, value_scale,
              memory.sums);
    if (end <= slice.size) continue;
    if (notes_cut) {
      const auto before =
          static_cast<int>(CeilDiv(max(-start, int64_t{0}), slice.size));
      p.cuts[share.slice] = {
          before + static_cast<int>(CeilDiv(end, slice.size)),
          share.slice - before, work.queries, work.sequence.queries.begin};
    }
    return;
  }
  if (notes_cut) p.cuts[share.slice] = {};
}

template <typename D>
PagedDecodeKernel Describe() {
  return {PagedDecodeSliceKernel<D>,
          D::kWidth,
          D::kTokenBytes,
          D::kTeamRows,
          D::kResident,
          sizeof(typename D::Memory)};
}

template <DataType kCache, int kKeyWidth, int kValueWidth>
PagedDecodeKernel KernelOf(int64_t rows) {
  // Wider heads leave no registers for a second set of rows.
  if constexpr (kKeyWidth <= 128) {
    if (rows > kTileRows)
      return Describe<Decoder<kCache, kKeyWidth, kValueWidth, 2>>();
  }
  return Describe<Decoder<kCache, kKeyWidth, kValueWidth, 1>>();
}

template <int kKeyWidth, int kValueWidth>
PagedDecodeKernel OfWidths(DataType cache, int64_t rows) {
  if (cache == kFloat8) return KernelOf<kFloat8, kKeyWidth, kValueWidth>(rows);
  return cache == kBF16 ? KernelOf<kBF16, kKeyWidth, kValueWidth>(rows)
                        : KernelOf<kF16, kKeyWidth, kValueWidth>(rows);
}

}  // namespace

PagedDecodeKernel ChoosePagedDecode(const PagedAttentionProblem& p,
                                    int64_t rows) {
  const PagedCache& cache = p.cache;
  const DataType dtype = cache.keys.dtype;
  const int64_t in_load = 16 / SizeOf(dtype);
  if ((p.query.dtype != kBF16 && p.query.dtype != kF16) ||
      (dtype != kFloat8 && dtype != p.query.dtype) ||
      cache.values.dtype != dtype || cache.key_width % in_load != 0 ||
      cache.value_width % in_load != 0 ||
      !Profile(kPack).AddHeads({&p.query, &cache.keys, &cache.values}).packed())
    return {};
  const auto fits = [&](int key_width, int value_width) {
    return cache.key_width <= key_width && cache.value_width <= value_width;
  };
  if (fits(64, 64)) return OfWidths<64, 64>(dtype, rows);
  if (fits(128, 128)) return OfWidths<128, 128>(dtype, rows);
  if (fits(192, 128)) return OfWidths<192, 128>(dtype, rows);
  return fits(256, 256) ? OfWidths<256, 256>(dtype, rows) : PagedDecodeKernel();
}

}  // namespace treadle::cuda
