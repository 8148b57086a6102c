// Finds tokens in a paged cache, and brings their heads into registers.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_PAGED_LOADS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_PAGED_LOADS_CUH_

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/native/paged_slices.cuh"
#include "backends/cuda/native/shared_tile.cuh"

namespace treadle::cuda {

struct TokenPlace {
  TokenPlace() = default;
  TREADLE_DEVICE TokenPlace(const PagedDecodeParams& p, int64_t index,
                            unsigned token) {
    int64_t column = token;
    __builtin_assume(p.page_size.divisor() >> 31 == 0);
    __builtin_assume(column >> 31 == 0);
    in_page = static_cast<unsigned>(p.page_size.Split(column));
    page = static_cast<int>(p.PageAt(index, column));
  }

  TREADLE_DEVICE bool IsInside(const PagedDecodeParams& p) const {
    return page >= 0 && page < p.cache.pages;
  }

  TREADLE_DEVICE uintptr_t Address(const PagedDecodeParams& p,
                                   const Heads& cache, int64_t head,
                                   int element_bytes) const {
    return reinterpret_cast<uintptr_t>(cache.data) +
           cache.Offset(IsInside(p) ? page : 0, in_page, head) * element_bytes;
  }

  TREADLE_DEVICE void Prefetch(const PagedDecodeParams& p, const Heads& cache,
                               int64_t head, int element_bytes, int64_t width,
                               int most_width) const {
    constexpr int kLineBytes = 128;
    const uintptr_t address = Address(p, cache, head, element_bytes);
    TREADLE_UNROLLED (line, CeilDiv(most_width * element_bytes, kLineBytes)) {
      if (IsInside(p) &&
          line * kLineBytes < static_cast<int>(width) * element_bytes) {
        PrefetchToL2(
            reinterpret_cast<const void*>(address + line * kLineBytes));
      }
    }
  }

  int page = -1;
  unsigned in_page = 0;
};

// The packs that one of kLanes lanes holds of a cached head.
template <DataType kCache, int kWidth, int kLanes>
class CachedHead {
 public:
  static constexpr int kPacks = kWidth / kPack / kLanes;
  static constexpr int kPackBytes = kCache == kFloat8 ? 8 : 16;
  // Neighbouring packs in one load.
  static constexpr int kRun = kCache == kFloat8 && kPacks % 2 == 0 ? 2 : 1;

  static constexpr int kLoads = kPacks / kRun;
  static constexpr int kLoadBytes = kRun * kPackBytes;
  using Load = std::conditional_t<kLoadBytes == 16, uint4, uint2>;

  // The heads of a tile's tokens in shared memory, in units of 16 bytes.
  class Staged {
   public:
    // `own` is the head of this lane's token, and `first` the lane that has the
    // tile's first. An absent head, and columns from `width` on, read as 0.
    TREADLE_DEVICE void Start(uintptr_t own, unsigned present, int first,
                              int width) {
      // Eight lanes copy a whole line. Anything else multiplies L2's requests.
      constexpr int kRowLanes = std::min(kUnits, 8);
      constexpr int kUnitColumns = sizeof(uint4) * kPack / kPackBytes;
      const int lane = threadIdx.x % kRowLanes;
      TREADLE_UNROLLED (j, kTileTokens * kRowLanes / kWarp) {
        const int token = j * (kWarp / kRowLanes) + threadIdx.x / kRowLanes;
        const uint4* const from = reinterpret_cast<const uint4*>(__shfl_sync(
                                      kAllLanes, own, first + token)) +
                                  lane;
        const bool exists = (present >> (first + token) & 1) != 0;
        TREADLE_UNROLLED (i, CeilDiv(kUnits, kRowLanes)) {
          const int unit = i * kRowLanes + lane;
          if (unit >= kUnits) continue;
          StartStreamingCopy(SharedAddress(&units_[IndexOf(token, unit)]),
                             from + i * kRowLanes,
                             exists && unit * kUnitColumns < width);
        }
      }
    }

    TREADLE_DEVICE Load At(int token, int index) const {
      constexpr int kInUnit = sizeof(uint4) / kLoadBytes;
      return reinterpret_cast<const Load*>(
          &units_[IndexOf(token, index / kInUnit)])[index % kInUnit];
    }

   private:
    static constexpr int kUnits = kLoads * kLanes * kLoadBytes / sizeof(uint4);

    // Eight lanes read the keys of two neighbouring tokens at once, or the
    // values of every second token. This puts those on different banks.
    static TREADLE_DEVICE int IndexOf(int token, int unit) {
      const int twist = kLanes == 8       ? token & 6
                        : kUnits % 8 == 0 ? token % 2 * 4
                                          : 0;
      return (token * kUnits + unit) ^ twist;
    }

    uint4 units_[kTileTokens * kUnits];
  };

