// The kernel of few rows with a large quantised weight.
//
// It computes the result's transpose, with code minus zero point as the left
// factor of `wgmma`, and scales each group's sums in f32. Codes are cheapest to
// widen in an order of their own, so two warps put the inputs in that order.
#include <cstdint>

#include "backends/cuda/hopper/quantized_product.cuh"
#include "backends/cuda/hopper/quantized_stream.h"
#include "backends/cuda/native/shared_tile.cuh"

#ifndef STAMP
#define STAMP(i)
#endif

namespace treadle::cuda::hopper {
namespace {

// The first warps compute, one loads, and the last reorder.
constexpr int kComputingWarps = StreamPlan::kComputingWarps;
constexpr int kReorderingWarps = 2;
constexpr int kWarps = kComputingWarps + 1 + kReorderingWarps;
constexpr int kSpanSlices = StreamPlan::kSpanSlices;
constexpr int kDepth = kPanelColumns;  // Of a step.

struct Params : MappedProduct {
  StreamPlan plan;
};

// The stages follow it, and then the groups. A stage has the inputs of one
// line, and then its codes.
struct alignas(StreamPlan::kBarrierBytes) Barriers {
  Barrier full[StreamPlan::kMostStages], reordered[StreamPlan::kMostStages],
      empty[StreamPlan::kMostStages];
};

template <WeightFormat kFormat, DataType kDtype, int kRows>
class StreamBlock {
 public:
  TREADLE_DEVICE explicit StreamBlock(const Params& p)
      : p_(p),
        plan_(p.plan),
        m_(BlockMemory<Barriers>()),
        warp_(WarpOfBlock()),
        part_(blockIdx.y),
        first_column_(blockIdx.x * plan_.tile_columns),
        first_line_(p.lines * part_ / plan_.parts),
        lines_(p.lines * (part_ + 1) / plan_.parts - first_line_) {}

  // Touches nothing that an earlier kernel writes.
  TREADLE_DEVICE void Prepare() {
    if (Lane() == 0 && warp_ < plan_.stages) {
      m_.full[warp_].Init(1);
      m_.reordered[warp_].Init(kReorderingWarps * kWarp);
      m_.empty[warp_].Init(kComputingWarps * kWarp >> plan_.team_shift);
      FenceSharedStores();
    }
    if (Lane() == 0 && warp_ == kComputingWarps) {
      PrefetchMap(p_.codes_map);
      PrefetchMap(p_.x_map);
      if (blockIdx.x < p_.rows && part_ == 0)
        PrefetchBytes(p_.x + int64_t{blockIdx.x} * p_.x_stride, 2 * p_.depth);
    }
    const int own = threadIdx.x / 4, column = first_column_ + own;
    if (own < plan_.tile_columns && column < p_.columns) {
      if (threadIdx.x % 4 == 0) {
        PrefetchGroups(p_, column, first_line_ * kSlices,
                       (first_line_ + lines_) * kSlices);
      }
#pragma unroll 1
      for (int i = threadIdx.x % 4; i < plan_.prefetched_lines; i += 4)
        PrefetchToL2(CodesOf(p_, column) + (first_line_ + i) * kLineBytes);
    }
    __syncthreads();
  }

  TREADLE_DEVICE void Run() {
    if (warp_ > kComputingWarps) return ReorderInputs();
    if (warp_ == kComputingWarps) {
      if (Lane() == 0) Load();
      return;
    }
    if (kFormat == kE4M3) {
      WithScaleBits(p_, [&]<typename Bits>(Bits) { KeepGroups<Bits>(); });
    } else {
      KeepGroups<uint16_t>();
    }
    __syncwarp();
    SyncFirstWarps(kComputingWarps);
    STAMP(2);
    Compute();
    AddParts();
    // The others may still be reading this block's sums.
    if (plan_.parts > 1) SyncCluster();
    STAMP(6);
  }

 private:
  using OwnCodes = Codes<kFormat, kDtype>;
  static constexpr int kSlices = SlicesInLine(kFormat);
  static constexpr int kSpans = kSlices / kSpanSlices;
  using InputTile = SharedTile<kRows, kSlices * kSliceDepth>;
  static constexpr int kSteps = InputTile::kColumns / kDepth;  // Of a line.

