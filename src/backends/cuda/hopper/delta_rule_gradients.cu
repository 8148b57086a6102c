// The gradients of a chunk's inputs, by the formulas that head
// native/delta_rule_gradients.cu. A block takes one key head of one chunk. Its
// first warpgroup has dQ and dP, and its second dK and dA. Those are alike, so
// both run the same code for them.
#include <cstddef>
#include <cstdint>

#include "backends/cuda/hopper/delta_rule.cuh"
#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda::hopper {
namespace {

using Params = MappedChunks<DeltaRuleBackwardProblem>;
using RowTile = SharedTile<kChunk, kHeadWidth>;
using StateTile = SharedTile<kHeadWidth, kHeadWidth>;
using HeadSums = Sums<kHeadWidth>;
using HeadFragments = Fragments<kHeadWidth>;

constexpr int kGroups = 2;

// Each array of kGroups has an entry for each warpgroup.
struct Memory {
  RowTile inputs[kGroups];    // Q and K.
  RowTile upstream[kGroups];  // dO and dW.
  RowTile updates, values;
  StateTile state, grad_state;
  SharedTile<kChunk, kChunk> grad_pairs[kGroups];  // dP and dA.
  ChunkGates gates;
  // The shares of log_decay. Those of pairs are by the later token's warp and
  // the earlier token.
  alignas(8) float of_pairs[kGroups * kGroupWarps][kChunk];
  alignas(8) float up_to[kGroups][kChunk], after[kChunk];
  float of_whole_chunk[kGroupWarps];
  float grad_beta[kGroups][kChunk];
  // For the inputs, for what the first products need, and for the rest.
  Barrier has_inputs, has_first, has_rest;
};

class GradientBlock {
 public:
  TREADLE_DEVICE GradientBlock(const Params& p, int slot,
                               const SequenceSpan& chunk)
      : p_(p),
        m_(BlockMemory<Memory>()),
        gates_(m_.gates),
        chunk_(chunk),
        first_entry_(slot * static_cast<int>(p.heads)),
        warp_(WarpOfBlock()),
        group_(warp_ / kGroupWarps),
        first_row_(warp_ % kGroupWarps * kWarpRows) {}

  TREADLE_DEVICE void Run(int key_head) {
    const int heads =
        static_cast<int>(p_.heads) / static_cast<int>(p_.key_heads);
    if (threadIdx.x == 0) {
      LoadTokens(m_.inputs[0], p_.query_map, key_head, m_.has_inputs);
      LoadTokens(m_.inputs[1], p_.key_map, key_head, m_.has_inputs);
      LoadHead(key_head * heads);
    }
    m_.has_inputs.Wait(0);
#pragma unroll 1
    for (int turn = 0; turn < heads; ++turn) {
      const int head = key_head * heads + turn;
      m_.has_first.Wait(turn);
      OfRows up_to, grad_beta;
      WeighPairs(turn, up_to, grad_beta);
      m_.has_rest.Wait(turn);
      AddReads(up_to, grad_beta);
      has_keys() ? AddWrites() : DifferentiateValues(head, grad_beta);
      Share(up_to, m_.up_to[group_]);
      Share(grad_beta, m_.grad_beta[group_]);
      FenceSharedStores();
      __syncthreads();
      if (threadIdx.x == 0 && turn + 1 < heads) LoadHead(head + 1);
      if (warp_ == 1) StoreGateGradients(head);
      __syncwarp();
      AddPairs();
    }
    StoreThroughNorm(key_head);
  }

 private:
  TREADLE_DEVICE bool has_keys() const { return group_ == 1; }
  TREADLE_DEVICE int TokenOf(int r) const {
    return first_row_ + FirstRowOfLane() + 8 * r;
  }

  TREADLE_DEVICE void LoadTokens(RowTile& tile, const HeadMap& map, int head,
                                 Barrier& barrier) const {
    StartLoad(tile, map, PlaceOf(chunk_, map, head),
              static_cast<int>(chunk_.begin), barrier);
  }

