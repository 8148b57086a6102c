// What the causal convolution shares with its gradient. A warp takes a band of
// channels down a run of tokens, and a thread holds its pack's last inputs.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_CONVOLUTION_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_CONVOLUTION_CUH_

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "backends/cuda/native/profile.cuh"
#include "backends/cuda/native/sequence_chunks.cuh"

namespace treadle::cuda {

inline constexpr int kBand = kWarp * kPack;
inline constexpr int kBandWarps = 4;  // Of a block, which share the weights.
// The tokens of a run. Short ones spread a small call over the GPU.
inline constexpr int kLongRun = 32, kShortRun = 8;

// A kernel holds this many taps, of which the call uses the last.
template <typename A>
inline constexpr int kHeldTaps = A::kGeneral ? ConvolutionInputs::kMostTaps : 4;
// The tokens whose loads are in flight together.
template <typename A>
inline constexpr int kTokensAtOnce = A::kGeneral ? 1
                                     : A::kHalf  ? 4
                                                 : 2;

// `rows` are the tensors that have a row for each token.
inline Profile BandProfile(const ConvolutionInputs& p,
                           std::initializer_list<const Heads*> rows) {
  return Profile(p.channels)
      .AddHeads(rows)
      .RequireForPacks(p.taps <= kHeldTaps<MixedAccess>);
}

inline Answer BandAnswer(const Profile& profile, size_t workspace_size = 0) {
  if (profile.packed()) return Tuned(workspace_size);
  return Slow(
      "it is tuned for aligned rows, up to 4 taps, and no gradient of a state",
      workspace_size);
}

// The blocks that share each band's runs, of about `blocks` in all.
template <int kRun>
int64_t BlocksOfBand(const ConvolutionInputs& p, int64_t blocks) {
  return std::min(
      CeilDiv(SequenceChunks<kRun>{p.sequences}.slots(), kBandWarps),
      CeilDiv(blocks, std::max<int64_t>(CeilDiv(p.channels, kBand), 1)));
}

inline Grid BandGrid(const ConvolutionInputs& p, int64_t blocks_of_band) {
  return {CeilDiv(p.channels, kBand) * blocks_of_band, dim3(kWarp, kBandWarps)};
}

// A thread's last packs, with the newest last.
template <int kCount>
struct RecentPacks {
  TREADLE_DEVICE void Push(const Floats& newest) {
    TREADLE_UNROLLED (i, kCount - 1) packs[i] = packs[i + 1];
    packs[kCount - 1] = newest;
  }

  Floats packs[kCount] = {};
};

TREADLE_DEVICE void AddProducts(const Floats& a, const Floats& b, Floats& sum) {
  TREADLE_UNROLLED (j, kPack) sum[j] = fmaf(a[j], b[j], sum[j]);
}

// Gives the rows of one token after another.
template <typename A>
class RowCursor {
 public:
  TREADLE_DEVICE RowCursor(const Heads& x, int64_t batch, int64_t token)
      : row_(A::At(x, x.Offset(batch, token, 0))), stride_(x.token_stride) {}

  TREADLE_DEVICE Vector Ahead(int tokens) const {
    return A::At(row_, tokens * stride_);
  }

  TREADLE_DEVICE Vector Next() {
    const Vector row = row_;
    row_ = A::At(row, stride_);
    return row;
  }

 private:
  Vector row_;
  int64_t stride_;
};

template <typename A>
class ConvolvedPack {
 public:
  static constexpr int kTaps = kHeldTaps<A>;
  using Index = typename A::Index;
  using Recent = RecentPacks<kTaps>;

  // The whole block calls it. A weight's taps are neighbours, so the block
  // transposes them through shared memory.
  TREADLE_DEVICE explicit ConvolvedPack(const ConvolutionInputs& p)
      : p_(p),
        bands_(static_cast<unsigned>(CeilDiv(p.channels, kBand))),
        pack_(static_cast<Index>(blockIdx.x % bands_) * kWarp + threadIdx.x) {
    __shared__ float staged[kTaps + 1][kBand];
    for (int i = threadIdx.y; i <= kTaps; i += kBandWarps) {
      const Vector row =
          i == kTaps
              ? p.bias
              : GeneralAccess::At(p.weight, p.weight.Offset(0, TapOf(i), 0));
      const Floats own = GeneralAccess::Read<int64_t>(
          row, pack_, row && Uses(i) ? p.channels : 0);
      TREADLE_UNROLLED (j, kPack) staged[i][j * kWarp + threadIdx.x] = own[j];
    }
    __syncthreads();
    TREADLE_UNROLLED (j, kPack) {
      const int column = A::Column(static_cast<int>(threadIdx.x), j);
      TREADLE_UNROLLED (i, kTaps) weights_[i][j] = staged[i][column];
      bias_[j] = staged[kTaps][column];
    }
  }

