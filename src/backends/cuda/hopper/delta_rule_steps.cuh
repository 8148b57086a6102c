// Takes a state, or its gradient, through one chunk of the gated delta rule. A
// warpgroup holds 64 of the state's columns, as rows. So every product of
// native/delta_rule_chunks.cuh is transposed, and its result is the left side
// of the next.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_DELTA_RULE_STEPS_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_DELTA_RULE_STEPS_CUH_

#include <cstdint>

#include "backends/cuda/hopper/delta_rule.cuh"

namespace treadle::cuda::hopper {

using StateSums = Sums<kHeadWidth>;
using RoundedState = Fragments<kHeadWidth>;
using TokenSums = Sums<kChunk>;
using RoundedTokens = Fragments<kChunk>;

template <int kGroups>
struct ChunkStage {
  SharedTile<kChunk, kHeadWidth> query, key;
  // The block's columns of the values or of the output's gradient. The step's
  // result takes their place.
  SharedTile<kChunk, kGroups * kGroupRows> rows;
  PreparedChunk prepared;
};

// A block of a Triangle as a product's right side. Its inner axis is the
// earlier token, or with kBackwards the later one.
template <bool kBackwards>
struct TriangleBlock {
  static constexpr int kIsTransposed = kBackwards ? 0 : 1;

  // With no swizzle, it has the distances between the matrices of 8 by 8.
  TREADLE_DEVICE uint64_t Descriptor(int /*inner*/, int /*outer*/) const {
    constexpr uint32_t kAlongInner = kBackwards ? 16 : 8;
    constexpr uint32_t kAlongOuter = kBackwards ? 8 : 16;
    return uint64_t{kAlongOuter} << 32 | (start + (kAlongInner << 16));
  }

  uint32_t start;  // In units of 16 bytes, as they are.
};

// Starts to mix the earlier tokens of x into each token's sums, or with
// kBackwards the later ones.
template <bool kBackwards>
TREADLE_DEVICE void StartMix(TokenSums& sums, const RoundedTokens& x,
                             const Triangle& weights, bool adds = false) {
  const uint32_t start = StartOfOperand(SharedAddress(&weights));
  StartProducts([&] {
    TREADLE_UNROLLED (distance, kChunkBlocks) {
      TREADLE_UNROLLED (earlier, kChunkBlocks - distance) {
        const int later = earlier + distance;
        const uint32_t block = Triangle::NumberOf(earlier, later) * kWarp;
        MultiplyStep<kBF16, kBlockSide>(
            sums.values + (kBackwards ? earlier : later) * kBlockSide / 2, x,
            TriangleBlock<kBackwards>{start + block},
            (kBackwards ? later : earlier) * kBlockSide, 0,
            adds || distance > 0);
      }
    }
  });
}

// Of value_of(i), for each entry i of a thread's sums.
template <int kColumns, typename ValueOf>
TREADLE_DEVICE Fragments<kColumns> RoundEach(ValueOf value_of) {
  Fragments<kColumns> rounded;
  TREADLE_UNROLLED (i, rounded.kCount)
    rounded.words[i] = NarrowPair(value_of(2 * i), value_of(2 * i + 1), kBF16);
  rounded.Pin();
  return rounded;
}
template <int kColumns>
TREADLE_DEVICE Fragments<kColumns> Rounded(const Sums<kColumns>& sums) {
  return RoundEach<kColumns>([&](int i) { return sums[i]; });
}

// Each step calls keep(the rounded state that it starts from).
template <int kGroups>
class ChunkStep {
 public:
  TREADLE_DEVICE ChunkStep(ChunkStage<kGroups>& stage, StateSums& state,
                           int warp)
      : stage_(stage),
        prepared_(stage.prepared),
        gates_(stage.prepared.gates),
        state_(state),
        own_rows_(stage.rows.Address(0, warp / kGroupWarps * kGroupRows) +
                  (Lane() / 16 * 8 + Lane() % 8) * kRowBytes +
                  ((warp % kGroupWarps * 2 + Lane() / 8 % 2) ^ Lane() % 8) *
                      kUnitBytes) {}

