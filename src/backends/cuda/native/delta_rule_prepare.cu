// A chunk's gates, T and P. A block takes one key head of one chunk, and a warp
// 16 rows of each transposed triangle, from the diagonal on.
//
// The blocks on T's diagonal are found by substitution in f32, and the others
// by substitution of whole blocks, with each factor in two bf16 parts. Repeated
// squaring would lose all precision where keys are alike.
#include <cstdint>

#include "backends/cuda/native/delta_rule_chunks.cuh"
#include "backends/cuda/native/loaded_float.cuh"
#include "backends/cuda/native/silu.cuh"

namespace treadle::cuda {
namespace {

// A decay this strong is already zero in f32, and the bound keeps the
// differences of the running sums finite and precise.
constexpr float kLeastLogDecay = -100;
// It has the fewest blocks, so it also finds the gates.
constexpr int kGateWarp = kChunkBlocks - 1;

using OneBlock = WarpRows<kBlockSide>;

// A block as an operand, and what its rounding lost.
struct SplitBlock {
  uint4 high, low;
};

// Row j and column i of the system have the share of token j's update that
// token i's subtracts.
struct SystemMemory {
  // On the diagonal they have T's blocks instead.
  Triangle high, low;
  // The padding spreads a warp's stores over the banks.
  alignas(16) float diagonal[kChunkBlocks][kBlockSide][kBlockSide + 8];
};

struct PrepareMemory {
  union {
    ChunkTile tiles[2];  // The queries and the keys.
    SystemMemory system;
  };
  alignas(16) float log_decay[kChunk], beta[kChunk];
  alignas(16) float query_norm[kChunk], key_norm[kChunk];
};

// pair_of(i) gives the two entries of the operand's i-th word.
template <typename PairOf>
TREADLE_DEVICE SplitBlock Split(PairOf pair_of) {
  uint32_t high[4], low[4];
  TREADLE_UNROLLED (i, 4) {
    const float2 x = pair_of(i);
    high[i] = NarrowPair(x.x, x.y, kBF16);
    low[i] = NarrowPair(x.x - WidenHalf(high[i], false, kBF16),
                        x.y - WidenHalf(high[i], true, kBF16), kBF16);
  }
  return {{high[0], high[1], high[2], high[3]},
          {low[0], low[1], low[2], low[3]}};
}

TREADLE_DEVICE SplitBlock Split(OneBlock& x, float factor = 1) {
  return Split([&](int i) {
    return float2{factor * x(i % 2, i / 2 * 2),
                  factor * x(i % 2, i / 2 * 2 + 1)};
  });
}

class ChunkPreparer {
 public:
  TREADLE_DEVICE ChunkPreparer(const Chunked<DeltaRuleInputs>& p,
                               const SequenceSpan& chunk)
      : p_(p),
        shared_(SharedMemory<PrepareMemory>()),
        system_(shared_.system),
        chunk_(chunk),
        warp_(Uniform(threadIdx.x / kWarp)),
        lane_(threadIdx.x % kWarp) {}

  TREADLE_DEVICE void Run(int64_t slot, int key_head) {
    const int group =
        static_cast<int>(p_.heads) / static_cast<int>(p_.key_heads);
    StartCopy(shared_.tiles[0], RowsOf(p_.query, chunk_, key_head));
    StartCopy(shared_.tiles[1], RowsOf(p_.key, chunk_, key_head));
    if (warp_ == kGateWarp) LoadGates(key_head * group);
    AwaitBlockCopies();
    FindDots(shared_.tiles[0], shared_.tiles[1]);
#pragma unroll 1
    for (int left = group; left > 0; --left) {
      const int head = (key_head + 1) * group - left;
      PreparedChunk& to = p_.memory.prepared[slot * p_.heads + head];
      if (warp_ == kGateWarp) {
        SumGates();
        if (left > 1) LoadGates(head + 1);
      }
      __syncthreads();
      if (warp_ == kGateWarp) StoreGates(to.gates);
      Weigh(to.scores);
      InvertDiagonal();
      __syncthreads();
      Substitute(to.inverse);
    }
  }

