// The kernel of few rows with a large quantised weight.
//
// It computes the result's transpose, with code minus zero point as the left
// factor of `wgmma`, and scales each group's sums in f32. Codes are cheapest to
// widen in an order of their own, so two warps put the inputs in that order.
#include <cstdint>

#include "backends/cuda/hopper/quantized_product.cuh"
#include "backends/cuda/hopper/quantized_stream.h"
#include "backends/cuda/native/shared_tile.cuh"

namespace treadle::cuda::hopper {
namespace {

// The first warps compute, one loads, and the last reorder.
constexpr int kComputingWarps = StreamPlan::kComputingWarps;
constexpr int kReorderingWarps = 2;
constexpr int kWarps = kComputingWarps + 1 + kReorderingWarps;
constexpr int kPrefetchedLines = 2;
constexpr int kSpanSlices = StreamPlan::kSpanSlices;
constexpr int kSpanDepth = kSpanSlices * kSliceDepth;

struct Params : MappedProduct {
  StreamPlan plan;
};

// The stages follow it, and then the groups. A stage has the inputs of one
// line, and then its codes.
struct alignas(StreamPlan::kBarrierBytes) Barriers {
  Barrier full[StreamPlan::kMostStages], reordered[StreamPlan::kMostStages],
      empty[StreamPlan::kMostStages];
  Barrier groups_requested;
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
        first_line_(p.lines * part_ >> plan_.part_shift),
        lines_((p.lines * (part_ + 1) >> plan_.part_shift) - first_line_) {}

