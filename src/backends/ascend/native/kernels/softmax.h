// Causal softmax and its gradient, in two passes over a row's chunks. A masked
// column is never loaded: it enters each reduction as that one's identity, so
// the order of a sum depends on the width alone.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_SOFTMAX_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_SOFTMAX_H_

#include "backends/ascend/native/kernels/core.h"

namespace treadle::ascend::native {

// One chunk of a tile, under the mask.
class MaskedChunk {
 public:
  AICORE MaskedChunk(Core& core, const CausalTiles& tiles, const Place& place)
      : core_(core), axes_(tiles.axes), place_(place), tile_(place.region()) {
    const int64_t visible = tiles.first_visible + place.row() - place.column();
    first_columns_ = visible < -kMaxTileRows
                         ? -kMaxTileRows
                         : Min<int64_t>(visible, tile_.columns());
  }

  AICORE const Region& tile() const { return tile_; }
  AICORE bool IsHidden() const { return first_columns_ + tile_.rows() <= 1; }

  // out = factor * in where it is visible, and `hidden` elsewhere.
  AICORE void Mask(Buffer out, Buffer in, float factor, float hidden) const {
    if (first_columns_ == tile_.columns()) return tile_.Scale(out, in, factor);
    tile_.Fill(out, hidden);
    for (int row = 0; row < tile_.rows(); ++row) {
      const int columns = Min(first_columns_ + row, tile_.columns());
      if (columns <= 0) continue;
      Region(columns).Scale(tile_.RowOf(out, row), tile_.RowOf(in, row),
                            factor);
    }
  }

  // Leaves the hidden columns undefined.
  AICORE void Read(Buffer out, const Matrix& from) const {
    core_.Read(tile_, out, place_.In(from, axes_), first_columns_);
  }

  // Writes zeros to the hidden columns, even in a row of NaN.
  AICORE void Write(const Matrix& to, Buffer in, float factor,
                    Buffer scratch) const {
    Mask(scratch, in, factor, 0);
    core_.Write(tile_, place_.In(to, axes_), scratch);
  }

 private:
  Core& core_;
  const OuterAxes& axes_;
  Place place_;
  Region tile_;
  int first_columns_;
};

AICORE inline void ReadScores(const MaskedChunk& chunk, const SoftmaxArgs& a,
                              Buffer x, Buffer scratch) {
  chunk.Read(scratch, a.x);
  chunk.Mask(x, scratch, a.tiles.scale, -__builtin_inff());
}

AICORE inline void Run(Core& core, const SoftmaxArgs& a) {
  const Tiling& tiling = a.tiles.tiling;
  const Buffer x = core.AllocateTile(), scratch = core.AllocateTile();
  const Buffer peak = core.AllocateColumn(), sum = core.AllocateColumn();
  const Buffer next = core.AllocateColumn();
  for (int64_t i = core.index(); i < tiling.tiles; i += core.count()) {
    const Place first(tiling, i);
    const Region column(first.region().rows());
    // A finite start keeps a first chunk of -inf from giving NaN.
    column.Fill(peak, -__FLT_MAX__);
    column.Fill(sum, 0);
    for (int64_t index = 0; index < tiling.chunks; ++index) {
      const MaskedChunk chunk(core, a.tiles, first.Chunk(index));
      if (chunk.IsHidden()) break;
      ReadScores(chunk, a, x, scratch);
      chunk.tile().RowMaxima(next, x, scratch);
      column.Max(next, next, peak);
      // The sum so far is rescaled to the new peak.
      column.Sub(peak, peak, next);
      column.Exp(peak, peak);
      column.Mul(sum, sum, peak);
      column.Scale(peak, next, 1);
      chunk.tile().SubColumn(x, peak);
      chunk.tile().Exp(x, x);
      chunk.tile().RowSums(next, x, scratch);
      column.Add(sum, sum, next);
    }
    column.Invert(next, sum);

    for (int64_t index = 0; index < tiling.chunks; ++index) {
      const MaskedChunk chunk(core, a.tiles, first.Chunk(index));
      if (!chunk.IsHidden()) {
        if (tiling.chunks > 1) {
          ReadScores(chunk, a, x, scratch);
          chunk.tile().SubColumn(x, peak);
          chunk.tile().Exp(x, x);
        }
        chunk.tile().MulByColumn(x, next);
      }
      chunk.Write(a.out, x, 1, scratch);
    }
  }
}

AICORE inline void Run(Core& core, const SoftmaxBackwardArgs& a) {
  const Tiling& tiling = a.tiles.tiling;
  const Buffer dy = core.AllocateTile(), y = core.AllocateTile();
  const Buffer product = core.AllocateTile(), scratch = core.AllocateTile();
  const Buffer dot = core.AllocateColumn(), partial = core.AllocateColumn();
  for (int64_t i = core.index(); i < tiling.tiles; i += core.count()) {
    const Place first(tiling, i);
    const Region column(first.region().rows());
    column.Fill(dot, 0);
    for (int64_t index = 0; index < tiling.chunks; ++index) {
      const MaskedChunk chunk(core, a.tiles, first.Chunk(index));
      if (chunk.IsHidden()) break;
      chunk.Read(dy, a.grad_out);
      chunk.Read(y, a.out);
      chunk.tile().Mul(scratch, dy, y);
      chunk.Mask(product, scratch, 1, 0);
      chunk.tile().RowSums(partial, product, scratch);
      column.Add(dot, dot, partial);
    }

    for (int64_t index = 0; index < tiling.chunks; ++index) {
      const MaskedChunk chunk(core, a.tiles, first.Chunk(index));
      if (!chunk.IsHidden()) {
        if (tiling.chunks > 1) {
          chunk.Read(dy, a.grad_out);
          chunk.Read(y, a.out);
        }
        chunk.tile().SubColumn(dy, dot);
        chunk.tile().Mul(dy, dy, y);
      }
      chunk.Write(a.grad_x, dy, a.tiles.scale, scratch);
    }
  }
}

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_SOFTMAX_H_
