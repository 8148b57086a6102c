// Carries a state, or its gradient, through a sequence's chunks. A warp holds
// 16 of the state's columns in registers, as rows. So every product is
// transposed, each result is the left operand of the next, and warps exchange
// nothing.
#include <cstdint>

#include "backends/cuda/native/delta_rule_chunks.cuh"

namespace treadle::cuda {
namespace {

constexpr int kBlocksOfHead = kHeadWidth / (kCopiers / kWarp * kBlockSide);

struct ScanStage {
  ChunkTile query, key;
  PreparedChunk prepared;
};
struct ScanMemory {
  ScanStage stages[2];
};

using OfTokens = WarpRows<kChunk>;
using StateRows = WarpRows<kHeadWidth>;

// A rounded matrix, as a left operand.
template <int kBlocks>
struct Operand16 {
  uint4 blocks[kBlocks];
};
using TokenOperand = Operand16<kChunkBlocks>;
using StateOperand = Operand16<kHeadBlocks>;

template <int kColumns>
TREADLE_DEVICE Operand16<kColumns / kBlockSide> Rounded(WarpRows<kColumns>& x) {
  Operand16<kColumns / kBlockSide> rounded;
  TREADLE_UNROLLED (j, kColumns / kBlockSide)
    rounded.blocks[j] =
        x.Block(0, j, [](float entry, int, int) { return entry; });
  return rounded;
}

TREADLE_DEVICE void ScaleTokens(OfTokens& x, const float (&gains)[kChunk]) {
  x.ForEach(
      [&](float& entry, int, int c) { entry *= gains[OfTokens::ColumnOf(c)]; });
}

TREADLE_DEVICE OfTokens Widened(const TokenOperand& x) {
  OfTokens wide;
  wide.ForEach([&](float& entry, int r, int c) {
    entry = EntryOf(x.blocks[c / 4], r, c % 4);
  });
  return wide;
}

// The state's product with each row of a tile.
TREADLE_DEVICE OfTokens Read(const StateOperand& state, const ChunkTile& tile) {
  OfTokens dots;
  dots.AddProduct<kHeadWidth>(
      [&](int, int k) { return state.blocks[k]; },
      [&](int k, int j) { return tile.RightTransposed(j, k); });
  return dots;
}

// Adds each token's outer product with its row of a tile.
TREADLE_DEVICE void Write(const TokenOperand& x, const ChunkTile& tile,
                          StateRows& state) {
  state.AddProduct<kChunk>([&](int, int k) { return x.blocks[k]; },
                           [&](int k, int j) { return tile.Right(k, j); });
}

// Adds the earlier tokens of x to each token, or with kBackwards the later
// ones.
template <bool kBackwards>
TREADLE_DEVICE void Mix(const TokenOperand& x, Triangle& weights,
                        OfTokens& sums) {
  TREADLE_UNROLLED (k, kChunkBlocks) {
    TREADLE_UNROLLED (j, kChunkBlocks) {
      if (kBackwards ? j > k : j < k) continue;
      sums.AddBlock(
          x.blocks[k],
          kBackwards ? weights.RightTransposed(j, k) : weights.Right(k, j), j);
    }
  }
}

TREADLE_DEVICE void Decay(const ChunkGates& gates, StateRows& state) {
  const float decay = FastExp(gates.log_decay[kChunk - 1]);
  state.ForEach([&](float& entry, int, int) { entry *= decay; });
}

// Of a matrix of 8 by 8, of which each lane holds two neighbours.
TREADLE_DEVICE uint32_t TransposeMatrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A warp's 16 columns of a chunk's rows. A lane has four neighbours in each of
// eight rows, which one transposition makes an operand. The order of the
// columns among the operand's rows follows from that, and is OwnColumn's.
struct TokenQuads {
  TREADLE_DEVICE TokenOperand Transposed() const {
    TokenOperand x;
    TREADLE_UNROLLED (j, kChunkBlocks) {
      const uint2 first = quads[2 * j], second = quads[2 * j + 1];
      x.blocks[j] = {TransposeMatrix(first.x), TransposeMatrix(first.y),
                     TransposeMatrix(second.x), TransposeMatrix(second.y)};
    }
    return x;
  }

  uint2 quads[kChunk / 8];
};

// One block's part of one head of one sequence.
class Scan {
 public:
  TREADLE_DEVICE Scan(const DeltaRuleInputs& p, const ChunkMemory& memory,
                      unsigned task)
      : p_(p),
        memory_(memory),
        sequence_(p.sequences[task / kBlocksOfHead / p.heads]),
        head_(task / kBlocksOfHead % p.heads),
        key_head_(head_ / p.group()),
        first_entry_(DeltaChunks{p.sequences}.FirstSlot(sequence_) * p.heads +
                     head_),
        first_column_((task % kBlocksOfHead * kCopiers + threadIdx.x) / kWarp *
                      kBlockSide) {}