 private:
  // Calls visit(n) for the warp's blocks, which lie n from the diagonal.
  template <typename Visit>
  TREADLE_DEVICE void ForBlocks(Visit visit) const {
    TREADLE_UNROLLED (n, kChunkBlocks) {
      if (n > 0 && warp_ + n >= kChunkBlocks) break;
      visit(n);
    }
  }

  TREADLE_DEVICE void FindDots(const ChunkTile& query, const ChunkTile& key) {
    uint4 own[kHeadBlocks];
    TREADLE_UNROLLED (k, kHeadBlocks) own[k] = key.Left(0, k, warp_);
    OneBlock among_queries;
    ForBlocks([&](int n) {
      TREADLE_UNROLLED (k, kHeadBlocks) {
        const uint4 queries = query.RightTransposed(warp_ + n, k);
        with_queries_[n].AddBlock(own[k], queries);
        with_keys_[n].AddBlock(own[k], n == 0
                                           ? Crossed(own[k])
                                           : key.RightTransposed(warp_ + n, k));
        if (n == 0) among_queries.AddBlock(Crossed(queries), queries);
      }
    });
    StoreNorms(among_queries, shared_.query_norm);
    StoreNorms(with_keys_[0], shared_.key_norm);
  }

  // The diagonal of `dots` has the sums of squares.
  TREADLE_DEVICE void StoreNorms(OneBlock& dots, float (&norms)[kChunk]) const {
    const int row = OneBlock::RowOf(0);
    if (row / 2 != lane_ % 4) return;
    TREADLE_UNROLLED (r, 2) {
      const float squares = row % 2 == 0 ? dots(r, 2 * r) : dots(r, 2 * r + 1);
      norms[warp_ * kBlockSide + OneBlock::RowOf(r)] =
          p_.normalizes ? rsqrtf(squares + DeltaRuleInputs::kNormEps) : 1;
    }
  }

  // A lane has two neighbouring tokens.
  TREADLE_DEVICE void LoadGates(int head) {
    TREADLE_UNROLLED (i, 2) {
      const auto load = [&](const Heads& x) {
        const int t = 2 * lane_ + i;
        return StartLoad(x, x.Offset(chunk_.batch, chunk_.begin + t, head),
                         t < chunk_.size());
      };
      log_decay_[i] = load(p_.log_decay);
      beta_[i] = load(p_.beta);
    }
  }

  TREADLE_DEVICE void SumGates() const {
    const float first = AtLeast(log_decay_[0].Of(p_.log_decay), kLeastLogDecay);
    const float second =
        AtLeast(log_decay_[1].Of(p_.log_decay), kLeastLogDecay);
    const float own = SumOfLanes<false>(first + second) + first;
    OwnPair(shared_.log_decay) = {own, own + second};
    OwnPair(shared_.beta) = {beta_[0].Of(p_.beta), beta_[1].Of(p_.beta)};
  }

  TREADLE_DEVICE float2& OwnPair(float (&x)[kChunk]) const {
    return reinterpret_cast<float2*>(x)[lane_];
  }

  TREADLE_DEVICE void StoreGates(ChunkGates& to) const {
    TREADLE_UNROLLED (half, 2) {
      const int t = half * kWarp + lane_;
      const float own = shared_.log_decay[t];
      const float query_norm = shared_.query_norm[t];
      const float key_norm = shared_.key_norm[t];
      to.log_decay[t] = own;
      to.beta[t] = shared_.beta[t];
      to.query_norm[t] = query_norm;
      to.key_norm[t] = key_norm;
      to.query_gain[t] = FastExp(own) * query_norm * p_.scale;
      to.key_gain[t] = FastExp(own) * key_norm;
      to.update_gain[t] =
          FastExp(shared_.log_decay[kChunk - 1] - own) * key_norm;
    }
  }

