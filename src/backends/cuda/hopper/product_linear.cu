// The epilogue that scales a product and adds to it.
#include "backends/cuda/hopper/held_tile.cuh"

namespace treadle::cuda::hopper {
namespace {

// A word of alpha * sums + beta * addends.
template <DataType kDtype>
TREADLE_DEVICE uint32_t Total(float low, float high, float alpha, float beta,
                              uint32_t addends) {
  return NarrowPair(fmaf(alpha, low, beta * WidenHalf(addends, false, kDtype)),
                    fmaf(alpha, high, beta * WidenHalf(addends, true, kDtype)),
                    kDtype);
}

// sums = alpha * sums + bias, for a thread's sums from its unit at `column`.
template <DataType kDtype, int kColumns>
TREADLE_DEVICE void AddBias(const LinearResults& p, int column, int columns,
                            Sums<kColumns>& sums) {
  column += FirstColumnOfLane() - Lane() % 4 * kUnitElements;
  TREADLE_UNROLLED (block, kColumns / 8) {
    const uint32_t pair = *reinterpret_cast<const uint32_t*>(
        p.bias.data + min(column + 8 * block, columns - 2));
    TREADLE_UNROLLED (i, 4) {
      float& sum = sums[4 * block + i];
      sum = fmaf(p.alpha, sum, WidenHalf(pair, i % 2 == 1, kDtype));
    }
  }
}

// The addend takes the registers that the last tile's stores have freed.
template <DataType kDtype>
class LinearEpilogue : HeldTile<kDtype> {
 public:
  using Results = ListResults;
  static constexpr bool kHasTwoWeights = false, kIsLinear = true,
                        kIsHeavy = false;
  static constexpr int kStores = kTileUnits / 2;
  static constexpr int kChores = kStores + InputQueue::kDepth;

  TREADLE_DEVICE LinearEpilogue(const Results& p, InputQueue& inputs)
      : p_(p), inputs_(inputs) {}

  TREADLE_DEVICE void Begin(const ProductPlan& plan, ProductItem item,
                            int warp) {
    held_member_ = member_;
    member_ = item.EnterMember(plan);
    this->next_ = UnitPlaces(plan.members[member_], item, warp);
    if (item.part >= 0) this->next_.has = 0;
    columns_ = plan.members[member_].columns;
    adds_ = item.steps() > 0 && p_.of[member_].addend.data != nullptr;
  }

  TREADLE_DEVICE void DoChore(int chore) {
    if (chore < kStores) {
      const uint4 units[] = {this->Unit(2 * chore), this->Unit(2 * chore + 1)};
      TREADLE_UNROLLED (i, 2)
        this->held_.Store(p_.of[held_member_].out, 2 * chore + i, units[i]);
    }
    if (!adds_) return;
    auto& slot = inputs_.units[chore % InputQueue::kDepth];
    if (chore >= InputQueue::kDepth) WaitForOldestInputs();
    TREADLE_UNROLLED (i, 2) {
      const int unit = 2 * chore + i, arrived = unit - 2 * InputQueue::kDepth;
      if (arrived >= 0) this->words_[arrived] = TradeUnits(slot[i][Lane()]);
      if (chore < kStores)
        this->next_.StartLoad(p_.of[member_].addend, unit, slot[i][Lane()]);
    }
    CommitInputs();
  }

  TREADLE_DEVICE void Hold(Sums<kTileColumns>& sums) {
    const LinearResults& p = p_.of[member_];
    if (!adds_ && p.alpha == 1) return HeldTile<kDtype>::Hold(sums);
    const bool has_bias = p.bias.data != nullptr;
    if (has_bias) AddBias<kDtype>(p, this->next_.column, columns_, sums);
    const float alpha = has_bias ? 1 : p.alpha;
    const uint32_t mask = adds_ ? ~0U : 0;
    this->HoldPairs([&](int i, uint32_t addends) {
      return Total<kDtype>(sums[i], sums[i + 1], alpha, p.beta, addends & mask);
    });
  }

 private:
  const Results& p_;
  InputQueue& inputs_;
  int member_ = 0, held_member_ = 0;
  int columns_ = 0;
  bool adds_ = false;
};

struct PartsParams {
  ProductPlan plan;
  ListResults results;
};

// Adds the parts of the split tiles in order, and finishes them. A block stands
// for a warp that computed, and each of its warps takes 32 columns.
template <DataType kDtype>
__global__ void __launch_bounds__(kTileColumns)
    FinishPartsKernel(const __grid_constant__ PartsParams p, Overlap overlap) {
  const int span = threadIdx.x / kWarp, warp = blockIdx.x % kProductWarps;
  const int rank = blockIdx.x / kProductWarps % kPairBlocks;
  const int split_tile = blockIdx.x / (kProductWarps * kPairBlocks);
  ProductItem item(p.plan, p.plan.whole_tiles + split_tile, rank);
  const int member = item.EnterMember(p.plan);
  const UnitPlaces places(p.plan.members[member], item, warp);
  const LinearResults& results = p.results.of[member];
  const int unit = span / 2 * 4 + span % 2;  // The other row's is 2 later.
  WaitAndLaunchNext(overlap);
  const uint4 addends[] = {places.Load(results.addend, unit),
                           places.Load(results.addend, unit + 2)};
  Sums<32> sums = {};
#pragma unroll 4
  for (int part = 0; part < p.plan.parts; ++part) {
    const float4* own =
        PartOf(p.plan, part * p.plan.split_tiles + split_tile, rank, warp);
    sums.AddFrom(own + 4 * span * kWarp);
  }
  const bool has_bias = results.bias.data != nullptr;
  if (has_bias) {
    AddBias<kDtype>(results, places.column + 32 * span,
                    p.plan.members[member].columns, sums);
  }
  TREADLE_UNROLLED (row, 2) {
    const uint4 addend = TradeUnits(addends[row]);
    const auto word = [&](int block, uint32_t pair) {
      const int i = 4 * block + 2 * row;
      return Total<kDtype>(sums[i], sums[i + 1], has_bias ? 1 : results.alpha,
                           results.beta, pair);
    };
    places.Store(results.out, unit + 2 * row,
                 TradeUnits({word(0, addend.x), word(1, addend.y),
                             word(2, addend.z), word(3, addend.w)}));
  }
}

template <DataType kDtype>
treadle_status LaunchOf(const Context& context, const Product& product,
                        const ListResults& results) {
  using enum DenseAxes;
  using Epilogue = LinearEpilogue<kDtype>;
  const auto launch = product.axes == kInnerInner
                          ? LaunchProduct<kDtype, kInnerInner, Epilogue>
                      : product.axes == kInnerOuter
                          ? LaunchProduct<kDtype, kInnerOuter, Epilogue>
                          : LaunchProduct<kDtype, kOuterOuter, Epilogue>;
  TREADLE_RETURN_IF_ERROR(launch(context, product, results));
  return FinishParts(context, product, results);
}

}  // namespace

treadle_status FinishParts(const Context& context, const Product& product,
                           const ListResults& results) {
  return Launch(
      product.dtype == kBF16 ? FinishPartsKernel<kBF16>
                             : FinishPartsKernel<kF16>,
      {product.plan.split_tiles * kPairBlocks * kProductWarps, kTileColumns},
      context, product.device, PartsParams{product.plan, results});
}

treadle_status LaunchLinear(const Context& context, const Product& product,
                            const ListResults& results) {
  return product.dtype == kBF16 ? LaunchOf<kBF16>(context, product, results)
                                : LaunchOf<kF16>(context, product, results);
}

}  // namespace treadle::cuda::hopper
