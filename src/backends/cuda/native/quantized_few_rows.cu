// Products of few rows with a quantised weight, which stream the codes once.
//
// A warp keeps the inputs of one line of the weight in registers, and copies
// that line of each of the block's tiles through a ring of its own. The tensor
// cores get code minus zero point, which is exact in 16 bits, and each group's
// sums are scaled in f32.
#include <cstdint>

#include "backends/cuda/native/divider.cuh"
#include "backends/cuda/native/partials.cuh"
#include "backends/cuda/native/quantized_weight.cuh"
#include "backends/cuda/native/shared_tile.cuh"
#include "backends/cuda/native/tensor_core.cuh"

namespace treadle::cuda {
namespace {

constexpr int kTileSide = FewRowsPlan::kTileSide;
constexpr int kStageBytes = FewRowsPlan::kStageBytes;
constexpr int kRingBytes = FewRowsPlan::kRingBytes;

struct Params : QuantizedProduct {
  FewRowsPlan plan;
  Divider row_tiles;
};

// Where a stage has a unit of 16 bytes. The units of a column are permuted so
// that neither of the ways to read them meets a bank twice.
TREADLE_DEVICE uint32_t UnitOffset(int column, int unit) {
  return column * kLineBytes + (unit ^ (column % 4 * 2 + column / 4 % 2)) * 16;
}

// Keeps a value in a register, where the compiler would compute it again in
// every turn of a loop.
TREADLE_DEVICE uint32_t InRegister(uint32_t value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % kWarp);
}

// kSpan is the number of slices that are scaled together.
template <WeightFormat kFormat, DataType kDtype, int kRows, int kSpan>
class FewRowsBlock {
 public:
  TREADLE_DEVICE explicit FewRowsBlock(const Params& p)
      : p_(p),
        plan_(p.plan),
        lane_(threadIdx.x % kWarp),
        warp_(Uniform(threadIdx.x / kWarp)),
        column_block_(Uniform(p.row_tiles.Quotient(blockIdx.x))),
        first_column_(column_block_ * plan_.tiles * kTileSide),
        first_row_((blockIdx.x - column_block_ * plan_.row_tiles) * kRows),
        columns_(min(plan_.tiles * kTileSide, p.columns - first_column_)),
        tiles_((columns_ + kTileSide - 1) / kTileSide),
        copy_to_(InRegister(RingOffset() + UnitOffset(lane_ / 8, lane_ % 8))),
        read_from_(InRegister(
            RingOffset() +
            (kFormat == kInt4
                 ? UnitOffset(lane_ % 16, lane_ / 16)
                 : UnitOffset(lane_ / 4, lane_ / 2 % 2) + lane_ % 2 * 8))) {
    AimCopies(warp_);
  }

  TREADLE_DEVICE void Prefetch() const {
    if (first_row_ > 0) return;
#pragma unroll 1
    for (int own = threadIdx.x; own < columns_; own += blockDim.x) {
      const int column = first_column_ + own;
      PrefetchGroups(p_, column, 0, p_.lines * kSlices);
      if (own < plan_.prefetched_columns)
        PrefetchBytes(CodesOf(p_, column), p_.row_bytes);
    }
  }

  TREADLE_DEVICE void Run(Overlap overlap) {
    WaitAndLaunchNext(overlap, copy_from_, copy_to_, read_from_, p_.x,
                      plan_.kept_bytes, p_.bias.data, p_.out_stride);
    StartLineCopy(0);
    int stage = 0;  // In bytes.
#pragma unroll 1
    for (int line = warp_; line < p_.lines; line += plan_.warps) {
      BeginLine(line);
      uint32_t sums = KeptOffset(0, warp_) + lane_ * sizeof(float4);
      uint32_t groups = KeptOffset(0, warp_) + plan_.groups_offset +
                        lane_ / 4 * kSpans * sizeof(Group);
#pragma unroll 1
      for (int tile = 0; tile < tiles_; ++tile) {
        uint2 codes[kSlices][2];
        TakeCodes(stage, codes);
        stage ^= kStageBytes;
        Multiply(codes, &At<Group>(groups), line == warp_, &At<float4>(sums));
        sums += plan_.warps * plan_.kept_bytes;
        groups += plan_.warps * plan_.kept_bytes;
      }
    }
    __syncthreads();
    AddWarps();
  }

