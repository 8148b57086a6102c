// Operators that write a matrix y as linear_fp8 takes it, for training. Each
// has the same four outputs, of which at least one pair must be given:
//
//   out               float8_e4m3fn [R, C]
//   scale_out         f32 [R, C / 128]
//   transposed        float8_e4m3fn [C, R]
//   transposed_scale  f32 [C, R / 128], or [C / 128, R / 128]
//
// R and C are y's extents rounded up to multiples of 128, and y is padded with
// zeros. The second pair is the first pair of transpose(y). The 128 neighbours
// in a row share the scale max(amax, 1e-10) / 448, and are stored divided by
// it. With the smaller transposed_scale, 128 rows of the transpose share
// theirs. Where y is also written in a float dtype, it is rounded to that
// first.
#ifndef TREADLE_OPS_FP8_TILES_ARGS_H_
#define TREADLE_OPS_FP8_TILES_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

// y = x.
typedef struct treadle_cast_fp8_tiles_args {
  TREADLE_SIZED(treadle_cast_fp8_tiles_args);
  TREADLE_TENSOR(x);
  TREADLE_TENSOR(out);
  TREADLE_TENSOR(scale_out);
  TREADLE_TENSOR(transposed);
  TREADLE_TENSOR(transposed_scale);
  // 128 rows share their scales, which are then [R / 128, C / 128] and the
  // reverse.
  TREADLE_FLAG(square_blocks);
  // Optional matrices that y has to the right of x, or else below it. Each is
  // padded by itself.
  TREADLE_INTEGER(count, 0);
  TREADLE_TENSOR_LIST(others);
  TREADLE_FLAG(below);
} treadle_cast_fp8_tiles_args;
TREADLE_DECLARE(CastFp8Tiles, cast_fp8_tiles);

// y = rms_norm(x).
typedef struct treadle_rms_norm_fp8_tiles_args {
  TREADLE_SIZED(treadle_rms_norm_fp8_tiles_args);
  TREADLE_TENSOR(x);
  TREADLE_TENSOR(weight);  // Optional.
  TREADLE_TENSOR(out);
  TREADLE_TENSOR(scale_out);
  TREADLE_TENSOR(transposed);
  TREADLE_TENSOR(transposed_scale);
  TREADLE_TENSOR(rstd_out);  // f32 [rows of x, 1]. Absent if rstd is given.
  TREADLE_REAL(eps, 1e-6);
  TREADLE_REAL(weight_offset, 0.0);
  TREADLE_TENSOR(rstd);    // Optional. The rstd_out of an earlier call.
  TREADLE_TENSOR(normed);  // Optional. y, with the shape of x.
} treadle_rms_norm_fp8_tiles_args;
TREADLE_DECLARE(RmsNormFp8Tiles, rms_norm_fp8_tiles);
#define TREADLE_INIT_treadle_rms_norm_fp8_tiles_args \
  TREADLE_NONZERO(.eps = 1e-6)

// y = grad_x, the gradient of x in rms_norm(x), plus grad_residual. It may
// have neither pair of outputs.
typedef struct treadle_rms_norm_gradient_fp8_tiles_args {
  TREADLE_SIZED(treadle_rms_norm_gradient_fp8_tiles_args);
  TREADLE_TENSOR(grad_out);
  TREADLE_TENSOR(grad_residual);  // Optional.
  TREADLE_TENSOR(x);
  TREADLE_TENSOR(weight);  // Optional.
  TREADLE_TENSOR(rstd);    // f32 [rows of x, 1].
  TREADLE_TENSOR(out);
  TREADLE_TENSOR(scale_out);
  TREADLE_TENSOR(transposed);
  TREADLE_TENSOR(transposed_scale);
  TREADLE_TENSOR(grad_x);
  TREADLE_TENSOR(grad_weight);  // Optional.
  TREADLE_REAL(weight_offset, 0.0);
} treadle_rms_norm_gradient_fp8_tiles_args;
TREADLE_DECLARE(RmsNormGradientFp8Tiles, rms_norm_gradient_fp8_tiles);