  // It only prefetches from global memory, and so need not wait.
  TREADLE_DEVICE void Prepare() {
    if (Lane() == 0 && warp_ < plan_.stages) {
      m_.full[warp_].Init(1);
      m_.reordered[warp_].Init(kReorderingWarps * kWarp);
      m_.empty[warp_].Init((kComputingWarps * kWarp) >> plan_.team_shift);
      FenceSharedStores();
    }
    if (Lane() == 0 && warp_ == kComputingWarps) {
      m_.groups_requested.Init(kComputingWarps);
      PrefetchMap(p_.codes_map);
      PrefetchMap(p_.x_map);
      if (blockIdx.x < p_.rows && part_ == 0)
        PrefetchBytes(p_.x + int64_t{blockIdx.x} * p_.x_stride, 2 * p_.depth);
    }
    const int own = threadIdx.x / 4, column = first_column_ + own;
    if (own < plan_.tile_columns && column < p_.columns) {
      const int nth = threadIdx.x % 4;
      if (nth == 0) {
        PrefetchGroups(p_, column, first_line_ * kSlices,
                       (first_line_ + lines_) * kSlices);
      }
      if (nth < min(kPrefetchedLines, lines_))
        PrefetchToL2(CodesOf(p_, column) + (first_line_ + nth) * kLineBytes);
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
    SyncFirstWarps(kComputingWarps);
    Compute();
    AddParts();
    // The others may still be reading this block's sums.
    if (plan_.Parts() > 1) SyncCluster();
  }

 private:
  using OwnCodes = Codes<kFormat, kDtype>;
  static constexpr int kSlices = SlicesInLine(kFormat);
  static constexpr int kSpans = kSlices / kSpanSlices;
  // The lines that are requested before the groups.
  static constexpr int kEarlyLines = kFormat == kInt4 ? 3 : 4;
  using InputTile = SharedTile<kRows, kSlices * kSliceDepth>;
  static constexpr int kPanels = InputTile::kColumns / kPanelColumns;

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
  // The finished sums overwrite the stages.
  TREADLE_DEVICE float* SumsOf(int team, int row) const {
    return reinterpret_cast<float*>(Stage(0)) +
           (team * kRows + row) * plan_.Pitch();
  }

  TREADLE_DEVICE void Load() {
    const int bytes = (plan_.tile_columns + kPanels * p_.rows) * kRowBytes;
    Cursor at;
#pragma unroll 1
    for (int line = first_line_; line < first_line_ + lines_;
         ++line, at.Advance(plan_.stages)) {
      Barrier& full = m_.full[at.stage];
      const InputTile& inputs = Inputs(at.stage);
      // Loads return in order. Behind a full ring, the groups would be late.
      if (line == first_line_ + kEarlyLines) m_.groups_requested.Wait(0);
      if (at.phase > 0) m_.empty[at.stage].Wait(at.phase - 1);
      full.ArriveExpecting(bytes);
      StartBoxLoad(inputs.Address() + sizeof(InputTile), p_.codes_map,
                   line * kPanelColumns, first_column_, full);
      TREADLE_UNROLLED (panel, kPanels) {
        StartBoxLoad(inputs.Address(0, panel * kPanelColumns), p_.x_map,
                     (line * kPanels + panel) * kPanelColumns, 0, full);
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

  // All of the block's, while the first codes are on their way. A warp takes
  // eight columns, and a lane one span of them.
  template <typename Bits>
  TREADLE_DEVICE void KeepGroups() {
    constexpr int kColumns = 8;
    const int own = warp_ * kColumns & (plan_.TeamColumns() - 1);
    const int spans = lines_ * kSpans, step = kWarp * plan_.Teams() / 2;
    int first = warp_ * kColumns >= plan_.TeamColumns() ? kWarp : 0;
#pragma unroll 1
    do {
      const int span = first + Lane();
      const SliceGroups groups(p_, first_line_ * kSlices + span * kSpanSlices);
      LoadedGroup<Bits> loaded[kColumns];
      TREADLE_UNROLLED (i, kColumns) {
        loaded[i] = groups.Load<kFormat, Bits>(
            first_column_ + min(own, plan_.tile_columns - kColumns) + i);
      }
      first += step;
      if (first >= spans) m_.groups_requested.ArriveAsWarp();
      uint32_t kept[kColumns];
      TREADLE_UNROLLED (i, kColumns) {
        kept[i] = kFormat == kE4M3
                      ? __float_as_uint(loaded[i].Scale(p_))
                      : Halves(loaded[i].scale_bits,
                               OwnCodes::Low::OffsetOf(loaded[i].zero_point));
      }
      if (span < spans) {
        auto* const to =
            reinterpret_cast<uint4*>(Groups() + span * plan_.Pitch() + own);
        to[0] = {kept[0], kept[1], kept[2], kept[3]};
        to[1] = {kept[4], kept[5], kept[6], kept[7]};
      }
    } while (first < spans);
    __syncwarp();
  }

  static TREADLE_DEVICE float ScaleOf(uint32_t group) {
    return kFormat == kE4M3 ? __uint_as_float(group)
                            : WidenHalf(group, false, kDtype);
  }

  // Of the lane's two columns, over one span. `own` is the lane's address for
  // the line's first two units.
  static TREADLE_DEVICE void Widen(uint32_t own, int span,
                                   const uint32_t (&groups)[2],
                                   Fragments<kSpanDepth>& weights) {
    const auto widen = [&](int slice, uint2 upper, uint2 lower) {
      const uint4 a = OwnCodes::Widen(upper, __byte_perm(groups[0], 0, 0x3232));
      const uint4 b = OwnCodes::Widen(lower, __byte_perm(groups[1], 0, 0x3232));
      const uint32_t words[] = {a.x, b.x, a.y, b.y, a.z, b.z, a.w, b.w};
      TREADLE_UNROLLED (i, 8) weights.words[8 * slice + i] = words[i];
    };
    constexpr int kLoads = 4 / kSpans;
    uint4 codes[kLoads];
    TREADLE_UNROLLED (i, kLoads)
      codes[i] =
          LoadMatrices<false>(own ^ (span * kLoads + i) * 2 * kUnitBytes);
    TREADLE_UNROLLED (i, kLoads) {
      const uint4 w = codes[i];
      if constexpr (kFormat == kInt4) {
        widen(2 * i, {w.x}, {w.y});
        widen(2 * i + 1, {w.z}, {w.w});
      } else {
        widen(i, {w.x, w.z}, {w.y, w.w});
      }
    }
    weights.Pin();
  }

  TREADLE_DEVICE void Compute() {
    const int team = warp_ * plan_.Teams() / kComputingWarps;
    const int first = warp_ * kWarpRows & (plan_.TeamColumns() - 1);
    const uint32_t own_codes = sizeof(InputTile) +
                               (first + Lane() % 16) * kLineBytes +
                               (Lane() / 16 ^ Lane() % 8) * kUnitBytes;
    const uint32_t* own_groups =
        Groups() + first + FirstRowOfLane() + team * kSpans * plan_.Pitch();
    const uint32_t first_inputs = RowsOf(Inputs(0)).start;
    Sums<kRows> sums = {};
    Cursor at{team};
#pragma unroll 1
    for (int line = team; line < lines_; line += plan_.Teams()) {
      const InputTile& inputs = Inputs(at.stage);
      m_.full[at.stage].Wait(at.phase);
      TREADLE_UNROLLED (span, kSpans) {
        const uint32_t* const of_span = own_groups + span * plan_.Pitch();
        const uint32_t groups[] = {of_span[0], of_span[8]};
        Fragments<kSpanDepth> weights;
        Widen(inputs.Address() + own_codes, span, groups, weights);
        if (span == 0) m_.reordered[at.stage].Wait(at.phase);
        const SharedOperand<InputTile, false> x{
            first_inputs + at.stage * (plan_.stage_bytes >> 4) +
            span * (static_cast<int>(sizeof(InputTile)) / kSpans >> 4)};
        Sums<kRows> unscaled;
        StartProduct<kDtype, kSpanDepth>(unscaled, weights, x);
        WaitForProducts<0>(unscaled, weights);
        TREADLE_UNROLLED (i, sums.kCount)
          sums[i] = fmaf(unscaled[i], ScaleOf(groups[sums.RowOf(i)]), sums[i]);
      }
      m_.empty[at.stage].Arrive();
      at.Advance(plan_.stages, plan_.Teams());
      own_groups += plan_.Teams() * kSpans * plan_.Pitch();
    }

    // The other teams may still be reading the stages.
    SyncFirstWarps(kComputingWarps);
    float* const own =
        SumsOf(team, FirstColumnOfLane()) + first + FirstRowOfLane();
    TREADLE_UNROLLED (i, sums.kCount) {
      own[sums.ColumnOf(i) * plan_.Pitch() + 8 * sums.RowOf(i)] =
          sums[i] * GainOf(kFormat, kDtype);
    }
  }

  // The cluster's threads take the rows in turn, and add the parts' teams in
  // order.
  TREADLE_DEVICE void AddParts() const {
    const int own = 4 * threadIdx.x & (plan_.TeamColumns() - 1);
    const FourColumns<kDtype> results(p_, first_column_ + own);
    SyncParts(plan_.Parts(), kComputingWarps);
    if (own >= plan_.tile_columns || first_column_ + own >= p_.columns) return;
    // This many rows of the tile have threads of their own.
    const int at_once = 8 * plan_.Teams();
    const int nth = threadIdx.x * at_once / (kComputingWarps * kWarp);
#pragma unroll 1
    for (int row = nth * plan_.Parts() + part_; row < p_.rows;
         row += at_once * plan_.Parts()) {
      const float* const first = SumsOf(0, row) + own;
      const int between_teams = kRows * plan_.Pitch();
      const auto of_part = [&](auto load) {
        const float4 two = Plus(load(first), load(first + between_teams));
        if (plan_.team_shift == 1) return two;
        return Plus(two, Plus(load(first + 2 * between_teams),
                              load(first + 3 * between_teams)));
      };
      const auto of_two_parts = [&](int part) {
        const auto in = [](int rank) {
          return [=](const float* sums) { return LoadFromBlock(sums, rank); };
        };
        return Plus(of_part(in(part)), of_part(in(part + 1)));
      };
      float4 total;
      if (plan_.part_shift == 0) {
        total = of_part([](const float* sums) {
          return *reinterpret_cast<const float4*>(sums);
        });
      } else {
        total = of_two_parts(0);
        if (plan_.part_shift == 2) total = Plus(total, of_two_parts(2));
      }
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
  StreamBlock<kFormat, kDtype, kRows> block(p);
  block.Prepare();
  WaitAndLaunchNext(overlap);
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
                 static_cast<unsigned>(plan.Parts())},
                context, p.device, params);
}

}  // namespace treadle::cuda::hopper
