// What the two kernels of few rows share. A block takes up to 16 of a weight's
// rows in each turn, and its warps share the inner axis. Tensor cores do the
// arithmetic, so eight rows cost what one does.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_PRODUCT_FEW_ROWS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_PRODUCT_FEW_ROWS_CUH_

#include <climits>
#include <optional>
#include <span>

#include "backends/cuda/native/activation.cuh"
#include "backends/cuda/native/normalize.cuh"
#include "backends/cuda/native/product.cuh"
#include "backends/cuda/native/tensor_core.cuh"

namespace treadle::cuda::few_rows {

inline constexpr int kRows = kFewRows;
inline constexpr int kLoads = 4;
inline constexpr int kWarpDepth = kLoads * kWarpSlice;

// A list has its weights' columns one after the other. A gated block takes
// eight columns of the gate, and the same of the up.
enum class Kind { kPlain, kList, kGated };

// The most in a turn, with this many tiles of eight weight rows.
TREADLE_HOST_DEVICE constexpr int ColumnsOf(int tiles, Kind kind) {
  return kind == Kind::kGated ? kRows : tiles * kRows;
}

struct Results : Vector {
  int64_t row_stride = 0;
  TREADLE_DEVICE int64_t At(int row, int column) const {
    return row * row_stride + column * step;
  }
};

struct Weight {
  const uint16_t* data = nullptr;
  int64_t stride = 0;
  int first_column = INT_MAX, columns = 0;
  Vector bias;
  Results out;
};

struct Params {
  const uint16_t* input;
  int64_t input_stride;
  int rows, depth, columns;
  Weight weights[kMostFewRowsWeights];
  Results addend, hidden;
  float alpha, beta;
  const uint16_t* norm_weight;
  float norm_eps, inverse_depth;
  Activation activation;
};

TREADLE_DEVICE void LoadPacks(const uint16_t* from, int left,
                              uint4 (&packs)[kLoads]) {
  TREADLE_UNROLLED (i, kLoads) {
    packs[i] = {};
    if (i * kWarpSlice < left)
      packs[i] = *reinterpret_cast<const uint4*>(from + i * kWarpSlice);
  }
}

// A lane's packs of one row of the input, after any norm.
template <DataType kDtype, bool kMayNormalize>
class InputPacks {
 public:
  TREADLE_DEVICE InputPacks(const Params& p, int row, int own_k)
      : p_(p),
        first_(p.input + row * p.input_stride + own_k),
        own_k_(own_k),
        left_(row < p.rows ? p.depth - own_k : 0) {}

  TREADLE_DEVICE const uint16_t* address() const { return first_; }

  TREADLE_DEVICE void PrefetchNormWeight() const {
    if (kMayNormalize && p_.norm_weight != nullptr && GlobalThread() == 0)
      PrefetchBytes(p_.norm_weight, 2 * p_.depth);
  }

  TREADLE_DEVICE void Load(int k) {
    LoadPacks(first_ + k, left_ - k, x_);
    is_raw_ = kMayNormalize && p_.norm_weight != nullptr;
    if (is_raw_) LoadPacks(p_.norm_weight + own_k_ + k, left_ - k, scale_);
  }

  // The whole block calls this once, after Load(0).
  TREADLE_DEVICE void FindRstd(int step) {
    if (!is_raw_) return;
    __shared__ float of_warp[kWarp][kRows];
    float squares = 0;
    for (const uint4& pack : x_) squares += SumOfSquares(Widen(pack));
#pragma unroll 1
    for (int k = step; k < p_.depth; k += step) {
      uint4 later[kLoads];
      LoadPacks(first_ + k, left_ - k, later);
      for (const uint4& pack : later) squares += SumOfSquares(Widen(pack));
    }
    const int row = threadIdx.x % kWarp / 4;
    squares = ReduceLanes<Sum>(squares, 4);
    if (threadIdx.x % 4 == 0) of_warp[threadIdx.x / kWarp][row] = squares;
    __syncthreads();
    squares = 0;
    for (int warp = threadIdx.x % 4; warp < blockDim.x / kWarp; warp += 4)
      squares += of_warp[warp][row];
    // A row that does not exist stays zero, even with an eps of 0.
    const float rstd =
        Rstd(ReduceLanes<Sum>(squares, 4), p_.inverse_depth, p_.norm_eps);
    rstd_ = left_ > 0 ? rstd : 0;
  }

  // Apart from Load(), so that nothing waits for the loads before it must.
  TREADLE_DEVICE void Normalize() {
    if (!is_raw_) return;
    is_raw_ = false;
    TREADLE_UNROLLED (i, kLoads) {
      const auto y = A::Narrow(
          Normalized<A>(Widen(x_[i]), rstd_, Widen(scale_[i]), true, {}), {});
      x_[i] = {y.word[0], y.word[1], y.word[2], y.word[3]};
    }
  }