  // Among the warps of this band.
  TREADLE_DEVICE int64_t warp() const {
    return int64_t{blockIdx.x / bands_} * kBandWarps + threadIdx.y;
  }
  TREADLE_DEVICE int64_t Channel(int j) const { return A::Column(pack_, j); }
  TREADLE_DEVICE bool Uses(int held) const { return TapOf(held) >= 0; }
  TREADLE_DEVICE int TapOf(int held) const { return held - kTaps + p_.taps; }
  TREADLE_DEVICE const Floats& weight(int held) const { return weights_[held]; }

  // Calls body(sequence, run, is_first) for this warp's runs. A sequence with
  // no tokens has one too.
  template <int kRun, typename Body>
  TREADLE_DEVICE void ForRuns(Body body) const {
    const SequenceChunks<kRun> runs{p_.sequences};
    for (int64_t slot = warp(); slot < runs.slots();
         slot += int64_t{gridDim.x / bands_} * kBandWarps) {
      const SequenceSpan sequence = runs.SequenceOf(slot);
      const int64_t index = slot - runs.FirstSlot(sequence);
      const SequenceSpan run = runs.Chunk(sequence, index);
      if (index == 0 || run.size() > 0) body(sequence, run, index == 0);
    }
  }

  // A row that does not exist reads as zeros, and is not written.
  TREADLE_DEVICE typename A::Raw Load(RowCursor<A>& rows, bool exists) const {
    return A::Load(rows.Next(), pack_, WidthIf(exists));
  }
  TREADLE_DEVICE void Store(RowCursor<A>& rows, bool exists,
                            const Floats& values) const {
    A::Write(rows.Next(), pack_, WidthIf(exists), values);
  }

  // Prefetches the kTokensAtOnce rows after the next so many, if they are among
  // the `left` that remain. Each lane takes another cache line.
  TREADLE_DEVICE void Prefetch(const RowCursor<A>& rows, int left) const {
    if constexpr (A::kHalf) {
      constexpr int kLine = 64, kLines = kBand / kLine;
      const int lane = static_cast<int>(threadIdx.x);
      const int channel = (pack_ - lane) * kPack + lane % kLines * kLine;
      const int token = kTokensAtOnce<A> + lane / kLines;
      if (lane < kLines * kTokensAtOnce<A> && token < left &&
          channel < p_.channels)
        PrefetchToL2(A::At(rows.Ahead(token), channel).data);
    }
  }

  // A state may have any dtype and strides, and may be absent.
  TREADLE_DEVICE Floats LoadState(const Heads& x, int64_t sequence,
                                  int64_t row) const {
    const Vector from = GeneralAccess::At(x, x.Offset(sequence, row, 0));
    const Index width = WidthIf(x.data != nullptr);
    const Index pack = PackOfState();
    return GeneralAccess::Widen(
        A::kGeneral ? GeneralAccess::Load(from, pack, width)
                    : LoadNeighbours<GeneralAccess>(from, pack, width),
        from);
  }
  TREADLE_DEVICE void StoreState(const Heads& x, int64_t sequence, int64_t row,
                                 const Floats& values) const {
    const Index pack = PackOfState();
    TREADLE_UNROLLED (j, kPack) {
      const int64_t channel = A::Column(pack, j);
      if (x && channel < p_.channels)
        StoreFloat(x, x.Offset(sequence, row, 0) + channel * x.step, values[j]);
    }
  }

  // The taps - 1 inputs before a token.
  TREADLE_DEVICE Recent InputsBefore(const SequenceSpan& sequence,
                                     int64_t token) const {
    RowCursor<A> rows(p_.x, sequence.batch, token - kTaps + 1);
    const auto place = [&](int i) {
      return token - sequence.begin - kTaps + 1 + i;
    };
    typename A::Raw loaded[kTaps - 1];
    TREADLE_UNROLLED (i, kTaps - 1)
      loaded[i] = Load(rows, Uses(i) && place(i) >= 0);
    Recent recent;
    TREADLE_UNROLLED (i, kTaps - 1) {
      recent.packs[i + 1] =
          Uses(i) && place(i) < 0 && p_.state
              ? LoadState(p_.state, sequence.index, place(i) + p_.taps - 1)
              : A::Widen(loaded[i], p_.x);
    }
    return recent;
  }

  // An unused tap is skipped, since its input may be NaN.
  TREADLE_DEVICE Floats Sum(const Recent& inputs) const {
    Floats sum = bias_;
    TREADLE_UNROLLED (i, kTaps) {
      if (Uses(i)) AddProducts(weights_[i], inputs.packs[i], sum);
    }
    return sum;
  }

 private:
  // Keeps the compiler from holding a state's offsets from run to run.
  TREADLE_DEVICE Index PackOfState() const {
    int zero = 0;
    asm volatile("" : "+r"(zero));
    return pack_ + zero;
  }
  TREADLE_DEVICE Index WidthIf(bool exists) const {
    return exists ? static_cast<Index>(p_.channels) : 0;
  }

  const ConvolutionInputs& p_;
  unsigned bands_;
  Index pack_;
  Floats weights_[kTaps], bias_;
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_CONVOLUTION_CUH_
