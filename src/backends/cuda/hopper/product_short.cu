// The kernel of products with few rows.
#include <cstddef>

#include "backends/cuda/hopper/copy.cuh"
#include "backends/cuda/hopper/product_operands.h"
#include "backends/cuda/hopper/product_short.h"
#include "backends/cuda/native/overlap.cuh"
#include "backends/cuda/native/partials.cuh"

namespace treadle::cuda::hopper {
namespace {

constexpr int kColumns = ShortPlan::kColumns, kStrips = ShortPlan::kStrips;

using Panel = SharedTile<kColumns, kStepDepth>;

struct Params {
  Term factors;
  LinearResults results;
  DenseRows weight;
  ShortPlan plan;
  int rows, columns, depth, steps;
};

// The stages follow it, and then the inbox. A stage has the tile's rows of x,
// and then the weight's. The warpgroup multiplies 64 rows, and ignores those
// beyond the tile's.
struct alignas(1024) Barriers {
  Barrier full[ShortPlan::kMostStages], empty[ShortPlan::kMostStages];
  Barrier inbox_full;
};

TREADLE_DEVICE void Send(float4 sums, const float4& to, const Barrier& barrier,
                         int rank) {
  asm volatile(
      "{ .reg .b32 to, barrier;\n"
      "mapa.shared::cluster.u32 to, %0, %2;\n"
      "mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
      "[to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(SharedAddress(&to)),
      "r"(barrier.address()), "r"(rank), "f"(sums.x), "f"(sums.y), "f"(sums.z),
      "f"(sums.w)
      : "memory");
}

// A block's part of its tile. One warp loads, and a warpgroup computes.
template <DataType kDtype>
class ShortBlock {
 public:
  TREADLE_DEVICE explicit ShortBlock(const Params& p)
      : p_(p),
        plan_(p.plan),
        m_(BlockMemory<Barriers>()),
        part_(blockIdx.y),
        first_row_(plan_.row_tiles == 1 ? 0 : blockIdx.x % 2 * plan_.tile_rows),
        first_column_((plan_.row_tiles == 1 ? blockIdx.x : blockIdx.x / 2) *
                      kColumns),
        first_step_(p.steps * part_ / plan_.parts),
        steps_(p.steps * (part_ + 1) / plan_.parts - first_step_) {}

  // Touches nothing that an earlier kernel writes.
  TREADLE_DEVICE void Prepare() {
    if (threadIdx.x < plan_.stages) {
      m_.full[threadIdx.x].Init(1);
      m_.empty[threadIdx.x].Init(kGroupWarps);
      FenceSharedStores();
    } else if (threadIdx.x == kWarp) {
      const int own_strips = (kStrips - part_ + plan_.parts - 1) / plan_.parts;
      m_.inbox_full.Init(1);
      m_.inbox_full.ArriveExpecting(own_strips * plan_.parts *
                                    plan_.SlotThreads() * sizeof(float4));
      PrefetchMap(p_.factors.left);
      PrefetchMap(p_.factors.right);
    }
    // A whole piece of each row at once is faster from memory than boxes are.
    const int column = first_column_ + threadIdx.x % kColumns;
    if (plan_.prefetches && first_row_ == 0 && threadIdx.x / kColumns == 1 &&
        column < p_.columns) {
      const int begin = first_step_ * kStepDepth;
      const int units =
          min(steps_ * kStepDepth, p_.depth - begin) / kUnitElements;
      if (units > 0) {
        PrefetchBytes(
            p_.weight.data + int64_t{column} * p_.weight.stride + begin,
            units * kUnitBytes);
      }
    }
    __syncthreads();
    if (plan_.parts > 1) SyncCluster();
  }

  TREADLE_DEVICE void Load() {
    const int bytes = plan_.tile_rows * kRowBytes + sizeof(Panel);
    ForEachStep([&](int step, int stage, uint32_t phase, const Panel& x,
                    const Panel& weight) {
      Barrier& full = m_.full[stage];
      const int inner = (first_step_ + step) * kStepDepth;
      if (phase > 0) m_.empty[stage].Wait(phase - 1);
      full.ArriveExpecting(bytes);
      StartBoxLoad(weight.Address(), p_.factors.right, inner, first_column_,
                   full);
      StartBoxLoad(x.Address(), p_.factors.left, inner, first_row_, full);
    });
  }

