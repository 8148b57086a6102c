// Attention's backward on the tensor cores.
//
// A block keeps a tile of one head's keys K and values V. In each step it takes
// a tile of one head's queries Q, and of their results' gradients dO. Its two
// halves share the five products, so that a warp holds one gradient of many
// keys, and reads less shared memory than with both of half as many:
//
//   the value warps                   the key warps
//   P = exp(K Q' - lse)               dP = V dO'
//   dV += P dO                        dS = P (dP - delta)
//   dQ += dS' K                       dK += dS Q
//
// dQ is summed in global memory, in the order of the key tiles. Each block
// walks the queries from last to first, behind the block of the tile before.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_BACKWARD_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_BACKWARD_CUH_

#include <cstdint>

#include "backends/cuda/native/attention_steps.h"
#include "backends/cuda/native/attention_tiled.cuh"
#include "backends/cuda/native/ordered_sums.cuh"
#include "backends/cuda/native/phase_barrier.cuh"
#include "backends/cuda/native/tile_order.cuh"

namespace treadle::cuda {

inline constexpr int kBackwardThreads = 2 * kCopiers;

struct BackwardParams : AttentionBackwardProblem {
  ScoreMap score_map;
  // A key's query heads are divided among `parts` tracks, if the blocks would
  // otherwise be too few. Only then do the keys and values have sums.
  int parts = 1, heads_of_part = 1;
  TileOrder order;
  const float* deltas = nullptr;
  int* next_block = nullptr;  // This and the counters start at 0.
  int* counters = nullptr;    // For each Tile's number.
  HeadSums query_sums, key_sums, value_sums;
};

struct BackwardKernel {
  Kernel<BackwardParams> function;
  int tile_keys, key_width, value_width;
  size_t shared_bytes;
};

// The fastest for the problem's head sizes, among those that fit its device.
BackwardKernel Bf16BackwardKernel(const AttentionProblem& p);
BackwardKernel F16BackwardKernel(const AttentionProblem& p);

// What one block does. Step number n takes query tile n / heads_of_part.
struct BackwardWork {
  // A block's counter once it has added a step's dQ, all of them, and its dK
  // and dV too. Steps count down.
  static constexpr int kAllDone = INT32_MAX, kStepsDone = kAllDone - 1;
  static TREADLE_DEVICE int CountAfter(int step) { return kStepsDone - step; }

  // A whole warp calls this.
  template <int kKeys, int kQueries>
  static TREADLE_DEVICE BackwardWork Claim(const BackwardParams& p) {
    // Blocks number themselves as they start. One waits only for lower numbers,
    // which are thus running or done.
    const int block = threadIdx.x == 0 ? atomicAdd(p.next_block, 1) : 0;
    const Tile tile = p.order.At(__shfl_sync(kAllLanes, block, 0));
    const AttentionSequence sequence = p.SequenceAt(tile.sequence);
    const auto seeing = [&](Span keys) {
      const Span queries = sequence.QueriesOf(keys, p.scoring);
      return keys.size() > 0 && queries.size() > 0 ? queries : Span{};
    };
    const Span active = seeing(sequence.keys);
    const auto steps_of = [&](int shift) -> int2 {
      Tile other = tile;
      other.index += shift;
      const Span queries = seeing(other.Of(sequence.keys, kKeys));
      if (queries.size() == 0) return {0, 0};
      const int begin = queries.begin - active.begin;
      const int end = queries.end - active.begin;
      return {begin / kQueries * p.heads_of_part,
              (end + kQueries - 1) / kQueries * p.heads_of_part};
    };
    const Span keys = tile.Of(sequence.keys, kKeys);
    const int2 own = steps_of(0), next = steps_of(1);
    const int track = tile.track;
    return {.counter = p.counters + tile.number,
            .band = VisibleBand::Of(sequence, p.scoring)
                        .Transposed()
                        .From(keys.begin, active.begin),
            .sequence = static_cast<int>(tile.sequence),
            .kv_head = track / p.parts,
            .part = track % p.parts,
            .first_head = track * p.heads_of_part,
            .first_key = static_cast<int>(keys.begin),
            .key_count = static_cast<int>(keys.size()),
            .first_query = static_cast<int>(active.begin),
            .query_count = static_cast<int>(active.size()),
            .step_begin = own.x,
            .step_end = own.y,
            .end_of_earlier = steps_of(-1).y,
            .begin_of_later = next.y > 0 ? next.x : INT32_MAX};
  }

