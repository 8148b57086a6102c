// The main loop of Hopper's products. Blocks stay resident, and each of a pair
// loads half of the right factor for both.
//
// An epilogue holds a finished tile in 16 bits, and does a little of its work
// after each step of the next tile. So the tensor cores do not wait for it.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_CUH_

#include <algorithm>
#include <type_traits>

#include "backends/cuda/hopper/copy.cuh"
#include "backends/cuda/hopper/product_plan.h"
#include "backends/cuda/native/overlap.cuh"

namespace treadle::cuda::hopper {

inline constexpr int kProductGroups = 2;  // Warpgroups that compute.
inline constexpr int kProductWarps = kProductGroups * kGroupWarps;

// What a pair of blocks computes at a time. An index past the last item gives
// one with no steps.
struct ProductItem {
  TREADLE_DEVICE ProductItem(const ProductPlan& plan, int index,
                             int rank = blockIdx.y) {
    if (index >= plan.items()) return;
    unsigned tile = index;
    end_step = plan.steps;
    if (index >= plan.whole_tiles) {
      const unsigned within = index - plan.whole_tiles;
      part = within / plan.split_tiles;
      tile = index - part * plan.split_tiles;
      first_step = static_cast<unsigned>(plan.steps * part) / plan.parts;
      end_step = static_cast<unsigned>(plan.steps * (part + 1)) / plan.parts;
    }
    // Rows of tiles are walked a band at a time, column by column, so that a
    // wave is about square.
    constexpr int kBand = 8;
    const unsigned band = tile / (kBand * plan.tiles_across);
    tile -= band * kBand * plan.tiles_across;
    const unsigned rows = min(kBand, plan.tiles_down - band * kBand);
    column = tile / rows;
    first_row =
        (band * kBand + tile - column * rows) * kTileRows + rank * kBlockRows;
    // Each band starts where the last one ended, which is still in L2.
    if (band % 2 == 1) column = plan.tiles_across - 1 - column;
  }

  TREADLE_DEVICE int steps() const { return end_step - first_step; }

  // Returns the member of a list that it belongs to, and from then on counts
  // within that one's result.
  TREADLE_DEVICE int EnterMember(const ProductPlan& plan) {
    int member = 0;
    TREADLE_UNROLLED (i, kMostTerms - 1) {
      const ListMember& later = plan.members[i + 1];
      member += first_row >= later.first_row && column >= later.first_column;
    }
    first_row -= plan.members[member].first_row;
    column -= plan.members[member].first_column;
    return member;
  }

  int first_row = 0;  // Of this block.
  int column = 0;     // In tiles.
  int first_step = 0, end_step = 0;
  int part = -1;  // Of a split tile.
};

// A factor's share of one step. Its inner axis is the dense one, or else its
// outer. Either way it is boxes of 64 by 64 that follow each other.
template <int kOuter, bool kIsInnerDense>
struct FactorTile
    : std::conditional_t<kIsInnerDense, SharedTile<kOuter, kStepDepth>,
                         SharedTile<kStepDepth, kOuter>> {
  static constexpr int kBoxBytes = kStepDepth * kRowBytes;

  TREADLE_DEVICE auto Operand(int first_box = 0) const {
    if constexpr (kIsInnerDense) {
      return RowsOf(*this, first_box * kPanelColumns);
    } else {
      return ColumnsOf(*this, first_box);
    }
  }

  // Loads 128 outer indices into two boxes, of both blocks if kIsShared.
  template <bool kIsShared>
  TREADLE_DEVICE void StartLoad(int first_box, const CUtensorMap& map,
                                int outer, int inner, Barrier& barrier) {
    TREADLE_UNROLLED (box, 2) {
      const int own = outer + box * kPanelColumns;
      StartBoxLoad<kIsShared>(this->Address() + (first_box + box) * kBoxBytes,
                              map, kIsInnerDense ? inner : own,
                              kIsInnerDense ? own : inner, barrier);
    }
  }
};

// What a warp's epilogue reads of other tensors, two units for each lane at a
// time. Behind the factors' loads these take about three steps.
struct InputQueue {
  static constexpr int kDepth = 4;

