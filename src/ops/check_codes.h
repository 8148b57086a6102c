// The checks of a quantised weight: a matrix, or one for each expert.
#ifndef TREADLE_OPS_CHECK_CODES_H_
#define TREADLE_OPS_CHECK_CODES_H_

#include <cinttypes>
#include <cstdint>

#include "core/check.h"
#include "ops/quantized_weight.h"

namespace treadle {

inline constexpr TypeSet kCodes = Only(DataType::kFloat8E4M3FN) |
                                  Only(DataType::kInt8) |
                                  Only(DataType::kInt32);

inline int64_t InputsOf(const treadle_tensor& codes) {
  return Extent(codes, -1) * CodesPerElement(TypeOf(codes));
}

// The members' names. All but the first are `prefix` and then the usual one.
struct CodeNames {
  const char *codes, *prefix;
};

// The ranks have been checked.
inline bool CheckCodes(Checker& c, CodeNames names, const treadle_tensor& codes,
                       const treadle_tensor& scale,
                       const treadle_tensor* zero_point, int64_t group) {
  if (group < 0) {
    return c.Fail("%sgroup is %" PRId64 ", expected at least 0", names.prefix,
                  group);
  }
  if (Extent(codes, -1) > INT64_MAX / 16)
    return c.Fail("%s has too many columns", names.codes);
  if (zero_point != nullptr && TypeOf(codes) == DataType::kFloat8E4M3FN) {
    return c.Fail("%szero_point is given, expected none with a float8 weight",
                  names.prefix);
  }
  const int64_t n = Extent(codes, -2), blocks = GroupCount(n, kScaledRows);
  const int64_t groups = GroupCount(InputsOf(codes), group);
  return ((Extent(scale, -2) == n || Extent(scale, -2) == blocks) &&
          Extent(scale, -1) == groups) ||
         c.Fail("%sscale has shape %s, expected [%" PRId64 ", %" PRId64
                "] or [%" PRId64 ", %" PRId64 "] for a weight of %" PRId64
                " inputs and a group of %" PRId64,
                names.prefix, ShapeText(scale).c_str(), n, groups, blocks,
                groups, InputsOf(codes), group);
}

}  // namespace treadle

#endif  // TREADLE_OPS_CHECK_CODES_H_
