// The kernel of products with few rows.
#include <climits>
#include <cstddef>

#include "backends/cuda/hopper/copy.cuh"
#include "backends/cuda/hopper/product_operands.h"
#include "backends/cuda/hopper/product_short.h"
#include "backends/cuda/native/activation.cuh"
#include "backends/cuda/native/divider.cuh"
#include "backends/cuda/native/overlap.cuh"

namespace treadle::cuda::hopper {
namespace {

constexpr int kStripColumns = ShortPlan::kStripColumns;
// A warpgroup computes, one warp loads x, and one the weight.
constexpr int kWarps = kGroupWarps + 2;

using Panel = SharedTile<kGroupRows, kStepDepth>;

struct Member {
  Term factors;
  LinearResults results;
  DenseRows x, weight;
  int first_tile = INT_MAX, columns = 0;
};

struct Params {
  Member members[kMostShortProducts];
  ShortPlan plan;
  int rows, depth;
  // A division would delay the first load.
  Divider row_tiles;
  int first_steps[ShortPlan::kMostParts + 1] = {};
  GatedResults gated;
  Activation activation;
};

// The stages follow it, and then the inbox. The warpgroup multiplies 64 rows of
// x by the computed columns, and ignores what lies beyond the tile.
struct alignas(ShortPlan::kBarrierBytes) Barriers {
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

// A block's part of its tile.
template <DataType kDtype, int kColumns, bool kIsGated>
class ShortBlock {
 public:
  TREADLE_DEVICE explicit ShortBlock(const Params& p)
      : p_(p),
        plan_(p.plan),
        own_(MemberOfBlock(p)),
        m_(BlockMemory<Barriers>()),
        warp_(WarpOfBlock()),
        part_(blockIdx.y),
        row_tile_(blockIdx.x - ColumnTile(p) * plan_.row_tiles),
        first_row_(row_tile_ * plan_.tile_rows),
        first_column_((ColumnTile(p) - own_.first_tile) * WeightRows()),
        columns_(min(WeightRows(), own_.columns - first_column_)),
        first_step_(p.first_steps[part_]),
        steps_(p.first_steps[part_ + 1] - first_step_),
        rows_left_(min(plan_.tile_rows, p.rows - first_row_) - RowOfThread()) {}

  TREADLE_DEVICE void Run(Overlap overlap) {
    Prepare();
    uint32_t* const out = PairIn(kIsGated ? p_.gated.hidden : own_.results.out);
    WaitAndLaunchNext(overlap, out, first_step_, steps_, columns_, rows_left_,
                      plan_.stages, plan_.PanelBytes());
    if (warp_ < kGroupWarps) return Compute(out);
    if (Lane() == 0) Load(/*is_x=*/warp_ == kGroupWarps);
  }

 private:
  static constexpr int kStrips = kColumns / kStripColumns;
  static constexpr int kPanels = ShortPlan::PanelsOfStep(kColumns);
  static constexpr int kDepth = kPanels * kStepDepth;  // Of a step.

  static TREADLE_DEVICE int ColumnTile(const Params& p) {
    return p.row_tiles.Quotient(blockIdx.x);
  }
  static TREADLE_DEVICE const Member& MemberOfBlock(const Params& p) {
    if (kIsGated) return p.members[0];
    const int tile = ColumnTile(p);
    return p.members[(tile >= p.members[1].first_tile) +
                     (tile >= p.members[2].first_tile)];
  }
  // Of each weight, in a tile.
  TREADLE_DEVICE int WeightRows() const {
    return kIsGated ? kColumns / 2 : plan_.tile_columns;
  }
  // Whether the block has an nth strip of its own, counted from 0.
  TREADLE_DEVICE bool Owns(int nth) const {
    return part_ + nth * plan_.parts < kStrips;
  }
  TREADLE_DEVICE int RowOfThread() const {
    return warp_ * kWarpRows + FirstRowOfLane();
  }

  TREADLE_DEVICE char* PanelOf(int stage, int panel = 0) const {
    return reinterpret_cast<char*>(&m_ + 1) +
           (stage * kPanels + panel) * plan_.PanelBytes();
  }
  TREADLE_DEVICE int WeightOffset() const {
    return plan_.PanelBytes() - plan_.tile_columns * kRowBytes;
  }
  TREADLE_DEVICE float4& Slot(int number) const {
    return reinterpret_cast<float4*>(
        PanelOf(plan_.stages))[number * plan_.SlotThreads() + threadIdx.x];
  }