  uint4 units[kDepth][2][kWarp];
};

template <DenseAxes kAxes>
struct ProductStage {
  FactorTile<kBlockRows, kAxes != DenseAxes::kOuterOuter> left;
  FactorTile<kTileColumns, kAxes == DenseAxes::kInnerInner> right;
};

template <DenseAxes kAxes>
struct ProductMemory {
  static constexpr int kStages = 4;
  // Whether a lone block's threads fill the stages, and not a pair's engines.
  static constexpr bool kIsGathered = false;

  ProductStage<kAxes> stages[kStages];
  InputQueue inputs[kProductWarps];
  Ring<kStages> ring;
};

template <typename Results>
struct ProductParams : Product {
  Results results;
};

template <typename Epilogue, typename Memory>
TREADLE_DEVICE void LoadFactors(const Product& p, Memory& m) {
  constexpr int kHalf = kTileColumns / kPairBlocks;
  const int rank = blockIdx.y;
  uint32_t use = 0;
  for (int index = blockIdx.x; index < p.plan.items(); index += gridDim.x) {
    ProductItem item(p.plan, index);
    const int member = Epilogue::kIsLinear ? item.EnterMember(p.plan) : 0;
    // A tile of two weights has the same columns of each.
    const int column = Epilogue::kHasTwoWeights
                           ? item.column * kHalf
                           : item.column * kTileColumns + rank * kHalf;
    int term = 0, term_begin = 0;
    for (int step = item.first_step; step < item.end_step; ++step, ++use) {
      while (step >= p.plan.term_ends[term])
        term_begin = p.plan.term_ends[term++];
      const int inner = (step - term_begin) * kStepDepth;
      auto& stage = m.stages[m.ring.Stage(use)];
      Barrier& full = m.ring.Full(use);
      m.ring.WaitUntilEmpty(use);
      full.ArriveExpecting(sizeof(stage));
      const Term& own =
          p.terms[Epilogue::kHasTwoWeights ? 2 * term + rank : term + member];
      stage.right.template StartLoad<true>(2 * rank, own.right, column, inner,
                                           full);
      stage.left.template StartLoad<false>(0, own.left, item.first_row, inner,
                                           full);
    }
  }
}

// Where a lane stores its sums of the number-th part.
TREADLE_DEVICE float4* PartOf(const ProductPlan& plan, int number, int rank,
                              int warp) {
  const int warps = (number * kPairBlocks + rank) * kProductWarps + warp;
  return reinterpret_cast<float4*>(plan.part_sums) +
         warps * (kWarpRows * kTileColumns / 4) + Lane();
}

// The sums of a computing warpgroup, which has 64 rows of each tile.
template <DataType kDtype, typename Memory>
class TileSums {
 public:
  TREADLE_DEVICE TileSums(Memory& m, int warp) : m_(m), warp_(warp) {}

  TREADLE_DEVICE Sums<kTileColumns>& sums() { return sums_; }

  // Does the epilogue's chores among the steps, and then calls look_ahead().
  template <typename Epilogue, typename LookAhead>
  TREADLE_DEVICE void Multiply(unsigned steps, Epilogue& epilogue,
                               LookAhead look_ahead) {
    unsigned step = 0;
    TREADLE_UNROLLED (chore, Epilogue::kChores) {
      const unsigned end = StepsBefore<Epilogue>(chore, steps);
#pragma unroll 1
      for (; step < end; ++step) Step(step > 0);
      epilogue.DoChore(chore);
    }
    look_ahead();
#pragma unroll 1
    for (; step < steps; ++step) Step(step > 0);
    WaitForProducts<0>(sums_);
  }

  TREADLE_DEVICE void ReleaseLastStage() {
    if constexpr (Memory::kIsGathered) {
      if (Lane() == 0) m_.ring.Empty(use_ - 1).Arrive();
    } else if (Lane() < kPairBlocks) {
      m_.ring.Empty(use_ - 1).ArriveInBlock(Lane());
    }
  }

 private:
  // Heavy chores are spread out, or those of all blocks would swamp the memory
  // at once. Light ones go first, which leaves one long loop.
  template <typename Epilogue>
  static TREADLE_DEVICE unsigned StepsBefore(unsigned chore, unsigned steps) {
    constexpr unsigned kGaps = Epilogue::kChores + 1;
    return Epilogue::kIsHeavy ? (steps * (chore + 1) + kGaps - 1) / kGaps
                              : min(steps, chore + 1);
  }

