// The steps of sample that take one warp.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_SAMPLE_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_SAMPLE_CUH_

#include <cfloat>
#include <cstdint>

#include "backends/cuda/native/reduce.cuh"
#include "ops/sample.h"

namespace treadle::cuda {

inline constexpr int kMostChunks = kMostThreads;  // A thread has one.
inline constexpr int kWarpColumns = kWarp * kPack;

struct ChunkSummary {
  float largest;  // Or NaN.
  float mass;     // The sum of its weights, relative to its own largest.
};

struct SampleParams : SampleProblem {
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

TREADLE_DEVICE float LargestOfWarp(float own) {
  return ValueOf(__reduce_max_sync(kAllLanes, KeyOf(own)));
}

// A row, as warps read it.
template <typename A>
class Logits {
 public:
  TREADLE_DEVICE Logits(const SampleParams& p, int64_t row,
                        const SampleOptions& options)
      : row_(A::At(p.logits, row * p.logits.strides[0])),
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

  // Calls visit(i, first id, logits) with this lane's packs of each chunks[i],
  // up to the first negative one. What lies past the row's end reads as minus
  // infinity.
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
        if (chunks[i] < 0) break;
        Floats logits = A::Widen(raw[i], row_);
        if (first_of(i) + kPack > width_) {
          TREADLE_UNROLLED (j, kPack) {
            if (first_of(i) + j >= width_) logits[j] = MinusInfinity();
          }
        }
        visit(i, first_of(i), logits);
      }
    }
  }

  // Each chunk's mass from the floor up, relative to its own largest logit.
  template <int kCount>
  TREADLE_DEVICE void Weigh(const int (&chunks)[kCount],
                            const float (&largest)[kCount], float floor,
                            float (&masses)[kCount]) const {
    TREADLE_UNROLLED (i, kCount) masses[i] = 0;
    Read(chunks, [&](int i, int, const Floats& logits) {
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

inline constexpr int kChunksAtOnce = 4;  // Of a warp.

// One warp finds the first of `count` items at which their weights pass this
// share of their total, which is positive. It leaves the share within that
// item.
template <typename Weight>
TREADLE_DEVICE int PickItem(int count, double& share, Weight weight_of) {
  const int lane = threadIdx.x % kWarp;
  int first = 0;
#pragma unroll 1
  while (count > 1) {
    const int each = (count + kWarp - 1) / kWarp;
    float own = 0;
#pragma unroll 4
    for (int i = lane * each; i < (lane + 1) * each; ++i) {
      const float weight = weight_of(first + min(i, count - 1));
      own += i < count ? weight : 0;
    }
    float sum = own;
    TREADLE_UNROLLED (level, 5) {
      const float before = __shfl_up_sync(kAllLanes, sum, 1 << level);
      if (lane >= 1 << level) sum += before;
    }
    const double target = share * __shfl_sync(kAllLanes, sum, kWarp - 1);
    const unsigned weighty = __ballot_sync(kAllLanes, own > 0);
    const unsigned passed = __ballot_sync(kAllLanes, sum > target) & weighty;
    // Rounding may leave the target at the very end.
    const int picked = passed != 0 ? __ffs(passed) - 1 : 31 - __clz(weighty);
    share = __shfl_sync(kAllLanes,
                        (target - sum + own) * Reciprocal(fmaxf(own, FLT_MIN)),
                        picked);
    first += picked * each;
    count = min(each, count - picked * each);
  }
  return first;
}

// A small top_k leaves a short list, from which one warp draws.
inline constexpr int kShortList = 256, kLargestShortK = 192;

struct Candidate {
  float logit;
  int id;
  int rank;  // The number of logits that are at least as large.
};

// The row of DrawFrom, for one warp. The candidates are in the order of their
// ids, and an index is a place among them.
template <typename A>
class ShortRow {
 public:
  TREADLE_DEVICE ShortRow(const Logits<A>& logits, const Candidate* list,
                          int count, float largest)
      : logits_(logits), list_(list), count_(count), largest_(largest) {}

  TREADLE_DEVICE float largest() const { return largest_; }
  TREADLE_DEVICE float At(int index) const { return list_[index].logit; }

  TREADLE_DEVICE float KthLargest(int k) const {
    float kth = MinusInfinity();
#pragma unroll 1
    for (int i = threadIdx.x; i < count_; i += kWarp) {
      if (list_[i].rank >= k) kth = fmaxf(kth, At(i));
    }
    return LargestOfWarp(kth);
  }

  TREADLE_DEVICE double Weigh(float floor) {
    floor_ = floor;
    float mass = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < count_; i += kWarp) mass += WeightAt(i);
    return Sum::OverWarp(mass);
  }

  TREADLE_DEVICE int Pick(double uniform) const {
    return PickItem(count_, uniform, [&](int i) { return WeightAt(i); });
  }

 private:
  TREADLE_DEVICE float WeightAt(int i) const {
    return logits_.Weight(At(i), largest_, floor_);
  }

  const Logits<A> logits_;
  const Candidate* list_;
  int count_;
  float largest_, floor_;
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_SAMPLE_CUH_
