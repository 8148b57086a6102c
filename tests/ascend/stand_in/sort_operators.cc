// Sorting.
#include <algorithm>
#include <cmath>
#include <compare>
#include <cstdint>
#include <numeric>

#include "ascend/stand_in/plan.h"

namespace treadle::stand_in {

// CANN does not say where a NaN goes, so that is a fault, nor that -0 equals 0,
// so here it is less. Unless the sort is stable, equals change places.
STAND_IN_OPERATOR(Sort, Handle self, bool stable, int64_t dim, bool descending,
                  Handle values_out, Handle indices_out) {
  STAND_IN_PLAN(p);
  const View x = p.In(self), out = p.Out(values_out);
  const View indices = p.Out(indices_out);
  const int64_t width = x.extent(-1);
  p.Require(dim == -1 || dim == std::ssize(x.shape) - 1,
            "the last axis, as no other is imitated");
  p.Require(out.Matches(x) && indices.shape == x.shape && indices.type == kI64,
            "values like its input, and int64 indices of that shape");
  p.Require(Is950() || x.type != kBF16 || width > 1,
            "more than one bf16 value to sort");
  return p.Finish([=] {
    const Values keys = x.Load();
    if (std::ranges::any_of(keys, [](double key) { return std::isnan(key); })) {
      StandInFault("aclnnSort meets a NaN, whose place is left open");
    }
    Values values, columns;
    Shape order(width);
    for (int64_t first = 0; first < x.count(); first += width) {
      std::iota(order.begin(), order.end(), 0);
      if (!stable) std::ranges::reverse(order);
      std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
        const auto relation =
            std::strong_order(keys[first + a], keys[first + b]);
        return descending ? std::is_gt(relation) : std::is_lt(relation);
      });
      for (const int64_t column : order) {
        values.push_back(keys[first + column]);
        columns.push_back(static_cast<double>(column));
      }
    }
    out.Store(values);
    indices.Store(columns);
  });
}

}  // namespace treadle::stand_in
