// The kernel of products with a quantised weight.
//
// Only the left factor of `wgmma` may be in registers, so it computes the
// result's transpose. Each of two warpgroups dequantises 64 of the weight's
// rows, and rounds them to the dtype of x, while its last product runs.
#include <cstdint>

#include "backends/cuda/hopper/quantized_product.cuh"
#include "backends/cuda/hopper/quantized_product.h"

namespace treadle::cuda::hopper {
namespace {

constexpr int kColumns = QuantizedPlan::kColumns;
constexpr int kSumPitch = QuantizedPlan::kSumPitch;
// The first warps compute. One loads x, one the codes, and the last the scales.
constexpr int kComputingWarps = kColumns / kWarpRows;
constexpr int kScaleWarps = 2;
constexpr int kWarps = kComputingWarps + 2 + kScaleWarps;
constexpr int kPrefetchedLines = 2;

struct Params : MappedProduct {
  QuantizedPlan plan;
};

struct RingBarriers {
  Barrier full[QuantizedPlan::kMostStages], empty[QuantizedPlan::kMostStages];
};

struct alignas(QuantizedPlan::kBarrierBytes) Barriers {
  RingBarriers inputs, weights;
};

template <WeightFormat kFormat, DataType kDtype, int kRows>
class QuantizedBlock {
 public:
  TREADLE_DEVICE explicit QuantizedBlock(const Params& p)
      : p_(p),
        plan_(p.plan),
        m_(BlockMemory<Barriers>()),
        warp_(WarpOfBlock()),
        part_(blockIdx.y),
        first_row_(blockIdx.x % plan_.row_tiles * plan_.tile_rows),
        first_column_(blockIdx.x / plan_.row_tiles * kColumns),
        first_line_(p.lines * part_ / plan_.parts),
        end_line_(p.lines * (part_ + 1) / plan_.parts) {}

  // Touches nothing that an earlier kernel writes.
  TREADLE_DEVICE void Prepare() {
    // The warps share the barriers, since a warp's lanes would take turns.
    if (Lane() == 0) {
      for (int i = warp_; i < plan_.input_stages; i += kWarps) {
        m_.inputs.full[i].Init(1);
        m_.inputs.empty[i].Init(kComputingWarps);
      }
      for (int i = warp_; i < plan_.weight_stages; i += kWarps) {
        m_.weights.full[i].Init(1 + kScaleWarps * kWarp);
        m_.weights.empty[i].Init(kComputingWarps * kWarp);
      }
      FenceSharedStores();
      if (warp_ == kComputingWarps) PrefetchMap(p_.x_map);
      if (warp_ == kComputingWarps + 1) PrefetchMap(p_.codes_map);
    }
    __syncthreads();
    const int column = first_column_ + threadIdx.x;
    if (first_row_ > 0 || threadIdx.x >= kColumns || column >= p_.columns)
      return;
    PrefetchGroups(p_, column, first_line_ * kSlices, end_line_ * kSlices);
    const int end = min(end_line_, first_line_ + kPrefetchedLines);
#pragma unroll 1
    for (int line = first_line_; line < end; ++line)
      PrefetchToL2(CodesOf(p_, column) + line * kLineBytes);
  }

  TREADLE_DEVICE void Run() {
    if (warp_ >= kComputingWarps) {
      if (kRows == 256) Registers<2>::GiveUp();
      if (warp_ >= kWarps - kScaleWarps) {
        if (kFormat != kE4M3) return LoadScales<uint16_t>();
        return WithScaleBits(p_,
                             [&]<typename Bits>(Bits) { LoadScales<Bits>(); });
      }
      if (Lane() == 0) warp_ == kComputingWarps ? LoadInputs() : LoadCodes();
      return;
    }
    if (kRows == 256) Registers<2>::Take();
    Compute();
    SyncParts(plan_.parts, kComputingWarps);
    AddParts();
    // The others may still be reading this block's sums.
    if (plan_.parts > 1) SyncCluster();
  }

