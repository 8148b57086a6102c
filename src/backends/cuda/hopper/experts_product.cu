// The slots' rows times their experts' weights. An item is a tile of slots and
// 256 outputs; in a gated product half of those are gate and half are up.
#include "backends/cuda/hopper/gathered_product.cuh"
#include "backends/cuda/native/experts.cuh"

namespace treadle::cuda::hopper {
namespace {

constexpr int kHalfColumns = kTileColumns / 2;

struct GroupedItem {
  int expert = 0, first = 0;
  int rows = 0;  // There are none after the last item.
  int output = 0;
};

struct GroupedParams : StepParams<GroupedProduct> {
  TREADLE_DEVICE GroupedItem ItemAt(unsigned index, int tile_count) const {
    const TilePlace place = PlaceInBands(index, tile_count, across);
    if (place.row >= tile_count) return {};
    const SlotTile tile = sorted.tiles[place.row];
    return {tile.expert, tile.first, tile.rows, place.column * item_outputs};
  }

  CUtensorMap map;
  unsigned across, steps;
  // From one item to the next, and from an item's first half to its second.
  int item_outputs, half_outputs;
};

template <DataType kDtype, bool kIsGated>
class GroupedEpilogue : HeldTile<kDtype> {
 public:
  static constexpr bool kIsHeavy = true;
  static constexpr int kChores = kTileUnits / 2;

  TREADLE_DEVICE GroupedEpilogue(const GroupedParams& p, int warp)
      : p_(p),
        row_(warp * kWarpRows + FirstRowOfLane()),
        tile_count_(*p.sorted.tile_count),
        coming_(p.ItemAt(blockIdx.x, tile_count_)) {}

  TREADLE_DEVICE unsigned Begin(int index) {
    const GroupedItem tile = coming_;
    coming_ = p_.ItemAt(index + gridDim.x, tile_count_);
    TREADLE_UNROLLED (i, 2) {
      const int row = row_ + 8 * i;
      next_.rows[i] = row < tile.rows ? p_.sorted.slots[tile.first + row] : -1;
    }
    next_.column = tile.output + Lane() % 4 * kUnitElements;
    next_.expert = tile.expert;
    return Uniform(tile.rows) > 0 ? p_.steps : 0;
  }

  TREADLE_DEVICE void DoChore(int chore) {
    if constexpr (kIsGated) {
      Activate(chore);
    } else {
      StoreTwoUnits(p_.out, static_cast<int>(p_.weight.outputs), held_, chore,
                    [&](int unit) { return this->Unit(unit); });
    }
  }

  TREADLE_DEVICE void Hold(Sums<kTileColumns>& sums) {
    if (p_.bias) AddBias(sums);
    HeldTile<kDtype>::Hold(sums);
    held_ = next_;
  }

 private:
  TREADLE_DEVICE void AddBias(Sums<kTileColumns>& sums) const {
    const char* const bias = RowUnits(p_.bias, 0)[next_.expert];
    const int first =
        next_.column - Lane() % 4 * kUnitElements + FirstColumnOfLane();
    const int last = static_cast<int>(p_.weight.outputs) - 2;
    TREADLE_UNROLLED (block, kTileColumns / 8) {
      const int column = first + block % 16 * 8 + block / 16 * p_.half_outputs;
      const uint32_t pair =
          *reinterpret_cast<const uint32_t*>(bias + 2 * min(column, last));
      TREADLE_UNROLLED (i, 4)
        sums[4 * block + i] += WidenHalf(pair, i % 2 == 1, kDtype);
    }
  }

  // For a unit of each half of the tile.
  TREADLE_DEVICE void Activate(int unit) {
    const uint4 low = this->Unit(unit), high = this->Unit(kChores + unit);
    const bool alternates = p_.gate.is_interleaved;
    const int row = held_.RowOf(unit);
    const int column = held_.column + UnitColumn(unit);
    const bool has_high = row >= 0 && column + p_.half_outputs <
                                          static_cast<int>(p_.weight.outputs);
    const bool has_low =
        alternates ? row >= 0 && column < static_cast<int>(p_.weight.outputs)
                   : has_high;
    if (p_.out) {
      char* const first = RowUnits(p_.out, column)[row];
      if (has_low) *reinterpret_cast<uint4*>(first) = low;
      if (has_high)
        *reinterpret_cast<uint4*>(first + 2 * p_.half_outputs) = high;
    }
    const Floats gate =
        WidenUnit<kDtype>(alternates ? EveryOther(low, high, 0x5410) : low);
    const Floats up =
        WidenUnit<kDtype>(alternates ? EveryOther(low, high, 0x7632) : high);
    const uint4 hidden = NarrowUnit<kDtype>([&](int i) {
      const GatedValue x = SigmoidGated<true>(p_.gate, gate[i], up[i]);
      return x.active * x.factor;
    });
    char* const to = RowUnits(p_.hidden, alternates ? column / 2 : column)[row];
    if (!alternates) {
      if (has_low) *reinterpret_cast<uint4*>(to) = hidden;
      return;
    }
    if (has_low) *reinterpret_cast<uint2*>(to) = {hidden.x, hidden.y};
    if (has_high)
      *reinterpret_cast<uint2*>(to + kHalfColumns) = {hidden.z, hidden.w};
  }

