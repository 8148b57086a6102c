// Attention in f32 arithmetic, for any dtypes, strides and head sizes.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_GENERAL_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_GENERAL_CUH_

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "backends/cuda/native/attention_queries.cuh"
#include "backends/cuda/native/float_tiles.cuh"
#include "backends/cuda/native/outside_sequences.cuh"
#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda {

// A block gives some columns of one head, for a tile of queries.
template <typename Problem>
__global__ void __launch_bounds__(FloatTiles::kThreads, 2)
    GeneralForwardKernel(const __grid_constant__ ForwardParams<Problem> p,
                         Overlap overlap) {
  using T = FloatTiles;
  __shared__ T tiles;
  __shared__ T::Rows query_rows, key_rows, value_rows;
  WaitAndLaunchNext(overlap);
  const Tile tile = p.order.At(blockIdx.x);
  const AttentionSequence sequence = p.SequenceAt(tile.sequence);
  const Span queries = tile.Of(sequence.queries, T::kRows);
  if (queries.size() == 0) return;
  const unsigned head = tile.track % static_cast<unsigned>(p.heads);
  const int64_t first_column =
      int64_t{tile.track / static_cast<unsigned>(p.heads)} * T::kSumColumns;
  const Span keys = sequence.TiledKeysOf(queries, p.scoring, T::kRows);
  const float scale = p.ScoreScale(), cap = p.scoring.softcap;
  const int thread = threadIdx.x;
  if (thread < T::kRows) {
    const int64_t query = queries.begin + thread;
    query_rows.Set(thread, p.query, p.query.Offset(tile.sequence, query, head),
                   query < queries.end);
  }

  T::Sums sums = {};
  float top[T::kOwn], total[T::kOwn] = {};
  for (float& score : top) score = -FLT_MAX;
  bool saw_bad_page = false;
  for (int64_t first = keys.begin; first < keys.end; first += T::kRows) {
    if (thread < T::kRows) {
      int64_t batch = tile.sequence, token = first + thread;
      bool exists = token < keys.end;
      if constexpr (Paged<Problem>) {
        if (exists) {
          batch = p.FindPage(tile.sequence, token);
          exists = p.HasPage(batch);
          saw_bad_page |= !exists;
        }
      }
      const unsigned kv_head = head / p.group;
      key_rows.Set(thread, p.key, p.key.Offset(batch, token, kv_head), exists);
      value_rows.Set(thread, p.value, p.value.Offset(batch, token, kv_head),
                     exists);
    }
    T::Square weights;
    tiles.Multiply(query_rows, p.query, key_rows, p.key, p.key_width, weights);
    TREADLE_UNROLLED (i, T::kOwn) {
      const int64_t query = queries.begin + T::RowOf(i);
      const Span seen = sequence.KeysOf({query, query + 1}, p.scoring);
      float highest = top[i];
      TREADLE_UNROLLED (j, T::kOwn) {
        float& score = weights[i][j];
        score *= scale;
        if (cap != 0) score = cap * tanhf(score / cap);
        if (!Contains(seen, first + T::ColumnOf(j))) score = MinusInfinity();
        highest = fmaxf(highest, score);
      }
      highest = ReduceLanes<Max>(highest, T::kLanes);
      const float shrink = expf(top[i] - highest);
      top[i] = highest;
      total[i] *= shrink;
      for (float& sum : sums[i]) sum *= shrink;
      for (float& weight : weights[i]) {
        weight = expf(weight - highest);
        total[i] += weight;
      }
    }
    tiles.AddWeighted(weights, value_rows, p.value, first_column, p.value_width,
                      sums);
  }

  const float result_scale = p.ResultScale(tile.sequence, saw_bad_page);
  TREADLE_UNROLLED (i, T::kOwn) {
    const int64_t query = queries.begin + T::RowOf(i);
    const Denominator denominator(top[i], ReduceLanes<Sum>(total[i], T::kLanes),
                                  p.SinkOf(head));
    if (query >= queries.end) continue;
    T::Store(sums[i], denominator.gain * result_scale, p.out,
             p.out.Offset(tile.sequence, query, head), first_column,
             p.value_width);
    if (p.lse && first_column == 0 && T::ColumnOf(0) == 0) {
      StoreFloat(p.lse, p.lse.Offset(tile.sequence, query, head),
                 denominator.logarithm);
    }
  }
}

template <typename Problem>
treadle_status LaunchGeneralForward(const Context& context, const Problem& p) {
  // Values without columns still have an lse.
  const ForwardParams<Problem> params(
      p, FloatTiles::kRows,
      std::max<int64_t>(CeilDiv(p.value_width, FloatTiles::kSumColumns), 1));
  return Launch(GeneralForwardKernel<Problem>,
                {params.order.blocks(), FloatTiles::kThreads}, context,
                p.device, params);
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_GENERAL_CUH_
