// copy. A conversion is a ScaledSum with nothing to scale or to sum.
#include "ops/copy.h"

#include <cstring>

#include "backends/common/device_steps.h"
#include "backends/common/provider.h"
#include "backends/cpu/isa.h"

namespace treadle::cpu {
namespace {

struct Copier : NativeProvider {
  static const char* Unavailable() { return IsaError(); }
  static Answer Accepts(const Context& /*context*/) { return Tuned(); }

  static treadle_status Run(const Context& context, const CopyArgs& a) {
    if (a.x->dtype != a.out->dtype)
      return RunScaledSum(context, {.x = Tensor(*a.x), .out = Tensor(*a.out)});
    const CopyProblem p = Lower(a);
    const int64_t size = SizeOf(p.x.dtype), run = p.is_dense() ? p.width : 1;
    for (int64_t row = 0; row < p.rows.count; ++row) {
      const auto* const from = static_cast<char*>(p.rows.Row(p.x, row).data);
      auto* const to = static_cast<char*>(p.rows.Row(p.out, row).data);
      for (int64_t i = 0; i < p.width; i += run) {
        std::memcpy(to + i * p.out.step * size, from + i * p.x.step * size,
                    run * size);
      }
    }
    return TREADLE_OK;
  }
};
const Registration<Copier, CopyOps> kCopy;

}  // namespace
}  // namespace treadle::cpu