  // Makes P and the system of the dots.
  TREADLE_DEVICE void Weigh(Triangle& to) {
    ForBlocks([&](int n) {
      OneBlock scores, shares;
      scores.ForEach([&](float& score, int r, int c) {
        const int j = warp_ * kBlockSide + OneBlock::RowOf(r);
        const int i = (warp_ + n) * kBlockSide + OneBlock::ColumnOf(c);
        const float gain =
            FastExp(shared_.log_decay[i] - shared_.log_decay[j]) *
            shared_.key_norm[j];
        shares(r, c) = with_keys_[n](r, c) * gain *
                       (shared_.key_norm[i] * shared_.beta[i]);
        if (n > 0 || i >= j) {
          score = with_queries_[n](r, c) * gain *
                  (shared_.query_norm[i] * p_.scale);
        }
      });
      to.Store(warp_, warp_ + n,
               scores.Block(0, 0, [](float score, int, int) { return score; }));
      if (n > 0) {
        const SplitBlock split = Split(shares);
        system_.high.Store(warp_, warp_ + n, split.high);
        system_.low.Store(warp_, warp_ + n, split.low);
        return;
      }
      shares.ForEach([&](float share, int r, int c) {
        system_.diagonal[warp_][OneBlock::RowOf(r)][OneBlock::ColumnOf(c)] =
            share;
      });
    });
  }

  // Two lanes find each row, and keep half of it each.
  TREADLE_DEVICE void InvertDiagonal() const {
    __syncwarp();
    int row = lane_ % kBlockSide;
    // Or the compiler would keep the unit vector from head to head.
    asm volatile("" : "+r"(row));
    float x[kBlockSide];
    TREADLE_UNROLLED (i, kBlockSide) x[i] = i == row ? 1 : 0;
    TREADLE_UNROLLED (j, kBlockSide) {
      TREADLE_UNROLLED (quad, kBlockSide / 4) {
        if (4 * quad + 3 <= j) continue;
        const float4 loaded =
            reinterpret_cast<const float4*>(system_.diagonal[warp_][j])[quad];
        const float shares[] = {loaded.x, loaded.y, loaded.z, loaded.w};
        TREADLE_UNROLLED (i, 4) {
          if (4 * quad + i > j)
            x[4 * quad + i] = fmaf(-shares[i], x[j], x[4 * quad + i]);
        }
      }
    }
    const SplitBlock half = Split([&](int i) {
      return lane_ < kBlockSide ? float2{x[2 * i], x[2 * i + 1]}
                                : float2{x[2 * i + 8], x[2 * i + 9]};
    });
    reinterpret_cast<uint4*>(system_.high.Block(warp_, warp_))[lane_] =
        half.high;
    reinterpret_cast<uint4*>(system_.low.Block(warp_, warp_))[lane_] = half.low;
  }

  TREADLE_DEVICE void AddProduct(const SplitBlock& left, int earlier, int later,
                                 OneBlock& sums) const {
    const uint4 high = system_.high.Right(earlier, later);
    sums.AddBlock(left.low, high);
    sums.AddBlock(left.high, system_.low.Right(earlier, later));
    sums.AddBlock(left.high, high);
  }

  // Each block of the warp's rows is minus the earlier ones' products with the
  // system, times the block on the diagonal below it.
  TREADLE_DEVICE void Substitute(Triangle& to) const {
    SplitBlock own[kChunkBlocks];
    own[0] = {system_.high.Left(warp_, warp_), system_.low.Left(warp_, warp_)};
    ForBlocks([&](int n) {
      if (n > 0) {
        OneBlock sums, block;
        TREADLE_UNROLLED (k, n) AddProduct(own[k], warp_ + k, warp_ + n, sums);
        AddProduct(Split(sums, -1), warp_ + n, warp_ + n, block);
        own[n] = Split(block);
      }
      to.Store(warp_, warp_ + n, own[n].high);
    });
  }

  const Chunked<DeltaRuleInputs>& p_;
  PrepareMemory& shared_;
  SystemMemory& system_;
  const SequenceSpan chunk_;
  const int warp_, lane_;
  OneBlock with_queries_[kChunkBlocks], with_keys_[kChunkBlocks];
  LoadedFloat log_decay_[2] = {}, beta_[2] = {};
};

__global__ void __launch_bounds__(kCopiers, 4)
    PrepareKernel(const __grid_constant__ Chunked<DeltaRuleInputs> p,
                  Overlap overlap) {
  const auto key_heads = static_cast<unsigned>(p.key_heads);
  const int64_t slot = blockIdx.x / key_heads;
  WaitAndLaunchNext(overlap);
  const SequenceSpan chunk = DeltaChunks{p.sequences}.ChunkAt(slot);
  if (chunk.size() > 0)
    ChunkPreparer(p, chunk).Run(slot, blockIdx.x % key_heads);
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
