// Attention's forward on the tensor cores. A block of four warps keeps a tile
// of one head's queries, and walks the keys that they see.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_FORWARD_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_FORWARD_CUH_

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <numbers>

#include "backends/cuda/native/attention_queries.cuh"
#include "backends/cuda/native/attention_tiled.cuh"
#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda {

// The tiles fit in 99 KB, and a warp's sums and scores in 192 registers. Short
// ones have half the queries and twice the keys, which makes more blocks.
template <int kWidthOfKeys, int kWidthOfValues, bool kIsShort = false>
struct ForwardTiles {
  static constexpr int kKeyWidth = kWidthOfKeys, kValueWidth = kWidthOfValues;
  static constexpr int kQueries = kValueWidth <= 128 && !kIsShort ? 128 : 64;
  static constexpr int kKeys = kIsShort ? 128 : 64;
  static constexpr int kResidentBlocks = kKeyWidth == 64 ? 3 : 2;

  SharedTile<kQueries, kKeyWidth> queries;
  SharedTile<kKeys, kKeyWidth> keys;
  SharedTile<kKeys, kValueWidth> values;
};

// The softmax of a warp's queries over the keys so far.
template <DataType kDtype, int kQueries, int kWidth>
class RunningSoftmax {
 public:
  using Sums = WarpMatrix<kDtype, kQueries, kWidth>;

  TREADLE_DEVICE RunningSoftmax() {
    for (float& score : top_) score = -FLT_MAX;
  }

  // A score is an entry times `gain`, in powers of two.
  template <int kKeys>
  TREADLE_DEVICE void Add(WarpMatrix<kDtype, kQueries, kKeys>& scores,
                          float gain, const SharedTile<kKeys, kWidth>& values) {
    float highest[Sums::kOwnRows];
    TREADLE_UNROLLED (r, Sums::kOwnRows) highest[r] = scores(r, 0);
    scores.ForEach(
        [&](float x, int r, int) { highest[r] = fmaxf(highest[r], x); });
    bool rises = false;
    TREADLE_UNROLLED (r, Sums::kOwnRows) {
      highest[r] *= gain;
      rises |= highest[r] > top_[r] + kHeadroom;
    }
    if (__any_sync(kAllLanes, rises)) Raise(highest);
    const auto weight_of = [&](float x, int r, int) {
      const float weight = Exp2(fmaf(x, gain, -top_[r]));
      total_[r] += weight;
      return weight;
    };
    uint4 weights[Sums::kRowBlocks][kKeys / kBlockSide];
    TREADLE_UNROLLED (k, kKeys / kBlockSide) {
      TREADLE_UNROLLED (i, Sums::kRowBlocks)
        weights[i][k] = scores.Block(i, k, weight_of);
    }
    sums_.AddWeighted(weights, values);
  }

  // Calls store_lse(row, lse) in one thread for each row.
  template <typename StoreLse>
  TREADLE_DEVICE void Finish(float sink, float scale, const ResultRows& out,
                             StoreLse store_lse) {
    sums_.Store(out, [&](int r) {
      const Denominator denominator(top_[r] * std::numbers::ln2_v<float>,
                                    ReduceLanes<Sum>(total_[r], 4), sink);
      if (Sums::ColumnOf(0) == 0 && Sums::RowOf(r) < out.rows)
        store_lse(Sums::RowOf(r), denominator.logarithm);
      return denominator.gain * scale;
    });
  }

 private:
  // Weights may reach 2^8 before the sums are rescaled, which makes that rare.
  static constexpr float kHeadroom = 8;

  TREADLE_DEVICE void Raise(const float (&highest)[Sums::kOwnRows]) {
    TREADLE_UNROLLED (r, Sums::kOwnRows) {
      // A row rises only for its own scores, so no other row affects its bits.
      const float score = ReduceLanes<Max>(highest[r], 4);
      const float top = score > top_[r] + kHeadroom ? score : top_[r];
      const float shrink = Exp2(top_[r] - top);
      top_[r] = top;
      total_[r] *= shrink;
      TREADLE_UNROLLED (c, Sums::kOwnColumns) sums_(r, c) *= shrink;
    }
  }

  Sums sums_;
  float top_[Sums::kOwnRows];         // What the weights are relative to.
  float total_[Sums::kOwnRows] = {};  // Over this thread's columns.
};

