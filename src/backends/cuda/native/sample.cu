// sample. A first kernel finds the largest logit and the mass of each chunk of
// a row. Then a block draws from each row, and reads again only the chunks that
// reach the floor. No sum's order depends on the batch or on the layout.
#include <cfloat>
#include <cstdint>

#include "backends/cuda/native/sample.cuh"

namespace treadle::cuda {
namespace {

constexpr int kSummaryWarps = 4;  // Of a block.

TREADLE_HOST_DEVICE inline int SummaryBlocks(const SampleParams& p) {
  return static_cast<int>(CeilDiv(p.chunks, kChunksAtOnce * kSummaryWarps));
}

template <typename A>
__global__ void __launch_bounds__(kSummaryWarps* kWarp)
    SummaryKernel(const __grid_constant__ SampleParams p, Overlap overlap) {
  const unsigned blocks = SummaryBlocks(p), row = blockIdx.x / blocks;
  const int first =
      (blockIdx.x % blocks * kSummaryWarps + threadIdx.x / kWarp) *
      kChunksAtOnce;
  WaitAndLaunchNext(overlap);
  const SampleOptions options = p.OptionsOf(row);
  const Logits<A> logits(p, row, options);
  int chunks[kChunksAtOnce];
  float largest[kChunksAtOnce], masses[kChunksAtOnce] = {};
  TREADLE_UNROLLED (i, kChunksAtOnce) {
    chunks[i] = first + i < p.chunks ? first + i : -1;
    largest[i] = MinusInfinity();
  }
  logits.Read(chunks, [&](int i, int, const Floats& values) {
    TREADLE_UNROLLED (j, kPack) largest[i] = AtLeast(largest[i], values[j]);
  });
  TREADLE_UNROLLED (i, kChunksAtOnce) largest[i] = LargestOfWarp(largest[i]);
  if (options.top_k == 0 && options.temperature > 0)
    logits.Weigh(chunks, largest, -FLT_MAX, masses);
  TREADLE_UNROLLED (i, kChunksAtOnce) {
    if (threadIdx.x % kWarp == 0 && chunks[i] >= 0) {
      p.summaries[int64_t{row} * p.chunks + chunks[i]] = {largest[i],
                                                          masses[i]};
    }
  }
}

// The row of DrawFrom, for a whole block. Neighbouring chunks belong to
// different warps, since the likely tokens have neighbouring ids.
template <typename A>
class BlockRow {
 public:
  TREADLE_DEVICE BlockRow(const SampleParams& p, const SampleOptions& options)
      : p_(p),
        logits_(p, blockIdx.x, options),
        m_(Memory()),
        chunk_(threadIdx.x % kWarp * kWarp + threadIdx.x / kWarp) {
    if (chunk_ < p.chunks)
      own_ = p.summaries[int64_t{blockIdx.x} * p.chunks + chunk_];
    has_whole_mass_ = options.top_k == 0;
    m_.largest[chunk_] = own_.largest;
    if (threadIdx.x == 0) m_.count = 0;
    largest_ = LargestOfWarp(OfEachWarp(LargestOfWarp(own_.largest)));
  }

  TREADLE_DEVICE float largest() const { return largest_; }
  TREADLE_DEVICE float At(int index) const { return logits_.At(index); }

  // Only thread 0 gets the id.
  TREADLE_DEVICE int Draw(const SampleOptions& options) {
    if (options.IsGreedy(largest_)) return Argmax();
    const int k = options.top_k;
    const int count =
        k > 0 && k <= min(kLargestShortK, p_.chunks) ? MakeShortList(k) : 0;
    if (count == 0) return DrawFrom(*this, options);
    if (threadIdx.x >= kWarp) return 0;
    ShortRow<A> row(logits_, m_.list, count, largest_);
    return m_.list[DrawFrom(row, options)].id;
  }

  TREADLE_DEVICE int Argmax() {
    const auto is_top = [&](float logit) {
      return isnan(largest_) ? isnan(logit) : logit == largest_;
    };
    m_.masses[chunk_] = is_top(own_.largest) ? 1 : 0;
    __syncthreads();
    return PickBy(
        0, [&](float logit, int) { return is_top(logit) ? 1.0F : 0.0F; });
  }

