// The gradients of a chunk's inputs, from what the scans have left. A block
// takes one key head of one chunk, and a warp 16 tokens. With W the terms that
// T multiplies and dS' the gradient of the state after the chunk:
//
//   dP = G * dO U^T, and dA = -beta * G * dW U^T below the diagonal
//   dQ = exp(c) * dO S^T + dP K
//   dK = exp(c' - c) * U dS'^T - beta * exp(c) * dW S^T
//        + dP^T Q + (dA + dA^T) K
//   dV = beta * dW
//
// Each of those terms carries the decay from one place to a later one. Its
// product with the query or key is its share of each log_decay between them.
#include <cstdint>

#include "backends/cuda/native/delta_rule_chunks.cuh"
#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda {
namespace {

using Params = Chunked<DeltaRuleBackwardProblem>;
using HeadRows = WarpRows<kHeadWidth>;
using OneBlock = WarpRows<kBlockSide>;

struct PairMemory {
  Triangle grad_scores, grad_system;  // dP and dA.
  // The shares of log_decay. Those of pairs are by the later token's block and
  // the earlier token.
  float of_pairs[kChunkBlocks][kChunk];
  float up_to[kChunk], after[kChunk];
  float of_whole_chunk[kChunkBlocks];
  float grad_beta[kChunk];
};

// It fits in the 99 KB that the smallest GPUs give a block.
struct GradientMemory {
  ChunkTile query, key, upstream, updates, grad_terms;
  union {
    ChunkTile half_state;
    PairMemory pairs;
  };
  ChunkGates gates;
};
static_assert(sizeof(GradientMemory) <= 99 * 1024);

class ChunkGradients {
 public:
  TREADLE_DEVICE ChunkGradients(const Params& p, int64_t slot,
                                const SequenceSpan& chunk)
      : p_(p),
        shared_(SharedMemory<GradientMemory>()),
        gates_(shared_.gates),
        slot_(slot),
        chunk_(chunk),
        warp_(Uniform(threadIdx.x / kWarp)) {}

  TREADLE_DEVICE void Run(int64_t key_head) {
    StartCopy(shared_.query, RowsOf(p_.query, chunk_, key_head));
    StartCopy(shared_.key, RowsOf(p_.key, chunk_, key_head));
    for (int64_t h = 0; h < p_.group(); ++h) AddHead(key_head * p_.group() + h);
    StoreThroughNorm(grad_query_, shared_.query, gates_.query_norm,
                     RowsOf(p_.grad_query, chunk_, key_head));
    StoreThroughNorm(grad_key_, shared_.key, gates_.key_norm,
                     RowsOf(p_.grad_key, chunk_, key_head));
  }

 private:
  // What a thread has summed for the gates' gradients.
  struct Shares {
    OfRows up_to, after, grad_beta;
    float of_whole_chunk = 0;
  };

  TREADLE_DEVICE int TokenOf(int r) const {
    return warp_ * kBlockSide + HeadRows::RowOf(r);
  }

  TREADLE_DEVICE void AddHead(int64_t head) {
    ScannedChunk& scanned = p_.memory.scanned[slot_ * p_.heads + head];
    if (threadIdx.x == 0) {
      PrefetchBytes(scanned.state, sizeof(scanned.state));
      PrefetchBytes(scanned.grad_state, sizeof(scanned.grad_state));
    }
    StartCopy(shared_.upstream, RowsOf(p_.grad_out, chunk_, head));
    StartCopy(shared_.updates, RowsOf(scanned.updates));
    StartCopy(shared_.grad_terms, RowsOf(scanned.grad_terms));
    StartCopy(shared_.gates, p_.memory.prepared[slot_ * p_.heads + head].gates);
    Shares shares;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) AddStateTerms(scanned, half, shares);
    StoreValueGradient(head);
#pragma unroll 1
    for (int earlier = 0; earlier <= warp_; ++earlier)
      AddPairs(earlier, shares);
    __syncthreads();
#pragma unroll 1
    for (int later = warp_; later < kChunkBlocks; ++later) {
      AddRows(shared_.pairs.grad_scores.LeftTransposed(warp_, later),
              shared_.query, later, grad_key_);
      AddRows(shared_.pairs.grad_system.LeftTransposed(warp_, later),
              shared_.key, later, grad_key_);
    }
    StoreGateGradients(head, shares);
  }