// A Loader brings one head's keys and values into tiles:
//   Loader(p, sequence, kv_head, keys) starts at the first of `keys`;
//   Advance(tokens) moves on;
//   Start(tile, heads, width) starts to copy from there, and pads with zeros;
//   Finish<dtype>(tile, heads) waits for this thread's part.
template <typename Loader, DataType kDtype, typename Tiles>
__global__ void __launch_bounds__(kCopiers, Tiles::kResidentBlocks)
    TiledForwardKernel(
        const __grid_constant__ ForwardParams<typename Loader::Problem> p,
        Overlap overlap) {
  constexpr int kWarpQueries = Tiles::kQueries * kWarp / kCopiers;
  Tiles& tiles = SharedMemory<Tiles>();
  WaitAndLaunchNext(overlap);
  const Tile tile = p.order.At(blockIdx.x);
  const AttentionSequence sequence = p.SequenceAt(tile.sequence);
  const Span queries = tile.Of(sequence.queries, Tiles::kQueries);
  if (queries.size() == 0) return;
  const Span keys = sequence.TiledKeysOf(queries, p.scoring, Tiles::kKeys);
  const int key_count = keys.size(), warp = threadIdx.x / kWarp;
  const int first_query = queries.begin + warp * kWarpQueries;
  const int own_queries = queries.end - first_query;
  const VisibleBand band =
      VisibleBand::Of(sequence, p.scoring).From(first_query, keys.begin);
  const ScoreMap score_map(p.ScoreScale(), p.scoring.softcap);

  Loader loader(p, tile.sequence, tile.track / p.group, keys);
  if (key_count > 0) {
    tiles.queries.Copy(
        HeadAt(p.query, tile.sequence, queries.begin, tile.track),
        p.query.token_stride, queries.size(), p.key_width);
    loader.Start(tiles.keys, p.key, p.key_width);
  }
  RunningSoftmax<kDtype, kWarpQueries, Tiles::kValueWidth> softmax;
#pragma unroll 1
  for (int done = 0; done < key_count; done += Tiles::kKeys) {
    // The values arrive during the first product, and the next keys during the
    // second.
    loader.template Finish<kDtype>(tiles.keys, p.key);
    __syncthreads();
    loader.Start(tiles.values, p.value, p.value_width);
    loader.Advance(Tiles::kKeys);
    WarpMatrix<kDtype, kWarpQueries, Tiles::kKeys> scores;
    scores.AddDots(tiles.queries, warp, tiles.keys);

    loader.template Finish<kDtype>(tiles.values, p.value);
    __syncthreads();
    if (done + Tiles::kKeys < key_count)
      loader.Start(tiles.keys, p.key, p.key_width);
    score_map.Apply(scores);
    band.From(0, done).Mask(scores);
    softmax.Add(scores, score_map.gain(), tiles.values);
  }

  softmax.Finish(
      p.SinkOf(tile.track), p.ResultScale(tile.sequence, loader.saw_bad_page()),
      {HeadAt(p.out, tile.sequence, first_query, tile.track),
       p.out.token_stride, own_queries, static_cast<int>(p.value_width)},
      [&](int row, float lse) {
        if (Paged<typename Loader::Problem> || !p.lse) return;
        static_cast<float*>(p.lse.data)[p.lse.Offset(
            tile.sequence, first_query + row, tile.track)] = lse;
      });
}

template <typename Loader, typename Tiles>
treadle_status LaunchForwardTiles(const Context& context,
                                  const typename Loader::Problem& p) {
  const ForwardParams<typename Loader::Problem> params(p, Tiles::kQueries);
  return Launch(p.query.dtype == kBF16
                    ? TiledForwardKernel<Loader, kBF16, Tiles>
                    : TiledForwardKernel<Loader, kF16, Tiles>,
                {params.order.blocks(), kCopiers, sizeof(Tiles)}, context,
                p.device, params);
}

// Whether these tiles would leave much of the GPU idle. A causal mask's longest
// tile takes twice the average, so it needs twice as many.
template <typename Tiles, typename Problem>
bool AreTooFew(const Problem& p) {
  const int64_t tiles =
      p.batch() * p.heads * CeilDiv(p.query_tokens, Tiles::kQueries);
  const DeviceInfo& info = InfoOf(p.device.index);
  const int fitting = info.BlocksThatFit(sizeof(Tiles));
  const int64_t resident =
      int64_t{info.sm_count} * std::min(fitting, int{Tiles::kResidentBlocks});
  return tiles < resident * (p.scoring.causal ? 6 : 3) / 4;
}

// For a problem that ReasonAgainstTiles has nothing against.
template <typename Loader>
treadle_status LaunchTiledForward(const Context& context,
                                  const typename Loader::Problem& p) {
  const auto launch = [&]<int kKeyWidth, int kValueWidth>() {
    using Tiles = ForwardTiles<kKeyWidth, kValueWidth>;
    if constexpr (!Paged<typename Loader::Problem> && kKeyWidth <= 128) {
      using ShortTiles = ForwardTiles<kKeyWidth, kValueWidth, true>;
      if (AreTooFew<Tiles>(p) && !p.scoring.is_batch_invariant)
        return LaunchForwardTiles<Loader, ShortTiles>(context, p);
    }
    return LaunchForwardTiles<Loader, Tiles>(context, p);
  };
  // Models have heads of 80 and 96, which would lose too much to padding.
  const int64_t wider = std::max(p.key_width, p.value_width);
  return wider > 64 && wider <= 96 ? launch.template operator()<96, 96>()
                                   : ChooseWidths(p, launch);
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_FORWARD_CUH_