  TREADLE_DEVICE TermPlace PlaceOf(int step) const {
    return {step >= end_of_earlier, step < begin_of_later};
  }

  int* counter;
  VisibleBand band;  // From the first key and the first query.
  int sequence, kv_head, part, first_head;
  int first_key, key_count;
  int first_query, query_count;  // Those that see some key of the sequence.
  int step_begin, step_end;
  int end_of_earlier, begin_of_later;  // The neighbouring key tiles' steps.
};

// P and then dS on their way between the warps, with a row for each key.
template <int kKeys, int kQueries>
class WeightExchange {
 public:
  // A block as a left operand. Each thread reads only what its own lane wrote.
  TREADLE_DEVICE void Set(int i, int j, uint4 block) {
    const uint32_t words[] = {block.x, block.y, block.z, block.w};
    TREADLE_UNROLLED (m, 4) words_[i][j][m][threadIdx.x % kWarp] = words[m];
  }
  TREADLE_DEVICE uint4 Get(int i, int j) const {
    const auto& words = words_[i][j];
    const int lane = threadIdx.x % kWarp;
    return {words[0][lane], words[1][lane], words[2][lane], words[3][lane]};
  }

  // Block (j, i) of the transpose.
  TREADLE_DEVICE uint4 Transposed(int j, int i) const {
    const int lane = threadIdx.x % kWarp;
    return LoadMatrices<true>(SharedAddress(
        &words_[i][j][lane / 16 + lane / 8 % 2 * 2][lane % 8 * 4]));
  }

 private:
  alignas(
      16) uint32_t words_[kKeys / kBlockSide][kQueries / kBlockSide][4][kWarp];
};

template <DataType kDtype, int kKeyWidth, int kValueWidth, int kQueries>
class BackwardBlock {
 public:
  // A warp's gradient fills at most 128 registers.
  static constexpr int kKeys = kKeyWidth <= 128 ? 128 : 64;

  struct Shared {
    SharedTile<kKeys, kKeyWidth> keys;
    SharedTile<kKeys, kValueWidth> values;
    // Steps take turns with these.
    SharedTile<kQueries, kKeyWidth> queries[2];
    SharedTile<kQueries, kValueWidth> grad_outs[2];
    float lses[2][kQueries], deltas[2][kQueries];
    WeightExchange<kKeys, kQueries> weights;
    BackwardWork work;
    // Each has a phase for each step, in which one half arrives.
    PhaseBarrier step_has_loaded, step_before_is_done;
    PhaseBarrier weights_are_set, gradients_are_set;
  };

  TREADLE_DEVICE explicit BackwardBlock(const BackwardParams& p) : p_(p) {}

  TREADLE_DEVICE void Run() const {
    if (warp_of_block_ == 0) {
      const BackwardWork work = BackwardWork::Claim<kKeys, kQueries>(p_);
      if (threadIdx.x == 0) {
        s_.work = work;
        s_.step_has_loaded.Init(kCopiers);
        s_.step_before_is_done.Init(kCopiers);
        s_.weights_are_set.Init(kCopiers);
        s_.gradients_are_set.Init(kCopiers);
      }
    }
    __syncthreads();
    if (w_.key_count == 0) {
      // Only bad offsets make another block wait for this one.
      if (threadIdx.x == 0) RaiseCounter(w_.counter, BackwardWork::kAllDone);
    } else if (warp_of_block_ < kWarps) {
      RunValueWarps();
    } else {
      RunKeyWarps();
    }
  }

 private:
  static constexpr int kWarps = kCopiers / kWarp;  // Of a half.
  static constexpr int kWarpKeys = kKeys / kWarps;
  // A cap's slope may be tiny, so P times it is passed on with this factor.
  static constexpr float kSlopeGain = 1 << 14;

  using Weights = WarpMatrix<kDtype, kWarpKeys, kQueries>;