  // The k-th largest of the chunks' maxima is a floor with few logits above it.
  // Should they be too many or too few, the range is halved until they fit.
  TREADLE_DEVICE float KthLargest(int k) {
    // The key after that of -0 would be +0's, which is no larger.
    uint32_t low = KeyOf(-FLT_MAX),
             high = KeyOf(largest_ == 0 ? 0 : largest_) + 1;
    uint32_t pivot =
        max(low, KthKeyOfBlock(own_.largest, min(k, p_.chunks), kRoughBits));
    for (int step = 0;; ++step) {
      const int count = Gather(ValueOf(pivot), ValueOf(high));
      if (count >= k && count <= kMostThreads) {
        return ValueOf(KthKeyOfBlock(
            threadIdx.x < count ? m_.gathered[threadIdx.x] : MinusInfinity(), k,
            32));
      }
      if (count >= k) {
        low = pivot;
      } else {
        k -= count;
        high = pivot;
      }
      if (high - low <= 1) return ValueOf(low);
      __syncthreads();
      // Halving the values suits logits, and halving the keys bounds the steps.
      pivot = KeyOf(ValueOf(low) / 2 + ValueOf(high) / 2);
      if (step % 2 == 1 || pivot <= low || pivot >= high)
        pivot = low + (high - low) / 2;
    }
  }

  TREADLE_DEVICE double Weigh(float floor) {
    floor_ = floor;
    float mass = own_.mass;
    if (floor > -FLT_MAX || !has_whole_mass_) {
      ForChunksFrom(floor, [&](const int (&chunks)[kChunksAtOnce]) {
        float largest[kChunksAtOnce], masses[kChunksAtOnce];
        TREADLE_UNROLLED (i, kChunksAtOnce)
          largest[i] = m_.largest[max(chunks[i], 0)];
        logits_.Weigh(chunks, largest, floor, masses);
        TREADLE_UNROLLED (i, kChunksAtOnce)
          mass = chunks[i] == chunk_ ? masses[i] : mass;
      });
    }
    mass *= logits_.Weight(own_.largest, largest_, floor);
    m_.masses[chunk_] = mass;
    return Sum::OverWarp(OfEachWarp(Sum::OverWarp(mass)));
  }

  TREADLE_DEVICE int Pick(double uniform) {
    return PickBy(uniform, [&](float logit, int chunk) {
      return logits_.Weight(logit, m_.largest[chunk], floor_);
    });
  }

 private:
  // The sign, the exponent and seven more.
  static constexpr int kRoughBits = 16;

  struct Shared {
    float largest[kMostChunks], masses[kMostChunks];
    float gathered[kMostThreads];
    int gathered_ids[kMostThreads];
    Candidate list[kShortList];
    float of_warps[2][kWarp];
    unsigned count;
    int picked;
  };
  static TREADLE_DEVICE Shared& Memory() {
    __shared__ Shared memory;
    return memory;
  }

  // Lane i gets the value of warp i. Its barrier also shows what the block has
  // stored before.
  TREADLE_DEVICE float OfEachWarp(float value) {
    float* const of_warps = m_.of_warps[turn_ ^= 1];
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    return of_warps[threadIdx.x % kWarp];
  }

  // A floor under k logits, from a few of each warp's largest maxima.
  TREADLE_DEVICE float FloorOfFew(int k) {
    const int each = (k + kWarp - 1) / kWarp + 1;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    float rest = own_.largest;
#pragma unroll 1
    for (int i = 0; i < each; ++i) {
      const float top = LargestOfWarp(rest);
      if (lane == __ffs(__ballot_sync(kAllLanes, rest == top)) - 1) {
        m_.masses[i * kWarp + warp] = top;
        rest = MinusInfinity();
      }
    }
    __syncthreads();
    float floor = -FLT_MAX;
#pragma unroll 1
    for (int i = 0; i < each; ++i) {
      const float top = m_.masses[i * kWarp + warp];
      int rank = 0;
#pragma unroll 1
      for (int j = 0; j < each; ++j)
        rank += m_.masses[j * kWarp + lane] >= top ? 1 : 0;
      if (__reduce_add_sync(kAllLanes, rank) >= k) floor = fmaxf(floor, top);
    }
    return LargestOfWarp(OfEachWarp(floor));
  }

  // Lists the k largest logits and some more. Returns their number, or 0 if
  // they are too many.
  TREADLE_DEVICE int MakeShortList(int k) {
    const int count = Gather(FloorOfFew(k), -MinusInfinity());
    if (count > kShortList) return 0;
#pragma unroll 1
    for (int i = threadIdx.x / kWarp; i < count; i += kWarp) {
      Candidate own = {m_.gathered[i], m_.gathered_ids[i], 0};
      int place = 0;
#pragma unroll 1
      for (int j = threadIdx.x % kWarp; j < count; j += kWarp) {
        own.rank += m_.gathered[j] >= own.logit ? 1 : 0;
        place += m_.gathered_ids[j] < own.id ? 1 : 0;
      }
      own.rank = __reduce_add_sync(kAllLanes, own.rank);
      place = __reduce_add_sync(kAllLanes, place);
      if (threadIdx.x % kWarp == 0) m_.list[place] = own;
    }
    __syncthreads();
    return count;
  }