  TREADLE_DEVICE char* Stage(int stage) const {
    return reinterpret_cast<char*>(&m_ + 1) + stage * plan_.stage_bytes;
  }
  TREADLE_DEVICE const InputTile& Inputs(int stage) const {
    return *reinterpret_cast<const InputTile*>(Stage(stage));
  }
  // As [span][column]. For FP8 each is an f32 scale, and for integers the
  // halves are a scale and an offset.
  TREADLE_DEVICE uint32_t* Groups() const {
    return reinterpret_cast<uint32_t*>(Stage(plan_.stages));
  }
  // They take the stages' place.
  TREADLE_DEVICE float* SumsOf(int team, int row) const {
    return reinterpret_cast<float*>(Stage(0)) +
           (team * kRows + row) * plan_.SumPitch();
  }

  TREADLE_DEVICE void Load() {
    const int bytes = (plan_.tile_columns + kSteps * p_.rows) * kRowBytes;
    Cursor at;
#pragma unroll 1
    for (int line = first_line_; line < first_line_ + lines_;
         ++line, at.Advance(plan_.stages)) {
      Barrier& full = m_.full[at.stage];
      const InputTile& inputs = Inputs(at.stage);
      if (at.phase > 0) m_.empty[at.stage].Wait(at.phase - 1);
      full.ArriveExpecting(bytes);
      StartBoxLoad(inputs.Address() + sizeof(InputTile), p_.codes_map,
                   line * kPanelColumns, first_column_, full);
      TREADLE_UNROLLED (panel, kSteps) {
        StartBoxLoad(inputs.Address(0, panel * kPanelColumns), p_.x_map,
                     (line * kSteps + panel) * kPanelColumns, 0, full);
      }
    }
  }

  // A lane takes the inputs that match its codes of a slice, and the slice then
  // has first all lanes' first pairs, then their second, and so on.
  TREADLE_DEVICE void ReorderInputs() {
    constexpr int kOwnSlices = kSlices / kReorderingWarps;
    constexpr int kRowBlocks = kRows / 8;
    // In this order, the rows that are read together lie in different banks.
    const auto offset = [&](int nth_row, int unit) {
      const int row = nth_row % 2 * 4 + (nth_row & 2) + nth_row / 4;
      const int panel = (warp_ - kComputingWarps - 1) * kOwnSlices / 2;
      return panel * InputTile::kPanelBytes + row * kRowBytes +
             (unit ^ row) * kUnitBytes;
    };
    const int from = kFormat == kInt4
                         ? offset(Lane() / 4, Lane() % 4)
                         : offset(Lane() / 4, Lane() / 2 % 2) + Lane() % 2 * 8;
    const int to = offset(Lane() % 8, Lane() / 8);
    Cursor at;
#pragma unroll 1
    for (int line = 0; line < lines_; ++line, at.Advance(plan_.stages)) {
      const auto place = [&](int own, int slice, int row_block) {
        return Stage(at.stage) + (own ^ slice % 2 * 4 * kUnitBytes) +
               slice / 2 * InputTile::kPanelBytes + row_block * 8 * kRowBytes;
      };
      m_.full[at.stage].Wait(at.phase);
      uint4 inputs[kOwnSlices][kRowBlocks];
      TREADLE_UNROLLED (slice, kOwnSlices) {
        TREADLE_UNROLLED (i, kRowBlocks) {
          if constexpr (kFormat == kInt4) {
            inputs[slice][i] = *reinterpret_cast<uint4*>(place(from, slice, i));
          } else {
            const uint2 low = *reinterpret_cast<uint2*>(place(from, slice, i));
            const uint2 high = *reinterpret_cast<uint2*>(
                place(from ^ 2 * kUnitBytes, slice, i));
            inputs[slice][i] = {low.x, low.y, high.x, high.y};
          }
        }
      }
      __syncwarp();
      TREADLE_UNROLLED (slice, kOwnSlices) {
        TREADLE_UNROLLED (i, kRowBlocks) {
          StoreMatrices(SharedAddress(place(to, slice, i)),
                        OwnCodes::Reorder(inputs[slice][i]));
        }
      }
      FenceSharedStores();
      m_.reordered[at.stage].Arrive();
    }
  }