  // It only prefetches from global memory, and so need not wait.
  TREADLE_DEVICE void Prepare() {
    if (Lane() == 0) {
      for (int i = warp_; i < plan_.stages; i += kWarps) {
        m_.full[i].Init(2);
        m_.empty[i].Init(kGroupWarps);
      }
      if (warp_ == kGroupWarps) {
        PrefetchMap(own_.factors.left);
        PrefetchRowOfX();
      } else if (warp_ > kGroupWarps) {
        int strips = 0;
        TREADLE_UNROLLED (i, kStrips / 2) strips += Owns(i);
        m_.inbox_full.Init(1);
        m_.inbox_full.ArriveExpecting(strips * plan_.parts *
                                      plan_.SlotThreads() * sizeof(float4));
        PrefetchMap(own_.factors.right);
        if (kIsGated) PrefetchMap(p_.members[1].factors.right);
      }
      FenceSharedStores();
    }
    if (warp_ < kGroupWarps) PrefetchWeight();
    __syncthreads();
    if (plan_.parts > 1) SyncCluster();
  }

  // A whole piece of each row at once is faster from memory than boxes are.
  TREADLE_DEVICE void PrefetchRow(const DenseRows& matrix, int row, int first,
                                  int count) const {
    const int units = min(count, p_.depth - first) / kUnitElements;
    if (units <= 0) return;
    PrefetchBytes(matrix.data + int64_t{row} * matrix.stride + first,
                  units * kUnitBytes);
  }
  TREADLE_DEVICE void PrefetchRowOfX() const {
    constexpr int kLongest = 1 << 14;
#pragma unroll 1
    for (int row = blockIdx.x * plan_.parts + part_; row < p_.rows;
         row += gridDim.x * plan_.parts)
      PrefetchRow(own_.x, row, 0, kLongest);
  }
  // The tiles of these columns take the rows in turn.
  TREADLE_DEVICE void PrefetchWeight() const {
    const int nth =
        (Lane() * kGroupWarps + warp_) * plan_.row_tiles + row_tile_;
    const bool is_up = kIsGated && nth >= WeightRows();
    const int row = is_up ? nth - WeightRows() : nth;
    if (row >= columns_) return;
    PrefetchRow(is_up ? p_.members[1].weight : own_.weight, first_column_ + row,
                first_step_ * kDepth,
                min(steps_, plan_.prefetched_steps) * kDepth);
  }

  TREADLE_DEVICE void Load(bool is_x) {
    const CUtensorMap& map = is_x ? own_.factors.left : own_.factors.right;
    const int bytes = (is_x ? plan_.tile_rows : plan_.tile_columns) * kRowBytes;
    const int first = is_x ? first_row_ : first_column_;
    const int offset = is_x ? 0 : WeightOffset();
    Cursor at;
#pragma unroll 1
    for (int step = first_step_; step < first_step_ + steps_;
         ++step, at.Advance(plan_.stages)) {
      Barrier& full = m_.full[at.stage];
      if (at.phase > 0) m_.empty[at.stage].Wait(at.phase - 1);
      full.ArriveExpecting(kPanels * bytes);
      TREADLE_UNROLLED (panel, kPanels) {
        const uint32_t to = SharedAddress(PanelOf(at.stage, panel) + offset);
        const int inner = step * kDepth + panel * kStepDepth;
        StartBoxLoad(to, map, inner, first, full);
        if (kIsGated && !is_x) {
          StartBoxLoad(to + WeightRows() * kRowBytes,
                       p_.members[1].factors.right, inner, first, full);
        }
      }
    }
  }

  TREADLE_DEVICE Sums<kColumns> Multiply() {
    using Operand = SharedOperand<Panel, false>;
    const uint32_t first = StartOfOperand(SharedAddress(PanelOf(0)));
    const uint32_t to_weight = WeightOffset() >> 4;
    const uint32_t to_next = plan_.PanelBytes() >> 4;
    const int arriving = Lane() == 0 ? steps_ - plan_.stages : 0;
    Sums<kColumns> sums = {};
    sums.Pin();
    Cursor at;
    int last_stage = 0;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const uint32_t start = first + at.stage * kPanels * to_next;
      m_.full[at.stage].Wait(at.phase);
      TREADLE_UNROLLED (panel, kPanels) {
        const uint32_t x = start + panel * to_next;
        StartProduct<kDtype, kStepDepth>(sums, Operand{x},
                                         Operand{x + to_weight}, true);
      }
      Barrier& emptied = m_.empty[last_stage];
      last_stage = at.stage;
      at.Advance(plan_.stages);
      WaitForProducts<kPanels>();
      if (step > 0 && step <= arriving) emptied.Arrive();
    }
    WaitForProducts<0>(sums);
    return sums;
  }

