// What the vendor's rotations cannot do.
#ifndef TREADLE_BACKENDS_ASCEND_ROTARY_LIMITS_H_
#define TREADLE_BACKENDS_ASCEND_ROTARY_LIMITS_H_

#include "ops/rotary.h"

namespace treadle::ascend {

// Null, or why the call's options rule it out.
template <typename Args>
const char* OptionObstacle(const Args& a) {
  if constexpr (requires { a.positions; }) {
    if (HasSections(a)) return "it has no sections";
  }
  return nullptr;
}

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ROTARY_LIMITS_H_