  TREADLE_DEVICE void Step(bool adds) {
    const auto& stage = m_.stages[m_.ring.Stage(use_)];
    const auto left = stage.left.Operand(warp_ / kGroupWarps);
    const auto right = stage.right.Operand();
    m_.ring.WaitUntilFull(use_);
    if constexpr (Memory::kIsGathered) FenceSharedStores();
    // An instruction starts only as the one before ends, so waiting after all
    // four would hold the last stage for most of another step.
    StartProduct<kDtype, kInnerStep>(sums_, left, right, adds);
    WaitForProducts<1>();
    if (adds) ReleaseLastStage();
    StartProduct<kDtype, kStepDepth - kInnerStep>(sums_, left.From(kInnerStep),
                                                  right.From(kInnerStep), true);
    ++use_;
  }

  Memory& m_;
  const int warp_;  // Among those that compute.
  uint32_t use_ = 0;
  Sums<kTileColumns> sums_;
};

// A computing warpgroup's walk over its items.
template <DataType kDtype, typename Memory, typename Epilogue>
class ProductGroup {
 public:
  TREADLE_DEVICE ProductGroup(
      const ProductParams<typename Epilogue::Results>& p, Memory& m, int warp)
      : plan_(p.plan),
        warp_(warp),
        epilogue_(p.results, m.inputs[warp]),
        tile_(m, warp) {}

  TREADLE_DEVICE void Run() {
    int index = blockIdx.x;
    for (ProductItem item(plan_, index);; index += gridDim.x) {
      epilogue_.Begin(plan_, item, warp_);
      const unsigned steps = item.steps();
      tile_.Multiply(steps, epilogue_,
                     [&] { item = ProductItem(plan_, index + gridDim.x); });
      if (steps == 0) return;
      tile_.ReleaseLastStage();
      if (Epilogue::kIsLinear && index >= plan_.whole_tiles) {
        tile_.sums().StoreTo(
            PartOf(plan_, index - plan_.whole_tiles, blockIdx.y, warp_));
      }
      epilogue_.Hold(tile_.sums());
    }
  }

 private:
  const ProductPlan& plan_;
  const int warp_;  // Among those that compute.
  Epilogue epilogue_;
  TileSums<kDtype, Memory> tile_;
};

template <DataType kDtype, typename Memory, typename Epilogue>
__global__ void __launch_bounds__((kProductGroups + 1) * kGroupThreads, 1)
    ProductKernel(
        const __grid_constant__ ProductParams<typename Epilogue::Results> p,
        Overlap overlap) {
  auto& m = BlockMemory<Memory>();
  if (threadIdx.x == 0) {
    m.ring.Init(1, kPairBlocks * kProductWarps);
    PrefetchMap(p.terms[0].left);
    PrefetchMap(p.terms[0].right);
  }
  SyncCluster();
  WaitAndLaunchNext(overlap);
  const int warp = WarpOfBlock();
  if (warp < kGroupWarps) {
    Registers<kProductGroups, 24>::GiveUp();
    if (threadIdx.x == 0) LoadFactors<Epilogue>(p, m);
  } else {
    Registers<kProductGroups, 24>::Take();
    ProductGroup<kDtype, Memory, Epilogue>(p, m, warp - kGroupWarps).Run();
  }
  // The other block's last arrivals need this one's barriers.
  SyncCluster();
}

inline Grid ResidentPairs(const ProductPlan& plan, size_t shared_bytes) {
  return {std::min(plan.pairs, plan.items()),
          (kProductGroups + 1) * kGroupThreads, shared_bytes, kPairBlocks};
}

template <DataType kDtype, DenseAxes kAxes, typename Epilogue>
treadle_status LaunchProduct(const Context& context, const Product& product,
                             const typename Epilogue::Results& results) {
  using Memory = ProductMemory<kAxes>;
  return Launch(ProductKernel<kDtype, Memory, Epilogue>,
                ResidentPairs(product.plan, sizeof(Memory)), context,
                product.device,
                ProductParams<typename Epilogue::Results>{product, results});
}

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_CUH_