  template <typename Tile>
  TREADLE_DEVICE void LoadScanned(Tile& tile, int head, int offset,
                                  Barrier& barrier) const {
    barrier.ArriveExpecting(sizeof(Tile));
    TREADLE_UNROLLED (box, Tile::kRows / kChunk * 2) {
      const int row = box / 2 * kChunk, column = box % 2 * kPanelColumns;
      StartBoxLoad(tile.Address(row, column), p_.scanned_by_chunk, column,
                   ScannedRow(first_entry_ + head, offset) + row, barrier);
    }
  }

  TREADLE_DEVICE void LoadHead(int head) const {
    Barrier &first = m_.has_first, &rest = m_.has_rest;
    StartLoad(m_.gates, p_.memory.prepared[first_entry_ + head].gates, first);
    LoadTokens(m_.upstream[0], p_.out_map, head, first);
    LoadScanned(m_.upstream[1], head, offsetof(ScannedChunk, grad_terms),
                first);
    LoadScanned(m_.updates, head, offsetof(ScannedChunk, updates), first);
    LoadScanned(m_.state, head, offsetof(ScannedChunk, state), rest);
    LoadScanned(m_.grad_state, head, offsetof(ScannedChunk, grad_state), rest);
    LoadTokens(m_.values, p_.value_map, head, rest);
  }

  TREADLE_DEVICE void Share(const OfRows& x, float (&to)[kChunk]) const {
    TREADLE_UNROLLED (r, 2) {
      const float total = x.Total(r);
      if (FirstColumnOfLane() == 0) to[TokenOf(r)] = total;
    }
  }

  // The keys' terms have a factor of beta, and give its gradient without it.
  TREADLE_DEVICE float BetaOf(int r) const {
    return has_keys() ? gates_.beta[TokenOf(r)] : 1;
  }

  // Leaves dP or dA in shared memory.
  TREADLE_DEVICE void WeighPairs(int turn, OfRows& up_to, OfRows& grad_beta) {
    Sums<kChunk> dots, gradient;
    StartProduct<kBF16, kHeadWidth>(dots, RowsOf(m_.inputs[group_]),
                                    RowsOf(m_.inputs[1]));
    StartProduct<kBF16, kHeadWidth>(gradient, RowsOf(m_.upstream[group_]),
                                    RowsOf(m_.updates));
    const TokenGains earlier(gates_.log_decay), key_norm(gates_.key_norm);
    WaitForProducts<0>(dots, gradient);
    // Until all have used the last head's pairs and shares.
    if (turn > 0) __syncthreads();

    float of_columns[kChunk / 4] = {};
    TREADLE_UNROLLED (r, 2) {
      const int t = TokenOf(r), later = t - FirstColumnOfLane();
      const float log_decay = gates_.log_decay[t], beta = BetaOf(r);
      const float factor =
          has_keys() ? -gates_.key_norm[t] : gates_.query_norm[t] * p_.scale;
      float of_row = 0;
      TREADLE_UNROLLED (c, kChunk / 4) {
        const int i = c / 2 * 4 + 2 * r + c % 2, column = dots.ColumnOf(i);
        const float weight = gradient[i] * (FastExp(log_decay - earlier[i]) *
                                            key_norm[i] * factor);
        // No decay lies between a token and itself.
        const float share = column < later ? weight * dots[i] : 0;
        gradient[i] = column <= later - group_ ? weight * beta : 0;
        of_row += share;
        of_columns[c] = fmaf(share, beta, of_columns[c]);
      }
      up_to[r] = of_row * beta;
      grad_beta[r] = has_keys() ? of_row : 0;
    }
    Fragments<kChunk> rounded;
    rounded.Narrow<kBF16>(gradient);
    rounded.Store(m_.grad_pairs[group_], first_row_);

    // The eight lanes with the same columns halve them three times.
    TREADLE_UNROLLED (level, 3) {
      const int count = kChunk / 8 >> level, distance = 16 >> level;
      const bool is_upper = (Lane() & distance) != 0;
      TREADLE_UNROLLED (c, kChunk / 8) {
        if (c >= count) continue;
        const float low = of_columns[c], high = of_columns[c + count];
        of_columns[c] =
            (is_upper ? high : low) +
            __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
      }
    }
    reinterpret_cast<float2*>(m_.of_pairs[warp_])[Lane()] = {of_columns[0],
                                                             of_columns[1]};
  }