  // Unlike __syncthreads, the halves may call this from different places.
  static TREADLE_DEVICE void AwaitBothHalves() {
    asm volatile("bar.sync 1, %0;" ::"n"(kBackwardThreads) : "memory");
  }

  struct Step {
    int number;
    int query, head;  // From the work's first query and head.
    int parity;       // Of the steps before it.
  };
  TREADLE_DEVICE Step FirstStep() const {
    return {w_.step_end - 1, (w_.step_end / p_.heads_of_part - 1) * kQueries,
            p_.heads_of_part - 1, 0};
  }
  TREADLE_DEVICE Step After(Step step) const {
    const bool wraps = step.head == 0;
    return {step.number - 1, wraps ? step.query - kQueries : step.query,
            (wraps ? p_.heads_of_part : step.head) - 1, step.parity ^ 1};
  }
  TREADLE_DEVICE bool Exists(Step step) const {
    return step.number >= w_.step_begin;
  }

  template <typename Tile>
  TREADLE_DEVICE void CopyKeys(Tile& tile, const Heads& heads,
                               int width) const {
    if (w_.step_end == 0) return;
    tile.Copy(HeadAt(heads, w_.sequence, w_.first_key, w_.kv_head),
              heads.token_stride, w_.key_count, width);
  }

  // Beyond the last query all is zero, and so adds nothing to dK and dV.
  TREADLE_DEVICE void CopyQueries(Step step) const {
    if (!Exists(step)) return;
    const int sequence = w_.sequence, head = w_.first_head + step.head;
    const int first = w_.first_query + step.query;
    const int count = w_.query_count - step.query;
    s_.queries[step.parity].Copy(HeadAt(p_.query, sequence, first, head),
                                 p_.query.token_stride, count, p_.key_width);
    s_.grad_outs[step.parity].Copy(HeadAt(p_.grad_out, sequence, first, head),
                                   p_.grad_out.token_stride, count,
                                   p_.value_width);
    const int row = threadIdx.x % kCopiers;
    if (row >= kQueries) return;
    StartCopy<4>(SharedAddress(&s_.lses[step.parity][row]),
                 static_cast<const float*>(p_.lse.data) +
                     p_.lse.Offset(sequence, first + row, head),
                 row < count);
    StartCopy<4>(SharedAddress(&s_.deltas[step.parity][row]),
                 p_.deltas + DeltaOffset(p_, sequence, head) + first + row,
                 row < count);
  }

  // This thread's columns of a row of kQueries, times `gain`.
  static TREADLE_DEVICE void LoadColumns(const float* row, float gain,
                                         float (&own)[Weights::kOwnColumns]) {
    TREADLE_UNROLLED (pair, Weights::kOwnColumns / 2) {
      const float2 x =
          *reinterpret_cast<const float2*>(row + Weights::ColumnOf(2 * pair));
      own[2 * pair] = x.x * gain;
      own[2 * pair + 1] = x.y * gain;
    }
  }

  // Leaves P in `blocks`, and passes it on, times the cap's slope.
  TREADLE_DEVICE void FindWeights(
      Step step,
      uint4 (&blocks)[Weights::kRowBlocks][Weights::kColumnBlocks]) const {
    Weights scores;
    scores.AddDots(s_.keys, warp_, s_.queries[step.parity]);
    p_.score_map.Apply(scores);
    w_.band.From(warp_ * kWarpKeys, step.query).Mask(scores);
    float lses[Weights::kOwnColumns];
    LoadColumns(s_.lses[step.parity], kLog2E, lses);
    const auto weight_of = [&](float x, int, int c) {
      return Exp2(fmaf(x, p_.score_map.gain(), -lses[c]));
    };
    const auto pass_on = [&](auto factor_of) {
      TREADLE_UNROLLED (j, Weights::kColumnBlocks) {
        TREADLE_UNROLLED (i, Weights::kRowBlocks) {
          blocks[i][j] = scores.Block(i, j, weight_of);
          s_.weights.Set(warp_ * Weights::kRowBlocks + i, j,
                         scores.Block(i, j, factor_of));
        }
      }
    };
    if (!p_.score_map.capped()) return pass_on(weight_of);
    pass_on([&](float tanh, int r, int c) {
      // A masked entry is minus infinity, and gets a slope of 0.
      return weight_of(tanh, r, c) *
             (kSlopeGain * __saturatef(fmaf(-tanh, tanh, 1)));
    });
  }

