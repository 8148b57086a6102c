// Products of at most eight rows, which stream their weights once.
#include <algorithm>
#include <utility>

#include "backends/cuda/native/product_few_rows.cuh"

namespace treadle::cuda {
namespace few_rows {
namespace {

// The most warps in a block that the registers allow.
constexpr int MostWarps(int tiles, Kind kind) {
  return kind != Kind::kPlain ? 20 : tiles == 2 ? 24 : 32;
}

struct StreamedParams : Params {
  int columns_of_turn;
  // Whether a block prefetches its first weights before its wait.
  bool prefetches;
};

// A lane's packs of one weight row in each tile.
template <int kTiles, Kind kKind>
class WeightPacks {
 public:
  TREADLE_DEVICE WeightPacks(const StreamedParams& p, int own_k)
      : p_(p), own_k_(own_k) {}

  // Past the last column, nothing more is loaded.
  TREADLE_DEVICE void MoveTo(int first_column) {
    const int index = threadIdx.x % kWarp / 4;
    TREADLE_UNROLLED (tile, kTiles) {
      const int column = (kKind == Kind::kGated ? 0 : tile * kRows) + index;
      const bool exists =
          first_column < p_.columns && column < p_.columns_of_turn;
      first_[tile] = WeightRow<kKind>(p_, first_column, tile, index) + own_k_;
      left_[tile] = exists ? p_.depth - own_k_ : 0;
    }
  }

  TREADLE_DEVICE const uint16_t* address(int tile) const {
    return first_[tile];
  }

  // What Load(0) will read. Each lane of a row takes another cache line.
  TREADLE_DEVICE void Prefetch() const {
    const int k = threadIdx.x % 2 * kWarpDepth / 2;
    const bool is_second = threadIdx.x % 4 >= 2;
    PrefetchToL2If(p_.prefetches && (kTiles == 2 || !is_second) &&
                       k < (is_second ? left_[kTiles - 1] : left_[0]),
                   (is_second ? first_[kTiles - 1] : first_[0]) + k);
  }

  TREADLE_DEVICE void Load(int k) {
    TREADLE_UNROLLED (tile, kTiles) {
      TREADLE_UNROLLED (i, kLoads) {
        packs_[i][tile] = LoadOnceIf(i * kWarpSlice < left_[tile] - k,
                                     first_[tile] + k + i * kWarpSlice);
      }
    }
  }

  TREADLE_DEVICE const uint4* operator[](int i) const { return packs_[i]; }

 private:
  const StreamedParams& p_;
  const int own_k_;
  const uint16_t* first_[kTiles];
  int left_[kTiles];
  uint4 packs_[kLoads][2] = {};
};

template <DataType kDtype, int kTiles, Kind kKind>
__global__ void __launch_bounds__(MostWarps(kTiles, kKind) * kWarp)
    FewRowsKernel(const __grid_constant__ StreamedParams p, Overlap overlap) {
  constexpr int kColumns = ColumnsOf(kTiles, kKind);
  __shared__ float2 of_warp[2][MostWarps(kTiles, kKind)][kTiles][kWarp];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int own_k = warp * kWarpDepth + lane % 4 * kPack;
  const int step = blockDim.x / kWarp * kWarpDepth;
  const int column = threadIdx.x % kColumns;
  const int row = column < p.columns_of_turn ? threadIdx.x / kColumns : kRows;
  InputPacks<kDtype, kKind != Kind::kPlain> x(p, lane / 4, own_k);
  WeightPacks<kTiles, kKind> w(p, own_k);
  int first_column = blockIdx.x * p.columns_of_turn;
  w.MoveTo(first_column);
  w.Prefetch();
  x.PrefetchNormWeight();
  WaitAndLaunchNext(overlap, x.address(), w.address(0), w.address(kTiles - 1));

  x.Load(0);
  w.Load(0);
  x.FindRstd(step);
#pragma unroll 1
  for (int turn = 0; first_column < p.columns; turn ^= 1) {
    const Result<kKind> result(p, row, first_column, column);
    float sums[4] = {};
    int k = 0;
    // The loads come last in the loop, or the compiler would put some of them
    // after the first product. The next turn's are in flight while this one's
    // sums are added up.
#pragma unroll 1
    do {
      x.Normalize();
      TREADLE_UNROLLED (i, kLoads)
        MultiplyAdd32<kDtype>(w[i][0], w[i][1], x[i], sums);
      k += step;
      if (k >= p.depth) {
        k = 0;
        first_column += gridDim.x * p.columns_of_turn;
        w.MoveTo(first_column);
      }
      w.Load(k);
      if (step < p.depth && first_column < p.columns) x.Load(k);
    } while (k > 0);

    TREADLE_UNROLLED (tile, kTiles)
      of_warp[turn][warp][tile][lane] = {sums[2 * tile], sums[2 * tile + 1]};
    __syncthreads();
    // A warp's sums lie as [column][row].
    result.Store([&](int offset) {
      return SumOverWarps([&](int other) {
        return reinterpret_cast<const float*>(
            of_warp[turn][other])[(column + offset) * kRows + row];
      });
    });
  }
}

// Resident blocks share out the columns evenly. A block takes its own in turns,
// and the inner axis of a turn in steps.
struct Plan {
  // Each step waits once for its loads, so the fewest steps are the fastest.
  std::pair<int64_t, int64_t> Cost() const {
    return {turns * steps, blocks_of_sm};
  }