 private:
  using OwnCodes = Codes<kFormat, kDtype>;
  struct alignas(8) Group {
    float scale;
    uint32_t offset;
  };

  static constexpr int kSlices = SlicesInLine(kFormat);
  static constexpr int kSpans = kSlices / kSpan;
  static constexpr int kRowBlocks = kRows / 8;

  template <typename T>
  static TREADLE_DEVICE T& At(uint32_t offset) {
    return *reinterpret_cast<T*>(&SharedMemory<char>() + offset);
  }
  TREADLE_DEVICE uint32_t RingOffset() const { return warp_ * kRingBytes; }
  // It has float4 sums as [row block][lane], and groups as [column][span].
  TREADLE_DEVICE uint32_t KeptOffset(int tile, int warp) const {
    return plan_.warps * (kRingBytes + tile * plan_.kept_bytes) +
           warp * plan_.kept_bytes;
  }

  // At the first tile. Eight lanes take a column.
  TREADLE_DEVICE void AimCopies(int line) {
    const int byte = line * kLineBytes + lane_ % 8 * 16;
    copy_from_ = CodesOf(p_, first_column_ + lane_ / 8) + byte;
    columns_to_copy_ = byte < p_.row_bytes ? columns_ - lane_ / 8 : 0;
    copied_line_ = line;
    copied_tiles_ = 0;
  }

  // Of the next tile, or of the first tile's next line.
  TREADLE_DEVICE void StartLineCopy(int stage) {
    if (copied_line_ < p_.lines) {
      TREADLE_UNROLLED (i, kTileSide / 4) {
        // With a cache hint, ptxas 13.0 makes an illegal instruction of this.
        StartCopy<16>(SharedAddress(&At<char>(stage)) +
                          (copy_to_ ^ i % 2 * 16) + 4 * i * kLineBytes,
                      copy_from_, 4 * i < columns_to_copy_);
        copy_from_ += int64_t{4} * p_.codes_stride;
      }
      columns_to_copy_ -= kTileSide;
      if (++copied_tiles_ == tiles_) AimCopies(copied_line_ + plan_.warps);
    }
    EndCopyGroup();
  }

  // Loads the line's inputs, and its groups in all tiles.
  TREADLE_DEVICE void BeginLine(int line) {
    // With all 16 rows of int4's line ahead of them, the groups would be late.
    constexpr int kEarlyBlocks = kFormat == kInt4 ? 1 : kRowBlocks;
    TREADLE_UNROLLED (i, kEarlyBlocks) LoadInputs(line, i);
    __syncwarp();
    WithScaleBits(p_, [&]<typename Bits>(Bits) { KeepGroups<Bits>(line); });
    __syncwarp();
    if (kEarlyBlocks < kRowBlocks) LoadInputs(line, kRowBlocks - 1);
    // Loads return in order, so the ring is filled only now.
    if (line == warp_) StartLineCopy(kStageBytes);
    TREADLE_UNROLLED (slice, kSlices) {
      TREADLE_UNROLLED (i, kRowBlocks)
        x_[slice][i] = OwnCodes::Reorder(x_[slice][i]);
    }
  }

  TREADLE_DEVICE void LoadInputs(int line, int row_block) {
    const int first = line * kSlices * kSliceDepth + lane_ % 4 * kPack;
    const int row = first_row_ + 8 * row_block + lane_ / 4;
    const Vector own{p_.x + int64_t{row} * p_.x_stride + first};
    const int left = row < p_.rows ? p_.depth - first : 0;
    TREADLE_UNROLLED (slice, kSlices) {
      const auto [w] = Access<kDtype, Layout::kPacks>::Load(
          own, slice * kSliceDepth / kPack, left);
      x_[slice][row_block] = {w[0], w[1], w[2], w[3]};
    }
  }

