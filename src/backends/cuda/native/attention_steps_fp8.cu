// The steps around attention's main kernels that write its result in float8. A
// head is as wide as a tile.
#include "backends/cuda/native/attention_steps.h"
#include "backends/cuda/native/fp8_tiles.cuh"
#include "backends/cuda/native/outside_sequences.cuh"

namespace treadle::cuda {
namespace {

// Sixteen lanes write a head.
__global__ void FillFloat8Kernel(const __grid_constant__ AttentionProblem p,
                                 Overlap overlap) {
  WaitAndLaunchNext(overlap);
  const int64_t tokens = p.batch() * p.query_tokens;
  const Span inside = p.packed() ? QueriesInside(p) : Span{0, tokens};
  const auto& [values, scales, has_square_blocks] = p.float8;
  for (int64_t i = blockIdx.x; i < RoundUp(tokens, kScaleBlock) - inside.size();
       i += gridDim.x) {
    const int64_t row = i < inside.begin ? i : i + inside.size();
    for (int64_t head = threadIdx.y; head < p.heads; head += blockDim.y) {
      reinterpret_cast<uint2*>(
          ByteAt(values, row, head * kScaleBlock))[threadIdx.x] = {};
      if (threadIdx.x == 0) FloatAt(scales, row, head) = ScaleOfBlock(0);
    }
  }
}

struct Params : AttentionBackwardProblem {
  TiledProblem tiles;
  Operand out_rows, grad_rows;
  float* deltas;
  Divider tokens;  // Of a batch's row.
};

template <typename A>
__global__ void __launch_bounds__(kTileThreads, 2)
    PrepareTilesKernel(const __grid_constant__ Params p, Overlap overlap) {
  struct Loaded {
    typename A::Raw out, grad_out;
  };
  const Tile<A> tile(p.tiles);
  WaitAndLaunchNext(overlap);
  const Span inside = QueriesInside(p);
  Floats deltas = {}, magnitudes = {};
  tile.Write(
      p.tiles.y,
      [&](int i) {
        return Loaded{tile.Load(p.out_rows, i), tile.Load(p.grad_rows, i)};
      },
      [&](int i, const Loaded& in) {
        const Floats out = A::Widen(in.out, p.out),
                     grad_out = A::Widen(in.grad_out, p.grad_out);
        TREADLE_UNROLLED (j, kPack) {
          deltas[i] = fmaf(out[j], grad_out[j], deltas[i]);
          magnitudes[i] += fabsf(out[j]);
        }
        // Or the compiler would keep the inputs until after the tile's stores.
        asm volatile("" : "+f"(deltas[i]), "+f"(magnitudes[i]));
        return out;
      });
  // Two lanes have each of the eight rows.
  float delta = ReduceOneEach<Sum, kTilePacks>(deltas.value);
  const float magnitude = ReduceOneEach<Sum, kTilePacks>(magnitudes.value);
  const unsigned head = tile.place().across,
                 half = tile.place().pack_across / kPack;
  int64_t batch = tile.RowAt(threadIdx.x % kPack);
  if (batch >= p.tiles.rows) return;
  const int64_t token = p.tokens.Split(batch);
  if (SeesNoKey(magnitude, inside, token)) {
    delta = 0;
    ZeroHead(p.grad_query, p.grad_query.Offset(batch, token, head), p.key_width,
             half, 2);
  }
  if (half == 0) p.deltas[DeltaOffset(p, batch, head) + token] = delta;
}

Operand RowsOfTokens(const Heads& heads, const AttentionProblem& p) {
  return {heads,
          {p.query_tokens > 1 ? heads.token_stride : heads.batch_stride}};
}

}  // namespace

treadle_status FillFloat8OutsideSequences(const Context& context,
                                          const AttentionProblem& p) {
  const bool has_any =
      p.packed() || p.batch() * p.query_tokens % kScaleBlock != 0;
  return Launch(FillFloat8Kernel,
                {has_any ? kScaleBlock : 0, dim3(kTilePacks, kTilePacks)},
                context, p.device, p);
}

treadle_status PrepareQueriesInTiles(const Context& context,
                                     const AttentionBackwardProblem& p,
                                     float* deltas) {
  const int64_t rows = p.batch() * p.query_tokens,
                down = CeilDiv(rows, kScaleBlock);
  const Params params{p,
                      {p.device,
                       rows,
                       p.heads * kScaleBlock,
                       down,
                       p.heads,
                       {.transposed = p.float8}},
                      RowsOfTokens(p.out, p),
                      RowsOfTokens(p.grad_out, p),
                      deltas,
                      Divider(p.query_tokens)};
  return Launch(p.out.dtype == kBF16
                    ? PrepareTilesKernel<Access<kBF16, Layout::kPacks>>
                    : PrepareTilesKernel<Access<kF16, Layout::kPacks>>,
                {down * p.heads, kTileThreads}, context, p.device, params);
}

}  // namespace treadle::cuda