 private:
  // For integers both are 16-bit pairs, and for FP8 the scale is an f32.
  struct alignas(8) Group {
    uint32_t scale, offset;
  };
  // Of neighbouring codes, which in int4 are one byte's.
  using Integers = IntegerPair<kFormat, kDtype, 0, kFormat == kInt4 ? 4 : 0>;
  using InputTile = SharedTile<kRows, kStepDepth>;
  static constexpr int kSlices = SlicesInLine(kFormat);
  static constexpr int kStepSlices = kStepDepth / kSliceDepth;
  static constexpr int kLineSteps = kSlices / kStepSlices;
  // Of one product. A whole step halves the waits, where registers allow it.
  static constexpr int kSlicesAtOnce =
      kRows == 32 || kRows == 128 ? kStepSlices : 1;
  using Weights = Fragments<kSlicesAtOnce * kSliceDepth>;

  // The tensor cores read kRows rows of a stage. The sums of those beyond the
  // tile's are ignored.
  TREADLE_DEVICE char* InputStage(int stage) const {
    return reinterpret_cast<char*>(&m_ + 1) + stage * plan_.InputStageBytes();
  }
  TREADLE_DEVICE char* WeightStage(int stage) const {
    return InputStage(plan_.input_stages) + stage * plan_.WeightStageBytes();
  }
  // As [group][column].
  TREADLE_DEVICE Group* Groups(int stage) const {
    return reinterpret_cast<Group*>(WeightStage(stage) +
                                    QuantizedPlan::kCodeBytes);
  }
  TREADLE_DEVICE float* SumsOfRow(int row) const {
    return reinterpret_cast<float*>(&m_ + 1) + row * kSumPitch;
  }

  TREADLE_DEVICE void LoadInputs() {
    Cursor at;
#pragma unroll 1
    for (int step = first_line_ * kLineSteps; step < end_line_ * kLineSteps;
         ++step, at.Advance(plan_.input_stages)) {
      Barrier& full = m_.inputs.full[at.stage];
      m_.inputs.empty[at.stage].Wait(at.phase + 1);
      full.ArriveExpecting(plan_.tile_rows * kRowBytes);
      StartBoxLoad(SharedAddress(InputStage(at.stage)), p_.x_map,
                   step * kStepDepth, first_row_, full);
    }
  }

  TREADLE_DEVICE void LoadCodes() {
    Cursor at;
#pragma unroll 1
    for (int line = first_line_; line < end_line_;
         ++line, at.Advance(plan_.weight_stages)) {
      Barrier& full = m_.weights.full[at.stage];
      m_.weights.empty[at.stage].Wait(at.phase + 1);
      full.ArriveExpecting(QuantizedPlan::kCodeBytes);
      StartBoxLoad(SharedAddress(WeightStage(at.stage)), p_.codes_map,
                   line * kPanelColumns, first_column_, full);
    }
  }

  // Neighbouring threads take a column's groups, which are usually neighbours.
  template <typename Bits>
  TREADLE_DEVICE void LoadScales() {
    constexpr int kThreads = kScaleWarps * kWarp;
    constexpr int kAtOnce = 4;
    const int thread = threadIdx.x % kThreads;
    const int group = thread % plan_.groups_in_line;
    const int own = thread / plan_.groups_in_line;
    const int step = kThreads / plan_.groups_in_line;
    Cursor at;
#pragma unroll 1
    for (int line = first_line_; line < end_line_;
         ++line, at.Advance(plan_.weight_stages)) {
      const SliceGroups groups(
          p_, line * kSlices + (group << p_.scales.slice_shift));
#pragma unroll 1
      for (int first = own; first < kColumns; first += kAtOnce * step) {
        LoadedGroup<Bits> loaded[kAtOnce] = {};
        TREADLE_UNROLLED (i, kAtOnce) {
          if (first + i * step >= kColumns) break;
          loaded[i] =
              groups.Load<kFormat, Bits>(first_column_ + first + i * step);
        }
        m_.weights.empty[at.stage].Wait(at.phase + 1);
        TREADLE_UNROLLED (i, kAtOnce) {
          if (first + i * step >= kColumns) break;
          Groups(at.stage)[group * kColumns + first + i * step] =
              GroupOf(loaded[i]);
        }
      }
      m_.weights.full[at.stage].Arrive();
    }
  }