  // Each warp loads its own, since sharing them would need a barrier.
  template <typename Bits>
  TREADLE_DEVICE void KeepGroups(int line) {
    const SliceGroups groups(p_, line * kSlices + lane_ % kSpans * kSpan);
    constexpr int kAtOnce = kSpans == 1 ? 4 : 8;
    constexpr int kStep = kWarp / kSpans;  // The columns of a warp's load.
    const int own = lane_ / kSpans;
    int column = first_column_ + own;
    uint32_t to = KeptOffset(own / kTileSide, warp_) + plan_.groups_offset +
                  lane_ % (kTileSide * kSpans) * sizeof(Group);
#pragma unroll 1
    for (int left = tiles_ * kTileSide; left > 0; left -= kAtOnce * kStep) {
      LoadedGroup<Bits> loaded[kAtOnce] = {};
      TREADLE_UNROLLED (i, kAtOnce) {
        if (i > 0 && i * kStep >= left) break;
        loaded[i] = groups.Load<kFormat, Bits>(column + i * kStep);
      }
      column += kAtOnce * kStep;
      TREADLE_UNROLLED (i, kAtOnce) {
        if (i * kStep + (kStep > kTileSide ? own : 0) >= left) break;
        At<Group>(to + i * kStep % kTileSide * kSpans * sizeof(Group)) = {
            loaded[i].Scale(p_), OwnCodes::Low::OffsetOf(loaded[i].zero_point)};
        if ((i + 1) * kStep % kTileSide == 0)
          to += CeilDiv(kStep, kTileSide) * plan_.warps * plan_.kept_bytes;
      }
    }
  }

  // Reads the codes of the lane's two columns, and refills the stage.
  TREADLE_DEVICE void TakeCodes(int stage, uint2 (&codes)[kSlices][2]) {
    WaitForOlderCopies();
    __syncwarp();
    TREADLE_UNROLLED (i, 4) {
      const uint2* const own = &At<uint2>(stage + (read_from_ ^ 32 * i));
      if constexpr (kFormat == kInt4) {
        const uint4 words = LoadMatrices<false>(SharedAddress(own));
        codes[2 * i][0] = {words.x};
        codes[2 * i][1] = {words.y};
        codes[2 * i + 1][0] = {words.z};
        codes[2 * i + 1][1] = {words.w};
      } else {
        codes[i][0] = own[0];
        codes[i][1] = own[kStageBytes / 2 / sizeof(uint2)];
      }
    }
    __syncwarp();
    StartLineCopy(stage);
  }

  TREADLE_DEVICE void Multiply(const uint2 (&codes)[kSlices][2],
                               const Group* groups, bool is_first,
                               float4* kept) const {
    float4 sums[kRowBlocks];
    TREADLE_UNROLLED (i, kRowBlocks)
      sums[i] = is_first ? float4{} : kept[i * kWarp];
    TREADLE_UNROLLED (span, kSpans) {
      const Group upper = groups[span], lower = groups[8 * kSpans + span];
      float unscaled[kRowBlocks][4] = {};
      TREADLE_UNROLLED (within, kSpan) {
        const int slice = span * kSpan + within;
        const uint4 a = OwnCodes::Widen(codes[slice][0], upper.offset);
        const uint4 b = OwnCodes::Widen(codes[slice][1], lower.offset);
        TREADLE_UNROLLED (i, kRowBlocks)
          MultiplyAdd32<kDtype>(a, b, x_[slice][i], unscaled[i]);
      }
      TREADLE_UNROLLED (i, kRowBlocks) {
        sums[i] = {fmaf(unscaled[i][0], upper.scale, sums[i].x),
                   fmaf(unscaled[i][1], upper.scale, sums[i].y),
                   fmaf(unscaled[i][2], lower.scale, sums[i].z),
                   fmaf(unscaled[i][3], lower.scale, sums[i].w)};
      }
    }
    __syncwarp();  // The sums may replace the groups.
    TREADLE_UNROLLED (i, kRowBlocks) kept[i * kWarp] = sums[i];
  }