  // All of the block's, while the first codes are on their way.
  template <typename Bits>
  TREADLE_DEVICE void KeepGroups() {
    constexpr int kAtOnce = 8;
    const int step = 2 * plan_.Teams();  // The threads of a column.
    const int own = threadIdx.x >> (plan_.team_shift + 1);
    const int spans = lines_ * kSpans;
    const int column = first_column_ + min(own, plan_.tile_columns - 1);
#pragma unroll 1
    for (int kept = 0; kept < spans; kept += kAtOnce * step) {
      const int first = kept + (threadIdx.x & (step - 1));
      LoadedGroup<Bits> loaded[kAtOnce];
      TREADLE_UNROLLED (i, kAtOnce) {
        const SliceGroups groups(
            p_, first_line_ * kSlices + (first + i * step) * kSpanSlices);
        loaded[i] = groups.Load<kFormat, Bits>(column);
      }
      TREADLE_UNROLLED (i, kAtOnce) {
        const uint32_t group =
            kFormat == kE4M3
                ? __float_as_uint(loaded[i].Scale(p_))
                : Halves(loaded[i].scale_bits,
                         OwnCodes::Low::OffsetOf(loaded[i].zero_point));
        const int span = first + i * step;
        if (span < spans) Groups()[span * plan_.GroupPitch() + own] = group;
      }
    }
  }

  static TREADLE_DEVICE float ScaleOf(uint32_t group) {
    return kFormat == kE4M3 ? __uint_as_float(group)
                            : WidenHalf(group, false, kDtype);
  }

  // Of the lane's two columns, over one step of a line. `own` is the lane's
  // address for the line's first two units.
  static TREADLE_DEVICE void Widen(uint32_t own, int step,
                                   const uint32_t (&groups)[2],
                                   Fragments<kDepth>& weights) {
    const auto widen = [&](int slice, uint2 upper, uint2 lower) {
      const uint4 a = OwnCodes::Widen(upper, __byte_perm(groups[0], 0, 0x3232));
      const uint4 b = OwnCodes::Widen(lower, __byte_perm(groups[1], 0, 0x3232));
      const uint32_t words[] = {a.x, b.x, a.y, b.y, a.z, b.z, a.w, b.w};
      TREADLE_UNROLLED (i, 8) weights.words[8 * slice + i] = words[i];
    };
    constexpr int kLoads = 4 / kSteps;
    TREADLE_UNROLLED (i, kLoads) {
      const uint4 w =
          LoadMatrices<false>(own ^ (step * kLoads + i) * 2 * kUnitBytes);
      if constexpr (kFormat == kInt4) {
        widen(2 * i, {w.x}, {w.y});
        widen(2 * i + 1, {w.z}, {w.w});
      } else {
        widen(i, {w.x, w.z}, {w.y, w.w});
      }
    }
    weights.Pin();
  }

  // Each step's codes are widened while the step before is multiplied.
  TREADLE_DEVICE void MultiplyLine(Cursor at, uint32_t own_codes,
                                   const uint32_t* own_groups,
                                   Sums<kRows>& sums) {
    constexpr int kSpanSteps = kSteps / kSpans;
    const uint32_t stage = at.stage * plan_.stage_bytes;
    const uint32_t inputs = StartOfOperand(Inputs(0).Address()) +
                            at.stage * (plan_.stage_bytes >> 4);
    uint32_t groups[kSpans][2];
    TREADLE_UNROLLED (span, kSpans) {
      TREADLE_UNROLLED (half, 2)
        groups[span][half] = own_groups[span * plan_.GroupPitch() + 8 * half];
    }
    m_.full[at.stage].Wait(at.phase);
    Fragments<kDepth> weights[2];
    Sums<kRows> unscaled[kSpans];
    TREADLE_UNROLLED (step, kSteps) {
      const int span = step / kSpanSteps;
      if (step >= 2) WaitForProducts<1>(weights[step % 2]);
      Widen(stage + own_codes, step, groups[span], weights[step % 2]);
      if (step == 0) m_.reordered[at.stage].Wait(at.phase);
      const SharedOperand<InputTile, false> x{
          inputs + step * InputTile::kPanelBytes / 16};
      StartProduct<kDtype, kDepth>(unscaled[span], weights[step % 2], x,
                                   step % kSpanSteps > 0);
    }
    WaitForProducts<0>(weights[0], weights[1]);
    m_.empty[at.stage].Arrive();
    TREADLE_UNROLLED (span, kSpans) {
      unscaled[span].Pin();
      TREADLE_UNROLLED (i, sums.kCount) {
        sums[i] = fmaf(unscaled[span][i], ScaleOf(groups[span][sums.RowOf(i)]),
                       sums[i]);
      }
    }
  }

