// The gated delta rule on tensor cores, in chunks of 64 tokens. Rows are
// tokens, Q and K are normalised and scaled, and S is the state before the
// chunk. With c the running sum of log_decay, c' its last value:
//
//   G   = exp(c[i] - c[j]) in row i and column j
//   T   = inverse of I + beta * G * K K^T, taken below the diagonal
//   P   = G * Q K^T, on and below the diagonal
//   U   = T (beta * (V - exp(c) * K S))                the tokens' updates
//   out = exp(c) * Q S + P U
//   S'  = exp(c') * S + K^T (exp(c' - c) * U)
//
// T and P do not depend on S, so one kernel prepares them for all chunks at
// once, and another scans each sequence. Queries and keys reach the tensor
// cores as they are stored: their norms go into the gains of the other factor.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_DELTA_RULE_CHUNKS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_DELTA_RULE_CHUNKS_CUH_

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "backends/cuda/native/reduce.cuh"
#include "backends/cuda/native/sequence_chunks.cuh"
#include "backends/cuda/native/warp_matrix.cuh"

namespace treadle::cuda {

inline constexpr int kChunk = 64;
inline constexpr int kHeadWidth = 128;
inline constexpr int kChunkBlocks = kChunk / kBlockSide;
inline constexpr int kHeadBlocks = kHeadWidth / kBlockSide;

using DeltaChunks = SequenceChunks<kChunk>;
using ChunkTile = SharedTile<kChunk, kHeadWidth>;
template <int kColumns>
using WarpRows = WarpMatrix<kBF16, kBlockSide, kColumns>;

// The blocks on one side of a chunk's diagonal, and on it. Each is its four
// matrices of 8 by 8, in the order of a left operand.
struct alignas(16) Triangle {
  static constexpr int kBlocks = kChunkBlocks * (kChunkBlocks + 1) / 2;

  // It is named by its earlier and its later block of tokens.
  static constexpr TREADLE_DEVICE int NumberOf(int earlier, int later) {
    return later * (later + 1) / 2 + earlier;
  }
  TREADLE_DEVICE uint32_t* Block(int earlier, int later) {
    return words[NumberOf(earlier, later)];
  }

  TREADLE_DEVICE void Store(int earlier, int later, uint4 block) {
    uint32_t* const own = Block(earlier, later) + threadIdx.x % kWarp;
    own[0] = block.x;
    own[kWarp] = block.y;
    own[2 * kWarp] = block.z;
    own[3 * kWarp] = block.w;
  }

  // These read shared memory, as their namesakes of SharedTile do.
  TREADLE_DEVICE uint4 Left(int earlier, int later) {
    return LoadMatrices<false>(OwnRow(earlier, later));
  }
  TREADLE_DEVICE uint4 Right(int earlier, int later) {
    return LoadMatrices<true>(OwnRow(earlier, later));
  }
  TREADLE_DEVICE uint4 RightTransposed(int earlier, int later) {
    return Crossed(Left(earlier, later));
  }
  TREADLE_DEVICE uint4 LeftTransposed(int earlier, int later) {
    return Crossed(Right(earlier, later));
  }

  TREADLE_DEVICE uint32_t OwnRow(int earlier, int later) {
    return SharedAddress(Block(earlier, later)) + threadIdx.x % kWarp * 16;
  }

  uint32_t words[kBlocks][4 * kWarp];
};

// For each token. Those that pad a chunk neither decay nor update.
struct alignas(16) ChunkGates {
  float log_decay[kChunk];  // c.
  float beta[kChunk];
  float query_norm[kChunk], key_norm[kChunk];  // The normalising factors.
  float query_gain[kChunk];                    // exp(c) * query_norm * scale.
  float key_gain[kChunk];                      // exp(c) * key_norm.
  float update_gain[kChunk];                   // exp(c' - c) * key_norm.
};

struct PreparedChunk {
  Triangle inverse, scores;  // The transposes of T and P.
  ChunkGates gates;
};

// What the backward's scans leave for a chunk, in bf16.
struct ScannedChunk {
  // The transposes of S and of the gradient of S'.
  uint16_t state[kHeadWidth * kHeadWidth], grad_state[kHeadWidth * kHeadWidth];
  // U, and the gradient of the factor that T multiplies.
  uint16_t updates[kChunk * kHeadWidth], grad_terms[kChunk * kHeadWidth];
};

// The workspace has an entry for each head of each slot.
struct ChunkMemory {
  template <typename Problem>
  static size_t SizeFor(const Problem& p) {
    return Entries(p) * (sizeof(PreparedChunk) +
                         (Problem::kIsBackward ? sizeof(ScannedChunk) : 0));
  }
  static int64_t Entries(const DeltaRuleInputs& p) {
    return DeltaChunks{p.sequences}.slots() * p.heads;
  }

  ChunkMemory(const DeltaRuleInputs& p, void* workspace)
      : prepared(static_cast<PreparedChunk*>(workspace)),
        scanned(reinterpret_cast<ScannedChunk*>(prepared + Entries(p))) {}