  TREADLE_DEVICE void Compute() {
    Sums<kColumns> sums;
    int last_stage = 0;
    ForEachStep([&](int step, int stage, uint32_t phase, const Panel& x,
                    const Panel& weight) {
      const auto left = RowsOf(x), right = RowsOf(weight);
      m_.full[stage].Wait(phase);
      StartProduct<kDtype, kStepDepth>(sums, left, right, step > 0);
      WaitForProducts<1>();
      if (step > 0) m_.empty[last_stage].ArriveAsWarp();
      last_stage = stage;
    });
    WaitForProducts<0>(sums);
    if (threadIdx.x >= plan_.SlotThreads()) return;
    const auto of_strip = [&](int strip) {
      const float* x = sums.values + 4 * strip;
      return float4{x[0], x[1], x[2], x[3]};
    };
    if (plan_.parts == 1) {
      TREADLE_UNROLLED (strip, kStrips) Finish(strip, of_strip(strip));
      return;
    }
    int owner = 0;
    TREADLE_UNROLLED (strip, kStrips) {
      Send(of_strip(strip), Slot(strip - owner + part_), m_.inbox_full, owner);
      owner = owner + 1 == plan_.parts ? 0 : owner + 1;
    }
    AddParts();
  }

 private:
  TREADLE_DEVICE char* Stages() const {
    return reinterpret_cast<char*>(&m_ + 1);
  }

  template <typename Visit>
  TREADLE_DEVICE void ForEachStep(Visit visit) const {
    const int stage_bytes = plan_.StageBytes();
    int stage = 0;
    uint32_t phase = 0;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const char* const x = Stages() + stage * stage_bytes;
      visit(step, stage, phase, *reinterpret_cast<const Panel*>(x),
            reinterpret_cast<const Panel*>(x + stage_bytes)[-1]);
      if (++stage < plan_.stages) continue;
      stage = 0;
      ++phase;
    }
  }

  TREADLE_DEVICE float4& Slot(int number) const {
    auto* const inbox =
        reinterpret_cast<float4*>(Stages() + plan_.stages * plan_.StageBytes());
    return inbox[number * plan_.SlotThreads() + threadIdx.x];
  }

  TREADLE_DEVICE void AddParts() const {
    m_.inbox_full.Wait(0);
#pragma unroll 1
    for (int strip = part_; strip < kStrips; strip += plan_.parts) {
      float4 total = {};
      TREADLE_UNROLLED (other, kLargestCluster) {
        if (other < plan_.parts)
          total = Plus(total, Slot(strip - part_ + other));
      }
      Finish(strip, total);
    }
  }

  TREADLE_DEVICE void Finish(int strip, float4 sums) const {
    const int row = threadIdx.x / kWarp * kWarpRows + FirstRowOfLane();
    const int column = first_column_ + 8 * strip + FirstColumnOfLane();
    if (column >= p_.columns) return;
    FinishPair(row, column, sums.x, sums.y);
    FinishPair(row + 8, column, sums.z, sums.w);
  }

  TREADLE_DEVICE void FinishPair(int own_row, int column, float low,
                                 float high) const {
    const int row = first_row_ + own_row;
    if (own_row >= plan_.tile_rows || row >= p_.rows) return;
    const auto at = [&](const DenseRows& x) {
      return reinterpret_cast<uint32_t*>(x.data + int64_t{row} * x.stride +
                                         column);
    };
    const LinearResults& r = p_.results;
    const uint32_t addend = r.addend.data != nullptr ? *at(r.addend) : 0;
    const uint32_t bias = r.bias.data != nullptr ? *at(r.bias) : 0;
    const auto total = [&](float sum, bool is_high) {
      return fmaf(r.alpha, sum,
                  fmaf(r.beta, WidenHalf(addend, is_high, kDtype),
                       WidenHalf(bias, is_high, kDtype)));
    };
    *at(r.out) = NarrowPair(total(low, false), total(high, true), kDtype);
  }

  const Params& p_;
  const ShortPlan& plan_;
  Barriers& m_;
  const int part_, first_row_, first_column_, first_step_, steps_;
};

template <DataType kDtype>
__global__ void __launch_bounds__(kGroupThreads + kWarp)
    ShortKernel(const __grid_constant__ Params p, Overlap overlap) {
  ShortBlock<kDtype> block(p);
  const int warp = WarpOfBlock();
  block.Prepare();
  WaitAndLaunchNext(overlap);
  if (warp < kGroupWarps) {
    block.Compute();
  } else if (Lane() == 0) {
    block.Load();
  }
}

}  // namespace

treadle_status LaunchShort(const Context& context, const Product& product,
                           const ShortPlan& plan, const GemmProblem& p) {
  const ProductPlan& all = product.plan;
  const DenseRows weight{static_cast<uint16_t*>(p.b.data),
                         static_cast<int>(p.b.step)};
  return Launch(
      product.dtype == kBF16 ? ShortKernel<kBF16> : ShortKernel<kF16>,
      {plan.row_tiles * CeilDiv(p.n, kColumns), kGroupThreads + kWarp,
       sizeof(Barriers) + plan.stages * plan.StageBytes() + plan.InboxBytes(),
       static_cast<unsigned>(plan.parts)},
      context, product.device,
      Params{product.terms[0], ResultsOf(p), weight, plan, all.rows,
             all.columns, static_cast<int>(p.k), all.steps});
}

}  // namespace treadle::cuda::hopper