  // Its result is the output, or else U.
  template <bool kHasOutput, typename Keep>
  TREADLE_DEVICE void Advance(Keep keep) {
    RoundedState before = Rounded(state_);
    TokenSums recalled, out;
    StartProduct<kBF16, kHeadWidth>(recalled, before, RowsOf(stage_.key));
    if (kHasOutput)
      StartProduct<kBF16, kHeadWidth>(out, before, RowsOf(stage_.query));
    const RoundedTokens values = LoadRows();
    const TokenGains beta(gates_.beta), key_gain(gates_.key_gain);
    WaitForProducts<kHasOutput ? 1 : 0>(recalled);

    RoundedTokens terms = RoundEach<kChunk>([&](int i) {
      return beta[i] * fmaf(-key_gain[i], recalled[i], At(values, i));
    });
    TokenSums updates;
    StartMix<false>(updates, terms, prepared_.inverse);
    if constexpr (kHasOutput) {
      const TokenGains query_gain(gates_.query_gain);
      WaitForProducts<1>(out, before);
      Scale(out, query_gain);
    }
    keep(before);
    Decay();
    const TokenGains update_gain(gates_.update_gain);
    WaitForProducts<0>(updates, terms);

    RoundedTokens rounded = Rounded(updates);
    if (kHasOutput) StartMix<false>(out, rounded, prepared_.scores, true);
    RoundedTokens written =
        RoundEach<kChunk>([&](int i) { return updates[i] * update_gain[i]; });
    StartProduct<kBF16, kChunk>(state_, written, ColumnsOf(stage_.key), true);
    if constexpr (kHasOutput) {
      WaitForProducts<1>(out, rounded);
      rounded = Rounded(out);
    }
    StoreRows(rounded);
    WaitForProducts<0>(state_, written);
  }

  // Its result is the gradient of the terms that T multiplies.
  template <typename Keep>
  TREADLE_DEVICE void Retreat(Keep keep) {
    RoundedState after = Rounded(state_);
    TokenSums grad_updates;
    StartProduct<kBF16, kHeadWidth>(grad_updates, after, RowsOf(stage_.key));
    RoundedTokens upstream = LoadRows();
    const TokenGains query_gain(gates_.query_gain);
    RoundedTokens of_queries = RoundEach<kChunk>(
        [&](int i) { return At(upstream, i) * query_gain[i]; });
    Decay();
    const TokenGains update_gain(gates_.update_gain);
    WaitForProducts<0>(grad_updates, after, upstream);

    Scale(grad_updates, update_gain);
    StartMix<true>(grad_updates, upstream, prepared_.scores, true);
    StartProduct<kBF16, kChunk>(state_, of_queries, ColumnsOf(stage_.query),
                                true);
    keep(after);
    WaitForProducts<1>(grad_updates, upstream);

    RoundedTokens mixed = Rounded(grad_updates);
    TokenSums grad_terms;
    StartMix<true>(grad_terms, mixed, prepared_.inverse);
    const TokenGains beta(gates_.beta), key_gain(gates_.key_gain);
    WaitForProducts<0>(grad_terms, state_, mixed, of_queries);

    RoundedTokens of_keys = RoundEach<kChunk>(
        [&](int i) { return grad_terms[i] * (-beta[i] * key_gain[i]); });
    StartProduct<kBF16, kChunk>(state_, of_keys, ColumnsOf(stage_.key), true);
    StoreRows(Rounded(grad_terms));
    WaitForProducts<0>(state_, of_keys);
  }

 private:
  static TREADLE_DEVICE void Scale(TokenSums& x, const TokenGains& gains) {
    TREADLE_UNROLLED (i, x.kCount) x[i] *= gains[i];
    x.Pin();
  }

  TREADLE_DEVICE void Decay() {
    const float decay = FastExp(gates_.log_decay[kChunk - 1]);
    TREADLE_UNROLLED (i, StateSums::kCount) state_[i] *= decay;
    state_.Pin();
  }

  // These transpose the warp's 16 columns of the stage's rows.
  TREADLE_DEVICE RoundedTokens LoadRows() const {
    RoundedTokens x;
    TREADLE_UNROLLED (i, kChunkBlocks) {
      const uint4 block = LoadMatrices<true>(OwnRow(i));
      const uint32_t words[] = {block.x, block.y, block.z, block.w};
      TREADLE_UNROLLED (j, 4) x.words[4 * i + j] = words[j];
    }
    return x;
  }
  TREADLE_DEVICE void StoreRows(const RoundedTokens& x) const {
    __syncwarp();
    TREADLE_UNROLLED (i, kChunkBlocks) {
      const uint32_t* w = x.words + 4 * i;
      StoreMatrices<true>(OwnRow(i), {w[0], w[1], w[2], w[3]});
    }
    FenceSharedStores();
  }
  TREADLE_DEVICE uint32_t OwnRow(int block) const {
    return own_rows_ + block * kBlockSide * kRowBytes;
  }

  ChunkStage<kGroups>& stage_;
  const PreparedChunk& prepared_;
  const ChunkGates& gates_;
  StateSums& state_;
  const uint32_t own_rows_;
};

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_DELTA_RULE_STEPS_CUH_