  TREADLE_DEVICE void Compute() {
    const int team = warp_ << plan_.team_shift >> 4;
    const int first = warp_ * kWarpRows & (plan_.TeamColumns() - 1);
    const uint32_t own_codes = Inputs(0).Address() + sizeof(InputTile) +
                               (first + Lane() % 16) * kLineBytes +
                               (Lane() / 16 ^ Lane() % 8) * kUnitBytes;
    const uint32_t* own_groups = Groups() + first + FirstRowOfLane() +
                                 team * kSpans * plan_.GroupPitch();
    Sums<kRows> sums = {};
    Cursor at{team};
#ifdef TRACE
    if (team == 0) m_.reordered[0].Wait(0);
    STAMP(3);
#endif
#pragma unroll 1
    for (int line = team; line < lines_; line += plan_.Teams()) {
      MultiplyLine(at, own_codes, own_groups, sums);
      at.Advance(plan_.stages, plan_.Teams());
      own_groups += kSpans * plan_.GroupPitch() << plan_.team_shift;
    }

    // The other teams may still be reading the stages.
    SyncFirstWarps(kComputingWarps);
    STAMP(4);
    float* const own =
        SumsOf(team, FirstColumnOfLane()) + first + FirstRowOfLane();
    TREADLE_UNROLLED (i, sums.kCount) {
      own[sums.ColumnOf(i) * plan_.SumPitch() + 8 * sums.RowOf(i)] =
          sums[i] * GainOf(kFormat, kDtype);
    }
  }

  // The cluster's threads take the rows in turn, and add the parts' teams in
  // order.
  TREADLE_DEVICE void AddParts() const {
    const int own = 4 * threadIdx.x & (plan_.TeamColumns() - 1);
    const FourColumns<kDtype> results(p_, first_column_ + own);
    SyncParts(plan_.parts, kComputingWarps);
    STAMP(5);
    if (own >= plan_.tile_columns || first_column_ + own >= p_.columns) return;
    const int nth = threadIdx.x << plan_.team_shift >> 6;
#pragma unroll 1
    for (int row = nth * plan_.parts + part_; row < p_.rows;
         row += 8 * plan_.parts << plan_.team_shift) {
      float4 terms[kLargestCluster] = {}, total = {};
      TREADLE_UNROLLED (i, kLargestCluster) {
        if (i >= plan_.parts << plan_.team_shift) break;
        terms[i] = LoadFromBlock(SumsOf(i & (plan_.Teams() - 1), row) + own,
                                 i >> plan_.team_shift);
      }
      TREADLE_UNROLLED (i, kLargestCluster) total = Plus(total, terms[i]);
      results.Store(row, total);
    }
  }

  const Params& p_;
  const StreamPlan& plan_;
  Barriers& m_;
  const int warp_, part_, first_column_, first_line_, lines_;
};

template <WeightFormat kFormat, DataType kDtype, int kRows>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    StreamKernel(const __grid_constant__ Params p, Overlap overlap) {
  STAMP(0);
  StreamBlock<kFormat, kDtype, kRows> block(p);
  block.Prepare();
  WaitAndLaunchNext(overlap);
  STAMP(1);
  block.Run();
}

template <WeightFormat kFormat, DataType kDtype>
Kernel<Params> KernelOf(const StreamPlan& plan) {
  return plan.rows == 8    ? StreamKernel<kFormat, kDtype, 8>
         : plan.rows == 16 ? StreamKernel<kFormat, kDtype, 16>
                           : StreamKernel<kFormat, kDtype, 32>;
}

}  // namespace

treadle_status LaunchStream(const Context& context, const QuantizedProduct& p,
                            const StreamPlan& plan) {
  Params params{MappedProduct(p), plan};
  TREADLE_RETURN_IF_ERROR(params.Map(p.rows, plan.tile_columns));
  const auto kernel = ChooseFormat(p.format, [&]<WeightFormat kFormat>() {
    return p.dtype == kBF16 ? KernelOf<kFormat, kBF16>(plan)
                            : KernelOf<kFormat, kF16>(plan);
  });
  return Launch(kernel,
                {CeilDiv(p.columns, plan.tile_columns), kWarps * kWarp,
                 static_cast<size_t>(plan.shared_bytes),
                 static_cast<unsigned>(plan.parts)},
                context, p.device, params);
}

}  // namespace treadle::cuda::hopper
