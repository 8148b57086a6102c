// The checks and the C functions of treadle/ops/fp8_tiles.h.
#include "treadle/ops/fp8_tiles.h"

#include <algorithm>

#include "ops/check_linear.h"
#include "ops/define.h"
#include "ops/float8.h"

namespace treadle {
namespace {

// y is `parts` matrices of the input's shape.
template <typename Args>
bool CheckTiles(Checker& c, const Args& a, NamedTensor input, int parts = 1,
                bool has_square_blocks = false) {
  if (!c.Rank(input.name, input.tensor, 2, 2)) return false;
  if (a.out == nullptr && a.transposed == nullptr)
    return c.Fail("neither of out and transposed given, expected at least one");
  // An empty matrix may have any other extent.
  if (std::max(input.tensor->shape[0], input.tensor->shape[1]) >
      INT64_MAX / 4) {
    return c.Fail("%s has shape %s, which is too large to pad", input.name,
                  ShapeText(*input.tensor).c_str());
  }
  const int64_t down = CeilDiv(input.tensor->shape[0], kScaleBlock);
  const int64_t across = parts * CeilDiv(input.tensor->shape[1], kScaleBlock);
  const int64_t scale_rows = has_square_blocks ? 1 : kScaleBlock;  // A tile's.
  return c.Together("out", a.out, "scale_out", a.scale_out) &&
         c.Together("transposed", a.transposed, "transposed_scale",
                    a.transposed_scale) &&
         c.Shape("out", a.out, {down * kScaleBlock, across * kScaleBlock}) &&
         c.Shape("scale_out", a.scale_out, {down * scale_rows, across}) &&
         c.Shape("transposed", a.transposed,
                 {across * kScaleBlock, down * kScaleBlock}) &&
         c.Shape("transposed_scale", a.transposed_scale,
                 {across * scale_rows, down});
}

bool CheckCastTiles(Checker& c, const CastFp8TilesArgs& a) {
  return CheckTiles(c, a, {"x", a.x}, 1, a.square_blocks != 0);
}

bool CheckNormTiles(Checker& c, const RmsNormFp8TilesArgs& a) {
  return CheckTiles(c, a, {"x", a.x}) &&
         c.Shape("weight", a.weight, {a.x->shape[1]}) &&
         c.RowsOf("rstd_out", a.rstd_out, *a.x, 1) &&
         c.NotNegative("eps", a.eps) &&
         c.Finite("weight_offset", a.weight_offset);
}

bool CheckGatedTiles(Checker& c, const GatedFp8TilesArgs& a) {
  return CheckTiles(c, a, {"gate", a.gate}) && CheckActivation(c, a);
}

bool CheckGatedGradientTiles(Checker& c, const GatedGradientsFp8TilesArgs& a) {
  return CheckTiles(c, a, {"gate", a.gate}, 2) && CheckActivation(c, a);
}

}  // namespace

#define TILE_OUTPUTS                                             \
  OUTPUT(out).Optional().Of(DataType::kFloat8E4M3FN),            \
      OUTPUT(scale_out).Optional().Of(DataType::kFloat32),       \
      OUTPUT(transposed).Optional().Of(DataType::kFloat8E4M3FN), \
      OUTPUT(transposed_scale).Optional().Of(DataType::kFloat32)

TREADLE_OPERATOR(cast_fp8_tiles, 6, CheckCastTiles, INPUT(x), TILE_OUTPUTS,
                 FLAG(square_blocks));

TREADLE_OPERATOR(rms_norm_fp8_tiles, 9, CheckNormTiles, INPUT(x),
                 INPUT(weight).Optional(), TILE_OUTPUTS,
                 OUTPUT(rstd_out).Of(DataType::kFloat32), REAL(eps),
                 REAL(weight_offset));

TREADLE_OPERATOR(gated_fp8_tiles, 8, CheckGatedTiles, INPUT(gate),
                 INPUT(up).Like("gate"), TILE_OUTPUTS, FLAG(gelu), FLAG(exact));

TREADLE_OPERATOR(gated_gradients_fp8_tiles, 9, CheckGatedGradientTiles,
                 INPUT(grad_out).Like("gate"), INPUT(gate),
                 INPUT(up).Like("gate"), TILE_OUTPUTS, FLAG(gelu), FLAG(exact));

#undef TILE_OUTPUTS

}  // namespace treadle