  template <typename Bits>
  TREADLE_DEVICE Group GroupOf(const LoadedGroup<Bits>& loaded) const {
    if (kFormat == kE4M3) return {__float_as_uint(loaded.Scale(p_)), 0};
    return {Halves(loaded.scale_bits, loaded.scale_bits),
            Integers::OffsetOf(loaded.zero_point)};
  }

  // What a lane needs of one slice of its two columns: of each eight codes, the
  // two that `wgmma` gives it. Of int4 it has the whole words.
  struct Slice {
    alignas(16) uint32_t eighths[2][4];
    Group groups[2];
  };

  TREADLE_DEVICE Slice ReadSlice(int stage, int slice) const {
    const int column = warp_ * kWarpRows + FirstRowOfLane();
    const int own = (WeightStage(stage) - InputStage(0)) + column * kLineBytes +
                    FirstRowOfLane() * kUnitBytes +
                    (kFormat == kInt4 ? 0 : FirstColumnOfLane());
    const Group* const groups =
        Groups(stage) + column + (slice >> p_.scales.slice_shift) * kColumns;
    Slice read;
    TREADLE_UNROLLED (half, 2) {
      const auto unit = [&](int number) {
        return InputStage(0) + (own ^ number * kUnitBytes) +
               8 * half * kLineBytes;
      };
      read.groups[half] = groups[8 * half];
      if constexpr (kFormat == kInt4) {
        *reinterpret_cast<uint4*>(read.eighths[half]) =
            *reinterpret_cast<const uint4*>(unit(slice));
      } else {
        TREADLE_UNROLLED (i, 4) {
          read.eighths[half][i] = *reinterpret_cast<const uint16_t*>(
              unit(2 * slice + i / 2) + i % 2 * 8);
        }
      }
    }
    return read;
  }

  static TREADLE_DEVICE uint32_t DequantizePair(uint32_t eighth, Group group) {
    if constexpr (kFormat == kE4M3) {
      const uint32_t pair = Float8PairToF16(eighth, false);
      const float scale = __uint_as_float(group.scale);
      return NarrowPair(WidenHalf(pair, false, kF16) * scale,
                        WidenHalf(pair, true, kF16) * scale, kDtype);
    } else {
      const uint32_t bytes = kFormat == kInt4 ? Lane() % 4 * 0x1111 : 0x1100;
      asm("prmt.b32 %0, %0, 0, %1;" : "+r"(eighth) : "r"(bytes));
      // Adding -0 changes nothing.
      return MultiplyAddPairs<kDtype>(Integers::Center(eighth, group.offset),
                                      group.scale, Halves(0x8000, 0x8000));
    }
  }

  static TREADLE_DEVICE void Dequantize(const Slice& slice, int place,
                                        Weights& weights) {
    constexpr int kWords = Weights::kCount / kSlicesAtOnce;
    TREADLE_UNROLLED (i, kWords) {
      weights.words[place * kWords + i] =
          DequantizePair(slice.eighths[i % 2][i / 2], slice.groups[i % 2]);
    }
  }

  TREADLE_DEVICE void Compute() {
    Sums<kRows> sums = {};
    Weights weights[2];
    Cursor input, weight;
    int last_input = 0;
    sums.Pin();
#pragma unroll 1
    for (int line = first_line_; line < end_line_; ++line) {
      m_.weights.full[weight.stage].Wait(weight.phase);
      Slice slice = ReadSlice(weight.stage, 0);
      TREADLE_UNROLLED (step, kLineSteps) {
        const auto x = RowsOf(
            *reinterpret_cast<const InputTile*>(InputStage(input.stage)));
        TREADLE_UNROLLED (i, kStepSlices / kSlicesAtOnce) {
          const int first = step * kStepSlices + i * kSlicesAtOnce;
          Weights& own = weights[first / kSlicesAtOnce % 2];
          TREADLE_UNROLLED (place, kSlicesAtOnce) {
            Dequantize(slice, place, own);
            const int next = first + place + 1;
            if (place == kSlicesAtOnce - 1) own.Pin();
            if (next < kSlices) slice = ReadSlice(weight.stage, next);
          }
          if (i == 0) m_.inputs.full[input.stage].Wait(input.phase);
          StartProduct<kDtype, kSlicesAtOnce * kSliceDepth>(
              sums, own, x.From(i * kSliceDepth), true);
          // Anywhere later, ptxas would serialise the products.
          WaitForProducts<1>();
          if (i == 0 && (step > 0 || line > first_line_))
            m_.inputs.empty[last_input].ArriveAsWarp();
        }
        last_input = input.stage;
        input.Advance(plan_.input_stages);
      }
      m_.weights.empty[weight.stage].Arrive();
      weight.Advance(plan_.weight_stages);
    }
    WaitForProducts<0>(sums);

    // The other warpgroup may still be reading the stages.
    SyncFirstWarps(kComputingWarps);
    float* const own =
        SumsOfRow(FirstColumnOfLane()) + warp_ * kWarpRows + FirstRowOfLane();
    const int rows_left = plan_.tile_rows - FirstColumnOfLane();
    TREADLE_UNROLLED (i, sums.kCount) {
      if (sums.ColumnOf(i) < rows_left) {
        own[sums.ColumnOf(i) * kSumPitch + 8 * sums.RowOf(i)] =
            sums[i] * GainOf(kFormat, kDtype);
      }
    }
  }