// y = act(gate) * up. act is SiLU, or GELU if asked.
typedef struct treadle_gated_fp8_tiles_args {
  TREADLE_SIZED(treadle_gated_fp8_tiles_args);
  TREADLE_TENSOR(gate);
  TREADLE_TENSOR(up);
  TREADLE_TENSOR(out);
  TREADLE_TENSOR(scale_out);
  TREADLE_TENSOR(transposed);
  TREADLE_TENSOR(transposed_scale);
  TREADLE_FLAG(gelu);
  TREADLE_FLAG(exact);     // GELU's erf form, not the tanh one.
  TREADLE_TENSOR(hidden);  // Optional. y, with the shape of gate.
} treadle_gated_fp8_tiles_args;
TREADLE_DECLARE(GatedFp8Tiles, gated_fp8_tiles);

// y is the gradient of gate in act(gate) * up, and to its right that of up.
// Each is padded by itself, so C is twice as large.
typedef struct treadle_gated_gradients_fp8_tiles_args {
  TREADLE_SIZED(treadle_gated_gradients_fp8_tiles_args);
  TREADLE_TENSOR(grad_out);
  TREADLE_TENSOR(gate);
  TREADLE_TENSOR(up);
  TREADLE_TENSOR(out);
  TREADLE_TENSOR(scale_out);
  TREADLE_TENSOR(transposed);
  TREADLE_TENSOR(transposed_scale);
  TREADLE_FLAG(gelu);
  TREADLE_FLAG(exact);
  // Optional, but both or neither: the second pair of gated_fp8_tiles, which
  // the gradient of the next weight needs.
  TREADLE_TENSOR(hidden_transposed);
  TREADLE_TENSOR(hidden_transposed_scale);
  // Optional, with the shape of gate: y's halves, and act(gate) * up.
  TREADLE_TENSOR(grad_gate);
  TREADLE_TENSOR(grad_up);
  TREADLE_TENSOR(hidden);
} treadle_gated_gradients_fp8_tiles_args;
TREADLE_DECLARE(GatedGradientsFp8Tiles, gated_gradients_fp8_tiles);

// y is the gradients of query and key in apply_rotary, or in qk_norm_rotary if
// the weights are given, and then grad_value. Each is padded by itself. A row
// has one token's heads, whose size D is 16, 32, 64, 128 or 256.
typedef struct treadle_rotary_gradients_fp8_tiles_args {
  TREADLE_SIZED(treadle_rotary_gradients_fp8_tiles_args);
  TREADLE_TENSOR(grad_query);  // [T, heads * D], of the rotated heads.
  TREADLE_TENSOR(grad_key);    // [T, key heads * D], likewise.
  TREADLE_TENSOR(grad_value);  // [T, any width].
  // [P, D], of which the first half is read. Token t has the row t % P.
  TREADLE_TENSOR(cos);
  TREADLE_TENSOR(sin);
  TREADLE_TENSOR(out);
  TREADLE_TENSOR(scale_out);
  TREADLE_TENSOR(transposed);
  TREADLE_TENSOR(transposed_scale);
  // Optional, but all or none: the norms' inputs, weights [D] and gradients.
  TREADLE_TENSOR(query);
  TREADLE_TENSOR(key);
  TREADLE_TENSOR(q_weight);
  TREADLE_TENSOR(k_weight);
  TREADLE_TENSOR(grad_q_weight);
  TREADLE_TENSOR(grad_k_weight);
  TREADLE_REAL(eps, 1e-6);
  // Optional, but both or neither: the first two parts of y.
  TREADLE_TENSOR(grad_query_out);
  TREADLE_TENSOR(grad_key_out);
  TREADLE_REAL(weight_offset, 0.0);
} treadle_rotary_gradients_fp8_tiles_args;
TREADLE_DECLARE(RotaryGradientsFp8Tiles, rotary_gradients_fp8_tiles);
#define TREADLE_INIT_treadle_rotary_gradients_fp8_tiles_args \
  TREADLE_NONZERO(.eps = 1e-6)

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_FP8_TILES_ARGS_H_
