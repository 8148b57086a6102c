// The steps of an RMS norm and of its gradient, for rows and for heads.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_NORMALIZER_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_NORMALIZER_H_

#include "backends/ascend/native/kernels/core.h"

namespace treadle::ascend::native {

// Takes two tiles, a row and three columns of the buffer. The two tiles hold
// nothing between calls, so a kernel may borrow them.
class Normalizer {
 public:
  AICORE Normalizer(Core& core, const NormSettings& settings, int pitch)
      : core_(core),
        settings_(settings),
        product_(core.AllocateTile()),
        scratch_(core.AllocateTile()),
        weight_(core.Allocate(pitch)),
        sums_(core.AllocateColumn()),
        partial_(core.AllocateColumn()),
        rstd_(core.AllocateColumn()) {}

  AICORE Buffer spare() const { return product_; }
  AICORE Buffer scratch() const { return scratch_; }
  AICORE Buffer rstd() const { return rstd_; }

  AICORE void ReadWeight(const Strip& weight, int64_t first, int count) {
    const Region row(count);
    if (IsGiven(weight)) {
      core_.Read(row, weight_, Offset(weight, 0, first));
    } else {
      row.Fill(weight_, 1);
    }
    if (settings_.weight_offset != 0) {
      row.Shift(weight_, weight_, settings_.weight_offset);
    }
  }

  AICORE void ClearSums(int rows) const { Region(rows).Fill(sums_, 0); }

  // Adds each row's dot product of a and b to its sum.
  AICORE void AddDots(const Region& tile, Buffer a, Buffer b) const {
    tile.Mul(product_, a, b);
    tile.RowSums(partial_, product_, scratch_);
    Region(tile.rows()).Add(sums_, sums_, partial_);
  }

  // From sums of squares.
  AICORE void FindRstd(int rows) const {
    const Region column(rows);
    column.Affine(sums_, sums_, settings_.inverse_width, settings_.eps);
    column.Sqrt(sums_, sums_);
    column.Invert(rstd_, sums_);
  }

  AICORE void MulByWeight(const Region& tile, Buffer x) const {
    tile.MulByRow(x, weight_);
  }

  AICORE void Normalize(const Region& tile, Buffer x, int32_t dtype) const {
    tile.MulByColumn(x, rstd_);
    if (settings_.round_before_weight) tile.Round(x, dtype, scratch_);
    MulByWeight(tile, x);
  }

  // Turns x into n = x * r, and dy into dy * weight. Before that, if asked, it
  // adds each row's dy * n to `share`.
  AICORE void BeginGradient(const Region& tile, Buffer dy, Buffer x,
                            bool add_to_share, Buffer share) const {
    tile.MulByColumn(x, rstd_);
    if (add_to_share) {
      tile.Mul(product_, dy, x);
      tile.AddRowsTo(share, product_);
    }
    MulByWeight(tile, dy);
  }

  // Once AddDots has seen those two for the whole row, turns dy into dx.
  AICORE void EndGradient(const Region& tile, Buffer dy, Buffer n) const {
    Region(tile.rows()).Scale(partial_, sums_, settings_.inverse_width);
    tile.MulByColumn(n, partial_);
    tile.Sub(dy, dy, n);
    tile.MulByColumn(dy, rstd_);
  }

 private:
  Core& core_;
  const NormSettings& settings_;
  Buffer product_, scratch_, weight_, sums_, partial_, rstd_;
};

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_NORMALIZER_H_
