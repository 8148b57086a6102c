// The checks and the C functions of treadle/ops/fp8_attention.h.
#include "ops/fp8_attention.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "ops/check_attention.h"
#include "ops/check_tiles.h"

namespace treadle {
namespace {

bool CountTokenTiles(Checker& c, const treadle_tensor& out, Tiles* tiles) {
  // An empty tensor may have any other extents.
  double size = 1;
  for (int axis = 0; axis < out.rank; ++axis)
    size *= static_cast<double>(std::max<int64_t>(out.shape[axis], 1));
  if (size > static_cast<double>(kMostExtent)) {
    return c.Fail("out has shape %s, which is too large to pad",
                  ShapeText(out).c_str());
  }
  const std::optional<Tensor> rows = TokenRows(out);
  if (!rows) {
    return c.Fail(
        "out cannot be viewed with a row for each token, expected strides that "
        "allow it");
  }
  return CountTiles(c, {"out", &*rows}, tiles);
}

bool CheckForward(Checker& c, const AttentionFp8TilesArgs& a) {
  Tiles tiles;
  return CheckSequences(c, a) && CountTokenTiles(c, *a.out, &tiles) &&
         CheckPair(c, {"fp8_out", a.fp8_out}, {"scale_out", a.scale_out}, tiles,
                   false);
}

bool CheckBackward(Checker& c, const AttentionFp8TilesBackwardArgs& a) {
  Tiles tiles;
  return CheckSequencesBackward(c, a) && CountTokenTiles(c, *a.out, &tiles) &&
         CheckTransposed(c, {"transposed", a.transposed},
                         {"transposed_scale", a.transposed_scale}, tiles);
}

}  // namespace

TREADLE_OPERATOR(attention_fp8_tiles, 17, CheckForward,
                 TREADLE_ATTENTION_MEMBERS,
                 OUTPUT(fp8_out).Of(DataType::kFloat8E4M3FN),
                 OUTPUT(scale_out).Of(DataType::kFloat32));

TREADLE_OPERATOR(attention_fp8_tiles_backward, 22, CheckBackward,
                 TREADLE_ATTENTION_BACKWARD_MEMBERS,
                 OUTPUT(transposed).Of(DataType::kFloat8E4M3FN),
                 OUTPUT(transposed_scale).Of(DataType::kFloat32));

}  // namespace treadle
