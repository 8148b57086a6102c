// The options of SiLU, which several families check.
#ifndef TREADLE_OPS_CHECK_SILU_H_
#define TREADLE_OPS_CHECK_SILU_H_

#include "core/check.h"

namespace treadle {

// Holds for arguments that have no such options.
template <typename Args>
bool CheckSiluOptions(Checker& c, const Args& a) {
  if constexpr (requires { a.limit; }) {
    return (a.limit >= 0 ||
            c.Fail("limit is %g, expected more than 0, or 0 for none",
                   a.limit)) &&
           c.Finite("alpha_minus_one", a.alpha_minus_one) &&
           c.Finite("up_offset", a.up_offset);
  }
  return true;
}

}  // namespace treadle

#endif  // TREADLE_OPS_CHECK_SILU_H_