  static TREADLE_DEVICE int PackOf(int lane, int i) {
    return (i / kRun * kLanes + lane) * kRun + i % kRun;
  }

  TREADLE_DEVICE void Read(const Staged& from, int token, int lane) {
    TREADLE_UNROLLED (i, kLoads) loaded_[i] = from.At(token, i * kLanes + lane);
  }

  TREADLE_DEVICE uint4 operator[](int i) const {
    const Load& load = loaded_[i / kRun];
    if constexpr (kCache != kFloat8) {
      return load;
    } else if constexpr (kRun == 1) {
      return Float8PackToF16(load);
    } else {
      return Float8PackToF16(i % kRun == 0 ? uint2{load.x, load.y}
                                           : uint2{load.z, load.w});
    }
  }

 private:
  Load loaded_[kLoads];
};

// Copies a warp's tiles to shared memory, a step before their use. It runs on
// from one sequence into the next, so memory stays busy while one is finished.
// Copying two steps ahead is no faster.
template <typename Key, typename Value, int kTiles>
class TileLoader {
 public:
  struct Stage {
    typename Key::Staged keys[kTiles];
    typename Value::Staged values[kTiles];
  };

  // `work` is what the slice's SeekWork has returned.
  TREADLE_DEVICE TileLoader(const PagedDecodeParams& p, int64_t kv_head,
                            const Slice& slice, const Work& work, Stage& stage)
      : p_(p), kv_head_(kv_head), stage_(stage), slice_(slice) {
    Enter(work);
    LookUp();
  }

  // Starts the first step's copies. Other work before this hides the look-up.
  TREADLE_DEVICE void Begin() {
    if (keys_.first >= keys_.end) return;
    Start(TakeStep());
    LookUp();
  }

  // Returns whether the page of this lane's token was valid.
  TREADLE_DEVICE bool Read(Key (&keys)[kTiles][2],
                           Value (&values)[kTiles][4]) const {
    WaitForCopies();
    __syncwarp();
    const int g = threadIdx.x / 4, c = threadIdx.x % 4;
    TREADLE_UNROLLED (k, kTiles) {
      TREADLE_UNROLLED (half, 2)
        keys[k][half].Read(stage_.keys[k], 8 * half + g, c);
      TREADLE_UNROLLED (t, 4)
        values[k][t].Read(stage_.values[k], TokenInTile(t), g);
    }
    return has_valid_page_;
  }

  // Starts the next step's copies, after a Read.
  TREADLE_DEVICE void Refill() {
    if (keys_.first >= keys_.end) return;
    const TokenPlace place = TakeStep();
    // Loads return in order, so the look-up must not queue behind the copies.
    LookUp();
    Start(place);
  }

 private:
  static constexpr int kElementBytes = Key::kPackBytes / kPack;

  TREADLE_DEVICE unsigned OwnToken() const {
    return keys_.first + threadIdx.x / kTileTokens % kTiles * keys_.step +
           threadIdx.x % kTileTokens;
  }

  TREADLE_DEVICE void Enter(const Work& work) {
    keys_ = WarpKeys(p_, work, slice_);
    slice_.Pass(p_, work);
  }

  TREADLE_DEVICE TokenPlace TakeStep() {
    has_valid_page_ = OwnToken() >= keys_.end || place_.IsInside(p_);
    keys_.first += kTiles * keys_.step;
    return place_;
  }

  // Each lane finds where one token lies, a step before it is copied.
  TREADLE_DEVICE void LookUp() {
#pragma unroll 1
    while (keys_.first >= keys_.end && slice_.HasSequence(p_))
      Enter(Work(p_, slice_.index));
    place_ = OwnToken() < keys_.end
                 ? TokenPlace(p_, slice_.index - 1, OwnToken())
                 : TokenPlace();
  }

  TREADLE_DEVICE void Start(const TokenPlace& place) const {
    __syncwarp();  // The other lanes have read the stage.
    const unsigned present = __ballot_sync(kAllLanes, place.IsInside(p_));
    const PagedCache& cache = p_.cache;
    const uintptr_t key_at =
        place.Address(p_, cache.keys, kv_head_, kElementBytes);
    const uintptr_t value_at =
        place.Address(p_, cache.values, kv_head_, kElementBytes);
    TREADLE_UNROLLED (k, kTiles) {
      stage_.keys[k].Start(key_at, present, k * kTileTokens,
                           static_cast<int>(cache.key_width));
      stage_.values[k].Start(value_at, present, k * kTileTokens,
                             static_cast<int>(cache.value_width));
    }
  }

  const PagedDecodeParams& p_;
  const int64_t kv_head_;
  Stage& stage_;
  Slice slice_;  // From the sequence after that of `keys_`.
  WarpKeys keys_;
  TokenPlace place_;
  bool has_valid_page_ = true;  // In the stage.
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_PAGED_LOADS_CUH_