  TREADLE_DEVICE ResultRows Rows(const Heads& x, int64_t index) const {
    return RowsOf(x, DeltaChunks::Chunk(sequence_, index), head_);
  }
  TREADLE_DEVICE ScannedChunk& Scanned(int64_t index) const {
    return memory_.scanned[first_entry_ + index * p_.heads];
  }

  // Calls step(index, stage, the chunk of x) for each chunk, while the next one
  // loads.
  template <bool kBackwards, bool kHasQueries, typename Step>
  TREADLE_DEVICE void ForChunks(const Heads& x, Step step) const {
    ScanStage* const stages = SharedMemory<ScanMemory>().stages;
    const int64_t count = CeilDiv(sequence_.size(), kChunk);
    TokenQuads next;
    const auto start = [&](int64_t turn) {
      if (turn == count) return;
      const int64_t index = kBackwards ? count - 1 - turn : turn;
      const SequenceSpan chunk = DeltaChunks::Chunk(sequence_, index);
      ScanStage& stage = stages[turn % 2];
      if (kHasQueries)
        StartCopy(stage.query, RowsOf(p_.query, chunk, key_head_));
      StartCopy(stage.key, RowsOf(p_.key, chunk, key_head_));
      StartCopy(stage.prepared,
                memory_.prepared[first_entry_ + index * p_.heads]);
      ForQuads(Rows(x, index), [&](int i, const uint2* quad, bool exists) {
        next.quads[i] = exists ? *quad : uint2{};
      });
    };
    start(0);
    for (int64_t turn = 0; turn < count; ++turn) {
      AwaitBlockCopies();
      const TokenOperand own = next.Transposed();
      start(turn + 1);
      step(kBackwards ? count - 1 - turn : turn, stages[turn % 2], own);
    }
  }

  TREADLE_DEVICE void Store(const TokenOperand& x, const ResultRows& to) const {
    ForQuads(to, [&](int i, uint2* quad, bool exists) {
      const uint4 block = x.blocks[i / 2];
      const uint2 own{TransposeMatrix(i % 2 == 0 ? block.x : block.z),
                      TransposeMatrix(i % 2 == 0 ? block.y : block.w)};
      if (exists) *quad = own;
    });
  }

  TREADLE_DEVICE void Store(const StateOperand& state, uint16_t* to) const {
    TREADLE_UNROLLED (r, 2) {
      uint16_t* const row = to + OwnColumn(r) * kHeadWidth + FirstOfFour();
      TREADLE_UNROLLED (j, kHeadBlocks) {
        const uint4 block = state.blocks[j];
        *reinterpret_cast<uint2*>(row + j * kBlockSide) = FourNeighbours(
            r == 0 ? block.x : block.y, r == 0 ? block.z : block.w);
      }
    }
  }

  TREADLE_DEVICE StateRows LoadState(const Heads& x) const {
    StateRows state;
    if (x)
      state.ForEach([&](float& entry, int r, int c) { entry = At(x, r, c); });
    return state;
  }
  TREADLE_DEVICE void StoreState(StateRows& state, const Heads& x) const {
    if (x)
      state.ForEach([&](float& entry, int r, int c) { At(x, r, c) = entry; });
  }

 private:
  // The state's column that is the thread's row r.
  TREADLE_DEVICE int OwnColumn(int r) const {
    const int row = StateRows::RowOf(0);
    return first_column_ + row / 2 * 4 + 2 * r + row % 2;
  }
  TREADLE_DEVICE float& At(const Heads& x, int r, int c) const {
    return static_cast<float*>(
        x.data)[x.Offset(sequence_.index, head_, StateRows::ColumnOf(c)) +
                OwnColumn(r) * x.step];
  }

  // Calls visit(i, address, exists) for each of the thread's TokenQuads.
  template <typename Visit>
  TREADLE_DEVICE void ForQuads(const ResultRows& x, Visit visit) const {
    uint16_t* const first = x.first + OfTokens::RowOf(0) * x.stride +
                            first_column_ + threadIdx.x % 4 * 4;
    TREADLE_UNROLLED (i, kChunk / 8) {
      visit(i, reinterpret_cast<uint2*>(first + 8 * i * x.stride),
            OfTokens::RowOf(i) < x.rows);
    }
  }