  // Adds gain_of(r) times the product of x with a state, and returns that
  // product's dots with the warpgroup's inputs.
  template <typename GainOf>
  TREADLE_DEVICE OfRows AddThroughState(const RowTile& x,
                                        const StateTile& state,
                                        GainOf gain_of) {
    HeadSums product;
    StartProduct<kBF16, kHeadWidth>(product, RowsOf(x), ColumnsOf(state));
    HeadFragments inputs;
    inputs.Load(m_.inputs[group_], first_row_);
    const float gains[] = {gain_of(0), gain_of(1)};
    WaitForProducts<0>(product);
    TREADLE_UNROLLED (i, product.kCount)
      sums_[i] = fmaf(product[i], gains[product.RowOf(i)], sums_[i]);
    return DotsOfRows(product, inputs);
  }

  static TREADLE_DEVICE OfRows DotsOfRows(const HeadSums& a,
                                          const HeadFragments& b) {
    OfRows dots;
    TREADLE_UNROLLED (i, a.kCount)
      dots[a.RowOf(i)] = fmaf(a[i], At(b, i), dots[a.RowOf(i)]);
    return dots;
  }

  // The terms through the state before the chunk.
  TREADLE_DEVICE void AddReads(OfRows& up_to, OfRows& grad_beta) {
    const auto gain_of = [&](int r) {
      return has_keys() ? -gates_.key_gain[TokenOf(r)]
                        : gates_.query_gain[TokenOf(r)];
    };
    OfRows dots = AddThroughState(m_.upstream[group_], m_.state, [&](int r) {
      return gain_of(r) * BetaOf(r);
    });
    TREADLE_UNROLLED (r, 2) {
      up_to[r] += gain_of(r) * dots[r] * BetaOf(r);
      if (has_keys()) grad_beta[r] += gain_of(r) * dots[r];
    }
  }

  // The keys' terms through the state after it.
  TREADLE_DEVICE void AddWrites() {
    const auto gain_of = [&](int r) { return gates_.update_gain[TokenOf(r)]; };
    OfRows dots = AddThroughState(m_.updates, m_.grad_state, gain_of);
    TREADLE_UNROLLED (r, 2) dots[r] *= gain_of(r);
    Share(dots, m_.after);
  }

  // It also finds the share of the decay over the whole chunk.
  TREADLE_DEVICE void DifferentiateValues(int head, OfRows& grad_beta) const {
    HeadFragments grad_terms, values;
    grad_terms.Load(m_.upstream[1], first_row_);
    values.Load(m_.values, first_row_);
    HeadSums gradient;
    TREADLE_UNROLLED (i, gradient.kCount) gradient[i] = At(grad_terms, i);
    grad_beta = DotsOfRows(gradient, values);
    const float betas[] = {gates_.beta[TokenOf(0)], gates_.beta[TokenOf(1)]};
    TREADLE_UNROLLED (i, gradient.kCount)
      gradient[i] *= betas[gradient.RowOf(i)];
    Store(gradient, p_.grad_value, head);

    const auto* state = reinterpret_cast<const uint4*>(&m_.state);
    const auto* grad_state = reinterpret_cast<const uint4*>(&m_.grad_state);
    constexpr int kPacks = sizeof(StateTile) / sizeof(uint4);
    float dot = 0;
#pragma unroll 4
    for (int first = 0; first < kPacks; first += kGroupThreads) {
      dot += DotOfPacks(state[first + threadIdx.x],
                        grad_state[first + threadIdx.x], 0);
    }
    dot = Sum::OverWarp(dot) * FastExp(gates_.log_decay[kChunk - 1]);
    if (Lane() == 0) m_.of_whole_chunk[warp_] = dot;
  }

  TREADLE_DEVICE void AddPairs() {
    const auto keys = ColumnsOf(m_.inputs[1]);
    sums_.Pin();
    StartProduct<kBF16, kChunk>(sums_, RowsOf(m_.grad_pairs[group_]), keys,
                                true);
    WaitForProducts<0>(sums_);
    if (!has_keys()) return;
    TREADLE_UNROLLED (group, kGroups) {
      StartProduct<kBF16, kChunk>(sums_, ColumnsOf(m_.grad_pairs[group]),
                                  ColumnsOf(m_.inputs[group]), true);
    }
    WaitForProducts<0>(sums_);
  }