  PreparedChunk* prepared;
  ScannedChunk* scanned;
};

template <typename Problem>
struct Chunked : Problem {
  ChunkMemory memory;
};

inline constexpr const char* kNoChunks =
    "tensor cores need aligned bf16 heads of 128";
bool SuitsChunks(const DeltaRuleProblem& p);
bool SuitsChunks(const DeltaRuleBackwardProblem& p);

// Whether they are faster one by one.
inline bool HasFewTokens(const DeltaRuleProblem& p) {
  return p.sequences.tokens() <= 8 * p.sequences.count;
}

// A block of each of these kernels has kCopiers threads.
treadle_status PrepareChunks(const Context& context,
                             const Chunked<DeltaRuleInputs>& p);
treadle_status ScanChunks(const Context& context,
                          const Chunked<DeltaRuleProblem>& p);
treadle_status ScanChunks(const Context& context,
                          const Chunked<DeltaRuleBackwardProblem>& p);
treadle_status DifferentiateChunks(const Context& context,
                                   const Chunked<DeltaRuleBackwardProblem>& p);

template <typename Problem>
using ChunkKernel = treadle_status (*)(const Context&, const Chunked<Problem>&);

// Prepares the chunks, and then launches each of `kernels`.
template <typename Problem>
treadle_status RunInChunks(
    const Context& context, const Problem& p,
    std::initializer_list<std::type_identity_t<ChunkKernel<Problem>>> kernels) {
  const ChunkMemory memory(p, context.workspace);
  TREADLE_RETURN_IF_ERROR(ClearOutsideSequences(context, p));
  TREADLE_RETURN_IF_ERROR(PrepareChunks(context, {p, memory}));
  for (const auto launch : kernels)
    TREADLE_RETURN_IF_ERROR(launch(context, {p, memory}));
  return TREADLE_OK;
}

// One head's rows for a chunk.
TREADLE_DEVICE ResultRows RowsOf(const Heads& x, const SequenceSpan& chunk,
                                 int64_t head) {
  return {
      static_cast<uint16_t*>(x.data) + x.Offset(chunk.batch, chunk.begin, head),
      x.token_stride, static_cast<int>(chunk.size()), kHeadWidth};
}
TREADLE_DEVICE ResultRows RowsOf(uint16_t* dense) {
  return {dense, kHeadWidth, kChunk, kHeadWidth};
}

TREADLE_DEVICE void StartCopy(ChunkTile& to, const ResultRows& from) {
  to.Copy(from.first, from.stride, from.rows, kHeadWidth);
}

template <typename T>
TREADLE_DEVICE void StartCopy(T& to, const T& from) {
  constexpr int kPacks = sizeof(T) / sizeof(uint4);
  TREADLE_UNROLLED (turn, CeilDiv(kPacks, kCopiers)) {
    const int i = turn * kCopiers + threadIdx.x;
    if (i < kPacks) {
      StartCopy<16>(SharedAddress(&to) + 16 * i,
                    reinterpret_cast<const uint4*>(&from) + i, true);
    }
  }
}

TREADLE_DEVICE void AwaitBlockCopies() {
  WaitForCopies();
  __syncthreads();
}

// The thread's entry (r, c) of a left operand, where c counts within the block.
TREADLE_DEVICE float EntryOf(uint4 block, int r, int c) {
  const uint32_t words[] = {block.x, block.y, block.z, block.w};
  return WidenHalf(words[c / 2 * 2 + r], c % 2 == 1, kBF16);
}

// A number for each of a thread's two rows.
struct OfRows {
  TREADLE_DEVICE float& operator[](int r) { return values[r]; }
  TREADLE_DEVICE float Total(int r) const {
    return ReduceLanes<Sum>(values[r], 4);
  }

  float values[2] = {};
};

// Over the warp's lanes before this one, or with kLater after it.
template <bool kLater>
TREADLE_DEVICE float SumOfLanes(float x) {
  const auto from = [](float own, int distance) {
    const int lane = threadIdx.x % kWarp + (kLater ? distance : -distance);
    const float other = __shfl_sync(kAllLanes, own, lane);
    return lane >= 0 && lane < kWarp ? other : 0;
  };
  x = from(x, 1);
  TREADLE_UNROLLED (level, 5) x += from(x, 1 << level);
  return x;
}

TREADLE_DEVICE Floats WidenPack(uint4 pack) {
  return Access<kBF16, Layout::kPacks>::Widen({pack.x, pack.y, pack.z, pack.w},
                                              {});
}

TREADLE_DEVICE float DotOfPacks(uint4 a, uint4 b, float sum) {
  const Floats x = WidenPack(a), y = WidenPack(b);
  TREADLE_UNROLLED (j, kPack) sum = fmaf(x[j], y[j], sum);
  return sum;
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_DELTA_RULE_CHUNKS_CUH_
