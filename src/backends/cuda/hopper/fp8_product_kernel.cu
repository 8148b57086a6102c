// The tensor cores keep too few bits for a long sum of FP8 products, and each
// step has its own scales. So a warpgroup multiplies half a tile by itself, and
// then adds that to its sums while the tensor cores serve the other group.
#include "backends/cuda/hopper/fp8_product.h"
#include "backends/cuda/hopper/product.cuh"
#include "backends/cuda/native/shared_tile.cuh"

namespace treadle::cuda::hopper {
namespace {

constexpr int kHalves = 2, kHalfColumns = kTileColumns / kHalves;
static_assert(kHalfColumns == kScaleBlock);

// A step has 64 pairs of scales for x, each for rows r and r + 8, and then one
// pair for the weight's two halves.
constexpr int kRowPairs = kBlockRows / 2, kScalePairs = kRowPairs + 1;

// A tile's place. It comes with the scales, since computing it takes about half
// a step.
struct alignas(16) Item {
  int index, first_row, first_column, steps;
};

using Params = ProductParams<ScaledResults>;

struct PlainFactors {
  static constexpr bool kHasTwoWeights = false, kIsLinear = false;
};

struct Memory {
  static constexpr int kStages = 4, kScaleStages = 5;

  ProductStage<DenseAxes::kInnerInner> stages[kStages];
  SharedTile<kWarpRows, kHalfColumns> staging[kProductWarps];
  float2 scales[kScaleStages][kScalePairs];
  Item items[kScaleStages];
  Ring<kStages> ring;
  Ring<kScaleStages> scale_ring;
};

// A thread for each pair.
TREADLE_DEVICE void LoadScales(const Params& p, Memory& m, int pair) {
  const bool is_of_rows = pair < kRowPairs;
  const Operand& scales =
      is_of_rows ? p.results.x_scales : p.results.weight_scales;
  const int end = is_of_rows
                      ? p.plan.rows
                      : (p.plan.columns + kHalfColumns - 1) / kHalfColumns;
  uint32_t use = 0;
  for (int index = blockIdx.x; index < p.plan.items(); index += gridDim.x) {
    const ProductItem item(p.plan, index);
    const int first = is_of_rows
                          ? item.first_row + pair / 8 * kWarpRows + pair % 8
                          : item.column * kHalves;
    const auto at = [&](int row) {
      return static_cast<const float*>(scales.data) +
             OffsetAt(scales, min(row, end - 1), item.first_step);
    };
    const float *low = at(first), *high = at(first + (is_of_rows ? 8 : 1));
#pragma unroll 1
    for (int left = item.steps(); left > 0; --left, ++use) {
      const float2& to = m.scales[m.scale_ring.Stage(use)][pair];
      m.scale_ring.WaitUntilEmpty(use);
      StartCopy<sizeof(float)>(SharedAddress(&to.x), low, true);
      StartCopy<sizeof(float)>(SharedAddress(&to.y), high, true);
      m.scale_ring.Full(use).ArriveAfterCopies();
      if (!is_of_rows) {
        m.items[m.scale_ring.Stage(use)] = {index, item.first_row,
                                            item.column * kTileColumns, left};
        m.scale_ring.Full(use).Arrive();
      }
      low += scales.step;
      high += scales.step;
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A computing warpgroup, with 64 rows of each tile. It stores a tile during the
// first step of the next.
template <DataType kDtype>
class Fp8Group {
 public:
  TREADLE_DEVICE Fp8Group(const Params& p, Memory& m, int warp)
      : p_(p), m_(m), warp_(warp) {}

  TREADLE_DEVICE void Run() {
    AwaitStage();
    do {
      Multiply</*kBegins=*/true>();
#pragma unroll 1
      while (item_.steps > 0) Multiply</*kBegins=*/false>();
    } while (HasNextItem());
    TREADLE_UNROLLED (half, kHalves) Store(half);
    WaitUntilStoresHaveRead();
  }

 private:
  // A stage's rows of x, and then those of the weight.
  using Rows = SharedOperand<SharedTile<kBlockRows, kStepDepth>, false>;

  TREADLE_DEVICE bool HasNextItem() const {
    return item_.index + static_cast<int>(gridDim.x) < p_.plan.items();
  }

  TREADLE_DEVICE void AwaitStage() {
    const auto& stage = m_.stages[m_.ring.Stage(use_)];
    stage_ = {stage.left.Operand().start};
    m_.ring.WaitUntilFull(use_);
  }

  // One step. All but the additions happen while its own products run.
  template <bool kBegins>
  TREADLE_DEVICE void Multiply() {
    const int group = warp_ / kGroupWarps;
    const auto rows_from = [start = stage_.start](int row) {
      return Rows{start + row * kRowBytes / 16};
    };
    Barrier& empty = m_.ring.Empty(use_++);
    float2 of_rows, of_halves;
    [[maybe_unused]] Item next;
    TREADLE_UNROLLED (half, kHalves) {
      Sums<kHalfColumns> part;
      StartProduct<kFloat8, kStepDepth>(
          part, rows_from(group * kGroupRows),
          rows_from(kBlockRows + half * kHalfColumns));
      if (half == 0) {
        const auto& scales = m_.scales[scale_stage_];
        m_.scale_ring.Full(scale_stage_).Wait(scale_phase_);
        of_rows = scales[warp_ * 8 + FirstRowOfLane()];
        of_halves = scales[kRowPairs];
        if constexpr (kBegins) next = m_.items[scale_stage_];
        m_.scale_ring.Empty(scale_stage_).Arrive();
        if (++scale_stage_ == Memory::kScaleStages) {
          scale_stage_ = 0;
          ++scale_phase_;
        }
      }
      if constexpr (kBegins) Store(half);
      if (half == kHalves - 1) {
        if constexpr (kBegins) item_ = next;
        if (--item_.steps > 0 || HasNextItem()) AwaitStage();
      }
      const float of_half = half == 0 ? of_halves.x : of_halves.y;
      const float scales[] = {of_rows.x * of_half, of_rows.y * of_half};
      WaitForProducts<0>(part);
      if (half == kHalves - 1 && Lane() < kPairBlocks)
        empty.ArriveInBlock(Lane());
      Sums<kHalfColumns>& sums = sums_[half];
      TREADLE_UNROLLED (i, part.kCount) {
        const float scale = scales[part.RowOf(i)];
        sums[i] = kBegins ? part[i] * scale : fmaf(part[i], scale, sums[i]);
      }
      sums.Pin();
    }
  }

  // Of the last tile, if there is one.
  TREADLE_DEVICE void Store(int half) {
    if (item_.index < 0) return;
    const Sums<kHalfColumns>& sums = sums_[half];
    if (item_.index >= p_.plan.whole_tiles) {
      return sums.StoreTo(PartOf(p_.plan, item_.index - p_.plan.whole_tiles,
                                 blockIdx.y, warp_) +
                          half * sums.kCount / 4 * kWarp);
    }
    Fragments<kHalfColumns> narrow;
    narrow.template Narrow<kDtype>(sums);
    auto& staging = m_.staging[warp_];
    StoreThrough(narrow, staging, [&](int panel) {
      const int column = half * kHalfColumns + panel * kPanelColumns;
      StartBoxStore(staging.Address(0, panel * kPanelColumns), p_.results.out,
                    item_.first_column + column,
                    item_.first_row + warp_ * kWarpRows);
    });
  }

  const Params& p_;
  Memory& m_;
  const int warp_;  // Among those that compute.
  Rows stage_;
  uint32_t use_ = 0, scale_stage_ = 0, scale_phase_ = 0;
  Item item_ = {-1, 0, 0, 0};  // In the sums, with the steps that are left.
  Sums<kHalfColumns> sums_[kHalves] = {};
};

template <DataType kDtype>
__global__ void __launch_bounds__((kProductGroups + 1) * kGroupThreads, 1)
    Fp8Kernel(const __grid_constant__ Params p, Overlap overlap) {
  auto& m = BlockMemory<Memory>();
  if (threadIdx.x == 0) {
    m.ring.Init(1, kPairBlocks * kProductWarps);
    m.scale_ring.Init(kScalePairs + 1, kProductWarps * kWarp);
    PrefetchMap(p.terms[0].left);
    PrefetchMap(p.terms[0].right);
    PrefetchMap(p.results.out);
  }
  __syncthreads();
  SyncCluster();
  WaitAndLaunchNext(overlap);
  const int warp = WarpOfBlock();
  if (warp < kGroupWarps) {
    Registers<kProductGroups, 24>::GiveUp();
    if (threadIdx.x == 0) LoadFactors<PlainFactors>(p, m);
    if (warp > 0 && threadIdx.x < kWarp + kScalePairs)
      LoadScales(p, m, threadIdx.x - kWarp);
  } else {
    Registers<kProductGroups, 24>::Take();
    Fp8Group<kDtype>(p, m, warp - kGroupWarps).Run();
  }
  // The other block's last arrivals need this one's barriers.
  SyncCluster();
}

}  // namespace

treadle_status LaunchFp8(const Context& context, const Product& product,
                         const ScaledResults& results) {
  return Launch(product.dtype == kBF16 ? Fp8Kernel<kBF16> : Fp8Kernel<kF16>,
                ResidentPairs(product.plan, sizeof(Memory)), context,
                product.device, Params{product, results});
}

}  // namespace treadle::cuda::hopper
