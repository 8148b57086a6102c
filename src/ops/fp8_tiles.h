// The operators that write float8 tiles, lowered. They differ only in how they
// compute y, which is f32 until it is stored.
#ifndef TREADLE_OPS_FP8_TILES_H_
#define TREADLE_OPS_FP8_TILES_H_

#include <cstdint>

#include "ops/activation.h"
#include "ops/float8.h"
#include "ops/op_list.h"
#include "treadle/ops/fp8_tiles.h"

namespace treadle {

struct TiledProblem {
  // y is this many matrices side by side.
  static constexpr int kParts = 1;

  Device device;
  int64_t rows = 0, width = 0;  // Of each part, before it is padded.
  int64_t tiles_down = 0, tiles_across = 0;  // Likewise of each part.
  ScaledMatrix out, transposed;              // Either may be absent.
  bool has_square_blocks = false;
};

struct CastTilesProblem : TiledProblem {
  Operand x;
};

struct NormTilesProblem : TiledProblem {
  Operand x, weight, rstd;
  float eps = 0;
  float weight_offset = 0;
};

struct GatedTilesProblem : TiledProblem {
  Operand gate, up;
  Activation activation = {};
};

struct GatedGradientTilesProblem : GatedTilesProblem {
  static constexpr int kParts = 2;

  Operand grad_out;
};

namespace fp8_tiles_internal {

template <typename Args>
TiledProblem TilesOf(const Args& a, const treadle_tensor& input) {
  return {.device = DeviceOf(input),
          .rows = input.shape[0],
          .width = input.shape[1],
          .tiles_down = CeilDiv(input.shape[0], kScaleBlock),
          .tiles_across = CeilDiv(input.shape[1], kScaleBlock),
          .out = {MatrixOf(a.out), MatrixOf(a.scale_out)},
          .transposed = {MatrixOf(a.transposed), MatrixOf(a.transposed_scale)}};
}

template <typename Args>
GatedTilesProblem GatedTilesOf(const Args& a) {
  return {TilesOf(a, *a.gate), MatrixOf(a.gate), MatrixOf(a.up),
          ActivationOf(a)};
}

}  // namespace fp8_tiles_internal

inline CastTilesProblem Lower(const CastFp8TilesArgs& a) {
  CastTilesProblem p{fp8_tiles_internal::TilesOf(a, *a.x), MatrixOf(a.x)};
  p.has_square_blocks = a.square_blocks != 0;
  return p;
}

inline NormTilesProblem Lower(const RmsNormFp8TilesArgs& a) {
  return {fp8_tiles_internal::TilesOf(a, *a.x),
          MatrixOf(a.x),
          MatrixOf(a.weight),
          MatrixOf(a.rstd_out),
          static_cast<float>(a.eps),
          static_cast<float>(a.weight_offset)};
}

inline GatedTilesProblem Lower(const GatedFp8TilesArgs& a) {
  return fp8_tiles_internal::GatedTilesOf(a);
}

inline GatedGradientTilesProblem Lower(const GatedGradientsFp8TilesArgs& a) {
  return {fp8_tiles_internal::GatedTilesOf(a), MatrixOf(a.grad_out)};
}

}  // namespace treadle

#endif  // TREADLE_OPS_FP8_TILES_H_
