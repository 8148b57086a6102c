// sample. A first kernel finds the largest logit and the mass of each chunk of
// a row. Then a block draws from each row, and reads again only the chunks that
// reach the floor. No sum's order depends on the batch or on the layout.
#include <cfloat>
#include <cstdint>

#include "backends/cuda/native/reduce.cuh"
#include "ops/sample.h"

namespace treadle::cuda {
namespace {

constexpr int kMostChunks = kMostThreads;  // A thread has one.
constexpr int kWarpColumns = kWarp * kPack;

struct ChunkSummary {
  float largest;  // Or NaN.
  float mass;     // The sum of its weights, relative to its own largest.
};

struct Params : SampleProblem {
  int chunks, chunk_width;
  ChunkSummary* summaries;
};

// Integers in the order of the floats, with NaN at the top.
TREADLE_DEVICE uint32_t KeyOf(float value) {
  const uint32_t bits = __float_as_uint(value);
  return isnan(value) ? UINT32_MAX : bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}
TREADLE_DEVICE float ValueOf(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & ~(1U << 31) : ~key);
}

// Keeps a NaN, which fmaxf would drop.
TREADLE_DEVICE float Larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
TREADLE_DEVICE float LargestOfWarp(float own) {
  return ValueOf(__reduce_max_sync(kAllLanes, KeyOf(own)));
}

// A row, as warps read it.
template <typename A>
class Logits {
 public:
  TREADLE_DEVICE Logits(const Params& p, int64_t row,
                        const SampleOptions& options)
      : row_(A::At(p.logits, p.rows.Offset(p.logits, row))),
        width_(p.width),
        chunk_width_(p.chunk_width),
        scale_log2_(options.InverseTemperature() * kLog2E) {}

  TREADLE_DEVICE float At(int index) const {
    return index < width_ ? LoadFloat(row_, index * row_.step)
                          : MinusInfinity();
  }

  // The weight of a logit beside a larger one, or 0 below the floor.
  TREADLE_DEVICE float Weight(float logit, float largest, float floor) const {
    return logit >= floor ? Exp2((logit - largest) * scale_log2_) : 0;
  }

  // Calls visit(i, logits) with this lane's packs of each chunks[i]. A negative
  // chunk, and the end of the last, reads as minus infinity.
  template <int kCount, typename Visit>
  TREADLE_DEVICE void Read(const int (&chunks)[kCount], Visit visit) const {
    for (int column = threadIdx.x % kWarp * kPack; column < chunk_width_;
         column += kWarpColumns) {
      const auto first_of = [&](int i) {
        return chunks[i] < 0 ? width_ : chunks[i] * chunk_width_ + column;
      };
      typename A::Raw raw[kCount];
      TREADLE_UNROLLED (i, kCount)
        raw[i] = LoadNeighbours<A>(row_, first_of(i) / kPack,
                                   chunks[i] < 0 ? 0 : width_);
      TREADLE_UNROLLED (i, kCount) {
        Floats logits = A::Widen(raw[i], row_);
        if (first_of(i) + kPack > width_) {
          TREADLE_UNROLLED (j, kPack) {
            if (first_of(i) + j >= width_) logits[j] = MinusInfinity();
          }
        }
        visit(i, logits);
      }
    }
  }

  // Each chunk's mass from the floor up, relative to its own largest logit.
  template <int kCount>
  TREADLE_DEVICE void Weigh(const int (&chunks)[kCount],
                            const float (&largest)[kCount], float floor,
                            float (&masses)[kCount]) const {
    TREADLE_UNROLLED (i, kCount) masses[i] = 0;
    Read(chunks, [&](int i, const Floats& logits) {
      TREADLE_UNROLLED (j, kPack)
        masses[i] += Weight(logits[j], largest[i], floor);
    });
    TREADLE_UNROLLED (i, kCount) masses[i] = Sum::OverWarp(masses[i]);
  }