  static TREADLE_DEVICE void AddRows(uint4 weights, const ChunkTile& tile,
                                     int row_block, HeadRows& sums) {
    sums.AddProduct<kBlockSide>(
        [&](int, int) { return weights; },
        [&](int, int j) { return tile.Right(row_block, j); });
  }

  // Calls visit(entry, r, c) for some blocks of the warp's rows of a tile.
  template <int kBlocks, typename Visit>
  TREADLE_DEVICE void ForEntries(const ChunkTile& x, int first,
                                 Visit visit) const {
    TREADLE_UNROLLED (j, kBlocks) {
      const uint4 block = x.Left(0, first + j, warp_);
      TREADLE_UNROLLED (i, 8)
        visit(EntryOf(block, i % 2, i / 2), i % 2, 4 * (first + j) + i / 2);
    }
  }

  // Adds gain_of(token) times the product of x with the loaded half of a state,
  // and returns that product's dots with the rows of `partner`.
  template <typename GainOf>
  TREADLE_DEVICE OfRows AddThroughState(const ChunkTile& x, int half,
                                        const ChunkTile& partner,
                                        GainOf gain_of, HeadRows& sums) const {
    const float gains[] = {gain_of(TokenOf(0)), gain_of(TokenOf(1))};
    OfRows dots;
    TREADLE_UNROLLED (part, kHeadBlocks / kChunkBlocks) {
      const int first = part * kChunkBlocks;
      WarpRows<kChunk> product;
      // Unrolled, it would spill registers.
#pragma unroll 1
      for (int k = 0; k < kChunkBlocks; ++k) {
        product.AddProduct<kBlockSide>(
            [&](int, int) { return x.Left(0, half * kChunkBlocks + k, warp_); },
            [&](int, int j) { return shared_.half_state.Right(k, first + j); });
      }
      ForEntries<kChunkBlocks>(partner, first, [&](float own, int r, int c) {
        const float entry = product(r, c - 4 * first);
        dots[r] = fmaf(entry, own, dots[r]);
        sums(r, c) = fmaf(entry, gains[r], sums(r, c));
      });
    }
    return dots;
  }

  // For half of the state's columns.
  TREADLE_DEVICE void AddStateTerms(ScannedChunk& scanned, int half,
                                    Shares& shares) {
    const int first = half * kChunk * kHeadWidth;
    StartCopy(shared_.half_state, RowsOf(scanned.state + first));
    AwaitBlockCopies();
    OfRows read = AddThroughState(
        shared_.upstream, half, shared_.query,
        [&](int t) { return gates_.query_gain[t]; }, grad_query_);
    OfRows recalled = AddThroughState(
        shared_.grad_terms, half, shared_.key,
        [&](int t) { return -gates_.beta[t] * gates_.key_gain[t]; }, grad_key_);
    TREADLE_UNROLLED (r, 2) {
      const int t = TokenOf(r);
      const float of_beta = -gates_.key_gain[t] * recalled[r];
      shares.grad_beta[r] += of_beta;
      shares.up_to[r] +=
          gates_.query_gain[t] * read[r] + gates_.beta[t] * of_beta;
    }
    __syncthreads();

    StartCopy(shared_.half_state, RowsOf(scanned.grad_state + first));
    AwaitBlockCopies();
    OfRows written = AddThroughState(
        shared_.updates, half, shared_.key,
        [&](int t) { return gates_.update_gain[t]; }, grad_key_);
    TREADLE_UNROLLED (r, 2)
      shares.after[r] += gates_.update_gain[TokenOf(r)] * written[r];
    TREADLE_UNROLLED (i, kChunkBlocks) {
      TREADLE_UNROLLED (panel, ChunkTile::kPanels) {
        shares.of_whole_chunk =
            DotOfPacks(shared_.half_state.OwnPack(i, panel),
                       OwnPack(RowsOf(scanned.state + first), i, panel),
                       shares.of_whole_chunk);
      }
    }
    __syncthreads();
  }