  // Each warp takes a quarter of the columns.
  TREADLE_DEVICE void AddQueryGradient(Step step) const {
    WarpMatrix<kDtype, kQueries, kKeyWidth / kWarps> term;
    term.template AddProduct<kKeys>(
        [&](int i, int k) { return s_.weights.Transposed(i, k); },
        [&](int k, int j) {
          return s_.keys.Right(k, warp_ * term.kColumnBlocks + j);
        });
    const int query = w_.first_query + step.query;
    const int head = w_.first_head + step.head;
    const int column = warp_ * (kKeyWidth / kWarps);
    p_.query_sums.template Add<kKeyWidth>(
        term, w_.PlaceOf(step.number), w_.sequence, query, head, column,
        {HeadAt(p_.grad_query, w_.sequence, query, head) + column,
         p_.grad_query.token_stride, w_.query_count - step.query,
         static_cast<int>(p_.key_width) - column},
        p_.scoring.scale);
  }

  TREADLE_DEVICE void RunValueWarps() const {
    CopyKeys(s_.keys, p_.key, p_.key_width);
    WarpMatrix<kDtype, kWarpKeys, kValueWidth> grad_values;
    WaitForCopies();
#pragma unroll 1
    for (Step step = FirstStep(); Exists(step); step = After(step)) {
      s_.step_before_is_done.Arrive();
      s_.step_before_is_done.Await(step.parity);
      s_.step_has_loaded.Await(step.parity);
      uint4 weights[Weights::kRowBlocks][Weights::kColumnBlocks];
      FindWeights(step, weights);
      s_.weights_are_set.Arrive();
      grad_values.AddWeighted(weights, s_.grad_outs[step.parity]);
      s_.gradients_are_set.Await(step.parity);
      AddQueryGradient(step);
    }
    Finish(grad_values, p_.value_sums, p_.grad_value, p_.value_width, 1);
  }

  // Turns the exchange's P into dS, which it also leaves in `blocks`.
  TREADLE_DEVICE void FindScoreGradients(
      Step step, Weights& grad_weights,
      uint4 (&blocks)[Weights::kRowBlocks][Weights::kColumnBlocks]) const {
    const float gain = p_.score_map.capped() ? 1 / kSlopeGain : 1;
    float deltas[Weights::kOwnColumns];
    LoadColumns(s_.deltas[step.parity], gain, deltas);
    TREADLE_UNROLLED (j, Weights::kColumnBlocks) {
      TREADLE_UNROLLED (i, Weights::kRowBlocks) {
        const uint4 block = s_.weights.Get(warp_ * Weights::kRowBlocks + i, j);
        const uint32_t pairs[] = {block.x, block.y, block.z, block.w};
        blocks[i][j] = grad_weights.Block(i, j, [&](float x, int r, int c) {
          return WidenHalf(pairs[r % 2 + c % 4 / 2 * 2], c % 2 == 1, kDtype) *
                 fmaf(x, gain, -deltas[c]);
        });
        s_.weights.Set(warp_ * Weights::kRowBlocks + i, j, blocks[i][j]);
      }
    }
  }

  // They have less arithmetic, so they also load, and keep the order of dQ.
  TREADLE_DEVICE void RunKeyWarps() const {
    CopyKeys(s_.values, p_.value, p_.value_width);
    CopyQueries(FirstStep());
    WarpMatrix<kDtype, kWarpKeys, kKeyWidth> grad_keys;
    int earlier_count = 0;
#pragma unroll 1
    for (Step step = FirstStep(); Exists(step); step = After(step)) {
      WaitForCopies();
      s_.step_has_loaded.Arrive();
      s_.step_has_loaded.Await(step.parity);
      Weights grad_weights;
      grad_weights.AddDots(s_.values, warp_, s_.grad_outs[step.parity]);

      // While the value warps find P, one thread announces their last term of
      // dQ, and another waits until they may add the next.
      s_.step_before_is_done.Await(step.parity);
      const int count = BackwardWork::CountAfter(step.number);
      if (threadIdx.x == kCopiers) RaiseCounter(w_.counter, count - 1);
      if (threadIdx.x == kCopiers + kWarp && earlier_count < count &&
          !w_.PlaceOf(step.number).is_first)
        earlier_count = AwaitCounter(w_.counter - 1, count);
      __syncwarp();
      CopyQueries(After(step));

      s_.weights_are_set.Await(step.parity);
      uint4 grad_scores[Weights::kRowBlocks][Weights::kColumnBlocks];
      FindScoreGradients(step, grad_weights, grad_scores);
      s_.gradients_are_set.Arrive();
      grad_keys.AddWeighted(grad_scores, s_.queries[step.parity]);
    }
    Finish(grad_keys, p_.key_sums, p_.grad_key, p_.key_width, p_.scoring.scale);
  }

