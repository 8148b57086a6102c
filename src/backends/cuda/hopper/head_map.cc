#include "backends/cuda/hopper/head_map.h"

#include <cstdint>

namespace treadle::cuda::hopper {
namespace {

// A lone token has no stride of its own, and a map needs one.
int64_t TokenStride(const Heads& heads, const HeadShape& shape) {
  return shape.tokens > 1 ? heads.token_stride : shape.width;
}

const char* WhyUnmappable(const Heads& heads, const HeadShape& shape) {
  const int64_t token_stride = TokenStride(heads, shape);
  const int64_t strides = heads.batch_stride | token_stride | heads.head_stride;
  if (heads.step != 1 || strides % kUnitElements != 0 ||
      reinterpret_cast<uintptr_t>(heads.data) % kUnitBytes != 0)
    return "it needs dense heads that are aligned to 16 bytes";
  if (strides < 0 || token_stride == 0)
    return "it needs strides that are not negative, and tokens that lie apart";
  const int64_t last_end = heads.Offset(shape.batch - 1, 0, shape.heads - 1) +
                           shape.tokens * token_stride;
  if (last_end / kUnitElements >= INT32_MAX || token_stride > INT32_MAX)
    return "it needs tensors that span less than 32 GiB";
  return nullptr;
}

}  // namespace

const char* WhyNotMapped(DataType dtype,
                         std::initializer_list<HeadsOfShape> operands) {
  for (const auto& [heads, shape] : operands) {
    if (heads.dtype != dtype) return "it needs one dtype for all heads";
    if (const char* reason = WhyUnmappable(heads, shape)) return reason;
  }
  return nullptr;
}

treadle_status MapHeads(const Heads& heads, const HeadShape& shape, int rows,
                        int columns, HeadMap* map) {
  const int64_t token_stride = TokenStride(heads, shape);
  map->batch_stride = static_cast<int>(heads.batch_stride / kUnitElements);
  map->token_stride = static_cast<int>(token_stride / kUnitElements);
  map->head_stride = static_cast<int>(heads.head_stride / kUnitElements);

  // The axes are a panel's columns, tokens, panels, units, and the wrap.
  constexpr cuuint64_t kWrap = (cuuint64_t{1} << 63) / kTokenAxis * 2;
  const auto token_bytes = static_cast<cuuint64_t>(2 * token_stride);
  const MapAxis axes[] = {
      {kPanelColumns, 2, kPanelColumns},
      {kTokenAxis, token_bytes, rows},
      {static_cast<cuuint64_t>(shape.width / kPanelColumns),
       cuuint64_t{2} * kPanelColumns, columns / kPanelColumns},
      {INT32_MAX, kUnitBytes, 1},
      {kTokenAxis + 1, kWrap - token_bytes, 1}};
  return EncodeMap(heads.data, axes, &map->map);
}

}  // namespace treadle::cuda::hopper
