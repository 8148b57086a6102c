// The kernel of products with few rows.
#include <climits>
#include <cstddef>

#include "backends/cuda/hopper/copy.cuh"
#include "backends/cuda/hopper/product_operands.h"
#include "backends/cuda/hopper/product_short.h"
#include "backends/cuda/native/activation.cuh"
#include "backends/cuda/native/overlap.cuh"
#include "backends/cuda/native/partials.cuh"
#include "backends/cuda/native/shared_tile.cuh"
#include "backends/cuda/native/tensor_core.cuh"

namespace treadle::cuda::hopper {
namespace {

constexpr int kColumns = ShortPlan::kColumns, kStrips = ShortPlan::kStrips;

using Panel = SharedTile<kColumns, kStepDepth>;

struct Member {
  Term factors;
  LinearResults results;
  DenseRows weight;
  int first_tile = INT_MAX, columns = 0;
};

struct Params {
  Member members[kMostShortProducts];
  ShortPlan plan;
  int rows, depth, steps;
  GatedResults gated;
  Activation activation;
};

// The stages follow it, and then the inbox. A stage has the tile's rows of x,
// and then the weight's. The warpgroup multiplies 64 rows of each, and ignores
// those beyond the tile's.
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
template <DataType kDtype, bool kIsGated>
class ShortBlock {
 public:
  TREADLE_DEVICE explicit ShortBlock(const Params& p)
      : p_(p),
        plan_(p.plan),
        own_(MemberOfBlock(p)),
        m_(BlockMemory<Barriers>()),
        part_(blockIdx.y),
        weight_rows_(kIsGated ? kColumns / 2 : plan_.tile_columns),
        first_row_(blockIdx.x % plan_.row_tiles * plan_.tile_rows),
        first_column_((ColumnTile(p) - own_.first_tile) * weight_rows_),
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
      PrefetchMap(own_.factors.left);
      PrefetchMap(own_.factors.right);
      if (kIsGated) PrefetchMap(p_.members[1].factors.right);
    }
    // A whole piece of each row at once is faster from memory than boxes are.
    const int column = first_column_ + threadIdx.x % weight_rows_;
    const DenseRows& weight =
        kIsGated ? p_.members[threadIdx.x / weight_rows_ % 2].weight
                 : own_.weight;
    if (plan_.prefetches && first_row_ == 0 && threadIdx.x >= kColumns &&
        threadIdx.x < kColumns + plan_.tile_columns && column < own_.columns) {
      const int begin = first_step_ * kStepDepth;
      const int units =
          min(steps_ * kStepDepth, p_.depth - begin) / kUnitElements;
      if (units > 0) {
        PrefetchBytes(weight.data + int64_t{column} * weight.stride + begin,
                      units * kUnitBytes);
      }
    }
    __syncthreads();
    if (plan_.parts > 1) SyncCluster();
  }

