// A matrix of f32 in a warp's registers, and the products that add to it.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_WARP_MATRIX_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_WARP_MATRIX_CUH_

#include <cstdint>

#include "backends/cuda/native/shared_tile.cuh"
#include "backends/cuda/native/tensor_core.cuh"

namespace treadle::cuda {

// Turns a block as the left factor into its transpose as the right one, or the
// reverse.
TREADLE_DEVICE uint4 Crossed(uint4 x) { return {x.x, x.z, x.y, x.w}; }

// Where rows of 16-bit results go. Whatever lies beyond `rows` or `width` is
// dropped.
struct ResultRows {
  uint16_t* first;
  int64_t stride;
  int rows, width;
};

// A lane has a pair in each half of a block's row. Neighbours swap one, so that
// each has four columns from FirstOfFour(), and four lanes fill a sector.
TREADLE_DEVICE uint2 FourNeighbours(uint32_t low, uint32_t high) {
  const bool odd = threadIdx.x % 2 == 1;
  const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
  return {odd ? other : low, odd ? high : other};
}
TREADLE_DEVICE int FirstOfFour() {
  return threadIdx.x % 4 * 2 + (threadIdx.x % 2 == 1 ? 6 : 0);
}

// A thread holds every eighth row, and two of every eight columns.
template <DataType kDtype, int kRows, int kColumns>
class WarpMatrix {
 public:
  static constexpr int kOwnRows = kRows / 8, kOwnColumns = kColumns / 4;
  static constexpr int kRowBlocks = kRows / kBlockSide;
  static constexpr int kColumnBlocks = kColumns / kBlockSide;

  // The thread's entry (r, c) is at RowOf(r) and ColumnOf(c).
  static TREADLE_DEVICE int RowOf(int r) {
    return 8 * r + threadIdx.x % kWarp / 4;
  }
  static TREADLE_DEVICE int ColumnOf(int c) {
    return c / 2 * 8 + c % 2 + threadIdx.x % 4 * 2;
  }
  TREADLE_DEVICE float& operator()(int r, int c) {
    return entries_[r / 2][c / 2][r % 2 * 2 + c % 2];
  }

  // The thread's four entries in a block of rows and eight columns.
  TREADLE_DEVICE float* Quad(int row_block, int eighth) {
    return entries_[row_block][eighth];
  }

  // Calls visit(entry, r, c).
  template <typename Visit>
  TREADLE_DEVICE void ForEach(Visit visit) {
    TREADLE_UNROLLED (c, kOwnColumns)
      TREADLE_UNROLLED (r, kOwnRows) visit((*this)(r, c), r, c);
  }

  // Adds the product of two blocks to the block in column j and row i.
  TREADLE_DEVICE void AddBlock(uint4 a, uint4 b, int j = 0, int i = 0) {
    const uint2 upper{a.x, a.z}, lower{a.y, a.w};
    MultiplyAdd16<kDtype>(upper, lower, {b.x, b.y}, entries_[i][2 * j]);
    MultiplyAdd16<kDtype>(upper, lower, {b.z, b.w}, entries_[i][2 * j + 1]);
  }

  // Adds the product of two operands with `kInner` columns and rows. left(i, k)
  // and right(k, j) give their blocks.
  template <int kInner, typename Left, typename Right>
  TREADLE_DEVICE void AddProduct(Left left, Right right) {
    TREADLE_UNROLLED (k, kInner / kBlockSide) {
      uint4 a[kRowBlocks];
      TREADLE_UNROLLED (i, kRowBlocks) a[i] = left(i, k);
      TREADLE_UNROLLED (j, kColumnBlocks) {
        const uint4 b = right(k, j);
        TREADLE_UNROLLED (i, kRowBlocks) AddBlock(a[i], b, j, i);
      }
    }
  }

  // Adds the dot products of this warp's rows of `a` with all rows of `b`.
  template <int kAllRows, int kWidth>
  TREADLE_DEVICE void AddDots(const SharedTile<kAllRows, kWidth>& a, int warp,
                              const SharedTile<kColumns, kWidth>& b) {
    AddProduct<kWidth>(
        [&](int i, int k) { return a.Left(i, k, warp * kRowBlocks); },
        [&](int k, int j) { return b.RightTransposed(j, k); });
  }

  // Adds weighted rows of `b`.
  template <int kInner>
  TREADLE_DEVICE void AddWeighted(
      const uint4 (&weights)[kRowBlocks][kInner / kBlockSide],
      const SharedTile<kInner, kColumns>& b) {
    AddProduct<kInner>([&](int i, int k) { return weights[i][k]; },
                       [&](int k, int j) { return b.Right(k, j); });
  }

  // A block as a left operand, rounded from value_of(entry, r, c).
  template <typename ValueOf>
  TREADLE_DEVICE uint4 Block(int i, int j, ValueOf value_of) {
    const auto pair = [&](int r, int c) {
      const float low = value_of((*this)(r, c), r, c);
      return NarrowPair(low, value_of((*this)(r, c + 1), r, c + 1), kDtype);
    };
    return {pair(2 * i, 4 * j), pair(2 * i + 1, 4 * j), pair(2 * i, 4 * j + 2),
            pair(2 * i + 1, 4 * j + 2)};
  }

  // Rounds and stores each entry times gain_of(r).
  template <typename GainOf>
  TREADLE_DEVICE void Store(const ResultRows& to, GainOf gain_of) {
    const int column = FirstOfFour();
    TREADLE_UNROLLED (r, kOwnRows) {
      uint16_t* const row = to.first + RowOf(r) * to.stride + column;
      const float gain = gain_of(r);
      const auto pair = [&](int c) {
        return NarrowPair((*this)(r, c) * gain, (*this)(r, c + 1) * gain,
                          kDtype);
      };
      TREADLE_UNROLLED (j, kColumnBlocks) {
        const uint2 four = FourNeighbours(pair(4 * j), pair(4 * j + 2));
        if (RowOf(r) < to.rows && column + j * kBlockSide < to.width)
          *reinterpret_cast<uint2*>(row + j * kBlockSide) = four;
      }
    }
  }

 private:
  float entries_[kRowBlocks][kColumns / 8][4] = {};
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_WARP_MATRIX_CUH_
