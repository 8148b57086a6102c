// The steps around attention's main kernels that write its result in float8. A
// tile is as wide as two heads, one, or half of one.
#include <algorithm>

#include "backends/cuda/native/attention_deltas.cuh"
#include "backends/cuda/native/attention_steps.h"
#include "backends/cuda/native/fp8_tiles.cuh"
#include "backends/cuda/native/outside_sequences.cuh"

namespace treadle::cuda {
namespace {

// Sixteen lanes write a scale block.
__global__ void FillFloat8Kernel(const __grid_constant__ AttentionProblem p,
                                 Overlap overlap) {
  WaitAndLaunchNext(overlap);
  const int64_t tokens = p.batch() * p.query_tokens;
  const Span inside = p.packed() ? QueriesInside(p) : Span{0, tokens};
  const auto& [values, scales, has_square_blocks] = p.float8;
  for (int64_t i = blockIdx.x; i < RoundUp(tokens, kScaleBlock) - inside.size();
       i += gridDim.x) {
    const int64_t row = i < inside.begin ? i : i + inside.size();
    for (int64_t block = threadIdx.y;
         block * kScaleBlock < p.heads * p.value_width; block += blockDim.y) {
      reinterpret_cast<uint2*>(
          ByteAt(values, row, block * kScaleBlock))[threadIdx.x] = {};
      if (threadIdx.x == 0) FloatAt(scales, row, block) = ScaleOfBlock(0);
    }
  }
}

struct Params : AttentionBackwardProblem {
  TiledProblem tiles;
  Operand out_rows, grad_rows;
  float* deltas;
  Divider tokens;  // Of a batch's row.
};

// A block takes the tiles of whole heads.
template <typename A, int kHeadSize>
__global__ void __launch_bounds__(kTileThreads, 2)
    PrepareTilesKernel(const __grid_constant__ Params p, Overlap overlap) {
  constexpr int kTiles = std::max(kHeadSize / int{kScaleBlock}, 1);
  constexpr int kLanes = std::min(kHeadSize / kPack, kTilePacks);  // Of a head.
  struct Loaded {
    typename A::Raw out, grad_out;
  };
  WaitAndLaunchNext(overlap);
  const Span inside = QueriesInside(p);
  DeltaParts total;  // Lane i has that of the thread's row i % 8.
#pragma unroll 1
  for (int part = 0; part < kTiles; ++part) {
    const Tile<A> tile(p.tiles, blockIdx.x * kTiles + part);
    Floats deltas, magnitudes;
    tile.Write(
        p.tiles.y,
        [&](int i) {
          return Loaded{tile.Load(p.out_rows, i), tile.Load(p.grad_rows, i)};
        },
        [&](int i, const Loaded& in) {
          const Floats out = A::Widen(in.out, p.out);
          DeltaParts own;
          own.Add(out, A::Widen(in.grad_out, p.grad_out));
          // Or the compiler would keep the inputs until after the tile's
          // stores.
          asm volatile("" : "+f"(own.delta), "+f"(own.magnitude));
          deltas[i] = own.delta;
          magnitudes[i] = own.magnitude;
          return out;
        });
    total.delta += ReduceOneEach<Sum, kLanes>(deltas.value);
    total.magnitude += ReduceOneEach<Sum, kLanes>(magnitudes.value);
  }
  const Tile<A> first(p.tiles, blockIdx.x * kTiles);
  const int head = first.pack() / (kHeadSize / kPack);
  int64_t batch = first.RowAt(threadIdx.x % kPack);
  if (batch >= p.tiles.rows) return;
  const int64_t token = p.tokens.Split(batch);
  total.Store(p, p.deltas, inside, {batch, token, head},
              threadIdx.x % kLanes / kPack, kLanes / kPack);
}

template <DataType kDtype>
Kernel<Params> PrepareTilesKernelFor(int64_t head_size) {
  using A = Access<kDtype, Layout::kPacks>;
  return head_size == 64    ? PrepareTilesKernel<A, 64>
         : head_size == 128 ? PrepareTilesKernel<A, 128>
                            : PrepareTilesKernel<A, 256>;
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
                width = p.heads * p.value_width,
                down = CeilDiv(rows, kScaleBlock);
  const Params params{p,
                      {p.device,
                       rows,
                       width,
                       down,
                       width / kScaleBlock,
                       {.transposed = p.float8}},
                      RowsOfTokens(p.out, p),
                      RowsOfTokens(p.grad_out, p),
                      deltas,
                      Divider(p.query_tokens)};
  return Launch(p.out.dtype == kBF16
                    ? PrepareTilesKernelFor<kBF16>(p.value_width)
                    : PrepareTilesKernelFor<kF16>(p.value_width),
                {down * width / std::max<int64_t>(p.value_width, kScaleBlock),
                 kTileThreads},
                context, p.device, params);
}

}  // namespace treadle::cuda