  // The cluster's warps take the rows in turn, and add the parts in order.
  TREADLE_DEVICE void AddParts() const {
    const int column = first_column_ + 4 * Lane();
    const int rows = min(plan_.tile_rows, p_.rows - first_row_);
    if (column >= p_.columns) return;
    const FourColumns<kDtype> results(p_, column);
    const auto finish = [&](int row, float4 total) {
      results.Store(first_row_ + row, total);
    };
    const auto own = [&](int row) { return SumsOfRow(row) + 4 * Lane(); };
    if (plan_.parts == 1) {
#pragma unroll 2
      for (int row = warp_; row < rows; row += kComputingWarps)
        finish(row, *reinterpret_cast<const float4*>(own(row)));
      return;
    }
#pragma unroll 1
    for (int row = warp_ * plan_.parts + part_; row < rows;
         row += kComputingWarps * plan_.parts) {
      float4 parts[kLargestCluster] = {}, total = {};
      TREADLE_UNROLLED (other, kLargestCluster) {
        if (other < plan_.parts) parts[other] = LoadFromBlock(own(row), other);
      }
      TREADLE_UNROLLED (other, kLargestCluster)
        total = Plus(total, parts[other]);
      finish(row, total);
    }
  }

  const Params& p_;
  const QuantizedPlan& plan_;
  Barriers& m_;
  const int warp_, part_, first_row_, first_column_, first_line_, end_line_;
};

template <WeightFormat kFormat, DataType kDtype, int kRows>
__global__ void __launch_bounds__(kWarps* kWarp, kRows <= 64 ? 2 : 1)
    QuantizedKernel(const __grid_constant__ Params p, Overlap overlap) {
  QuantizedBlock<kFormat, kDtype, kRows> block(p);
  block.Prepare();
  WaitAndLaunchNext(overlap);
  block.Run();
}

template <WeightFormat kFormat, DataType kDtype>
Kernel<Params> KernelOf(const QuantizedPlan& plan) {
  switch (plan.ComputedRows()) {
    case 32:
      return QuantizedKernel<kFormat, kDtype, 32>;
    case 64:
      return QuantizedKernel<kFormat, kDtype, 64>;
    case 128:
      return QuantizedKernel<kFormat, kDtype, 128>;
    default:
      return QuantizedKernel<kFormat, kDtype, 256>;
  }
}

}  // namespace

treadle_status LaunchQuantized(const Context& context,
                               const QuantizedProduct& p,
                               const QuantizedPlan& plan) {
  Params params{MappedProduct(p), plan};
  TREADLE_RETURN_IF_ERROR(params.Map(plan.tile_rows, kColumns));
  const auto kernel = ChooseFormat(p.format, [&]<WeightFormat kFormat>() {
    return p.dtype == kBF16 ? KernelOf<kFormat, kBF16>(plan)
                            : KernelOf<kFormat, kF16>(plan);
  });
  return Launch(kernel,
                {plan.row_tiles * CeilDiv(p.columns, kColumns), kWarps * kWarp,
                 static_cast<size_t>(plan.SharedBytes()),
                 static_cast<unsigned>(plan.parts)},
                context, p.device, params);
}

}  // namespace treadle::cuda::hopper
