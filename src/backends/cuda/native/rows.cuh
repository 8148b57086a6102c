// Finds a thread's row, and the rows that will be needed soon.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_ROWS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_ROWS_CUH_

#include <array>
#include <cstdint>
#include <initializer_list>

#include "backends/cuda/native/divider.cuh"
#include "backends/cuda/native/profile.cuh"

namespace treadle::cuda {

// Where one row starts in each of several operands, in elements.
template <typename... Operands>
TREADLE_DEVICE void Locate(const RowShape& rows, int64_t row,
                           int64_t (&offsets)[sizeof...(Operands)],
                           const Operands&... operands) {
  TREADLE_UNROLLED (i, static_cast<int>(sizeof...(Operands))) offsets[i] = 0;
  const auto advance = [&](int axis, int64_t index) {
    int i = 0;
    ((offsets[i++] += index * operands.strides[axis]), ...);
  };
#pragma unroll 1
  for (int axis = rows.rank - 1; axis > 0; --axis) {
    const int64_t outer =
        static_cast<uint64_t>(row) / static_cast<uint64_t>(rows.extents[axis]);
    advance(axis, row - outer * rows.extents[axis]);
    row = outer;
  }
  advance(0, row);
}

// The same, to be bound to names: `auto [x_at, out_at] = RowOffsets(...)`.
template <typename... Operands>
TREADLE_DEVICE auto RowOffsets(const RowShape& rows, int64_t row,
                               const Operands&... operands) {
  int64_t offsets[sizeof...(Operands)];
  Locate(rows, row, offsets, operands...);
  return std::to_array(offsets);
}

// The threads of a row prefetch the row that lies some megabytes after it.
// Memory then streams steadily into L2, whatever they are waiting for.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(int64_t rows, int64_t bytes_of_row) {
    // From much further ahead, the data is evicted before it is used.
    constexpr int64_t kDistance = 3 << 20;
    if (rows * bytes_of_row < 4 * kDistance) return;
    rows_ = CeilDiv(kDistance, bytes_of_row);
    end_ = rows - rows_;
  }
  Lookahead(const RowShape& rows, int64_t width,
            std::initializer_list<const Operand*> inputs)
      : Lookahead(rows.rank == 1 ? rows.count : 0, BytesOfRow(width, inputs)) {}

  TREADLE_HOST_DEVICE int64_t rows() const { return rows_; }
  TREADLE_DEVICE bool Serves(int64_t index) const { return index < end_; }

  // Each thread prefetches a different cache line: prefetching one twice is
  // slower than not at all.
  template <typename A>
  TREADLE_DEVICE void Prefetch(const Vector& row, int64_t stride, unsigned line,
                               typename A::Index width) const {
    const unsigned column = line * (A::Type(row) == kF32 ? 32 : 64);
    if (!A::kGeneral && column < width)
      PrefetchToL2(A::At(row, rows_ * stride + column).data);
  }

 private:
  static int64_t BytesOfRow(int64_t width,
                            std::initializer_list<const Operand*> inputs) {
    int64_t bytes = 0;
    for (const Operand* input : inputs)
      bytes += *input ? width * SizeOf(input->dtype) : 0;
    return bytes;
  }

  int64_t rows_ = 0;
  int64_t end_ = 0;
};

// The grid of an elementwise kernel: a thread for each pack of each row.
struct PackGrid {
  PackGrid() = default;
  PackGrid(int64_t rows, int64_t packs_per_row)
      : packs(packs_per_row), count(rows * packs_per_row) {}

  // Small blocks spread little work over more multiprocessors, but starting
  // more than one for every other multiprocessor costs more than that gains.
  Grid ToLaunch(Device device, int most_threads = 256) const {
    const int threads =
        count > 128 * InfoOf(device.index).sm_count / 2 ? most_threads : 128;
    return {CeilDiv(count, threads), dim3(threads)};
  }

  // Returns whether this thread has a pack.
  TREADLE_DEVICE bool Find(int64_t& row, int64_t& pack) const {
    row = GlobalThread();
    if (row >= count) return false;
    pack = packs.Split(row);
    return true;
  }

  Divider packs;
  int64_t count = 0;
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_ROWS_CUH_