  // `bytes` picks the even or the odd values of two words.
  static TREADLE_DEVICE uint4 EveryOther(uint4 low, uint4 high, int bytes) {
    return {__byte_perm(low.x, low.y, bytes), __byte_perm(low.z, low.w, bytes),
            __byte_perm(high.x, high.y, bytes),
            __byte_perm(high.z, high.w, bytes)};
  }

  const GroupedParams& p_;
  const int row_, tile_count_;
  GroupedItem coming_;
  GatheredPlaces held_, next_;
};

template <DataType kDtype, DenseAxes kAxes, bool kIsGated>
struct GroupedWork {
  using Params = GroupedParams;
  using Memory = GatheredMemory<kAxes>;
  using Epilogue = GroupedEpilogue<kDtype, kIsGated>;
  // Each thread's for its rows, and one for the weight.
  static constexpr int kArrivals = kGroupThreads + 1;

  // A warp gathers 32 rows, four at a time, and each lane knows one's number.
  // Tiles and numbers are read an item before they are needed.
  static TREADLE_DEVICE void Load(const Params& p, Memory& m, int warp) {
    const int tile_count = *p.sorted.tile_count;
    const auto number_in = [&](const GroupedItem& tile) {
      const int row = static_cast<int>(threadIdx.x);
      return row < tile.rows ? p.in.RowNumbers(p.sorted)[tile.first + row] : -1;
    };
    GroupedItem tile = p.ItemAt(blockIdx.x, tile_count);
    int number = number_in(tile), expert = tile.rows > 0 ? tile.expert : -1;
    int output = tile.output;
    tile = p.ItemAt(blockIdx.x + gridDim.x, tile_count);
    uint32_t use = 0;
    for (int index = blockIdx.x; expert >= 0; index += gridDim.x) {
      const int next_number = number_in(tile);
      const int next_expert = tile.rows > 0 ? tile.expert : -1;
      const int next_output = tile.output;
      tile = p.ItemAt(index + 2 * gridDim.x, tile_count);
#pragma unroll 1
      for (int inner = 0; inner < static_cast<int>(p.weight.inputs);
           inner += kStepDepth, ++use) {
        auto& stage = m.stages[m.ring.Stage(use)];
        Barrier& full = m.ring.Full(use);
        m.ring.WaitUntilEmpty(use);
        if (threadIdx.x == 0) LoadWeight(p, stage, expert, output, inner, full);
        const int column = inner + Lane() % 8 * kUnitElements;
        const RowUnits units(p.in, column);
        const bool has_column = column < static_cast<int>(p.weight.inputs);
        TREADLE_UNROLLED (i, kWarp / 4) {
          const int own = 4 * i + Lane() / 8;
          const int row = __shfl_sync(kAllLanes, number, own);
          StartCopy<kUnitBytes>(stage.left.Address(warp * kWarp + i / 2 * 8) +
                                    SwizzledOffset(own % 8, Lane()),
                                units[row], has_column && row >= 0);
        }
        full.ArriveAfterCopies();
      }
      number = next_number;
      expert = next_expert;
      output = next_output;
    }
  }

  static TREADLE_DEVICE void LoadWeight(const Params& p,
                                        ProductStage<kAxes>& stage, int expert,
                                        int output, int inner, Barrier& full) {
    constexpr bool kIsInnerDense = kAxes == DenseAxes::kInnerInner;
    full.ArriveExpecting(sizeof(stage.right));
    TREADLE_UNROLLED (box, kTileColumns / kPanelColumns) {
      const int own =
          output + box % 2 * kPanelColumns + box / 2 * p.half_outputs;
      StartBoxLoad(stage.right.Address() + box * stage.right.kBoxBytes, p.map,
                   kIsInnerDense ? inner : own, kIsInnerDense ? own : inner,
                   expert, full);
    }
  }
};

template <DataType kDtype, bool kIsGated>
auto LauncherFor(bool is_inner_dense) {
  using enum DenseAxes;
  return is_inner_dense
             ? LaunchGathered<kDtype,
                              GroupedWork<kDtype, kInnerInner, kIsGated>>
             : LaunchGathered<kDtype,
                              GroupedWork<kDtype, kInnerOuter, kIsGated>>;
}

template <DataType kDtype>
auto LauncherFor(const GroupedProduct& p) {
  return p.is_gated ? LauncherFor<kDtype, true>(p.weight.step == 1)
                    : LauncherFor<kDtype, false>(p.weight.step == 1);
}

}  // namespace

treadle_status ExpertSteps::Run(const GroupedProduct& p) const {
  const bool has_halves = p.is_gated && !p.gate.is_interleaved;
  GroupedParams params{
      {p, sorted_},
      {},
      static_cast<unsigned>(CeilDiv(p.weight.outputs, kTileColumns)),
      static_cast<unsigned>(CeilDiv(p.weight.inputs, kStepDepth)),
      has_halves ? kHalfColumns : kTileColumns,
      has_halves ? static_cast<int>(p.gate.inner) : kHalfColumns};
  TREADLE_RETURN_IF_ERROR(MapWeight(p.weight, &params.map));
  const auto launch =
      dtype_ == kBF16 ? LauncherFor<kBF16>(p) : LauncherFor<kF16>(p);
  return launch(context_, device_, int64_t{sorted_.most_tiles} * params.across,
                params);
}

}  // namespace treadle::cuda::hopper