  // Both halves call this, each with its gradient.
  template <int kWidth>
  TREADLE_DEVICE void Finish(WarpMatrix<kDtype, kWarpKeys, kWidth>& gradient,
                             const HeadSums& sums, const Heads& result,
                             int width, float gain) const {
    const TermPlace place{w_.part == 0, w_.part == p_.parts - 1};
    AwaitBothHalves();
    if (threadIdx.x == 0) {
      RaiseCounter(w_.counter, BackwardWork::kStepsDone);
      if (!place.is_first)
        AwaitCounter(w_.counter - p_.order.slots(), BackwardWork::kAllDone);
    }
    __syncwarp();
    if (!place.is_first) AwaitBothHalves();
    const int key = w_.first_key + warp_ * kWarpKeys;
    sums.Add<kWidth>(
        gradient, place, w_.sequence, key, w_.kv_head, 0,
        {HeadAt(result, w_.sequence, key, w_.kv_head), result.token_stride,
         w_.key_count - warp_ * kWarpKeys, width},
        gain);
    if (place.is_last) return;
    AwaitBothHalves();
    if (threadIdx.x == 0) RaiseCounter(w_.counter, BackwardWork::kAllDone);
  }

  const BackwardParams& p_;
  Shared& s_ = SharedMemory<Shared>();
  const BackwardWork& w_ = s_.work;
  // Through a shuffle, the compiler knows that a warp's lanes agree on it.
  const int warp_of_block_ = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int warp_ = warp_of_block_ & (kWarps - 1);  // Within its half.
};

template <typename Block>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    TiledBackwardKernel(const __grid_constant__ BackwardParams p,
                        Overlap overlap) {
  WaitAndLaunchNext(overlap);
  Block(p).Run();
}

template <DataType kDtype, int kKeyWidth, int kValueWidth,
          int kQueries = kKeyWidth <= 192 ? 64 : 32>
BackwardKernel BackwardKernelWithin(size_t shared_bytes) {
  using Block = BackwardBlock<kDtype, kKeyWidth, kValueWidth, kQueries>;
  constexpr size_t kBytes = sizeof(typename Block::Shared);
  // Every GPU has 99 KB, and the shortest steps need no more.
  if constexpr (kBytes > 99 << 10) {
    static_assert(kQueries > kBlockSide);
    constexpr int kFewer = kQueries > 64 ? 64 : kBlockSide;
    if (kBytes > shared_bytes) {
      return BackwardKernelWithin<kDtype, kKeyWidth, kValueWidth, kFewer>(
          shared_bytes);
    }
  }
  return {TiledBackwardKernel<Block>, Block::kKeys, kKeyWidth, kValueWidth,
          kBytes};
}

template <DataType kDtype>
BackwardKernel ChooseBackwardKernel(const AttentionProblem& p) {
  return ChooseWidths(p, [&]<int kKeyWidth, int kValueWidth>() {
    const size_t bytes = InfoOf(p.device.index).shared_bytes;
    // Longer steps have fewer barriers, but each tile lags further behind the
    // one before it.
    if constexpr (kKeyWidth == 64) {
      if (p.query_tokens >= 4096 && !p.packed())
        return BackwardKernelWithin<kDtype, 64, 64, 128>(bytes);
    }
    return BackwardKernelWithin<kDtype, kKeyWidth, kValueWidth>(bytes);
  });
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_ATTENTION_BACKWARD_CUH_
