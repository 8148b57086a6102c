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

// Where a matrix of whole tiles goes. Each may be absent.
struct TileOutputs {
  // Of the part of that matrix from this tile on, and with its own `rounded`.
  TileOutputs From(int64_t down, int64_t across,
                   const Operand& own = {}) const {
    return {From(out, down, across), From(transposed, across, down), own};
  }

  TREADLE_HOST_DEVICE bool has_float8() const {
    return out.values || transposed.values;
  }

  ScaledMatrix out, transposed;
  Operand rounded;  // In a float dtype, and not padded.

 private:
  static ScaledMatrix From(ScaledMatrix x, int64_t down, int64_t across) {
    if (!x.values) return x;
    const int64_t row = down * kScaleBlock;
    x.values.data = static_cast<uint8_t*>(x.values.data) +
                    OffsetAt(x.values, row, across * kScaleBlock);
    x.scales.data =
        static_cast<float*>(x.scales.data) +
        OffsetAt(x.scales, x.has_square_blocks ? down : row, across);
    return x;
  }
};

struct TiledProblem {
  Device device;
  int64_t rows = 0, width = 0;  // Of the inputs.
  int64_t tiles_down = 0, tiles_across = 0;
  TileOutputs y;
};

struct CastTilesProblem : TiledProblem {
  Operand x;
};

struct NormTilesProblem : TiledProblem {
  Operand x, weight, rstd;
  float eps = 0;
  float weight_offset = 0;
  bool has_rstd = false;  // Or else it is to be written.
};

// Its `y.rounded` is grad_x.
struct NormGradientTilesProblem : TiledProblem {
  Operand grad_out, grad_residual, x, weight, rstd;
  Vector grad_weight;
  float weight_offset = 0;
};

struct GatedTilesProblem : TiledProblem {
  Operand gate, up;
  Activation activation = {};
};

// Its `y` is the gradient of gate.
struct GatedGradientTilesProblem : GatedTilesProblem {
  Operand grad_out;
  TileOutputs grad_up, hidden;
};

inline constexpr int kWidestRotatedHead = 2 * kScaleBlock;

// Of the queries or the keys. Without norms, x and the weights are absent.
struct HeadTilesProblem : TiledProblem {
  Operand grad, x, weight, cos, sin;
  Vector grad_weight;
  int64_t table_rows = 0;
  int head_size = 0;
  float eps = 0;
  float weight_offset = 0;
};

struct RotaryGradientTilesProblem {
  HeadTilesProblem sides[2];
  CastTilesProblem values;
};

namespace fp8_tiles_internal {

template <typename Args>
TiledProblem TilesOf(const Args& a, const treadle_tensor& input,
                     const treadle_tensor* rounded = nullptr) {
  return {.device = DeviceOf(input),
          .rows = input.shape[0],
          .width = input.shape[1],
          .tiles_down = CeilDiv(input.shape[0], kScaleBlock),
          .tiles_across = CeilDiv(input.shape[1], kScaleBlock),
          .y = {ScaledMatrixOf(a.out, a.scale_out),
                ScaledMatrixOf(a.transposed, a.transposed_scale),
                MatrixOf(rounded)}};
}

template <typename Args>
GatedTilesProblem GatedTilesOf(const Args& a, const treadle_tensor* rounded) {
  return {TilesOf(a, *a.gate, rounded), MatrixOf(a.gate), MatrixOf(a.up),
          ActivationOf(a)};
}

}  // namespace fp8_tiles_internal

// Calls run(problem) for x, and for each of the others, unless it is empty.
template <typename Run>
treadle_status ForEachCast(const CastFp8TilesArgs& a, Run run) {
  int64_t down = 0, across = 0;
  for (int64_t i = 0; i <= a.count; ++i) {
    const treadle_tensor* const x = i == 0 ? a.x : a.others[i - 1];
    CastTilesProblem p{fp8_tiles_internal::TilesOf(a, *x), MatrixOf(x)};
    if (p.rows == 0 || p.width == 0) continue;
    p.y = p.y.From(down, across);
    TREADLE_RETURN_IF_ERROR(run(p));
    if (a.below != 0) {
      down += p.tiles_down;
    } else {
      across += p.tiles_across;
    }
  }
  return TREADLE_OK;
}

inline NormTilesProblem Lower(const RmsNormFp8TilesArgs& a) {
  return {fp8_tiles_internal::TilesOf(a, *a.x, a.normed),
          MatrixOf(a.x),
          MatrixOf(a.weight),
          MatrixOf(a.rstd != nullptr ? a.rstd : a.rstd_out),
          static_cast<float>(a.eps),
          static_cast<float>(a.weight_offset),
          a.rstd != nullptr};
}

inline NormGradientTilesProblem Lower(const RmsNormGradientFp8TilesArgs& a) {
  return {fp8_tiles_internal::TilesOf(a, *a.x, a.grad_x),
          MatrixOf(a.grad_out),
          MatrixOf(a.grad_residual),
          MatrixOf(a.x),
          MatrixOf(a.weight),
          MatrixOf(a.rstd),
          VectorOf(a.grad_weight),
          static_cast<float>(a.weight_offset)};
}

inline GatedTilesProblem Lower(const GatedFp8TilesArgs& a) {
  return fp8_tiles_internal::GatedTilesOf(a, a.hidden);
}

inline GatedGradientTilesProblem Lower(const GatedGradientsFp8TilesArgs& a) {
  const GatedTilesProblem p = fp8_tiles_internal::GatedTilesOf(a, a.grad_gate);
  return {p,
          MatrixOf(a.grad_out),
          p.y.From(0, p.tiles_across, MatrixOf(a.grad_up)),
          {{},
           ScaledMatrixOf(a.hidden_transposed, a.hidden_transposed_scale),
           MatrixOf(a.hidden)}};
}

inline RotaryGradientTilesProblem Lower(const RotaryGradientsFp8TilesArgs& a) {
  int64_t across = 0;
  const auto next = [&](const treadle_tensor* grad,
                        const treadle_tensor* rounded) {
    TiledProblem p = fp8_tiles_internal::TilesOf(a, *grad);
    p.y = p.y.From(0, across, MatrixOf(rounded));
    across += p.tiles_across;
    return p;
  };
  const auto side = [&](const treadle_tensor* grad, const treadle_tensor* x,
                        const treadle_tensor* weight,
                        const treadle_tensor* grad_weight,
                        const treadle_tensor* rounded) -> HeadTilesProblem {
    return {next(grad, rounded),
            MatrixOf(grad),
            MatrixOf(x),
            MatrixOf(weight),
            MatrixOf(a.cos),
            MatrixOf(a.sin),
            VectorOf(grad_weight),
            a.cos->shape[0],
            static_cast<int>(a.cos->shape[1]),
            static_cast<float>(a.eps),
            static_cast<float>(a.weight_offset)};
  };
  return {
      {side(a.grad_query, a.query, a.q_weight, a.grad_q_weight,
            a.grad_query_out),
       side(a.grad_key, a.key, a.k_weight, a.grad_k_weight, a.grad_key_out)},
      {next(a.grad_value, nullptr), MatrixOf(a.grad_value)}};
}

}  // namespace treadle

#endif  // TREADLE_OPS_FP8_TILES_H_
