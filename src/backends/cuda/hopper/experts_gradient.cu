// The gradients of the experts' weights. An item is 128 by 256 of one expert's,
// and its inner axis is that expert's slots. Both factors are gathered, and
// rows of zeros fill the last step. Blocks take the items in turn, and get
// about as many steps each since the experts come in order of size.
#include "backends/cuda/hopper/gathered_product.cuh"

namespace treadle::cuda::hopper {
namespace {

struct GradientParams : StepParams<GroupedGradient> {
  TREADLE_DEVICE bool Has(unsigned index) const {
    return index < sorted.choices.experts * down * across;
  }
  // Of the item's first element.
  TREADLE_DEVICE TilePlace PlaceOf(unsigned index) const {
    const TilePlace tile =
        PlaceInBands(index % (down * across), static_cast<int>(down), across);
    return {tile.row * kBlockRows, tile.column * kTileColumns};
  }
  TREADLE_DEVICE ExpertSlots SlotsOf(unsigned index) const {
    if (!Has(index)) return {};
    return sorted.by_size[index / (down * across)];
  }

  unsigned down, across;
};

template <DataType kDtype>
class GradientEpilogue : HeldTile<kDtype> {
 public:
  static constexpr bool kIsHeavy = true;
  static constexpr int kChores = kTileUnits / 2;

  TREADLE_DEVICE GradientEpilogue(const GradientParams& p, int warp)
      : p_(p),
        row_(warp * kWarpRows + FirstRowOfLane()),
        coming_(p.SlotsOf(blockIdx.x)) {}

  TREADLE_DEVICE unsigned Begin(int index) {
    const unsigned slots = Uniform(coming_.end - coming_.first);
    expert_ = coming_.expert;
    coming_ = p_.SlotsOf(index + gridDim.x);
    index_ = index;
    // An expert with no slots takes one step of zeros.
    return p_.Has(index) ? max((slots + kStepDepth - 1) / kStepDepth, 1U) : 0;
  }

  TREADLE_DEVICE void DoChore(int chore) {
    StridedRows out = p_.out;
    out.data =
        static_cast<uint16_t*>(out.data) + held_.expert * p_.out.expert_stride;
    StoreTwoUnits(out, static_cast<int>(p_.out.inputs), held_, chore,
                  [&](int unit) { return this->Unit(unit); });
  }

  TREADLE_DEVICE void Hold(Sums<kTileColumns>& sums) {
    HeldTile<kDtype>::Hold(sums);
    const TilePlace place = p_.PlaceOf(index_);
    TREADLE_UNROLLED (i, 2) {
      const int row = place.row + row_ + 8 * i;
      held_.rows[i] = row < static_cast<int>(p_.out.outputs) ? row : -1;
    }
    held_.column = place.column + Lane() % 4 * kUnitElements;
    held_.expert = expert_;
  }

 private:
  const GradientParams& p_;
  const int row_;
  int index_ = 0, expert_ = 0;
  ExpertSlots coming_;
  GatheredPlaces held_;
};

template <DataType kDtype>
struct GradientWork {
  using Params = GradientParams;
  using Memory = GatheredMemory<DenseAxes::kOuterOuter>;
  using Epilogue = GradientEpilogue<kDtype>;
  static constexpr int kArrivals = kGroupThreads;
  static constexpr int kOwnSlots = kStepDepth / kGroupWarps;  // Of a warp.

  // A lane's row of each factor, in one of the two steps from `first`.
  static TREADLE_DEVICE int2 NumbersAt(const Params& p, int first, int end,
                                       int warp) {
    const int at = first + Lane() / kOwnSlots * kStepDepth + warp * kOwnSlots +
                   Lane() % kOwnSlots;
    if (at >= end) return {-1, -1};
    return {p.left.RowNumbers(p.sorted)[at], p.right.RowNumbers(p.sorted)[at]};
  }

  // Starts a warp's rows of one step. Their numbers are in the first lanes.
  template <typename Tile>
  static TREADLE_DEVICE void Gather(Tile& tile, const StridedRows& x,
                                    int column, int columns, int number,
                                    int warp) {
    constexpr int kUnits = Tile::kColumns / kUnitElements;  // Of a row.
    constexpr int kAtOnce = kWarp / kUnits;
    const int unit = Lane() % kUnits;
    column += unit * kUnitElements;
    const RowUnits units(x, column);
    const uint32_t panel =
        tile.Address(warp * kOwnSlots) + unit / 8 * Tile::kPanelBytes;
    // Within eight rows, a unit's place differs only in these bits.
    uint32_t first = panel + SwizzledOffset(Lane() / kUnits, unit);
    // Or the compiler would keep every address, and run out of registers.
    asm volatile("" : "+r"(first));
    TREADLE_UNROLLED (i, kOwnSlots / kAtOnce) {
      const int own = i * kAtOnce;
      const int row = __shfl_sync(kAllLanes, number,
                                  own + (kAtOnce > 1 ? Lane() / kUnits : 0));
      StartCopy<kUnitBytes>((first ^ own % 8 * kUnitBytes) + own * kRowBytes,
                            units[row], column < columns && row >= 0);
    }
  }

  // The rows' numbers are read two steps before they are needed.
  static TREADLE_DEVICE void Load(const Params& p, Memory& m, int warp) {
    ExpertSlots slots = p.SlotsOf(blockIdx.x);
    ExpertSlots next_slots = p.SlotsOf(blockIdx.x + gridDim.x);
    int2 numbers = NumbersAt(p, slots.first, slots.end, warp);
    uint32_t use = 0;
    for (int index = blockIdx.x; p.Has(index); index += gridDim.x) {
      const ExpertSlots later_slots = p.SlotsOf(index + 2 * gridDim.x);
      const auto [row, column] = p.PlaceOf(index);
      do {
        const int later = slots.first + 2 * kStepDepth;
        const ExpertSlots coming =
            later < slots.end ? ExpertSlots{later, slots.end} : next_slots;
        const int2 next_numbers = NumbersAt(p, coming.first, coming.end, warp);
        int steps = 2;
#pragma unroll 1
        do {
          auto& stage = m.stages[m.ring.Stage(use)];
          m.ring.WaitUntilEmpty(use);
          Gather(stage.left, p.left, row, static_cast<int>(p.out.outputs),
                 numbers.x, warp);
          Gather(stage.right, p.right, column, static_cast<int>(p.out.inputs),
                 numbers.y, warp);
          m.ring.Full(use++).ArriveAfterCopies();
          slots.first += kStepDepth;
          numbers = {__shfl_down_sync(kAllLanes, numbers.x, kOwnSlots),
                     __shfl_down_sync(kAllLanes, numbers.y, kOwnSlots)};
        } while (--steps > 0 && slots.first < slots.end);
        numbers = next_numbers;
      } while (slots.first < slots.end);
      slots = next_slots;
      next_slots = later_slots;
    }
  }
};

}  // namespace

treadle_status ExpertSteps::Run(const GroupedGradient& given) const {
  const GroupedGradient p = given.out.step == 1 ? given : given.Transposed();
  const GradientParams params{
      {p, sorted_},
      static_cast<unsigned>(CeilDiv(p.out.outputs, kBlockRows)),
      static_cast<unsigned>(CeilDiv(p.out.inputs, kTileColumns))};
  const auto launch = dtype_ == kBF16
                          ? LaunchGathered<kBF16, GradientWork<kBF16>>
                          : LaunchGathered<kF16, GradientWork<kF16>>;
  return launch(context_, device_,
                int64_t{sorted_.choices.experts} * params.down * params.across,
                params);
}

}  // namespace treadle::cuda::hopper