  // A lane has two neighbouring tokens. A pair's share counts up to its later
  // token, less up to its earlier one.
  TREADLE_DEVICE void StoreGateGradients(int head) const {
    float up_to[2], after[2];
    TREADLE_UNROLLED (i, 2) {
      const int t = 2 * Lane() + i;
      up_to[i] = m_.up_to[0][t] + m_.up_to[1][t];
      TREADLE_UNROLLED (warp, kGroups * kGroupWarps)
        up_to[i] -= m_.of_pairs[warp][t];
      after[i] = m_.after[t];
    }
    float sum = SumOfLanes<true>(up_to[0] + up_to[1]) +
                SumOfLanes<false>(after[0] + after[1]);
    TREADLE_UNROLLED (warp, kGroupWarps) sum += m_.of_whole_chunk[warp];
    TREADLE_UNROLLED (i, 2) {
      const int t = 2 * Lane() + i;
      const auto store = [&](const Heads& x, float value) {
        if (t < chunk_.size())
          StoreFloat(x, x.Offset(chunk_.batch, chunk_.begin + t, head), value);
      };
      store(p_.grad_log_decay, sum + up_to[1] + (i == 0 ? up_to[0] : after[0]));
      store(p_.grad_beta, m_.grad_beta[0][t] + m_.grad_beta[1][t]);
    }
  }

  // A normalised row does not change along itself.
  TREADLE_DEVICE void StoreThroughNorm(int key_head) {
    if (p_.normalizes) {
      HeadFragments inputs;
      inputs.Load(m_.inputs[group_], first_row_);
      OfRows along = DotsOfRows(sums_, inputs);
      TREADLE_UNROLLED (r, 2) {
        const float norm =
            (has_keys() ? gates_.key_norm : gates_.query_norm)[TokenOf(r)];
        along[r] = along.Total(r) * norm * norm;
      }
      TREADLE_UNROLLED (i, sums_.kCount)
        sums_[i] = fmaf(-along[sums_.RowOf(i)], At(inputs, i), sums_[i]);
    }
    Store(sums_, has_keys() ? p_.grad_key : p_.grad_query, key_head);
  }

  TREADLE_DEVICE void Store(const HeadSums& x, const Heads& to,
                            int head) const {
    StoreRowsDirectly<kBF16>(x, 1, to, static_cast<int>(chunk_.batch), head,
                             static_cast<int>(chunk_.begin) + first_row_,
                             static_cast<int>(chunk_.end));
  }

  const Params& p_;
  Memory& m_;
  const ChunkGates& gates_;
  const SequenceSpan chunk_;
  const int first_entry_, warp_, group_, first_row_;
  HeadSums sums_ = {};  // dQ or dK.
};

__global__ void __launch_bounds__(kGroups* kGroupThreads, 1)
    WarpgroupGradientsKernel(const __grid_constant__ Params p,
                             Overlap overlap) {
  if (threadIdx.x == 0) {
    Memory& m = BlockMemory<Memory>();
    m.has_inputs.Init(2);
    m.has_first.Init(4);
    m.has_rest.Init(3);
    FenceSharedStores();
    PrefetchMaps(p.query_map, p.key_map, p.value_map, p.out_map);
    PrefetchMap(p.scanned_by_chunk);
  }
  __syncthreads();
  const auto key_heads = static_cast<unsigned>(p.key_heads);
  const int slot = blockIdx.x / key_heads;
  WaitAndLaunchNext(overlap);
  const SequenceSpan chunk = DeltaChunks{p.sequences}.ChunkAt(slot);
  if (Uniform(chunk.size() > 0))
    GradientBlock(p, slot, chunk).Run(blockIdx.x % key_heads);
}

}  // namespace

treadle_status DifferentiateByWarpgroups(
    const Context& context, const Chunked<DeltaRuleBackwardProblem>& p) {
  Params params{p};
  TREADLE_RETURN_IF_ERROR(params.Map(kHeadWidth));
  return Launch(WarpgroupGradientsKernel,
                {DeltaChunks{p.sequences}.slots() * p.key_heads,
                 kGroups * kGroupThreads, sizeof(Memory)},
                context, p.device, params);
}

}  // namespace treadle::cuda::hopper