  // The thread's first pair of columns. Its others lie 8 rows down, and whole
  // strips to the right.
  TREADLE_DEVICE uint32_t* PairIn(const DenseRows& x) const {
    return reinterpret_cast<uint32_t*>(
        x.data + int64_t{first_row_ + RowOfThread()} * x.stride +
        first_column_ + FirstColumnOfLane());
  }
  static TREADLE_DEVICE uint32_t& At(uint32_t* first, int stride, int strip,
                                     int half) {
    return first[int64_t{4} * half * stride + 4 * strip];
  }
  TREADLE_DEVICE bool Has(int strip, int half) const {
    return strip * kStripColumns < columns_ && 8 * half < rows_left_;
  }

  TREADLE_DEVICE void Compute(uint32_t* out) {
    if constexpr (kIsGated) {
      FinishGated(Multiply(), out);
    } else {
      // Of the block's own strips, as are the sums at the end.
      uint32_t addends[kStrips][2] = {};
      const DenseRows& addend = own_.results.addend;
      if (addend.data != nullptr) {
        ForOwnPairs([&](int i, int strip, int half) {
          addends[i][half] = At(PairIn(addend), addend.stride, strip, half);
        });
      }
      const LinearResults results = own_.results;
      Sums<kColumns> sums = Multiply();
      if (threadIdx.x >= plan_.SlotThreads()) return;
      if (plan_.parts > 1) AddParts(sums);
      Finish(results, sums, addends, out);
    }
  }

  // Calls visit(its number among the block's strips, the strip, the half).
  template <typename Visit>
  TREADLE_DEVICE void ForOwnPairs(Visit visit) const {
    TREADLE_UNROLLED (i, kStrips) {
      const int strip = part_ + i * plan_.parts;
      if (i > 0 && i % 2 == 0 && !Owns(i)) break;
      TREADLE_UNROLLED (half, 2) {
        if (Has(strip, half)) visit(i, strip, half);
      }
    }
  }

  TREADLE_DEVICE void AddParts(Sums<kColumns>& sums) const {
    int owner = 0;
    TREADLE_UNROLLED (strip, kStrips) {
      const float* x = sums.values + 4 * strip;
      Send({x[0], x[1], x[2], x[3]}, Slot(strip - owner + part_), m_.inbox_full,
           owner);
      owner = owner + 1 == plan_.parts ? 0 : owner + 1;
    }
    sums = {};
    m_.inbox_full.Wait(0);
#pragma unroll 2
    for (int other = 0; other < plan_.parts; ++other) {
      TREADLE_UNROLLED (i, kStrips / 2) {
        const float4 term = Owns(i) ? Slot(i * plan_.parts + other) : float4{};
        sums[4 * i] += term.x;
        sums[4 * i + 1] += term.y;
        sums[4 * i + 2] += term.z;
        sums[4 * i + 3] += term.w;
      }
    }
  }

  // It rounds as the kernel for many rows does.
  TREADLE_DEVICE void Finish(const LinearResults& r, const Sums<kColumns>& sums,
                             const uint32_t (&addends)[kStrips][2],
                             uint32_t* out) const {
    const auto store = [&](auto total) {
      ForOwnPairs([&](int i, int strip, int half) {
        const auto [low, high] = total(i, strip, half);
        At(out, r.out.stride, strip, half) = NarrowPair(low, high, kDtype);
      });
    };
    if (r.addend.data == nullptr) {
      return store([&](int i, int /*strip*/, int half) {
        return float2{fmaf(r.alpha, sums[4 * i + 2 * half], 0),
                      fmaf(r.alpha, sums[4 * i + 2 * half + 1], 0)};
      });
    }
    store([&](int i, int strip, int half) {
      const bool has_bias = r.bias.data != nullptr;
      const uint32_t bias = has_bias ? At(PairIn(r.bias), 0, strip, 0) : 0;
      const auto total = [&](bool is_high) {
        const float sum = sums[4 * i + 2 * half + is_high];
        const float scaled =
            __fmul_rn(r.beta, WidenHalf(addends[i][half], is_high, kDtype));
        return has_bias ? fmaf(r.alpha, sum, WidenHalf(bias, is_high, kDtype)) +
                              scaled
                        : fmaf(r.alpha, sum, scaled);
      };
      return float2{total(false), total(true)};
    });
  }