  // Each thread takes what one lane had, and adds the warps in order.
  TREADLE_DEVICE void AddWarps() const {
#pragma unroll 1
    for (unsigned i = warp_; i < tiles_ * kRowBlocks; i += plan_.warps) {
      const unsigned tile = i / kRowBlocks, row_block = i % kRowBlocks;
      const int row = first_row_ + 8 * row_block + lane_ % 4 * 2;
      const int column = first_column_ + tile * kTileSide + lane_ / 4;
      if (row >= p_.rows) continue;
      const float biases[] = {BiasOf(p_, column), BiasOf(p_, column + 8)};
      const uint32_t own =
          KeptOffset(tile, 0) + (row_block * kWarp + lane_) * sizeof(float4);
      float4 total = {};
#pragma unroll 1
      for (int first = 0; first < plan_.warps; first += 8) {
        // Loads under an `if` would not overlap.
        float4 parts[8];
        TREADLE_UNROLLED (j, 8) {
          parts[j] = At<float4>(own + min(first + j, plan_.warps - 1) *
                                          plan_.kept_bytes);
        }
        TREADLE_UNROLLED (j, 8) {
          if (first + j < plan_.warps) total = Plus(total, parts[j]);
        }
      }
      const float sums[] = {total.x, total.y, total.z, total.w};
      const auto store = [&](DataType dtype) {
        TREADLE_UNROLLED (j, 4) {
          if (row + j % 2 >= p_.rows) continue;
          StoreResult(p_, dtype, row + j % 2, column + j / 2 * 8,
                      fmaf(sums[j], GainOf(kFormat, kDtype), biases[j / 2]));
        }
      };
      p_.out.dtype == kDtype ? store(kDtype) : store(p_.out.dtype);
    }
  }

  const Params& p_;
  const FewRowsPlan& plan_;
  const int lane_, warp_, column_block_;
  const int first_column_, first_row_, columns_, tiles_;
  const uint32_t copy_to_, read_from_;  // The lane's, in the first stage.
  const uint8_t* copy_from_;
  int columns_to_copy_, copied_line_, copied_tiles_;
  uint4 x_[kSlices][kRowBlocks];
};

template <WeightFormat kFormat, DataType kDtype, int kRows, int kSpan>
__global__ void __launch_bounds__(FewRowsPlan::kMostWarps* kWarp, 1)
    FewRowsKernel(const __grid_constant__ Params p, Overlap overlap) {
  FewRowsBlock<kFormat, kDtype, kRows, kSpan> block(p);
  block.Prefetch();
  block.Run(overlap);
}

template <WeightFormat kFormat, DataType kDtype>
Kernel<Params> KernelOf(const FewRowsPlan& plan) {
  const bool is_fine = plan.spans == SlicesInLine(kFormat);
  if (plan.tile_rows == 8) {
    return is_fine ? FewRowsKernel<kFormat, kDtype, 8, 1>
                   : FewRowsKernel<kFormat, kDtype, 8, 4>;
  }
  return is_fine ? FewRowsKernel<kFormat, kDtype, kTileSide, 1>
                 : FewRowsKernel<kFormat, kDtype, kTileSide, 4>;
}

}  // namespace

treadle_status LaunchFewRows(const Context& context, const QuantizedProduct& p,
                             const FewRowsPlan& plan) {
  const auto kernel = ChooseFormat(p.format, [&]<WeightFormat kFormat>() {
    return p.dtype == kBF16 ? KernelOf<kFormat, kBF16>(plan)
                            : KernelOf<kFormat, kF16>(plan);
  });
  return Launch(
      kernel,
      {CeilDiv(p.columns, plan.tiles * kTileSide) * plan.row_tiles,
       dim3(plan.warps * kWarp), static_cast<size_t>(plan.SharedBytes())},
      context, p.device, Params{p, plan, Divider(plan.row_tiles)});
}

}  // namespace treadle::cuda