  // The pack in global memory that matches a tile's OwnPack.
  static TREADLE_DEVICE uint4& OwnPack(const ResultRows& x, int row_block,
                                       int panel) {
    return *reinterpret_cast<uint4*>(
        x.first + (row_block * kBlockSide + ChunkTile::OwnRow()) * x.stride +
        panel * ChunkTile::kPanelColumns + ChunkTile::OwnColumn());
  }

  // It also starts beta's gradient, with dW . V.
  TREADLE_DEVICE void StoreValueGradient(int64_t head) const {
    using Packs = Access<kBF16, Layout::kPacks>;
    const ResultRows values = RowsOf(p_.value, chunk_, head);
    const ResultRows to = RowsOf(p_.grad_value, chunk_, head);
    uint4 loaded[kChunkBlocks][ChunkTile::kPanels] = {};
    TREADLE_UNROLLED (i, kChunkBlocks) {
      TREADLE_UNROLLED (panel, ChunkTile::kPanels) {
        if (i * kBlockSide + ChunkTile::OwnRow() < to.rows)
          loaded[i][panel] = OwnPack(values, i, panel);
      }
    }
    TREADLE_UNROLLED (i, kChunkBlocks) {
      const int t = i * kBlockSide + ChunkTile::OwnRow();
      float dot = 0;
      TREADLE_UNROLLED (panel, ChunkTile::kPanels) {
        const uint4 pack = shared_.grad_terms.OwnPack(i, panel);
        dot = DotOfPacks(pack, loaded[i][panel], dot);
        Floats gradient = WidenPack(pack);
        TREADLE_UNROLLED (j, kPack) gradient[j] *= gates_.beta[t];
        Packs::Write({&OwnPack(to, i, panel)}, 0, t < to.rows ? kPack : 0,
                     gradient);
      }
      dot = ReduceLanes<Sum>(dot, 8);
      if (ChunkTile::OwnColumn() == 0) shared_.pairs.grad_beta[t] = dot;
    }
  }

  // The pairs of the warp's tokens with a block of earlier ones.
  TREADLE_DEVICE void AddPairs(int earlier, Shares& shares) {
    OneBlock scores, system, grad_scores, grad_system;
    TREADLE_UNROLLED (k, kHeadBlocks) {
      const uint4 keys = shared_.key.RightTransposed(earlier, k);
      const uint4 updates = shared_.updates.RightTransposed(earlier, k);
      scores.AddBlock(shared_.query.Left(0, k, warp_), keys);
      system.AddBlock(shared_.key.Left(0, k, warp_), keys);
      grad_scores.AddBlock(shared_.upstream.Left(0, k, warp_), updates);
      grad_system.AddBlock(shared_.grad_terms.Left(0, k, warp_), updates);
    }
    TREADLE_UNROLLED (c, OneBlock::kOwnColumns) {
      const int j = earlier * kBlockSide + OneBlock::ColumnOf(c);
      float of_column = 0;
      TREADLE_UNROLLED (r, 2) {
        const int i = TokenOf(r);
        const float gain =
            i >= j ? FastExp(gates_.log_decay[i] - gates_.log_decay[j]) *
                         gates_.key_norm[j]
                   : 0;
        const float without_beta =
            i > j ? -grad_system(r, c) * gain * gates_.key_norm[i] : 0;
        grad_scores(r, c) *= gain * gates_.query_norm[i] * p_.scale;
        grad_system(r, c) = without_beta * gates_.beta[i];
        shares.grad_beta[r] += without_beta * system(r, c);
        // No decay lies between a token and itself.
        const float share = i > j ? grad_scores(r, c) * scores(r, c) +
                                        grad_system(r, c) * system(r, c)
                                  : 0;
        shares.up_to[r] += share;
        of_column += share;
      }
      TREADLE_UNROLLED (level, 3)
        of_column += __shfl_xor_sync(kAllLanes, of_column, 4 << level);
      if (OneBlock::RowOf(0) == 0) shared_.pairs.of_pairs[warp_][j] = of_column;
    }
    const auto same = [](float entry, int, int) { return entry; };
    const uint4 of_queries = grad_scores.Block(0, 0, same);
    const uint4 of_keys = grad_system.Block(0, 0, same);
    shared_.pairs.grad_scores.Store(earlier, warp_, of_queries);
    shared_.pairs.grad_system.Store(earlier, warp_, of_keys);
    TREADLE_UNROLLED (j, kHeadBlocks) {
      const uint4 keys = shared_.key.Right(earlier, j);
      grad_query_.AddBlock(of_queries, keys, j);
      grad_key_.AddBlock(of_keys, keys, j);
    }
  }