  int64_t warps, blocks_of_sm, turns, steps;
};

Plan PlanFor(int64_t full_turns_of_sm, int64_t depth, int64_t most_warps) {
  const int64_t slices = CeilDiv(depth, kWarpDepth);
  const auto with = [&](int64_t warps) {
    // More than four blocks would each take too few columns.
    const int64_t room = std::min<int64_t>(most_warps / warps, 4);
    // Unless there is very little work, the blocks fill a multiprocessor. In a
    // gap, those of the next call would land unevenly.
    const int64_t blocks =
        full_turns_of_sm > 2 ? room : std::min(full_turns_of_sm, room);
    return Plan{warps, blocks, CeilDiv(full_turns_of_sm, blocks),
                CeilDiv(slices, warps)};
  };
  // With one step, the input stays in registers.
  if (slices <= most_warps) return with(RoundUp(slices, 4));
  Plan best = with(8);
  for (int64_t warps = 12; warps <= most_warps; warps += 4) {
    if (const Plan plan = with(warps); plan.Cost() < best.Cost()) best = plan;
  }
  return best;
}

template <int kTiles, Kind kKind>
treadle_status LaunchStreamed(const Context& context,
                              std::span<const GemmProblem> products,
                              const FewRowsFusion& fusion) {
  constexpr int64_t kColumns = ColumnsOf(kTiles, kKind);
  const GemmProblem& first = products[0];
  const int64_t sm_count = InfoOf(first.device.index).sm_count;
  const int64_t columns = ColumnCount(products, kKind);
  const int64_t full_turns_of_sm = CeilDiv(columns, kColumns * sm_count);
  const Plan plan =
      PlanFor(full_turns_of_sm, first.k, MostWarps(kTiles, kKind));
  const int64_t blocks = sm_count * plan.blocks_of_sm;
  // Each further weight of a list may leave a turn part empty.
  const int64_t all_turns = std::max<int64_t>(
      blocks * plan.turns -
          (kKind == Kind::kList ? std::ssize(products) - 1 : 0),
      1);
  // A single turn is bound by latency, and more blocks would only add to it.
  const int64_t least_columns = full_turns_of_sm == 1 ? kRows : 1;
  const int64_t columns_of_turn =
      std::clamp(CeilDiv(columns, all_turns), least_columns, kColumns);
  // On the smallest weights prefetching loses, above all with more rows.
  const bool prefetches =
      full_turns_of_sm > (plan.steps == 1 && first.m > 4 ? 2 : 1);
  const StreamedParams p{ParamsOf(products, fusion, columns_of_turn),
                         static_cast<int>(columns_of_turn), prefetches};
  return Launch(
      first.a.dtype == kBF16 ? FewRowsKernel<kBF16, kTiles, kKind>
                             : FewRowsKernel<kF16, kTiles, kKind>,
      {std::min(blocks, p.columns / columns_of_turn), dim3(plan.warps * kWarp)},
      context, first.device, p);
}

// One tile leaves registers for more warps, which then span a longer inner axis
// in one step. Two load the input half as often, and need half the turns,
// which pays on a weight as long as a vocabulary.
bool TakesOneTile(std::span<const GemmProblem> products, Kind kind) {
  constexpr int64_t kSmallestVocabulary = 1 << 15;
  const int64_t columns = ColumnCount(products, kind);
  return columns <= kRows * InfoOf(products[0].device.index).sm_count ||
         (kind == Kind::kPlain && columns < kSmallestVocabulary &&
          products[0].k <= MostWarps(1, kind) * kWarpDepth);
}

template <Kind kKind>
treadle_status LaunchKind(const Context& context,
                          std::span<const GemmProblem> products,
                          const FewRowsFusion& fusion) {
  if (context.weights_are_constant != 0 &&
      HasHopperKernels(products[0].device.index)) {
    if (const auto status = LaunchIfStaged<kKind>(context, products, fusion))
      return *status;
  }
  if constexpr (kKind != Kind::kGated) {
    if (TakesOneTile(products, kKind))
      return LaunchStreamed<1, kKind>(context, products, fusion);
  }
  return LaunchStreamed<2, kKind>(context, products, fusion);
}

Results ResultsOf(const Matrices& x) { return {x, x.row_stride}; }

}  // namespace

Params ParamsOf(std::span<const GemmProblem> products,
                const FewRowsFusion& fusion, int64_t columns_of_turn) {
  const GemmProblem& first = products[0];
  Params p{.input = static_cast<const uint16_t*>(first.a.data),
           .input_stride = first.a.row_stride,
           .rows = static_cast<int>(first.m),
           .depth = static_cast<int>(first.k),
           .addend = ResultsOf(first.c),
           .hidden = ResultsOf(fusion.hidden),
           .alpha = first.alpha,
           .beta = first.beta,
           .norm_weight = static_cast<const uint16_t*>(fusion.norm_weight.data),
           .norm_eps = fusion.norm_eps,
           .inverse_depth = InverseWidth(first.k),
           .activation = fusion.activation};
  for (size_t i = 0; i < products.size(); ++i) {
    const GemmProblem& own = products[i];
    if (fusion.hidden) p.columns = 0;  // The up has the gate's columns.
    p.weights[i] = {static_cast<const uint16_t*>(own.b.data),
                    own.b.step,
                    p.columns,
                    static_cast<int>(own.n),
                    own.bias,
                    ResultsOf(own.out)};
    p.columns += static_cast<int>(RoundUp(own.n, columns_of_turn));
  }
  return p;
}

}  // namespace few_rows

bool SuitsFewRows(std::span<const GemmProblem> products,
                  const FewRowsFusion& fusion) {
  const Vector& norm_weight = fusion.norm_weight;
  return !products.empty() &&
         std::ranges::all_of(products, [&](const GemmProblem& p) {
           return p.batch.count == 1 && p.m <= kFewRows &&
                  p.m * p.n * p.k > 0 && p.n < (1 << 28) &&
                  HasPackedFactors(p) &&
                  (!norm_weight || (norm_weight.dtype == p.a.dtype &&
                                    Profile(p.k).Add(norm_weight).packed()));
         });
}

treadle_status RunFewRows(const Context& context,
                          std::span<const GemmProblem> products,
                          const FewRowsFusion& fusion) {
  using few_rows::Kind, few_rows::LaunchKind;
  if (fusion.hidden) return LaunchKind<Kind::kGated>(context, products, fusion);
  return products.size() > 1 || fusion.norm_weight
             ? LaunchKind<Kind::kList>(context, products, fusion)
             : LaunchKind<Kind::kPlain>(context, products, fusion);
}

}  // namespace treadle::cuda