 private:
  Vector row_;
  int width_, chunk_width_;
  float scale_log2_;
};

constexpr int kChunksAtOnce = 4;  // Of a warp.
constexpr int kSummaryWarps = 4;  // Of a block.

TREADLE_HOST_DEVICE inline int SummaryBlocks(const Params& p) {
  return static_cast<int>(CeilDiv(p.chunks, kChunksAtOnce * kSummaryWarps));
}

template <typename A>
__global__ void __launch_bounds__(kSummaryWarps* kWarp)
    SummaryKernel(const __grid_constant__ Params p, Overlap overlap) {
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
  logits.Read(chunks, [&](int i, const Floats& values) {
    TREADLE_UNROLLED (j, kPack) largest[i] = Larger(largest[i], values[j]);
  });
  TREADLE_UNROLLED (i, kChunksAtOnce) largest[i] = LargestOfWarp(largest[i]);
  if (options.top_k == 0 && options.temperature > 0)
    logits.Weigh(chunks, largest, -FLT_MAX, masses);
  TREADLE_UNROLLED (i, kChunksAtOnce) {
    if (threadIdx.x % kWarp == 0 && chunks[i] >= 0)
      p.summaries[int64_t{row} * p.chunks + chunks[i]] = {largest[i],
                                                          masses[i]};
  }
}

// One warp finds the first of `count` items at which their weights pass this
// share of their total, which is positive. It leaves the share within that
// item.
template <typename Weight>
TREADLE_DEVICE int PickItem(int count, double& share, Weight weight_of) {
  const int lane = threadIdx.x % kWarp;
  int first = 0;
  while (count > 1) {
    const int each = (count + kWarp - 1) / kWarp;
    double own = 0;
#pragma unroll 8
    for (int i = 0; i < each; ++i) {
      if (lane * each + i < count) own += weight_of(first + lane * each + i);
    }
    double sum = own;
    TREADLE_UNROLLED (level, 5) {
      const double before = __shfl_up_sync(kAllLanes, sum, 1 << level);
      if (lane >= 1 << level) sum += before;
    }
    const double target = share * __shfl_sync(kAllLanes, sum, kWarp - 1);
    const unsigned weighty = __ballot_sync(kAllLanes, own > 0);
    const unsigned passed = __ballot_sync(kAllLanes, sum > target) & weighty;
    // Rounding may leave the target at the very end.
    const int picked = passed != 0 ? __ffs(passed) - 1 : 31 - __clz(weighty);
    share = __shfl_sync(kAllLanes, own > 0 ? (target - (sum - own)) / own : 0,
                        picked);
    first += picked * each;
    count = min(each, count - picked * each);
  }
  return first;
}

// The row of DrawFrom, for a whole block. Neighbouring chunks belong to
// different warps, since the likely tokens have neighbouring ids.
template <typename A>
class BlockRow {
 public:
  TREADLE_DEVICE BlockRow(const Params& p, const SampleOptions& options)
      : p_(p),
        logits_(p, blockIdx.x, options),
        m_(Memory()),
        chunk_(threadIdx.x % kWarp * kWarp + threadIdx.x / kWarp) {
    if (chunk_ < p.chunks)
      own_ = p.summaries[int64_t{blockIdx.x} * p.chunks + chunk_];
    has_whole_mass_ = options.top_k == 0;
    m_.largest[chunk_] = own_.largest;
    largest_ = LargestOfWarp(OfEachWarp(LargestOfWarp(own_.largest)));
  }

  TREADLE_DEVICE float largest() const { return largest_; }
  TREADLE_DEVICE float At(int index) const { return logits_.At(index); }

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
    float of_warps[kWarp];
    int count, picked;
  };
  static TREADLE_DEVICE Shared& Memory() {
    __shared__ Shared memory;
    return memory;
  }

  // Lane i gets the value of warp i. Its barriers also show what the block has
  // stored before.
  TREADLE_DEVICE float OfEachWarp(float value) {
    if (threadIdx.x % kWarp == 0) m_.of_warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = m_.of_warps[threadIdx.x % kWarp];
    __syncthreads();
    return value;
  }

  // The leading bits of the key of the k-th largest of the threads' values.
  static TREADLE_DEVICE uint32_t KthKeyOfBlock(float own, int k, int bits) {
    const uint32_t key = KeyOf(own);
    uint32_t found = 0;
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

  // Counts the logits in [low, high), and keeps as many as fit, in any order.
  TREADLE_DEVICE int Gather(float low, float high) {
    __syncthreads();
    if (threadIdx.x == 0) m_.count = 0;
    __syncthreads();
    ForChunksFrom(low, [&](const int (&chunks)[kChunksAtOnce]) {
      logits_.Read(chunks, [&](int, const Floats& logits) {
        const auto is_inside = [&](int j) {
          return logits[j] >= low && logits[j] < high;
        };
        int count = 0;
        TREADLE_UNROLLED (j, kPack) count += is_inside(j) ? 1 : 0;
        if (count == 0) return;
        int at = atomicAdd(&m_.count, count);
        TREADLE_UNROLLED (j, kPack) {
          if (is_inside(j) && at < kMostThreads) m_.gathered[at++] = logits[j];
        }
      });
    });
    __syncthreads();
    return m_.count;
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

  const Params& p_;
  const Logits<A> logits_;
  Shared& m_;
  const int chunk_;
  ChunkSummary own_ = {MinusInfinity(), 0};
  bool has_whole_mass_;
  float largest_, floor_;
};

template <typename A>
__global__ void __launch_bounds__(kMostThreads)
    DrawKernel(const __grid_constant__ Params p, Overlap overlap) {
  WaitAndLaunchNext(overlap);
  const SampleOptions options = p.OptionsOf(blockIdx.x);
  BlockRow<A> row(p, options);
  const int index = DrawFrom(row, options);
  if (threadIdx.x == 0)
    StoreIndex(p.out, p.rows.Offset(p.out, blockIdx.x), index);
}

struct Sample : NativeProvider {
  static Params ParamsOf(const SampleProblem& p, void* workspace) {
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
    const Params p = ParamsOf(problem, context.workspace);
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
