// A chunk's gates, T and P. A block takes one key head of one chunk, and a warp
// the products of 16 keys.
#include <cstdint>

#include "backends/cuda/native/delta_rule_chunks.cuh"
#include "backends/cuda/native/reduce.cuh"
#include "backends/cuda/native/silu.cuh"

namespace treadle::cuda {
namespace {

// A decay this strong is already zero in f32, and the bound keeps the
// differences of the running sums finite and precise.
constexpr float kLeastLogDecay = -100;

struct PrepareMemory {
  ChunkTile query, key;
  // system[j][i] is the share of token j's update that token i's subtracts.
  // The padding spreads a warp's stores over the banks.
  alignas(16) float system[kChunk][kChunk + 8];
  float given_log_decay[kChunk];
  ChunkGates gates;
};

TREADLE_DEVICE void FindNorms(ChunkTile& tile, bool normalizes,
                              float (&norms)[kChunk]) {
  TREADLE_UNROLLED (i, kChunkBlocks) {
    float squares = 0;
    TREADLE_UNROLLED (panel, ChunkTile::kPanels)
      squares =
          DotOfPacks(tile.OwnPack(i, panel), tile.OwnPack(i, panel), squares);
    squares = ReduceLanes<Sum>(squares, 8);
    if (ChunkTile::OwnColumn() == 0) {
      norms[i * kBlockSide + ChunkTile::OwnRow()] =
          normalizes ? rsqrtf(squares + DeltaRuleInputs::kNormEps) : 1;
    }
  }
}

// A thread for each token fills the gates, and copies them to `to`.
TREADLE_DEVICE void FindGates(const DeltaRuleInputs& p,
                              const SequenceSpan& chunk, int64_t head,
                              PrepareMemory& shared, ChunkGates& to) {
  ChunkGates& gates = shared.gates;
  const int t = threadIdx.x % kChunk;
  const Heads& x = threadIdx.x < kChunk ? p.log_decay : p.beta;
  const float given =
      t < chunk.size()
          ? LoadFloat(x, x.Offset(chunk.batch, chunk.begin + t, head))
          : 0;
  if (threadIdx.x < kChunk) {
    shared.given_log_decay[t] = AtLeast(given, kLeastLogDecay);
  } else {
    to.beta[t] = gates.beta[t] = given;
  }
  __syncthreads();
  if (threadIdx.x < kChunk) {
    float own = 0, total = 0;
    TREADLE_UNROLLED (i, kChunk) {
      total += shared.given_log_decay[i];
      if (i == t) own = total;
    }
    const float query_norm = gates.query_norm[t], key_norm = gates.key_norm[t];
    to.log_decay[t] = gates.log_decay[t] = own;
    to.query_norm[t] = query_norm;
    to.key_norm[t] = key_norm;
    to.query_gain[t] = FastExp(own) * query_norm * p.scale;
    to.key_gain[t] = FastExp(own) * key_norm;
    to.update_gain[t] = FastExp(total - own) * key_norm;
  }
  __syncthreads();
}

// A thread finds one column of T by substitution, in f32. Repeated squaring on
// tensor cores would lose all precision where keys are alike.
TREADLE_DEVICE void Invert(const PrepareMemory& shared, Triangle& inverse) {
  int column = threadIdx.x;
  // Or the compiler would keep the unit vector from head to head, and spill it.
  asm volatile("" : "+r"(column));
  float x[kChunk];
  TREADLE_UNROLLED (i, kChunk) x[i] = i == column ? 1 : 0;
  const auto eliminate = [&](int j) {
    TREADLE_UNROLLED (quad, kChunk / 4) {
      if (4 * quad + 3 <= j) continue;
      const float4 loaded =
          reinterpret_cast<const float4*>(shared.system[j])[quad];
      const float shares[] = {loaded.x, loaded.y, loaded.z, loaded.w};
      TREADLE_UNROLLED (i, 4) {
        if (4 * quad + i > j)
          x[4 * quad + i] = fmaf(-shares[i], x[j], x[4 * quad + i]);
      }
    }
  };
  if (column < kWarp) {
    TREADLE_UNROLLED (j, kWarp) eliminate(j);
  }
  TREADLE_UNROLLED (j, kWarp) eliminate(kWarp + j);
  TREADLE_UNROLLED (eighth, kChunk / 8) {
    if (eighth / 2 < column / kBlockSide) continue;
    const auto pair = [&](int i) {
      return NarrowPair(x[8 * eighth + i], x[8 * eighth + i + 1], kBF16);
    };
    reinterpret_cast<uint4*>(inverse.Block(
        column / kBlockSide,
        eighth / 2))[eighth % 2 * kBlockSide + column % kBlockSide] = {
        pair(0), pair(2), pair(4), pair(6)};
  }
}

__global__ void __launch_bounds__(kCopiers, 3)
    PrepareKernel(const __grid_constant__ Chunked<DeltaRuleInputs> p,
                  Overlap overlap) {
  auto& shared = SharedMemory<PrepareMemory>();
  const ChunkGates& gates = shared.gates;
  const int warp = Uniform(threadIdx.x / kWarp);
  const int64_t slot = blockIdx.x / p.key_heads;
  const int64_t key_head = blockIdx.x % p.key_heads;
  WaitAndLaunchNext(overlap);
  const SequenceSpan chunk = DeltaChunks{p.sequences}.ChunkAt(slot);
  if (chunk.size() == 0) return;
  StartCopy(shared.query, RowsOf(p.query, chunk, key_head));
  StartCopy(shared.key, RowsOf(p.key, chunk, key_head));
  AwaitBlockCopies();
  FindNorms(shared.query, p.normalizes, shared.gates.query_norm);
  FindNorms(shared.key, p.normalizes, shared.gates.key_norm);
  using Dots = WarpRows<kChunk>;
  Dots with_queries, with_keys;
  with_queries.AddDots(shared.key, warp, shared.query);
  with_keys.AddDots(shared.key, warp, shared.key);

  for (int64_t head = key_head * p.group(); head < (key_head + 1) * p.group();
       ++head) {
    PreparedChunk& to = p.memory.prepared[slot * p.heads + head];
    FindGates(p, chunk, head, shared, to.gates);
    TREADLE_UNROLLED (later, kChunkBlocks) {
      if (later < warp) continue;
      to.scores.Store(
          warp, later,
          with_queries.Block(0, later, [&](float dot, int r, int c) {
            const int j = warp * kBlockSide + Dots::RowOf(r),
                      i = Dots::ColumnOf(c);
            const float gain =
                FastExp(gates.log_decay[i] - gates.log_decay[j]) *
                gates.key_norm[j];
            shared.system[j][i] =
                with_keys(r, c) * gain * gates.key_norm[i] * gates.beta[i];
            return i >= j ? dot * gain * gates.query_norm[i] * p.scale : 0;
          }));
    }
    __syncthreads();
    if (threadIdx.x < kChunk) Invert(shared, to.inverse);
  }
}

}  // namespace

treadle_status PrepareChunks(const Context& context,
                             const Chunked<DeltaRuleInputs>& p) {
  return Launch(PrepareKernel,
                {DeltaChunks{p.sequences}.slots() * p.key_heads, kCopiers,
                 sizeof(PrepareMemory)},
                context, p.device, p);
}

}  // namespace treadle::cuda
