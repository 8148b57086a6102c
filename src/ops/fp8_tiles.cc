// The checks and the C functions of treadle/ops/fp8_tiles.h.
#include "ops/fp8_tiles.h"

#include "ops/check_tiles.h"
#include "ops/define.h"

namespace treadle {
namespace {

template <typename Args>
bool CheckPairs(Checker& c, const Args& a, Tiles tiles,
                bool has_square_blocks = false) {
  return CheckPair(c, {"out", a.out}, {"scale_out", a.scale_out}, tiles,
                   has_square_blocks) &&
         CheckTransposed(c, {"transposed", a.transposed},
                         {"transposed_scale", a.transposed_scale}, tiles,
                         has_square_blocks);
}

template <typename Args>
bool CheckOutputs(Checker& c, const Args& a, Tiles tiles,
                  bool has_square_blocks = false) {
  if (a.out == nullptr && a.transposed == nullptr)
    return c.Fail("neither of out and transposed given, expected at least one");
  return CheckPairs(c, a, tiles, has_square_blocks);
}

bool CheckCastTiles(Checker& c, const CastFp8TilesArgs& a) {
  Tiles all;
  if (!CountTiles(c, {"x", a.x}, &all)) return false;
  if (a.count > 0 && a.others == nullptr)
    return c.Fail("count is %" PRId64 ", but others is not given", a.count);
  for (int64_t i = 0; i < a.count; ++i) {
    const NamedTensor other{"an entry of others", a.others[i]};
    Tiles own;
    if (!CountTiles(c, other, &own)) return false;
    const int64_t* const shape = (a.below != 0 ? other.tensor : a.x)->shape;
    const int64_t width = Extent(a.below != 0 ? *a.x : *other.tensor, -1);
    if (!c.Shape(other.name, other.tensor, {shape[0], width})) return false;
    int64_t& joined = a.below != 0 ? all.down : all.across;
    joined += a.below != 0 ? own.down : own.across;
    if (joined > kMostExtent / kScaleBlock)
      return c.Fail("x and others together are too large to pad");
  }
  return CheckOutputs(c, a, all, a.square_blocks != 0);
}

bool CheckNormTiles(Checker& c, const RmsNormFp8TilesArgs& a) {
  if ((a.rstd == nullptr) == (a.rstd_out == nullptr))
    return c.Fail("expected one of rstd and rstd_out");
  Tiles tiles;
  return CountTiles(c, {"x", a.x}, &tiles) && CheckOutputs(c, a, tiles) &&
         c.Shape("weight", a.weight, {a.x->shape[1]}) &&
         c.RowsOf("rstd_out", a.rstd_out, *a.x, 1) &&
         c.RowsOf("rstd", a.rstd, *a.x, 1) && c.NotNegative("eps", a.eps) &&
         c.Finite("weight_offset", a.weight_offset);
}

bool CheckNormGradientTiles(Checker& c, const RmsNormGradientFp8TilesArgs& a) {
  Tiles tiles;
  return CountTiles(c, {"x", a.x}, &tiles) && CheckPairs(c, a, tiles) &&
         c.Shape("weight", a.weight, {a.x->shape[1]}) &&
         c.Shape("grad_weight", a.grad_weight, {a.x->shape[1]}) &&
         c.RowsOf("rstd", a.rstd, *a.x, 1) &&
         c.Finite("weight_offset", a.weight_offset);
}

bool CheckGatedTiles(Checker& c, const GatedFp8TilesArgs& a) {
  Tiles tiles;
  return CountTiles(c, {"gate", a.gate}, &tiles) && CheckOutputs(c, a, tiles) &&
         CheckActivation(c, a);
}

bool CheckGatedGradientTiles(Checker& c, const GatedGradientsFp8TilesArgs& a) {
  Tiles tiles;
  return CountTiles(c, {"gate", a.gate}, &tiles) &&
         CheckOutputs(c, a, {tiles.down, 2 * tiles.across}) &&
         CheckTransposed(c, {"hidden_transposed", a.hidden_transposed},
                         {"hidden_transposed_scale", a.hidden_transposed_scale},
                         tiles) &&
         CheckActivation(c, a);
}

bool CheckRotaryGradientTiles(Checker& c,
                              const RotaryGradientsFp8TilesArgs& a) {
  if (!c.Rank("cos", a.cos, 2, 2)) return false;
  const int64_t head_size = a.cos->shape[1];
  if (head_size < 16 || kWidestRotatedHead % head_size != 0) {
    return c.Fail("cos has shape %s, expected rows of 16, 32, 64, 128 or 256",
                  ShapeText(*a.cos).c_str());
  }
  Tiles all;
  for (const NamedTensor grad : {NamedTensor{"grad_query", a.grad_query},
                                 {"grad_key", a.grad_key},
                                 {"grad_value", a.grad_value}}) {
    Tiles own;
    if (!CountTiles(c, grad, &own) ||
        !c.Shape(grad.name, grad.tensor,
                 {a.grad_query->shape[0], grad.tensor->shape[1]}))
      return false;
    all = {own.down, all.across + own.across};
  }
  if (all.down > 0 && a.cos->shape[0] == 0)
    return c.Fail("cos has no rows, expected at least one");
  if ((a.grad_query->shape[1] | a.grad_key->shape[1]) % head_size != 0) {
    return c.Fail(
        "grad_query and grad_key have shapes %s and %s, expected whole heads "
        "of %" PRId64,
        ShapeText(*a.grad_query).c_str(), ShapeText(*a.grad_key).c_str(),
        head_size);
  }
  for (const auto& [name, tensor] : {NamedTensor{"q_weight", a.q_weight},
                                     {"k_weight", a.k_weight},
                                     {"grad_q_weight", a.grad_q_weight},
                                     {"grad_k_weight", a.grad_k_weight}}) {
    if (!c.Together("query", a.query, name, tensor) ||
        !c.Shape(name, tensor, {head_size}))
      return false;
  }
  return c.Together("query", a.query, "key", a.key) &&
         c.Together("grad_query_out", a.grad_query_out, "grad_key_out",
                    a.grad_key_out) &&
         CheckOutputs(c, a, all) && c.NotNegative("eps", a.eps) &&
         c.Finite("weight_offset", a.weight_offset);
}

}  // namespace

#define TILE_OUTPUTS                                             \
  OUTPUT(out).Optional().Of(DataType::kFloat8E4M3FN),            \
      OUTPUT(scale_out).Optional().Of(DataType::kFloat32),       \
      OUTPUT(transposed).Optional().Of(DataType::kFloat8E4M3FN), \
      OUTPUT(transposed_scale).Optional().Of(DataType::kFloat32)

TREADLE_OPERATOR(cast_fp8_tiles, 6, CheckCastTiles, INPUT(x), TILE_OUTPUTS,
                 FLAG(square_blocks), LENGTH(count), INPUTS(others).Optional(),
                 FLAG(below));

TREADLE_OPERATOR(rms_norm_fp8_tiles, 9, CheckNormTiles, INPUT(x),
                 INPUT(weight).Optional(), TILE_OUTPUTS,
                 OUTPUT(rstd_out).Optional().Of(DataType::kFloat32), REAL(eps),
                 REAL(weight_offset),
                 INPUT(rstd).Optional().Of(DataType::kFloat32),
                 OUTPUT(normed).Optional().Like("x"));

TREADLE_OPERATOR(rms_norm_gradient_fp8_tiles, 12, CheckNormGradientTiles,
                 INPUT(grad_out).Like("x"),
                 INPUT(grad_residual).Optional().Like("x"), INPUT(x),
                 INPUT(weight).Optional(), INPUT(rstd).Of(DataType::kFloat32),
                 TILE_OUTPUTS, OUTPUT(grad_x).Like("x"),
                 OUTPUT(grad_weight).Optional(), REAL(weight_offset));

TREADLE_OPERATOR(gated_fp8_tiles, 8, CheckGatedTiles, INPUT(gate),
                 INPUT(up).Like("gate"), TILE_OUTPUTS, FLAG(gelu), FLAG(exact),
                 OUTPUT(hidden).Optional().Like("gate"));

TREADLE_OPERATOR(
    gated_gradients_fp8_tiles, 9, CheckGatedGradientTiles,
    INPUT(grad_out).Like("gate"), INPUT(gate), INPUT(up).Like("gate"),
    TILE_OUTPUTS, FLAG(gelu), FLAG(exact),
    OUTPUT(hidden_transposed).Optional().Of(DataType::kFloat8E4M3FN),
    OUTPUT(hidden_transposed_scale).Optional().Of(DataType::kFloat32),
    OUTPUT(grad_gate).Optional().Like("gate"),
    OUTPUT(grad_up).Optional().Like("gate"),
    OUTPUT(hidden).Optional().Like("gate"));

TREADLE_OPERATOR(rotary_gradients_fp8_tiles, 16, CheckRotaryGradientTiles,
                 INPUT(grad_query), INPUT(grad_key), INPUT(grad_value),
                 INPUT(cos), INPUT(sin).Like("cos"), TILE_OUTPUTS,
                 INPUT(query).Optional().Like("grad_query"),
                 INPUT(key).Optional().Like("grad_key"),
                 INPUT(q_weight).Optional(), INPUT(k_weight).Optional(),
                 OUTPUT(grad_q_weight).Optional(),
                 OUTPUT(grad_k_weight).Optional(), REAL(eps),
                 OUTPUT(grad_query_out).Optional().Like("grad_query"),
                 OUTPUT(grad_key_out).Optional().Like("grad_key"),
                 REAL(weight_offset));

#undef TILE_OUTPUTS

}  // namespace treadle