  // A pair's share counts up to its later token, less up to its earlier one.
  TREADLE_DEVICE void StoreGateGradients(int64_t head,
                                         const Shares& shares) const {
    PairMemory& pairs = shared_.pairs;
    TREADLE_UNROLLED (r, 2) {
      const int t = TokenOf(r);
      float up_to = shares.up_to.Total(r);
      const float after = shares.after.Total(r);
      const float grad_beta = shares.grad_beta.Total(r);
      if (OneBlock::ColumnOf(0) != 0) continue;
      for (int later = warp_; later < kChunkBlocks; ++later)
        up_to -= pairs.of_pairs[later][t];
      pairs.up_to[t] = up_to;
      pairs.after[t] = after;
      pairs.grad_beta[t] += grad_beta;
    }
    const float of_whole_chunk = Sum::OverWarp(shares.of_whole_chunk);
    if (threadIdx.x % kWarp == 0) {
      pairs.of_whole_chunk[warp_] =
          of_whole_chunk * FastExp(gates_.log_decay[kChunk - 1]);
    }
    __syncthreads();
    if (const int t = threadIdx.x; t < chunk_.size()) {
      float sum = 0;
      TREADLE_UNROLLED (i, kChunkBlocks) sum += pairs.of_whole_chunk[i];
#pragma unroll 16
      for (int i = 0; i < kChunk; ++i)
        sum += i >= t ? pairs.up_to[i] : pairs.after[i];
      const auto store = [&](const Heads& x, float value) {
        StoreFloat(x, x.Offset(chunk_.batch, chunk_.begin + t, head), value);
      };
      store(p_.grad_log_decay, sum);
      store(p_.grad_beta, pairs.grad_beta[t]);
    }
    __syncthreads();
  }

  // A normalised row does not change along itself.
  TREADLE_DEVICE void StoreThroughNorm(HeadRows& gradient, const ChunkTile& x,
                                       const float (&norms)[kChunk],
                                       ResultRows to) const {
    if (p_.normalizes) {
      OfRows along;
      ForEntries<kHeadBlocks>(x, 0, [&](float own, int r, int c) {
        along[r] = fmaf(gradient(r, c), own, along[r]);
      });
      TREADLE_UNROLLED (r, 2)
        along[r] = along.Total(r) * norms[TokenOf(r)] * norms[TokenOf(r)];
      ForEntries<kHeadBlocks>(x, 0, [&](float own, int r, int c) {
        gradient(r, c) = fmaf(-along[r], own, gradient(r, c));
      });
    }
    to.first += warp_ * kBlockSide * to.stride;
    to.rows -= warp_ * kBlockSide;
    gradient.Store(to, [](int) { return 1.0F; });
  }

  const Params& p_;
  GradientMemory& shared_;
  const ChunkGates& gates_;
  int64_t slot_;
  SequenceSpan chunk_;
  int warp_;
  HeadRows grad_query_, grad_key_;
};

__global__ void __launch_bounds__(kCopiers, 2)
    ChunkGradientsKernel(const __grid_constant__ Params p, Overlap overlap) {
  const int64_t slot = blockIdx.x / p.key_heads;
  WaitAndLaunchNext(overlap);
  const SequenceSpan chunk = DeltaChunks{p.sequences}.ChunkAt(slot);
  if (chunk.size() > 0)
    ChunkGradients(p, slot, chunk).Run(blockIdx.x % p.key_heads);
}

}  // namespace

treadle_status DifferentiateChunks(const Context& context, const Params& p) {
  return Launch(ChunkGradientsKernel,
                {DeltaChunks{p.sequences}.slots() * p.key_heads, kCopiers,
                 sizeof(GradientMemory)},
                context, p.device, p);
}

}  // namespace treadle::cuda