  TREADLE_DEVICE const uint4& operator[](int i) const { return x_[i]; }

 private:
  using A = Access<kDtype, Layout::kPacks>;

  static TREADLE_DEVICE Floats Widen(const uint4& pack) {
    return A::Widen({{pack.x, pack.y, pack.z, pack.w}}, {});
  }

  const Params& p_;
  const uint16_t* const first_;
  const int own_k_, left_;
  uint4 x_[kLoads], scale_[kLoads];
  float rstd_ = 0;
  bool is_raw_ = false;
};

template <Kind kKind>
TREADLE_DEVICE const Weight& WeightAt(const Params& p, int column,
                                      int tile = 0) {
  if (kKind != Kind::kList) return p.weights[kKind == Kind::kGated ? tile : 0];
  return p.weights[(column >= p.weights[1].first_column) +
                   (column >= p.weights[2].first_column)];
}

// Row `index` of a tile of the block's columns.
template <Kind kKind>
TREADLE_DEVICE const uint16_t* WeightRow(const Params& p, int first_column,
                                         int tile, int index) {
  const Weight& weight = WeightAt<kKind>(p, first_column, tile);
  int own = first_column + (kKind == Kind::kGated ? 0 : tile * kRows) + index;
  if (kKind == Kind::kList) own -= weight.first_column;
  return weight.data + min(own, weight.columns - 1) * weight.stride;
}

TREADLE_DEVICE void FinishGated(const Params& p, int row, int column,
                                float gate, float up) {
  float halves[] = {gate, up};
  TREADLE_UNROLLED (i, 2) {
    const Results& out = p.weights[i].out;
    halves[i] = RoundedTo(p.hidden.dtype, halves[i]);
    if (out) StoreFloat(out, out.At(row, column), halves[i]);
  }
  const float active = Activate<false>({halves[0]}, p.activation)[0];
  StoreFloat(p.hidden, p.hidden.At(row, column), active * halves[1]);
}

// One result. Its addends are loaded before the sums are ready.
template <Kind kKind>
class Result {
 public:
  TREADLE_DEVICE Result(const Params& p, int row, int first_column, int column)
      : p_(p),
        weight_(WeightAt<kKind>(p, first_column)),
        row_(row),
        column_(first_column + column -
                (kKind == Kind::kList ? weight_.first_column : 0)) {
    if (kKind == Kind::kGated || !exists()) return;
    if (weight_.bias)
      addend_ = LoadFloat(weight_.bias, column_ * weight_.bias.step);
    if (kKind == Kind::kPlain && p.addend) {
      addend_ =
          fmaf(p.beta, LoadFloat(p.addend, p.addend.At(row, column_)), addend_);
    }
  }

  TREADLE_DEVICE bool exists() const {
    return row_ < p_.rows && column_ < weight_.columns;
  }

  // sum_of(0) gives its sum, and sum_of(kRows) that of its up.
  template <typename SumOf>
  TREADLE_DEVICE void Store(SumOf sum_of) const {
    if (!exists()) return;
    if constexpr (kKind == Kind::kGated) {
      FinishGated(p_, row_, column_, sum_of(0), sum_of(kRows));
    } else {
      StoreFloat(weight_.out, weight_.out.At(row_, column_),
                 fmaf(p_.alpha, sum_of(0), addend_));
    }
  }

 private:
  const Params& p_;
  const Weight& weight_;
  int row_, column_;
  float addend_ = -0.0F;  // It adds nothing.
};

// Adds of(warp) over the block's warps, which are a multiple of four.
template <typename Of>
TREADLE_DEVICE float SumOverWarps(Of of) {
  float sum = 0;
#pragma unroll 2
  for (int warp = 0; warp < blockDim.x / kWarp; warp += 4)
    sum += (of(warp) + of(warp + 1)) + (of(warp + 2) + of(warp + 3));
  return sum;
}

inline int64_t ColumnCount(std::span<const GemmProblem> products, Kind kind) {
  if (kind == Kind::kGated) return products[0].n;
  int64_t columns = 0;
  for (const GemmProblem& p : products) columns += p.n;
  return columns;
}

// Each weight of a list is padded to whole turns.
Params ParamsOf(std::span<const GemmProblem> products,
                const FewRowsFusion& fusion, int64_t columns_of_turn);

// Launches the kernel that holds the weights in shared memory, if they fit.
template <Kind kKind>
std::optional<treadle_status> LaunchIfStaged(
    const Context& context, std::span<const GemmProblem> products,
    const FewRowsFusion& fusion);

}  // namespace treadle::cuda::few_rows

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_PRODUCT_FEW_ROWS_CUH_
