// The checks and the C functions of treadle/ops/fp8_tiles.h.
#include "treadle/ops/fp8_tiles.h"

#include <algorithm>

#include "ops/check_linear.h"
#include "ops/define.h"
#include "ops/float8.h"

namespace treadle {
namespace {

constexpr int64_t kMostExtent = INT64_MAX / 4;

// Of a matrix, in tiles.
struct Tiles {
  int64_t down = 0, across = 0;
};

bool CountTiles(Checker& c, NamedTensor input, Tiles* tiles) {
  if (!c.Rank(input.name, input.tensor, 2, 2)) return false;
  // An empty matrix may have any other extent.
  if (std::max(input.tensor->shape[0], input.tensor->shape[1]) > kMostExtent) {
    return c.Fail("%s has shape %s, which is too large to pad", input.name,
                  ShapeText(*input.tensor).c_str());
  }
  *tiles = {CeilDiv(input.tensor->shape[0], kScaleBlock),
            CeilDiv(input.tensor->shape[1], kScaleBlock)};
  return true;
}

bool CheckPair(Checker& c, NamedTensor values, NamedTensor scales, Tiles tiles,
               bool has_square_blocks) {
  const int64_t rows = tiles.down * kScaleBlock;
  return c.Together(values.name, values.tensor, scales.name, scales.tensor) &&
         c.Shape(values.name, values.tensor,
                 {rows, tiles.across * kScaleBlock}) &&
         c.Shape(scales.name, scales.tensor,
                 {has_square_blocks ? tiles.down : rows, tiles.across});
}

// `tiles` are those of the matrix before it is transposed.
bool CheckTransposed(Checker& c, NamedTensor values, NamedTensor scales,
                     Tiles tiles, bool has_square_blocks = false) {
  has_square_blocks |= scales.tensor != nullptr && scales.tensor->rank == 2 &&
                       scales.tensor->shape[0] == tiles.across;
  return CheckPair(c, values, scales, {tiles.across, tiles.down},
                   has_square_blocks);
}

template <typename Args>
bool CheckOutputs(Checker& c, const Args& a, Tiles tiles,
                  bool has_square_blocks = false) {
  if (a.out == nullptr && a.transposed == nullptr)
    return c.Fail("neither of out and transposed given, expected at least one");
  return CheckPair(c, {"out", a.out}, {"scale_out", a.scale_out}, tiles,
                   has_square_blocks) &&
         CheckTransposed(c, {"transposed", a.transposed},
                         {"transposed_scale", a.transposed_scale}, tiles,
                         has_square_blocks);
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
  if (head_size < 16 || kScaleBlock % head_size != 0) {
    return c.Fail("cos has shape %s, expected rows of 16, 32, 64 or 128",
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
         CheckOutputs(c, a, all) && c.NotNegative("eps", a.eps);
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
                 INPUT(rstd).Optional().Of(DataType::kFloat32));

TREADLE_OPERATOR(gated_fp8_tiles, 8, CheckGatedTiles, INPUT(gate),
                 INPUT(up).Like("gate"), TILE_OUTPUTS, FLAG(gelu), FLAG(exact));

TREADLE_OPERATOR(
    gated_gradients_fp8_tiles, 9, CheckGatedGradientTiles,
    INPUT(grad_out).Like("gate"), INPUT(gate), INPUT(up).Like("gate"),
    TILE_OUTPUTS, FLAG(gelu), FLAG(exact),
    OUTPUT(hidden_transposed).Optional().Of(DataType::kFloat8E4M3FN),
    OUTPUT(hidden_transposed_scale).Optional().Of(DataType::kFloat32));

TREADLE_OPERATOR(rotary_gradients_fp8_tiles, 16, CheckRotaryGradientTiles,
                 INPUT(grad_query), INPUT(grad_key), INPUT(grad_value),
                 INPUT(cos), INPUT(sin).Like("cos"), TILE_OUTPUTS,
                 INPUT(query).Optional().Like("grad_query"),
                 INPUT(key).Optional().Like("grad_key"),
                 INPUT(q_weight).Optional(), INPUT(k_weight).Optional(),
                 OUTPUT(grad_q_weight).Optional(),
                 OUTPUT(grad_k_weight).Optional(), REAL(eps));

#undef TILE_OUTPUTS

}  // namespace treadle