  // The leading bits of the key of the k-th largest of the threads' values.
  static TREADLE_DEVICE uint32_t KthKeyOfBlock(float own, int k, int bits) {
    const uint32_t key = KeyOf(own);
    uint32_t found = 0;
#pragma unroll 1
    for (uint32_t bit = 1U << 31; bits-- > 0; bit >>= 1) {
      if (__syncthreads_count(key >= (found | bit)) >= k) found |= bit;
    }
    return found;
  }

  // Calls visit(chunks) for those of this warp's chunks that reach the floor.
  template <typename Visit>
  TREADLE_DEVICE void ForChunksFrom(float floor, Visit visit) const {
    for (unsigned lanes = __ballot_sync(kAllLanes, own_.largest >= floor);
         lanes != 0;) {
      int chunks[kChunksAtOnce];
      TREADLE_UNROLLED (i, kChunksAtOnce) {
        chunks[i] =
            lanes == 0 ? -1 : (__ffs(lanes) - 1) * kWarp + chunk_ % kWarp;
        lanes &= lanes - 1;
      }
      visit(chunks);
    }
  }

  // Counts the logits in [low, high), and keeps as many as fit, in any order. A
  // barrier must lie between two calls.
  TREADLE_DEVICE int Gather(float low, float high) {
    // The counter runs on, so that no barrier need guard its reset.
    const unsigned before = gathered_before_;
    ForChunksFrom(low, [&](const int (&chunks)[kChunksAtOnce]) {
      logits_.Read(chunks, [&](int, int first, const Floats& logits) {
        const auto is_inside = [&](int j) {
          return logits[j] >= low && logits[j] < high;
        };
        int count = 0;
        TREADLE_UNROLLED (j, kPack) count += is_inside(j) ? 1 : 0;
        if (count == 0) return;
        unsigned at = atomicAdd(&m_.count, count) - before;
        TREADLE_UNROLLED (j, kPack) {
          if (!is_inside(j) || at >= kMostThreads) continue;
          m_.gathered[at] = logits[j];
          m_.gathered_ids[at++] = first + j;
        }
      });
    });
    __syncthreads();
    gathered_before_ = m_.count;
    return static_cast<int>(gathered_before_ - before);
  }

  // A chunk by the masses, and then one of its logits by weight_of.
  template <typename Weight>
  TREADLE_DEVICE int PickBy(double share, Weight weight_of) {
    if (threadIdx.x < kWarp) {
      const int chunk =
          PickItem(p_.chunks, share, [&](int i) { return m_.masses[i]; });
      const int first = chunk * p_.chunk_width;
      const int column = PickItem(p_.chunk_width, share, [&](int i) {
        return weight_of(At(first + i), chunk);
      });
      if (threadIdx.x == 0) m_.picked = first + column;
    }
    __syncthreads();
    return m_.picked;
  }

  const SampleParams& p_;
  const Logits<A> logits_;
  Shared& m_;
  const int chunk_;
  ChunkSummary own_ = {MinusInfinity(), 0};
  bool has_whole_mass_;
  unsigned turn_ = 0, gathered_before_ = 0;
  float largest_, floor_;
};

template <typename A>
__global__ void __launch_bounds__(kMostThreads)
    DrawKernel(const __grid_constant__ SampleParams p, Overlap overlap) {
  WaitAndLaunchNext(overlap);
  const SampleOptions options = p.OptionsOf(blockIdx.x);
  const int index = BlockRow<A>(p, options).Draw(options);
  if (threadIdx.x == 0) StoreIndex(p.out, blockIdx.x * p.out.strides[0], index);
}

struct Sample : NativeProvider {
  static SampleParams ParamsOf(const SampleProblem& p, void* workspace) {
    const int64_t chunk_width =
        RoundUp(CeilDiv(p.width, kMostChunks), kWarpColumns);
    return {p, static_cast<int>(CeilDiv(p.width, chunk_width)),
            static_cast<int>(chunk_width),
            static_cast<ChunkSummary*>(workspace)};
  }

  static Answer Accepts(const Context& /*context*/, const SampleProblem& p) {
    return Tuned(sizeof(ChunkSummary) * p.rows.count *
                 ParamsOf(p, nullptr).chunks);
  }

  static treadle_status Run(const Context& context,
                            const SampleProblem& problem) {
    const SampleParams p = ParamsOf(problem, context.workspace);
    return Profile(p.width)
        .Add(p.rows, {&p.logits})
        .Choose<kNoExtras>([&]<typename A>(A) {
          TREADLE_RETURN_IF_ERROR(
              Launch(SummaryKernel<A>,
                     {p.rows.count * SummaryBlocks(p), kSummaryWarps * kWarp},
                     context, p.device, p));
          return Launch(DrawKernel<A>, {p.rows.count, kMostThreads}, context,
                        p.device, p);
        });
  }
};
const Registration<Sample, SampleOps> kSample;

}  // namespace
}  // namespace treadle::cuda
