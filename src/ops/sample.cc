// The check and the C functions of treadle/ops/sample.h.
#include "treadle/ops/sample.h"

#include <cstdint>
#include <limits>

#include "ops/define.h"

namespace treadle {
namespace {

double ValueAt(const treadle_tensor& tensor, int64_t index) {
  const int64_t at = OffsetOf(tensor, index);
  if (tensor.dtype == TREADLE_INT32)
    return static_cast<const int32_t*>(tensor.data)[at];
  if (tensor.dtype == TREADLE_INT64)
    return static_cast<double>(static_cast<const int64_t*>(tensor.data)[at]);
  return static_cast<const float*>(tensor.data)[at];
}

struct Option {
  const char *name, *rows_name;
  double value;
  const treadle_tensor* of_rows;
  bool is_share;  // Then it is at most 1.
};

// A device's values cannot be read without waiting for it.
bool CheckOption(Checker& c, const treadle_tensor& logits, const Option& o) {
  const double most = o.is_share ? 1 : std::numeric_limits<float>::max();
  const char* const range =
      o.is_share ? "a value from 0 to 1" : "a finite value of at least 0";
  const auto is_valid = [&](double value) {
    return value >= 0 && value <= most;
  };
  if (!is_valid(o.value))
    return c.Fail("%s is %.9g, expected %s", o.name, o.value, range);
  if (!c.Shape(o.rows_name, o.of_rows, logits, logits.rank - 1, {}))
    return false;
  if (o.of_rows == nullptr || o.of_rows->device_type != TREADLE_DEVICE_CPU)
    return true;
  for (int64_t i = 0; i < ElementCount(*o.of_rows); ++i) {
    if (const double value = ValueAt(*o.of_rows, i); !is_valid(value)) {
      return c.Fail("%s holds %.9g at index %" PRId64 ", expected %s",
                    o.rows_name, value, i, range);
    }
  }
  return true;
}

bool CheckSample(Checker& c, const SampleArgs& a) {
  if (!c.Rank("logits", a.logits, 1, 2)) return false;
  const treadle_tensor& logits = *a.logits;
  constexpr int64_t kWidest = int64_t{1} << 29;
  if (Extent(logits, -1) == 0 || Extent(logits, -1) > kWidest) {
    return c.Fail("logits has shape %s, expected a last extent from 1 to 2^29",
                  ShapeText(logits).c_str());
  }
  const int rank = logits.rank - 1;
  return c.Shape("seeds", a.seeds, logits, rank, {}) &&
         c.Shape("offsets", a.offsets, logits, rank, {}) &&
         c.Shape("out", a.out, logits, rank, {}) &&
         CheckOption(c, logits,
                     {"temperature", "temperatures", a.temperature,
                      a.temperatures, false}) &&
         CheckOption(c, logits,
                     {"top_k", "top_ks", static_cast<double>(a.top_k), a.top_ks,
                      false}) &&
         CheckOption(c, logits, {"top_p", "top_ps", a.top_p, a.top_ps, true}) &&
         CheckOption(c, logits, {"min_p", "min_ps", a.min_p, a.min_ps, true});
}

}  // namespace

TREADLE_OPERATOR(sample, 12, CheckSample, INPUT(logits),
                 INPUT(seeds).Of(DataType::kInt64),
                 INPUT(offsets).Of(DataType::kInt64),
                 INPUT(temperatures).Optional().Of(DataType::kFloat32),
                 INPUT(top_ks).Optional().Of(kIndices),
                 INPUT(top_ps).Optional().Of(DataType::kFloat32),
                 INPUT(min_ps).Optional().Of(DataType::kFloat32),
                 OUTPUT(out).Of(kIndices), REAL(temperature), INTEGER(top_k),
                 REAL(top_p), REAL(min_p));

}  // namespace treadle