  TREADLE_DEVICE void Load() {
    const int bytes = (plan_.tile_rows + plan_.tile_columns) * kRowBytes;
    ForEachStep([&](int step, int stage, uint32_t phase, const Panel& x,
                    const Panel& weight) {
      Barrier& full = m_.full[stage];
      const int inner = (first_step_ + step) * kStepDepth;
      if (phase > 0) m_.empty[stage].Wait(phase - 1);
      full.ArriveExpecting(bytes);
      StartBoxLoad(weight.Address(), own_.factors.right, inner, first_column_,
                   full);
      if (kIsGated) {
        StartBoxLoad(weight.Address(weight_rows_, 0),
                     p_.members[1].factors.right, inner, first_column_, full);
      }
      StartBoxLoad(x.Address(), own_.factors.left, inner, first_row_, full);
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
    if constexpr (kIsGated) return FinishGated(sums);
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

  // For a tile of 32 by 32 at most, of which each warp takes a quarter. A sum's
  // steps wait for each other, and mma.sync takes one sooner than wgmma does.
  // It gives the same bits.
  TREADLE_DEVICE void ComputeNarrow() {
    constexpr int kSlices = kStepDepth / kWarpRows;
    const int warp = threadIdx.x / kWarp;
    const int down = warp % 2 * kWarpRows, across = warp / 2 * kWarpRows;
    const auto load = [](const Panel& panel, int row, int slice) {
      const int unit = (2 * slice + Lane() / 16) ^ Lane() % 8;
      return LoadMatrices<false>(panel.Address(row, 0) +
                                 Lane() % 16 * kRowBytes + unit * kUnitBytes);
    };
    struct Factors {
      uint4 x[kSlices], weight[kSlices];
    } held = {};
    float sums[2][4] = {};
    const auto multiply = [&] {
      TREADLE_UNROLLED (i, kSlices) {
        const uint4 &x = held.x[i], &w = held.weight[i];
        MultiplyAdd16<kDtype>({x.x, x.z}, {x.y, x.w}, {w.x, w.z}, sums[0]);
        MultiplyAdd16<kDtype>({x.x, x.z}, {x.y, x.w}, {w.y, w.w}, sums[1]);
      }
    };
    int last_stage = 0;
    ForEachStep([&](int step, int stage, uint32_t phase, const Panel& x,
                    const Panel& weight) {
      m_.full[stage].Wait(phase);
      Factors next;
      TREADLE_UNROLLED (i, kSlices) {
        next.x[i] = load(x, down, i);
        next.weight[i] = load(weight, across, i);
      }
      multiply();
      if (step > 0) m_.empty[last_stage].ArriveAsWarp();
      held = next;
      last_stage = stage;
    });
    multiply();
    TREADLE_UNROLLED (i, 2)
      Finish(across / 8 + i, {sums[i][0], sums[i][1], sums[i][2], sums[i][3]},
             warp % 2);
  }

 private:
  static TREADLE_DEVICE int ColumnTile(const Params& p) {
    return blockIdx.x / p.plan.row_tiles;
  }
  static TREADLE_DEVICE const Member& MemberOfBlock(const Params& p) {
    if (kIsGated) return p.members[0];
    const int tile = ColumnTile(p);
    return p.members[(tile >= p.members[1].first_tile) +
                     (tile >= p.members[2].first_tile)];
  }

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
            *reinterpret_cast<const Panel*>(x + stage_bytes -
                                            plan_.tile_columns * kRowBytes));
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

  // Calls finish(at) if the thread's pair exists, in this strip and this half
  // of its warp's rows. at(rows) gives the pair's place.
  template <typename Visit>
  TREADLE_DEVICE void WithPair(int strip, int warp, int half,
                               Visit finish) const {
    const int own_row = warp * kWarpRows + FirstRowOfLane() + 8 * half;
    const int row = first_row_ + own_row;
    const int column = first_column_ + 8 * strip + FirstColumnOfLane();
    if (8 * strip >= weight_rows_ || column >= own_.columns ||
        own_row >= plan_.tile_rows || row >= p_.rows)
      return;
    finish([&](const DenseRows& x) {
      return reinterpret_cast<uint32_t*>(x.data + int64_t{row} * x.stride +
                                         column);
    });
  }

  // It rounds as the kernel for many rows does.
  TREADLE_DEVICE void Finish(int strip, float4 sums,
                             int warp = threadIdx.x / kWarp) const {
    const LinearResults& r = own_.results;
    TREADLE_UNROLLED (half, 2) {
      WithPair(strip, warp, half, [&](auto at) {
        const uint32_t addend = r.addend.data != nullptr ? *at(r.addend) : 0;
        const uint32_t bias = r.bias.data != nullptr ? *at(r.bias) : 0;
        const auto total = [&](float sum, bool is_high) {
          const float scaled =
              __fmul_rn(r.beta, WidenHalf(addend, is_high, kDtype));
          return r.bias.data != nullptr
                     ? fmaf(r.alpha, sum, WidenHalf(bias, is_high, kDtype)) +
                           scaled
                     : fmaf(r.alpha, sum, scaled);
        };
        *at(r.out) =
            NarrowPair(total(half == 0 ? sums.x : sums.z, false),
                       total(half == 0 ? sums.y : sums.w, true), kDtype);
      });
    }
  }

  TREADLE_DEVICE void FinishGated(const Sums<kColumns>& sums) const {
    TREADLE_UNROLLED (half, 2) {
      uint32_t halves[2][kStrips / 2];
      Floats gate;
      TREADLE_UNROLLED (strip, kStrips) {
        const int i = 4 * strip + 2 * half;
        halves[strip / 4][strip % 4] = NarrowPair(sums[i], sums[i + 1], kDtype);
      }
      TREADLE_UNROLLED (i, kPack)
        gate[i] = WidenHalf(halves[0][i / 2], i % 2 == 1, kDtype);
      const Floats active = Activate<true>(gate, p_.activation);
      TREADLE_UNROLLED (strip, kStrips / 2) {
        const uint32_t up = halves[1][strip];
        WithPair(strip, threadIdx.x / kWarp, half, [&](auto at) {
          *at(p_.gated.hidden) = NarrowPair(
              active[2 * strip] * WidenHalf(up, false, kDtype),
              active[2 * strip + 1] * WidenHalf(up, true, kDtype), kDtype);
          if (p_.gated.gate.data == nullptr) return;
          *at(p_.gated.gate) = halves[0][strip];
          *at(p_.gated.up) = up;
        });
      }
    }
  }

  const Params& p_;
  const ShortPlan& plan_;
  const Member& own_;
  Barriers& m_;
  const int part_;
  const int weight_rows_;  // Of each weight, in a tile.
  const int first_row_, first_column_, first_step_, steps_;
};

template <DataType kDtype, bool kIsGated>
__global__ void __launch_bounds__(kGroupThreads + kWarp)
    ShortKernel(const __grid_constant__ Params p, Overlap overlap) {
  ShortBlock<kDtype, kIsGated> block(p);
  const int warp = WarpOfBlock();
  block.Prepare();
  WaitAndLaunchNext(overlap);
  if (!kIsGated && warp < kGroupWarps && p.plan.is_narrow) {
    block.ComputeNarrow();
  } else if (warp < kGroupWarps) {
    block.Compute();
  } else if (Lane() == 0) {
    block.Load();
  }
}

template <DataType kDtype>
Kernel<Params> ShortKernelFor(bool is_gated) {
  return is_gated ? ShortKernel<kDtype, true> : ShortKernel<kDtype, false>;
}

}  // namespace

treadle_status RunShort(const Context& context, Terms products,
                        const GatedResults& gated, Activation activation) {
  const bool is_gated = gated.hidden.data != nullptr;
  const ShortPlan plan(context, products, is_gated);
  Product product;
  TREADLE_RETURN_IF_ERROR(
      MapProduct(products, {products.first(1), kTileColumns}, &product,
                 plan.tile_rows, is_gated ? kColumns / 2 : plan.tile_columns));
  Params params{.plan = plan,
                .rows = product.plan.rows,
                .depth = static_cast<int>(products[0].k),
                .steps = product.plan.steps,
                .gated = gated,
                .activation = activation};
  for (int i = 0, tile = 0; i < std::ssize(products); ++i) {
    const GemmProblem& p = products[i];
    params.members[i] = {
        product.terms[i],
        ResultsOf(p),
        {static_cast<uint16_t*>(p.b.data), static_cast<int>(p.b.step)},
        tile,
        static_cast<int>(p.n)};
    tile += static_cast<int>(CeilDiv(p.n, kColumns));
  }
  return Launch(
      product.dtype == kBF16 ? ShortKernelFor<kBF16>(is_gated)
                             : ShortKernelFor<kF16>(is_gated),
      {plan.row_tiles * plan.column_tiles, kGroupThreads + kWarp,
       sizeof(Barriers) + plan.stages * plan.StageBytes() + plan.InboxBytes() +
           (kColumns - plan.tile_columns) * kRowBytes,
       static_cast<unsigned>(plan.parts)},
      context, product.device, params);
}

}  // namespace treadle::cuda::hopper
