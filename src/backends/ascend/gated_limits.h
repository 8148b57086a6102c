// What the vendor's gated activations cannot do.
#ifndef TREADLE_BACKENDS_ASCEND_GATED_LIMITS_H_
#define TREADLE_BACKENDS_ASCEND_GATED_LIMITS_H_

#include "ops/gated.h"

namespace treadle::ascend {

// Null, or why the call's options rule it out.
inline const char* OptionObstacle(const SiluOptions& options) {
  return options.AreSet() ? "it has no limit, alpha or up_offset" : nullptr;
}

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_GATED_LIMITS_H_