  const DeltaRuleInputs& p_;
  const ChunkMemory& memory_;
  SequenceSpan sequence_;
  int64_t head_, key_head_, first_entry_;
  int first_column_;
};

// Takes the state through a chunk, and returns U.
TREADLE_DEVICE TokenOperand Advance(ScanStage& stage,
                                    const TokenOperand& values,
                                    const StateOperand& before,
                                    StateRows& state) {
  const ChunkGates& gates = stage.prepared.gates;
  OfTokens terms = Read(before, stage.key);
  terms.ForEach([&](float& entry, int r, int c) {
    const int t = OfTokens::ColumnOf(c);
    entry = gates.beta[t] * fmaf(-gates.key_gain[t], entry,
                                 EntryOf(values.blocks[c / 4], r, c % 4));
  });
  OfTokens updates;
  Mix<false>(Rounded(terms), stage.prepared.inverse, updates);
  const TokenOperand rounded = Rounded(updates);
  ScaleTokens(updates, gates.update_gain);
  Decay(gates, state);
  Write(Rounded(updates), stage.key, state);
  return rounded;
}

// Takes the state's gradient back through a chunk, and returns the gradient of
// the terms that T multiplies.
TREADLE_DEVICE TokenOperand Retreat(ScanStage& stage,
                                    const TokenOperand& upstream,
                                    const StateOperand& after,
                                    StateRows& gradient) {
  const ChunkGates& gates = stage.prepared.gates;
  OfTokens grad_updates = Read(after, stage.key);
  ScaleTokens(grad_updates, gates.update_gain);
  Mix<true>(upstream, stage.prepared.scores, grad_updates);
  OfTokens grad_terms;
  Mix<true>(Rounded(grad_updates), stage.prepared.inverse, grad_terms);
  OfTokens of_queries = Widened(upstream);
  ScaleTokens(of_queries, gates.query_gain);
  Decay(gates, gradient);
  Write(Rounded(of_queries), stage.query, gradient);
  const TokenOperand rounded = Rounded(grad_terms);
  grad_terms.ForEach([&](float& entry, int, int c) {
    const int t = OfTokens::ColumnOf(c);
    entry *= -gates.beta[t] * gates.key_gain[t];
  });
  Write(Rounded(grad_terms), stage.key, gradient);
  return rounded;
}

__global__ void __launch_bounds__(kCopiers, 2)
    ScanKernel(const __grid_constant__ Chunked<DeltaRuleProblem> p,
               Overlap overlap) {
  WaitAndLaunchNext(overlap);
  const Scan scan(p, p.memory, blockIdx.x);
  StateRows state = scan.LoadState(p.state);
  scan.ForChunks<false, true>(p.value, [&](int64_t index, ScanStage& stage,
                                           const TokenOperand& values) {
    const StateOperand before = Rounded(state);
    OfTokens out = Read(before, stage.query);
    ScaleTokens(out, stage.prepared.gates.query_gain);
    Mix<false>(Advance(stage, values, before, state), stage.prepared.scores,
               out);
    scan.Store(Rounded(out), scan.Rows(p.out, index));
  });
  scan.StoreState(state, p.state_out);
}

// The two directions need nothing of each other, so each has half the blocks.
__global__ void __launch_bounds__(kCopiers, 2) ScanBothWaysKernel(
    const __grid_constant__ Chunked<DeltaRuleBackwardProblem> p,
    Overlap overlap) {
  WaitAndLaunchNext(overlap);
  const unsigned tasks = gridDim.x / 2;
  const bool goes_back = blockIdx.x < tasks;
  const Scan scan(p, p.memory, blockIdx.x % tasks);
  StateRows state = scan.LoadState(goes_back ? p.grad_state_out : p.state);
  if (goes_back) {
    scan.ForChunks<true, true>(p.grad_out, [&](int64_t index, ScanStage& stage,
                                               const TokenOperand& upstream) {
      const StateOperand after = Rounded(state);
      scan.Store(after, scan.Scanned(index).grad_state);
      scan.Store(Retreat(stage, upstream, after, state),
                 RowsOf(scan.Scanned(index).grad_terms));
    });
    scan.StoreState(state, p.grad_state);
    return;
  }
  scan.ForChunks<false, false>(p.value, [&](int64_t index, ScanStage& stage,
                                            const TokenOperand& values) {
    const StateOperand before = Rounded(state);
    scan.Store(before, scan.Scanned(index).state);
    scan.Store(Advance(stage, values, before, state),
               RowsOf(scan.Scanned(index).updates));
  });
}

Grid ScanGrid(const DeltaRuleInputs& p, int directions) {
  const DeviceInfo& info = InfoOf(p.device.index);
  const int64_t blocks =
      directions * p.sequences.count * p.heads * kBlocksOfHead;
  // Blocks that start early would otherwise pair up on the first free
  // multiprocessors, and take twice as long.
  return {blocks, kCopiers,
          blocks <= info.sm_count ? info.shared_bytes : sizeof(ScanMemory)};
}

}  // namespace

treadle_status ScanChunks(const Context& context,
                          const Chunked<DeltaRuleProblem>& p) {
  return Launch(ScanKernel, ScanGrid(p, 1), context, p.device, p);
}

treadle_status ScanChunks(const Context& context,
                          const Chunked<DeltaRuleBackwardProblem>& p) {
  return Launch(ScanBothWaysKernel, ScanGrid(p, 2), context, p.device, p);
}

}  // namespace treadle::cuda