  TREADLE_DEVICE void FinishGated(const Sums<kColumns>& sums,
                                  uint32_t* out) const {
    if (threadIdx.x >= plan_.SlotThreads()) return;
    constexpr int kPairs = kStrips;  // Of the gate. Those of the up follow.
    Fragments<kColumns> rounded;
    rounded.template Narrow<kDtype>(sums);
    const auto store = [&](uint32_t* first, int stride, int pair,
                           uint32_t value) {
      if (pair < kPairs && Has(pair / 2, pair % 2))
        At(first, stride, pair / 2, pair % 2) = value;
    };
    const GatedResults& r = p_.gated;
    TREADLE_UNROLLED (pack, (kPairs + 3) / 4) {
      Floats gate;
      TREADLE_UNROLLED (i, kPack)
        gate[i] = WidenHalf(rounded.words[4 * pack + i / 2], i % 2, kDtype);
      const Floats active = Activate<true>(gate, p_.activation);
      TREADLE_UNROLLED (i, 4) {
        const int pair = 4 * pack + i;
        const uint32_t up = rounded.words[kPairs + pair % kPairs];
        store(out, r.hidden.stride, pair,
              NarrowPair(active[2 * i] * WidenHalf(up, false, kDtype),
                         active[2 * i + 1] * WidenHalf(up, true, kDtype),
                         kDtype));
      }
    }
    if (r.gate.data == nullptr) return;
    TREADLE_UNROLLED (pair, kPairs) {
      store(PairIn(r.gate), r.gate.stride, pair, rounded.words[pair]);
      store(PairIn(r.up), r.up.stride, pair, rounded.words[kPairs + pair]);
    }
  }

  const Params& p_;
  const ShortPlan& plan_;
  const Member& own_;
  Barriers& m_;
  const int warp_, part_, row_tile_;
  const int first_row_, first_column_, columns_, first_step_, steps_;
  const int rows_left_;  // In the tile, from the thread's first.
};

template <DataType kDtype, int kColumns, bool kIsGated>
__global__ void __launch_bounds__(kWarps* kWarp)
    ShortKernel(const __grid_constant__ Params p, Overlap overlap) {
  ShortBlock<kDtype, kColumns, kIsGated>(p).Run(overlap);
}

template <DataType kDtype, bool kIsGated>
Kernel<Params> KernelOf(const ShortPlan& plan) {
  switch (ShortPlan::ComputedColumns(plan.tile_columns)) {
    case 16:
      return ShortKernel<kDtype, 16, kIsGated>;
    case 32:
      return ShortKernel<kDtype, 32, kIsGated>;
    case 48:
      return ShortKernel<kDtype, 48, kIsGated>;
    case 64:
      return ShortKernel<kDtype, 64, kIsGated>;
    default:
      return ShortKernel<kDtype, 96, kIsGated>;
  }
}

template <DataType kDtype>
Kernel<Params> KernelOf(const ShortPlan& plan, bool is_gated) {
  return is_gated ? KernelOf<kDtype, true>(plan)
                  : KernelOf<kDtype, false>(plan);
}

}  // namespace

treadle_status RunShort(const Context& context, Terms products,
                        const GatedResults& gated, Activation activation) {
  const bool is_gated = gated.hidden.data != nullptr;
  const ShortPlan plan(context, products, is_gated);
  const int weight_rows = plan.tile_columns / (is_gated ? 2 : 1);
  Product product;
  TREADLE_RETURN_IF_ERROR(MapProduct(products,
                                     {products.first(1), kTileColumns},
                                     &product, plan.tile_rows, weight_rows));
  Params params{.plan = plan,
                .rows = product.plan.rows,
                .depth = static_cast<int>(products[0].k),
                .row_tiles = Divider(plan.row_tiles),
                .gated = gated,
                .activation = activation};
  for (int part = 1; part <= plan.parts; ++part)
    params.first_steps[part] = plan.steps * part / plan.parts;
  for (int i = 0, tile = 0; i < std::ssize(products); ++i) {
    const GemmProblem& p = products[i];
    params.members[i] = {
        product.terms[i],
        ResultsOf(p),
        DenseRowsOf(p.a),
        {static_cast<uint16_t*>(p.b.data), static_cast<int>(p.b.step)},
        tile,
        static_cast<int>(p.n)};
    tile += static_cast<int>(CeilDiv(p.n, weight_rows));
  }
  return Launch(product.dtype == kBF16 ? KernelOf<kBF16>(plan, is_gated)
                                       : KernelOf<kF16>(plan, is_gated),
                {plan.row_tiles * plan.column_tiles, kWarps * kWarp,
                 static_cast<size_t>(plan.shared_bytes),
                 static_cast<unsigned>(plan.parts)},
                context, product.device, params);
}

}  // namespace treadle::cuda::hopper
